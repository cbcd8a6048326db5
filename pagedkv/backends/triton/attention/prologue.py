# mypy: allow-untyped-defs
"""The attention kernel's prologue: wait for the preceding kernel (PDL), and get a work tile.

Each program scans the whole batch as a vector of `SMALL_SCAN_SEQS` or `MAX_SCAN_SEQS` sequences.
For larger batches it reads the output of `schedule_kernel`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.scheduler import (
    find_sequence,
    look_up_sequence,
    scan_sequences,
)
from pagedkv.backends.triton.runtime.compat import gdc_wait


@triton.jit
def get_work_tile(
    work_index, schedule, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
    token_count, entry_count, block_size, window_left, window_right, min_rows, max_rows,
    tile_budget, C: tl.constexpr,
):  # fmt: skip
    """Run `find_sequence` for `work_index`, by the fastest path for this `seq_count`."""
    # A scan that fits one warp needs no barriers, whose latency matters in small batches.
    if seq_count <= C.SMALL_SCAN_SEQS:
        lane = tl.arange(0, C.SMALL_SCAN_SEQS)
        # The preceding kernel may still change the lengths, so this schedule is speculative and is
        # validated after the wait.
        if C.SPECULATES:
            early_tile_count, early_key_count, early_cost = scan_sequences(
                lane, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
                token_count, entry_count, block_size, window_left, window_right, min_rows, max_rows,
                C.SPECULATIVE_SCHEDULE,
            )  # fmt: skip
            seq, first_work_index, split_rate = find_sequence(
                work_index, early_tile_count, early_key_count, early_cost, tile_budget, C.SCHEDULE
            )
        if C.PDL:
            gdc_wait()
        tile_count, key_count, cost = scan_sequences(
            lane, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
            token_count, entry_count, block_size, window_left, window_right, min_rows, max_rows,
            C.SCHEDULE,
        )  # fmt: skip
        if C.SPECULATES:
            changed = (
                (tile_count != early_tile_count)
                | (key_count != early_key_count)
                | (cost != early_cost)
            )
            if tl.max(changed.to(tl.int32), 0) > 0:
                seq, first_work_index, split_rate = find_sequence(
                    work_index, tile_count, key_count, cost, tile_budget, C.SCHEDULE
                )
        else:
            seq, first_work_index, split_rate = find_sequence(
                work_index, tile_count, key_count, cost, tile_budget, C.SCHEDULE
            )
    else:
        if C.PDL:
            gdc_wait()
        if seq_count <= C.SCHEDULE.SEQ.MAX_SCAN_SEQS:
            large_tile_count, large_key_count, large_cost = scan_sequences(
                tl.arange(0, C.SCHEDULE.SEQ.MAX_SCAN_SEQS), cu_seqlens_q, seq_lens, table_offsets,
                q_offsets, kv_starts, seq_count, token_count, entry_count, block_size, window_left,
                window_right, min_rows, max_rows, C.SCHEDULE,
            )  # fmt: skip
            seq, first_work_index, split_rate = find_sequence(
                work_index, large_tile_count, large_key_count, large_cost, tile_budget, C.SCHEDULE
            )
        else:
            seq, first_work_index, split_rate = look_up_sequence(work_index, schedule, seq_count)
    return seq, first_work_index, split_rate


@triton.jit
def do_warps_disagree(
    seq, first_work_index, split_rate, first_row, query_count, first_entry, length, q_offset,
    kv_start, C: tl.constexpr,
):  # fmt: skip
    """Return whether the warps have read different metadata, which another stream is changing.

    They would then wait at different barriers. All warps get the same result.
    """
    digest = (seq * 8191 + first_work_index) * 8191 + split_rate.to(tl.int32, bitcast=True)
    digest = ((digest * 8191 + first_row) * 8191 + query_count) * 8191 + first_entry
    digest = ((digest * 8191 + length) * 8191 + q_offset) * 8189 + kv_start
    # 20 bits keep the sum exact. It has one element for each thread.
    digest = (digest ^ (digest >> 20)) & 0xFFFFF
    return tl.sum(digest + tl.zeros([C.THREAD_COUNT], tl.int32), 0) != digest * C.THREAD_COUNT
