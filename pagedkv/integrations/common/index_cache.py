"""Read-only int32 index tensors on a device, for batches of equal-length sequences.

Those whose values are below `_RANGE_SIZE` are cached views of one `arange`, and so launch no
kernel.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pagedkv.core.errors import is_capturing
from pagedkv.ops.registration import is_compiling

_RANGE_SIZE = 1 << 18
_device_ranges: dict[torch.device, Tensor] = {}


def get_strided_range(count: int, step: int, device: torch.device) -> Tensor:
    """Return the `count` values 0, `step`, 2 * `step`, ... on `device`."""
    if _ensure_cached_range((count - 1) * step, device):
        return _get_range_view((count,), 0, step, device)
    return torch.arange(count, dtype=torch.int32, device=device) * step


def get_constant_vector(count: int, value: int, device: torch.device) -> Tensor:
    """Return `count` copies of `value` on `device`."""
    if _ensure_cached_range(value, device):
        return _get_range_view((count,), value, 0, device)
    return torch.full((count,), value, dtype=torch.int32, device=device)


def get_identity_block_table(sequence_count: int, device: torch.device) -> Tensor:
    """Return the block table on `device` of a cache `[sequence_count, tokens, heads, head_dim]`."""
    if _ensure_cached_range(sequence_count, device):
        return _get_range_view((sequence_count, 1), 0, 1, device)
    return get_strided_range(sequence_count, 1, device).unsqueeze(1)


def _ensure_cached_range(max_value: int, device: torch.device) -> bool:
    """Return whether the cached range of `device` covers `max_value`, creating it if needed."""
    if is_compiling() or not 0 <= max_value < _RANGE_SIZE:
        return False
    if device not in _device_ranges:
        if is_capturing(device):
            return False
        # A blocking copy, so that the values are ready on every stream.
        values = torch.arange(_RANGE_SIZE, dtype=torch.int32, device="cpu").to(device)
        _device_ranges.setdefault(device, values)
    return True


@functools.lru_cache(maxsize=1024)
def _get_range_view(shape: tuple[int, ...], start: int, step: int, device: torch.device) -> Tensor:
    return _device_ranges[device].as_strided(shape, (step,) * len(shape), start)
