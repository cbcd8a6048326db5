# mypy: allow-untyped-defs
"""Load the Q tile, `[TILE_ROWS, K_WIDTH]` and `[TILE_ROWS, K_TAIL]`, as the QK GEMM's operand.

For an int4 cache it applies the Hadamard transform that the keys were stored with.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.formats.addressing import get_tile_mask
from pagedkv.backends.triton.formats.hadamard import HADAMARD_SIZE, get_hadamard_rows


@triton.jit
def _load(rows, valid, FIRST: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr):
    channel = FIRST + tl.arange(0, WIDTH)
    if C.K.BITS == 4:
        q = tl.zeros([C.TILE_ROWS, WIDTH], tl.float32)
        for first in tl.static_range(FIRST, FIRST + WIDTH, HADAMARD_SIZE):
            chunk = tl.load(
                rows + (first + tl.arange(0, HADAMARD_SIZE))[None, :], valid[:, None], 0.0
            )
            q += tl.dot(chunk, get_hadamard_rows(first, channel).to(chunk.dtype), allow_tf32=False)
        q *= 0.125
    else:
        q = tl.load(rows + channel[None, :], get_tile_mask(valid, channel, C.K.DIM, WIDTH), 0.0)
    return q


@triton.jit
def _get_row_max(q):
    return tl.max(tl.abs(q.to(tl.float32)), 1)


@triton.jit
def _rescale_to_float16(q, q_tail):
    """Return `q` and `q_tail` as float16, and the power of two that each row was divided by."""
    max_magnitude = tl.maximum(tl.maximum(_get_row_max(q), _get_row_max(q_tail)), 1e-30)
    power = (max_magnitude.to(tl.int32, bitcast=True) & 0x7F800000) - (14 << 23)
    inverse = ((254 << 23) - power).to(tl.float32, bitcast=True)[:, None]
    q, q_tail = q.to(tl.float32) * inverse, q_tail.to(tl.float32) * inverse
    return q.to(tl.float16), q_tail.to(tl.float16), power.to(tl.float32, bitcast=True)


@triton.jit
def load_queries(rows, valid, C: tl.constexpr):
    """Return the first `K_WIDTH` channels at `rows`, the tail channels, and each row's scale."""
    q = _load(rows, valid, 0, C.K_WIDTH, C)
    q_tail = q
    if C.K_TAIL > 0:
        q_tail = _load(rows, valid, C.K_WIDTH, C.K_TAIL, C)
    if C.RESCALES_Q:
        q, q_tail, factor = _rescale_to_float16(q, q_tail)
    else:
        q, q_tail = q.to(rows.dtype.element_ty), q_tail.to(rows.dtype.element_ty)
        factor = tl.full([C.TILE_ROWS], 1, tl.float32)
    return q, q_tail, factor
