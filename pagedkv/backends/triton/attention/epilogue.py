# mypy: allow-untyped-defs
"""The epilogue: store output tiles, `[rows, V.WIDTH]`, and their LSEs, and fill padding rows."""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.softmax import INFINITY
from pagedkv.backends.triton.formats.addressing import get_row_pointers, get_tile_mask, set_nan_if


@triton.jit
def store_rows(
    out, lse, token_stride, head_stride, token, head, valid, rows, row_lse,
    C: tl.constexpr,
):  # fmt: skip
    """Store `rows` in `out`, and `row_lse` in any `lse`, at each row's `token` and `head`.

    `token_stride` and `head_stride` are those of `out`.
    """
    channel = tl.arange(0, C.V.WIDTH)
    pointers = get_row_pointers(out, token, head, token_stride, head_stride, C.OUT_ALIGNMENT)
    mask = get_tile_mask(valid, channel, C.V.DIM, C.V.WIDTH)
    tl.store(pointers + channel[None, :], rows.to(out.dtype.element_ty), mask=mask)
    if lse.to(tl.int64) != 0:
        tl.store(lse + token * (C.HEAD_COUNT * C.GROUP_SIZE) + head, row_lse, mask=valid)


@triton.jit
def fill_padding(
    out, lse, token_stride, head_stride, sinks, cu_seqlens_q, seq_count, token_count,
    invalid_offsets, program_index, program_count, C: tl.constexpr,
):  # fmt: skip
    """Write the rows that belong to no sequence, as program `program_index` of `program_count`.

    If `invalid_offsets` is set or `cu_seqlens_q` is out of range, write NaN to all rows and return
    true.
    """
    first_token = tl.load(cu_seqlens_q)
    end_token = token_count
    if not C.SCHEDULE.SEQ.OPEN_OFFSETS:
        end_token = tl.load(cu_seqlens_q + seq_count.to(tl.int64) * C.SCHEDULE.SEQ.CU_STRIDE)
    invalid_offsets |= (first_token < 0) | (end_token < first_token) | (end_token > token_count)
    used_count = tl.where(invalid_offsets, 0, end_token - first_token).to(tl.int32)
    fill = set_nan_if(invalid_offsets, tl.zeros([C.TILE_ROWS], tl.float32))
    padding_count = (token_count - used_count) * (C.HEAD_COUNT * C.GROUP_SIZE)
    # Keep the row indices within 32 bits.
    program_index, program_count = (
        tl.minimum(program_index, 1 << 20),
        tl.minimum(program_count, 1 << 20),
    )
    for first in range(program_index * C.TILE_ROWS, padding_count, program_count * C.TILE_ROWS):
        row = first + tl.arange(0, C.TILE_ROWS)
        token, head = row // (C.HEAD_COUNT * C.GROUP_SIZE), row % (C.HEAD_COUNT * C.GROUP_SIZE)
        token += tl.where(token < first_token, 0, used_count)
        row_lse = tl.full([C.TILE_ROWS], -INFINITY, tl.float32)
        if C.SINKS:
            row_lse = tl.load(sinks + head * C.SINKS_STRIDE)
        store_rows(
            out, lse, token_stride, head_stride, token, head, row < padding_count,
            tl.zeros([C.TILE_ROWS, C.V.WIDTH], tl.float32) + fill[:, None], row_lse + fill, C,
        )  # fmt: skip
    return invalid_offsets
