"""Ordering of a cache's GPU work when its calls are made on different streams."""

from __future__ import annotations

from typing import Iterable

import torch
from torch import Tensor


class StreamOrder:
    """The streams on which a cache has been called. It does nothing for other devices than GPUs."""

    def __init__(self, device: torch.device, tensors: list[Tensor]) -> None:
        self._device = device
        self._tensors = tensors
        self._streams: list[torch.cuda.Stream] = []
        self.wait_for_other_streams()

    def wait_for_other_streams(self) -> None:
        """Order the current stream after the work on the others, without blocking the host.

        That includes the work enqueued since the cache's last call there, such as a forward pass.
        """
        if self._device.type != "cuda":
            return
        current = torch.cuda.current_stream(self._device)
        for stream in self._streams:
            if stream != current:
                current.wait_stream(stream)
        if current not in self._streams:
            self._streams.append(current)
            self.record_use(self._tensors)

    def record_use(self, tensors: Iterable[Tensor]) -> None:
        """Keep torch's allocator from reusing `tensors` until the current stream has used them."""
        if len(self._streams) > 1:
            current = torch.cuda.current_stream(self._device)
            for tensor in tensors:
                tensor.record_stream(current)
