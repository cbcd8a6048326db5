"""The int8 and int4 formats: each row has codes, and a scale and an offset, its *factors*.

Every backend stores the bytes that `encode` gives, so the order of its float32 operations is part
of the format. docs/quantised.md has the layout of a block.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pagedkv.core.kv_formats import KV_FORMATS

HADAMARD_SIZE = KV_FORMATS["int4"].hadamard_size
FACTOR_BYTES = 4

_INT4_BIAS = 16  # a code under a float's implicit leading bit counts from 16 to 31
_SMALLEST_SCALE = 2.0**-120
_NAN = 0x7FC0


def get_row_bytes(kv_format: str, head_dim: int, block_size: int) -> int:
    """Return the size of a cache's last axis."""
    return head_dim * KV_FORMATS[kv_format].bits // 8 + _get_bytes_after_codes(block_size)


def get_head_dim(kv_format: str, row_bytes: int, block_size: int) -> int:
    """Return the head size of a cache whose last axis is `row_bytes`."""
    return max(row_bytes - _get_bytes_after_codes(block_size), 0) * 8 // KV_FORMATS[kv_format].bits


def encode(rows: Tensor, kv_format: str, keys: bool) -> tuple[Tensor, Tensor]:
    """Return the uint8 codes `[..., code_bytes]` and factors `[..., 4]` of `[..., head_dim]`."""
    rows = rows.float()
    if keys and kv_format == "int4":
        rows = apply_hadamard(rows)
    low, high = rows.amin(-1, keepdim=True), rows.amax(-1, keepdim=True)
    if kv_format == "int8":
        offset = _round_to_bfloat16(0.5 * low + 0.5 * high)
        scale = _round_to_bfloat16(torch.maximum(high - offset, offset - low) * (1 / 127))
    else:
        offset = _round_to_bfloat16(low - (high - low) * (16 / 15))
        scale = _round_to_bfloat16((high - offset) * (1 / 31))
    is_constant = scale.abs() < _SMALLEST_SCALE
    is_non_finite = ~(scale.isfinite() & offset.isfinite())
    steps = ((rows - offset) * scale.reciprocal().masked_fill(is_constant, 0)).round()
    steps = steps.masked_fill(is_non_finite, 0)

    factors = torch.cat([scale.masked_fill(is_constant, 0), offset.masked_fill(offset == 0, 0)], -1)
    factors = factors.bfloat16().view(torch.int16).masked_fill(is_non_finite, _NAN)
    if kv_format == "int8":
        codes = steps.clamp(-127, 127).to(torch.int8).view(torch.uint8)
    else:
        codes = _pack_nibbles((steps - _INT4_BIAS).clamp(0, 15).to(torch.uint8))
    return codes, factors.contiguous().view(torch.uint8)


def decode(codes: Tensor, factors: Tensor, kv_format: str, keys: bool) -> Tensor:
    """Return the float32 rows that the results of `encode` represent."""
    scale, offset = factors.contiguous().view(torch.bfloat16).float().split(1, -1)
    if kv_format == "int8":
        return offset + scale * codes.view(torch.int8)
    rows = offset + scale * (_INT4_BIAS + _unpack_nibbles(codes))
    return apply_hadamard(rows) if keys else rows


def apply_hadamard(rows: Tensor) -> Tensor:
    """Multiply each group of 64 channels by the Hadamard matrix / 8, which is its own inverse.

    It spreads the few large channels of a key over all, which 16 levels could not hold otherwise.
    """
    for distance in (1, 2, 4, 8, 16, 32):
        a, b = rows.unflatten(-1, (-1, 2, distance)).unbind(-2)
        rows = torch.stack((a + b, a - b), -2).flatten(-3)
    return rows * 0.125


def _get_bytes_after_codes(block_size: int) -> int:
    """Return the bytes of a row's factors, padded so that every head is aligned to 16 bytes."""
    if block_size % 2:
        return 16
    if block_size % 4:
        return 8
    return FACTOR_BYTES


def _round_to_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def _pack_nibbles(codes: Tensor) -> Tensor:
    """Each four bytes hold four even channels, then the four odd ones that follow them."""
    nibbles = codes.unflatten(-1, (-1, 4, 2)).transpose(-1, -2).flatten(-3)
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def _unpack_nibbles(packed: Tensor) -> Tensor:
    nibbles = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    return nibbles.unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(-3)
