# mypy: allow-untyped-defs
"""Quantise rows to int8 and int4, with the roundings of `pagedkv/formats/integer.py`.

A tile is float32 `[chunks, 64]`, and `head` gives the row that each chunk belongs to.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.softmax import INFINITY
from pagedkv.backends.triton.formats.dequantise import get_byte_index, get_nibble_index

_MIN_SCALE = tl.constexpr(2.0**-120)
_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # adding it leaves an integer in the low bits
_NAN_FACTORS = tl.constexpr(0x7FC07FC0)


@triton.jit
def _is_finite(value):
    return tl.abs(value) < INFINITY


@triton.jit
def _to_bfloat16(value):
    bits = value.to(tl.int32, bitcast=True)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -65536
    return tl.where(_is_finite(value), bits.to(tl.float32, bitcast=True), INFINITY)


@triton.jit
def _get_row_max(chunks, mask, head):
    """Return a column with the maximum, under `mask`, of each chunk's row."""
    chunk_max = tl.max(tl.where(mask, chunks, -INFINITY), 1)
    return tl.max(tl.where(head[:, None] == head[None, :], chunk_max[None, :], -INFINITY), 1)[
        :, None
    ]


@triton.jit
def quantise_rows(chunks, mask, head, L: tl.constexpr):
    """Return the codes of `chunks` under `mask`, and a column of packed (scale, offset) words."""
    chunks = tl.where(_is_finite(chunks), chunks, INFINITY)  # a maximum would drop NaN
    low, high = -_get_row_max(-chunks, mask, head), _get_row_max(chunks, mask, head)
    if L.BITS == 8:
        offset = _to_bfloat16(0.5 * low + 0.5 * high)
        scale = _to_bfloat16(tl.maximum(high - offset, offset - low) * (1 / 127))
        minimum, maximum = -127.0, 127.0
    else:
        # The maximum only keeps the compiler from fusing the product with the difference.
        offset = _to_bfloat16(low - tl.maximum((high - low) * (16 / 15), 0.0))
        scale = _to_bfloat16((high - offset) * (1 / 31))
        minimum, maximum = 16.0, 31.0
    is_constant = tl.abs(scale) < _MIN_SCALE
    inverse = tl.where(is_constant, 0.0, tl.math.div_rn(tl.full(scale.shape, 1, tl.float32), scale))
    levels = tl.minimum(tl.maximum((chunks - offset) * inverse, minimum), maximum) + _ROUNDING_BIAS
    codes = levels.to(tl.int32, bitcast=True) & ((1 << L.BITS) - 1)

    factors = tl.where(is_constant, 0, (scale.to(tl.int32, bitcast=True) >> 16) & 0xFFFF)
    factors |= tl.where(offset == 0, 0, offset.to(tl.int32, bitcast=True))
    finite = _is_finite(scale) & _is_finite(offset)
    return tl.where(finite, codes, 0), tl.where(finite, factors, _NAN_FACTORS)


@triton.jit
def pack_nibbles(codes, CAN_RESHAPE: tl.constexpr):
    """Pack `[chunks, 64]` int4 `codes` into `[chunks, 32]` bytes; by GEMM unless `CAN_RESHAPE`."""
    channel = tl.arange(0, 64)
    nibble = get_nibble_index(channel)
    if CAN_RESHAPE:
        words = tl.sum(tl.reshape(codes << (4 * nibble)[None, :], [codes.shape[0], 8, 8]), 2)
        packed = tl.reshape(
            words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :], [codes.shape[0], 32]
        )
    else:
        in_byte = get_byte_index(channel)[:, None] == tl.arange(0, 32)[None, :]
        multipliers = tl.where(in_byte, 1 + 15 * (nibble & 1)[:, None], 0).to(tl.float32)
        packed = tl.dot(codes.to(tl.float32), multipliers, allow_tf32=False).to(tl.int32)
    return packed.to(tl.uint8)
