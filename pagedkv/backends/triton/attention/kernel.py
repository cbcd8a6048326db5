# mypy: allow-untyped-defs
"""The attention kernel: softmax(scale * Q K^T) V over a paged KV cache, with split-KV, on sm80+.

A program (CTA) computes one work tile for one KV head. Its Q tile is `TILE_ROWS` rows, each a
(token, query head of the GQA group) pair, so a KV tile of `TILE_KEYS` keys is loaded once for the
whole group. The accumulator is float32 `[TILE_ROWS, V.WIDTH]`. Decode and prefill are this kernel
with different tile shapes. The phases are:

1. Prologue: the PDL wait, and the scheduler, which assigns the work tile.
2. Mainloop: online softmax over the KV tiles of the split.
3. Epilogue: store the output, or a partial result if the keys are split.
4. Combine: the last split to arrive reduces the partial results.

The package's docstring describes the parameters.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.epilogue import fill_padding, store_rows
from pagedkv.backends.triton.attention.load_q import load_queries
from pagedkv.backends.triton.attention.mainloop import run_mainloop
from pagedkv.backends.triton.attention.masks import get_tile_key_range, get_visible_range
from pagedkv.backends.triton.attention.prologue import do_warps_disagree, get_work_tile
from pagedkv.backends.triton.attention.scheduler import locate_work_tile
from pagedkv.backends.triton.attention.sequences import (
    any_differs_from_plan,
    differs_from_plan,
    read_sequence,
)
from pagedkv.backends.triton.attention.softmax import (
    INFINITY,
    create_softmax_state,
    finalise_softmax,
    merge_partial,
)
from pagedkv.backends.triton.attention.split_kv import (
    block_layout_propagation,
    combine_in_order,
    combine_in_parallel,
    get_partial_key_range,
    get_partial_range,
    locate_partial,
    store_partial,
)
from pagedkv.backends.triton.formats.addressing import (
    divide,
    get_row_pointers,
    multiply_stride,
    set_nan_if,
)
from pagedkv.backends.triton.formats.fp8 import are_scales_invalid, read_scale
from pagedkv.backends.triton.runtime.compat import gdc_launch_dependents
from pagedkv.backends.triton.runtime.counters import get_bank, release_counters


@triton.jit
def _get_token_and_head(row, kv_head, C: tl.constexpr):
    token = divide(row, C.GROUP_SIZE)
    return token, (kv_head - token) * C.GROUP_SIZE + row


@triton.jit
def attention_kernel(
    q, k, v, block_table, seq_lens, cu_seqlens_q, table_offsets, q_offsets, kv_starts, alibi_slopes,
    sinks, tree_mask, k_scale, v_scale, k_new, v_new, plan, out, lse, partials, schedule, counters,
    error_flag, seq_count, token_count, entry_count, block_size, window_left, window_right,
    min_rows, max_rows, tile_budget, block_count, table_seq_stride, table_stride, slope_seq_stride,
    tree_stride, q_token_stride, q_head_stride, out_token_stride, out_head_stride, k_block_stride,
    k_head_stride, k_scale_value, v_block_stride, v_head_stride, v_scale_value, scale, softcap,
    op_code, C: tl.constexpr,
):  # fmt: skip
    """The leading parameters are the fields of `AttentionTensors`, by name and in order."""
    has_plan = plan.to(tl.int64) != 0
    # Adjacent programs read adjacent heads of the same blocks.
    program = tl.program_id(0)
    work_index = divide(program, C.HEAD_COUNT)
    kv_head = program - work_index * C.HEAD_COUNT
    if C.BLOCK_SIZE > 0:
        block_size = block_size * 0 + C.BLOCK_SIZE
    if C.UNIT_TABLE_STRIDE:
        table_stride = table_stride * 0 + 1

    # Prologue.
    seq, first_work_index, split_rate = get_work_tile(
        work_index, schedule, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts,
        seq_count, token_count, entry_count, block_size, window_left, window_right, min_rows,
        max_rows, tile_budget, C,
    )  # fmt: skip
    first_row, query_count, first_entry, length, q_offset, kv_start, _ = read_sequence(
        seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
        entry_count, block_size, C.SCHEDULE.SEQ,
    )  # fmt: skip
    if do_warps_disagree(
        seq, first_work_index, split_rate, first_row, query_count, first_entry, length, q_offset,
        kv_start, C,
    ):  # fmt: skip
        release_counters(counters)
        return
    if (seq >= seq_count) | (split_rate == 0):
        if C.SCHEDULE.SEQ.RAGGED and C.DECODE:
            active_count = tl.where(split_rate == 0, 0, first_work_index * C.HEAD_COUNT)
            has_error = fill_padding(
                out, lse, out_token_stride, out_head_stride, sinks, cu_seqlens_q, seq_count,
                token_count, split_rate == 0, program - active_count,
                tl.num_programs(0) - active_count, C,
            )  # fmt: skip
            # A sequence that had queries in the plan and now has none has no program to detect it.
            if (program == active_count) & has_plan:
                has_error |= any_differs_from_plan(
                    plan, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
                    token_count, entry_count, block_size, C.SCHEDULE.SEQ,
                )  # fmt: skip
            if (program == active_count) & has_error:
                tl.store(error_flag, op_code)
        release_counters(counters)
        return

    # This work tile's rows and key range.
    is_stale = differs_from_plan(plan, seq, has_plan, query_count, length, q_offset, kv_start)
    invalid_sequence = (length < 0) | is_stale
    tile_row, tile_row_count, split_index, split_count, partial_count = locate_work_tile(
        work_index - first_work_index, split_rate, query_count, length, q_offset, kv_start,
        window_left, window_right, min_rows, max_rows, tile_budget, C.SCHEDULE,
    )  # fmt: skip
    # The work index came from an earlier read of metadata that another stream may have changed.
    end_slot = work_index - split_index + split_count
    exceeds_workspace = (end_slot > tile_budget) | (end_slot * C.HEAD_COUNT > tl.num_programs(0))
    if (split_index >= split_count) | (tile_row < 0) | ((split_count > 1) & exceeds_workspace):
        release_counters(counters)
        return
    if C.SCHEDULE.SEQ.TREE:  # `window_right` covers the whole tree
        length = tl.minimum(length, q_offset + query_count)
    first_key, last_key, common_low, common_high = get_tile_key_range(
        tile_row, tile_row_count, q_offset, kv_start, length, window_left, window_right, C
    )
    # Only short programs trigger the dependent launch: next to long ones, the dependent kernel's
    # programs would all be placed on the few idle SMs.
    if C.PDL_TRIGGER_KEYS > 0:  # noqa: SIM102 (a compile-time test, then a run-time one)
        if last_key - first_key <= split_count * C.PDL_TRIGGER_KEYS:
            gdc_launch_dependents()
    row = tl.arange(0, C.TILE_ROWS)
    valid = row < tile_row_count
    token, head = _get_token_and_head(tile_row + row, kv_head, C)
    first_slot = (work_index - split_index) * C.SCHEDULE.PARTIALS_PER_SPLIT * C.HEAD_COUNT + kv_head
    tile_partials, _ = locate_partial(partials, first_slot, C)

    # Mainloop and epilogue, once per partial result. Only a batch-invariant call has several.
    first_partial, local_partial_count = get_partial_range(
        split_index, split_count, partial_count, C
    )
    local_row_max, local_row_sum, local_accumulator = create_softmax_state(row, C.V.WIDTH)
    for step in range(0, local_partial_count):
        partial_index = first_partial + step
        begin, end = get_partial_key_range(first_key, last_key, partial_index, partial_count, C)
        invalid = invalid_sequence | ((begin < end) & (block_count == 0))
        row_max, row_sum, accumulator = create_softmax_state(row, C.V.WIDTH)
        if (begin < end) & (block_count > 0):
            q_rows = get_row_pointers(
                q, first_row + token, head, q_token_stride, q_head_stride, C.Q_ALIGNMENT
            )
            q_main, q_tail, row_scale = load_queries(q_rows, valid, C)
            row_scale *= scale * read_scale(k_scale, k_scale_value, kv_head, C.K)
            slope, tree_bits = row_scale, token
            if C.ALIBI:
                seq_slopes = alibi_slopes + seq.to(tl.int64) * slope_seq_stride
                slope = tl.load(seq_slopes + head * C.SLOPES_STRIDE)
            if C.SCHEDULE.SEQ.TREE:
                tree_bits = tl.load(
                    tree_mask + (first_row + token).to(tl.int64) * tree_stride, valid, 0
                )
            entry = seq.to(tl.int64) * table_seq_stride + first_entry.to(tl.int64) * table_stride
            low, high = get_visible_range(
                q_offset + token, kv_start, length, window_left, window_right
            )
            row_max, row_sum, accumulator, invalid_block = run_mainloop(
                q_main, q_tail, k + multiply_stride(kv_head, k_head_stride, C.K.ALIGNMENT),
                v + multiply_stride(kv_head, v_head_stride, C.V.ALIGNMENT), k_block_stride,
                v_block_stride, block_table + entry, table_stride, first_entry, block_count,
                block_size, begin, end, low, high, common_low, common_high, q_offset, token,
                tree_bits, scale, row_scale, softcap, slope, C,
            )  # fmt: skip
            invalid |= invalid_block

        if C.V.FP8:
            accumulator *= read_scale(v_scale, v_scale_value, kv_head, C.V)
        if C.K.SCALE_TENSOR or C.V.SCALE_TENSOR:
            invalid |= are_scales_invalid(
                read_scale(k_scale, k_scale_value, kv_head, C.K),
                read_scale(v_scale, v_scale_value, kv_head, C.V),
                (k_new.to(tl.int64) != 0) & (v_new.to(tl.int64) == 0),
            )
        if C.SINKS:
            sink = tl.where(partial_index == 0, tl.load(sinks + head * C.SINKS_STRIDE), -INFINITY)
            row_max, row_sum, accumulator = merge_partial(
                row_max, row_sum, accumulator, tl.zeros_like(accumulator), sink
            )
        if invalid:
            tl.store(error_flag, op_code)
        rows, row_lse = finalise_softmax(row_max, set_nan_if(invalid, row_sum), accumulator)
        if split_count > 1:
            partial_rows, partial_lse = block_layout_propagation(rows, row_lse, partial_count, C)
            slot = partial_index * C.HEAD_COUNT
            store_partial(tile_partials, slot, row, valid, partial_rows, partial_lse, C)
        if C.SCHEDULE.INVARIANT:  # with exactly the arithmetic of `combine_in_order`
            must_merge = (split_count == 1) & (partial_count > 1) if C.LOOP_BRANCHES else True
            if must_merge:
                local_row_max, local_row_sum, local_accumulator = merge_partial(
                    local_row_max, local_row_sum, local_accumulator, rows, row_lse
                )
                rows, row_lse = finalise_softmax(local_row_max, local_row_sum, local_accumulator)
        # Placing this after the loop hangs Triton 2.1.
        if (split_count == 1) & (step == local_partial_count - 1):
            rows, row_lse = block_layout_propagation(rows, row_lse, partial_count, C)
            store_rows(
                out, lse, out_token_stride, out_head_stride, first_row + token, head, valid, rows,
                row_lse, C,
            )  # fmt: skip
    if split_count == 1:
        release_counters(counters)
        return

    # The last split to arrive combines. The barrier orders every thread's stores before the
    # release.
    counter = get_bank(counters, 0) + (program - split_index * C.HEAD_COUNT)
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == split_count - 1
    release_counters(counters)
    if is_last:
        for first_combined in range(0, tile_row_count, C.COMBINE_ROWS):
            combine_row = first_combined + tl.arange(0, C.COMBINE_ROWS)
            clamped_row = tl.minimum(combine_row, tile_row_count - 1)
            if C.SCHEDULE.INVARIANT:
                combined, combined_lse = combine_in_order(
                    tile_partials, partial_count, clamped_row, C
                )
            else:
                combined, combined_lse = combine_in_parallel(
                    tile_partials, partial_count, clamped_row, C
                )
            combine_token, combine_head = _get_token_and_head(tile_row + combine_row, kv_head, C)
            store_rows(
                out, lse, out_token_stride, out_head_stride, first_row + combine_token,
                combine_head, combine_row < tile_row_count, combined, combined_lse, C,
            )  # fmt: skip
