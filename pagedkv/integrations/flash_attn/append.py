"""The cache slots of appended tokens, and their rotary embedding.

Indices are clamped, because an out-of-range index in a torch op triggers a device-side assertion,
which invalidates the CUDA context.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pagedkv.integrations.common.index_cache import get_strided_range


def compute_positions(starts: Tensor, count: int) -> Tensor:
    """Return `[batch, count]` consecutive positions that begin at `starts`, `[batch]`."""
    return starts.long().unsqueeze(1) + get_strided_range(count, 1, starts.device)


def compute_slots(positions: Tensor, block_table: Tensor, cache: Tensor) -> Tensor:
    """Return the flat slots in `cache` of `positions`, `[batch, tokens]`, under `block_table`."""
    block_count, block_size = cache.shape[:2]
    clamped = positions.clamp(0, block_table.shape[1] * block_size - 1)
    slots = block_table.gather(1, clamped // block_size).long() * block_size + clamped % block_size
    # A position outside the table becomes a slot outside the cache, which `write_kv` reports.
    return slots.masked_fill_(clamped != positions, block_count * block_size).flatten()


def check_rotary_tables(
    cos: Tensor | None, sin: Tensor | None, q: Tensor, cache: Tensor, block_table: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `cos` and `sin` if they fit the head size of `q` and every position of the cache."""
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must be given together, got one of them")
    capacity = block_table.shape[1] * cache.shape[1]
    max_pairs = q.shape[3] // 2
    if (
        cos.shape != sin.shape
        or cos.dim() != 2
        or cos.shape[0] < capacity
        or cos.shape[1] > max_pairs
    ):
        raise ValueError(
            f"rotary_cos and rotary_sin must both be [at least {capacity}, at most {max_pairs}], "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    return cos, sin


def apply_rotary_embedding(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """Return `x` with rotary embedding on its leading channels, computed in float32.

    `interleaved` pairs adjacent channels instead of the two halves. Where `positions` is beyond the
    tables `cos` and `sin`, the result is NaN.
    """
    clamped = positions.clamp(0, cos.shape[0] - 1)
    cos = (
        cos[clamped].float().masked_fill((clamped != positions).unsqueeze(2), math.nan).unsqueeze(2)
    )
    sin = sin[clamped].float().unsqueeze(2)
    pair_count = cos.shape[3]
    if interleaved:
        first, second = slice(0, 2 * pair_count, 2), slice(1, 2 * pair_count, 2)
    else:
        first, second = slice(0, pair_count), slice(pair_count, 2 * pair_count)
    rotated = x.clone(memory_format=torch.contiguous_format)
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated
