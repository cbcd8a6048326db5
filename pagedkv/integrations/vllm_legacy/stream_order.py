"""Run block copies and swaps in the order of their calls, on whichever streams they are issued.

vLLM 0.2.1 to 0.3.3 swap on `cache_stream`, and copy on the default stream before they wait for the
swaps. A copy can have a source that was just swapped in, or a target that was just swapped out.
"""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch import Tensor

from pagedkv.core.errors import is_capturing
from pagedkv.ops.registration import is_compiling

# For each GPU, the stream of its last move and an event that follows that move.
_last_moves: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.Event]] = {}


@contextlib.contextmanager
def order_after_earlier_moves(source: Tensor, target: Tensor) -> Iterator[None]:
    """Make the enclosed move wait, on the GPU, for all earlier ones. The host does not wait."""
    device = source.device if source.is_cuda else target.device
    # A capture cannot wait for an event outside it.
    if device.type != "cuda" or is_compiling() or is_capturing(device):
        yield
        return
    stream = torch.cuda.current_stream(device)
    last_stream, event = _last_moves.get(device) or (stream, torch.cuda.Event())
    if stream != last_stream:
        stream.wait_event(event)
    try:
        yield
    finally:
        # An op that raises an earlier op's error has launched its own kernel.
        event.record(stream)
        _last_moves[device] = stream, event
