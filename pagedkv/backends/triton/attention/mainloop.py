# mypy: allow-untyped-defs
"""The mainloop: online softmax of one Q tile over a range of keys.

Each iteration loads K `[TILE_KEYS, K_WIDTH + K_TAIL]` and V `[TILE_KEYS, V.WIDTH]`, computes the
scores `[TILE_ROWS, TILE_KEYS]` (QK GEMM), masks them, updates `row_max` and `row_sum`, and adds the
PV GEMM to the accumulator `[TILE_ROWS, V.WIDTH]`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.load_kv import (
    clamp_block,
    get_page_and_offset,
    has_invalid_block,
    load_block_indices,
    load_pairs,
    load_tile,
)
from pagedkv.backends.triton.attention.masks import apply_range_mask, apply_tree_mask
from pagedkv.backends.triton.attention.softmax import (
    LN_2,
    LOG2_E,
    create_softmax_state,
    modify_scores,
    update_online_softmax,
)
from pagedkv.backends.triton.formats.addressing import divide, get_token_offsets, is_in_range
from pagedkv.backends.triton.runtime.compat import interleave


@triton.jit
def run_mainloop(
    q, q_tail, k, v, k_block_stride, v_block_stride, block_table, table_stride, first_entry,
    block_count, block_size, begin, end, low, high, common_low, common_high, q_offset, query,
    tree_bits, scale, row_scale, softcap, slope, C: tl.constexpr,
):  # fmt: skip
    """Return the softmax state over keys `begin` to `end`, and whether a block index is invalid.

    `q` and `q_tail` are from `load_queries`. `k` and `v` point to the KV head, and `block_table` to
    the sequence's entries. Row i is at position `q_offset + query[i]` and attends to keys `low[i]`
    to `high[i]`, except those that `tree_bits[i]` masks out. Every row's range includes
    `common_low` to `common_high`. With `MODIFIES_SCORES`, `modify_scores` applies `row_scale`,
    `softcap` and `slope`; otherwise the scores are multiplied by `scale`.
    """
    row_max, row_sum, accumulator = create_softmax_state(low, C.V.WIDTH)
    if C.V_PAIRS:
        accumulator = tl.zeros([C.TILE_ROWS, C.V.WIDTH // 2], tl.float32)
        odd_accumulator = accumulator
    # When warps share a row, reducing it costs two barriers, so that is deferred to the end.
    probability_sums = tl.zeros([C.TILE_ROWS, C.TILE_KEYS], tl.float32)
    first_page, last_page = divide(begin, block_size), divide(end - 1, block_size)
    first_tile = divide(begin, C.TILE_KEYS)
    log2_scale = LOG2_E if C.MODIFIES_SCORES else scale * LOG2_E
    if C.SCHEDULE.SEQ.PAGED:
        next_block = load_block_indices(
            block_table, table_stride, first_tile, first_page, last_page, block_size, C
        )

    for tile in range(first_tile, divide(end - 1, C.TILE_KEYS) + 1):
        key = tile * C.TILE_KEYS + tl.arange(0, C.TILE_KEYS)
        key_valid = is_in_range(key - begin, end - begin)
        index, block_offset = get_page_and_offset(tile, block_size, C)
        if not C.SCHEDULE.SEQ.PAGED:
            block = first_entry + index
        elif C.PREFETCHES_BLOCKS:
            block = clamp_block(next_block, block_count)
            next_block = load_block_indices(
                block_table, table_stride, tile + 1, first_page, last_page, block_size, C
            )
        else:
            block = load_block_indices(
                block_table, table_stride, tile, first_page, last_page, block_size, C
            )
            block = clamp_block(block, block_count)

        k_rows = k + get_token_offsets(block[:, None], block_offset[:, None], k_block_stride, C.K)
        keys = load_tile(k_rows, block_offset, block_size, key_valid, 0, C.K_WIDTH, q.dtype, C.K)
        if C.V_IN_K:
            values = keys
        else:
            v_rows = v + get_token_offsets(
                block[:, None], block_offset[:, None], v_block_stride, C.V
            )
            if C.V_PAIRS:
                values, odd_values = load_pairs(v_rows, key_valid, C.V)
            else:
                values = load_tile(
                    v_rows, block_offset, block_size, key_valid, 0, C.V.WIDTH, q.dtype, C.V
                )
        scores = tl.dot(q, tl.trans(keys), allow_tf32=False)
        if C.K_TAIL > 0:
            tail = load_tile(
                k_rows, block_offset, block_size, key_valid, C.K_WIDTH, C.K_TAIL, q.dtype, C.K
            )
            scores += tl.dot(q_tail, tl.trans(tail), allow_tf32=False)

        if C.KEYS_OVERFLOW:
            scores += scores * 0.0  # a key that overflows float16 must give NaN, not P = 0
        if C.MODIFIES_SCORES:
            scores = modify_scores(scores, row_scale, softcap, slope, q_offset + query, key, C)
        if C.SCHEDULE.SEQ.TREE:
            if not C.LOOP_BRANCHES:  # noqa: SIM114 (as below)
                scores = apply_tree_mask(scores, key - q_offset, tree_bits)
            elif tile * C.TILE_KEYS + C.TILE_KEYS > q_offset:
                scores = apply_tree_mask(scores, key - q_offset, tree_bits)
        if C.ALWAYS_MASK:  # noqa: SIM114 (a compile-time test, then a run-time one)
            scores = apply_range_mask(scores, key, low, high)
        elif (tile * C.TILE_KEYS < common_low) | (tile * C.TILE_KEYS + C.TILE_KEYS > common_high):
            scores = apply_range_mask(scores, key, low, high)

        row_max, rescale_factor, probabilities = update_online_softmax(
            row_max, scores, log2_scale, C.LOGIT_BIAS
        )
        if C.DECODE:
            probability_sums = probability_sums * rescale_factor[:, None] + probabilities
        else:
            row_sum = row_sum * rescale_factor + tl.sum(probabilities, 1)
        accumulator *= rescale_factor[:, None]
        accumulator += tl.dot(probabilities.to(q.dtype), values, allow_tf32=False)
        if C.V_PAIRS:
            odd_accumulator *= rescale_factor[:, None]
            odd_accumulator += tl.dot(probabilities.to(q.dtype), odd_values, allow_tf32=False)

    if C.V_PAIRS:
        accumulator = interleave(accumulator, odd_accumulator)
    if C.DECODE:
        row_sum = tl.sum(probability_sums, 1)
    invalid = begin < 0
    if C.SCHEDULE.SEQ.PAGED:
        invalid = has_invalid_block(
            block_table, table_stride, first_page, last_page, block_count, C
        )
    return row_max * LN_2, row_sum, accumulator, invalid
