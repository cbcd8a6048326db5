# mypy: allow-untyped-defs
"""Split-KV: divide an output tile's keys, and combine the partial results.

A slot of the workspace holds one partial result in float32: the output `[PARTIAL_ROWS, V.WIDTH]`,
then the LSEs `[TILE_ROWS, LSE_COPIES]`. Slots are ordered by partial result, then by KV head. The
combine loads tiles of `[COMBINE_ROWS, COMBINE_PARTIALS, V.WIDTH]`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.softmax import (
    INFINITY,
    accumulate_partial,
    finalise_softmax,
    get_safe_max,
    update_row_statistics,
)
from pagedkv.backends.triton.formats.addressing import divide


@triton.jit
def get_partial_range(split_index, split_count, partial_count, C: tl.constexpr):
    """Return the first partial result of split `split_index`, and how many it computes."""
    first, count = split_index, 1
    if C.SCHEDULE.INVARIANT:
        first = divide(split_index * partial_count, split_count)
        count = divide((split_index + 1) * partial_count, split_count) - first
    return first, count


@triton.jit
def get_partial_key_range(begin, end, partial_index, partial_count, C: tl.constexpr):
    """Return the subrange of keys `begin` to `end` for partial result `partial_index`.

    Adjacent ranges compute their common boundary identically, so rounding can only move it.
    """
    first_tile = divide(begin, C.TILE_KEYS)
    tiles_per_partial = (
        divide(end + C.TILE_KEYS - 1, C.TILE_KEYS) - first_tile + 0.25
    ) / partial_count
    low = (first_tile + (partial_index * tiles_per_partial).to(tl.int32)) * C.TILE_KEYS
    high = (first_tile + ((partial_index + 1) * tiles_per_partial).to(tl.int32)) * C.TILE_KEYS
    return tl.maximum(begin, low), tl.where(
        partial_index + 1 == partial_count, end, tl.minimum(end, high)
    )


@triton.jit
def block_layout_propagation(rows, lse, partial_count, C: tl.constexpr):
    """Return `rows` and `lse` unchanged, through a loop that never runs.

    The compiler would otherwise keep the running combine in the layout of each store that follows
    it, and spill registers. It does not propagate layouts back through a `while`.
    """
    if C.SCHEDULE.INVARIANT and C.LOOP_BRANCHES:
        while partial_count < 0:
            rows, lse = rows + rows, lse + lse
    return rows, lse


@triton.jit
def locate_partial(partials, slot, C: tl.constexpr):
    """Return pointers to the output rows and to the LSEs in workspace slot `slot`."""
    outs = partials + slot * C.PARTIAL_FLOATS
    return outs, outs + C.PARTIAL_ROWS * C.V.WIDTH


@triton.jit
def store_partial(partials, slot, row, valid, rows, row_lse, C: tl.constexpr):
    """Store the outputs `rows` and `row_lse` of the rows `row` in workspace slot `slot`."""
    outs, lses = locate_partial(partials, slot, C)
    offsets = row[:, None] * C.V.WIDTH + tl.arange(0, C.V.WIDTH)[None, :]
    tl.store(outs + offsets, rows, mask=valid[:, None])
    if C.SCHEDULE.INVARIANT:
        copies = lses + (row[:, None] * C.LSE_COPIES + tl.arange(0, C.LSE_COPIES)[None, :])
        tl.store(copies, row_lse[:, None], mask=valid[:, None])
    else:
        tl.store(lses + row, row_lse, mask=valid)


@triton.jit
def _load_partials(partials, first, partial_count, row, C: tl.constexpr):
    """Load outputs and LSEs from partial result `first`. Other SMs wrote them, so bypass L1."""
    step = tl.arange(0, C.COMBINE_PARTIALS)[None, :]
    stride: tl.constexpr = C.HEAD_COUNT * C.PARTIAL_FLOATS
    outs, lses = locate_partial(partials, first * C.HEAD_COUNT, C)
    outs += row[:, None, None] * C.V.WIDTH + tl.arange(0, C.V.WIDTH)[None, None, :]
    mask = step < partial_count - first
    lse = tl.load(lses + row[:, None] + step * stride, mask, -INFINITY, cache_modifier=".cg")
    out = tl.load(outs + step[:, :, None] * stride, mask[:, :, None], 0.0, cache_modifier=".cg")
    return out, lse


@triton.jit
def combine_in_parallel(partials, partial_count, row, C: tl.constexpr):
    """Return the output and LSE of the rows `row`, reduced over `partial_count` partial results.

    The summation order is fixed, so the result does not depend on which split arrived last.
    """
    out, lse = _load_partials(partials, 0, partial_count, row, C)
    row_max = tl.max(lse, 1)
    # Triton 2.1 cannot compile a running maximum in the loop below.
    if partial_count > C.COMBINE_PARTIALS:
        partial_index = tl.arange(0, C.SCHEDULE.MAX_SPLITS)[None, :]
        _, lses = locate_partial(partials, partial_index * C.HEAD_COUNT, C)
        row_max = tl.max(
            tl.load(
                lses + row[:, None], partial_index < partial_count, -INFINITY, cache_modifier=".cg"
            ),
            1,
        )
    safe_max = get_safe_max(row_max)[:, None]
    weights = tl.exp(lse - safe_max)
    accumulator = tl.sum(out * weights[:, :, None], 1)
    for first in range(C.COMBINE_PARTIALS, partial_count, C.COMBINE_PARTIALS):
        next_out, next_lse = _load_partials(partials, first, partial_count, row, C)
        next_weights = tl.exp(next_lse - safe_max)
        weights += next_weights
        accumulator += tl.sum(next_out * next_weights[:, :, None], 1)
    return finalise_softmax(row_max, tl.sum(weights, 1), accumulator)


@triton.jit
def combine_in_order(partials, partial_count, row, C: tl.constexpr):
    """Like `combine_in_parallel`, but sequential, with the arithmetic of an unsplit program.

    Each element loads a copy of its row's LSE, so that no thread needs a value from another.
    """
    channel = tl.arange(0, C.V.WIDTH)[None, :]
    out_offsets = row[:, None] * C.V.WIDTH + channel
    lse_offsets = row[:, None] * C.LSE_COPIES + channel % C.LSE_COPIES
    accumulator = tl.zeros([C.COMBINE_ROWS, C.V.WIDTH], tl.float32)
    row_max, row_sum = accumulator - INFINITY, accumulator
    for first in range(0, partial_count, C.COMBINE_PARTIALS):
        for step in tl.static_range(C.COMBINE_PARTIALS):
            outs, lses = locate_partial(partials, (first + step) * C.HEAD_COUNT, C)
            out = tl.load(
                outs + out_offsets, first + step < partial_count, 0.0, cache_modifier=".cg"
            )
            lse = tl.load(
                lses + lse_offsets, first + step < partial_count, -INFINITY, cache_modifier=".cg"
            )
            row_max, row_sum, rescale_factor, partial_weight = update_row_statistics(
                row_max, row_sum, lse
            )
            accumulator = accumulate_partial(accumulator, rescale_factor, out, partial_weight)
    return finalise_softmax(tl.max(row_max, 1), tl.max(row_sum, 1), accumulator)
