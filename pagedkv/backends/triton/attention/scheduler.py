# mypy: allow-untyped-defs
"""The split-KV scheduler, which runs on the device. Its vectors have one element per sequence.

A sequence's rows are divided into output tiles of `TILE_ROWS`. An output tile with more than the
mean number of keys per program is split along its keys. A work tile is one split of one output
tile, and runs as one program for each KV head. Work tiles of split sequences come first: they are
the longest, and as there are at most `tile_budget` of them, a work index is also an index into the
workspace.

An output tile is computed as partial results, which are then combined. Usually each split has one.
A batch-invariant call always computes the partial results that the sequence would have in a batch
of one, and the splits only distribute those over programs.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.masks import get_visible_range
from pagedkv.backends.triton.attention.sequences import MAX_KEYS, read_sequence, search_sorted
from pagedkv.backends.triton.attention.softmax import INFINITY
from pagedkv.backends.triton.formats.addressing import divide


@triton.jit
def count_tiles_and_keys(
    query_count, length, q_offset, kv_start, window_left, window_right, min_rows, max_rows,
    C: tl.constexpr,
):  # fmt: skip
    """Return a sequence's output tiles in this launch, and the maximum keys that one reads."""
    row_count = query_count * C.GROUP_SIZE
    tile_count = tl.where(
        (row_count >= min_rows) & (row_count <= max_rows),
        divide(row_count + C.TILE_ROWS - 1, C.TILE_ROWS),
        0,
    )
    low, _ = get_visible_range(q_offset, kv_start, length, window_left, window_right)
    _, high = get_visible_range(
        q_offset + query_count - 1, kv_start, length, window_left, window_right
    )
    window = tl.minimum(window_left, MAX_KEYS) + tl.minimum(window_right, MAX_KEYS) + C.TILE_ROWS
    return tile_count, tl.minimum(tl.maximum(high, low) - low, window)


@triton.jit
def scan_sequences(
    seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
    entry_count, block_size, window_left, window_right, min_rows, max_rows, C: tl.constexpr,
):  # fmt: skip
    """Return the output tiles, keys per tile and cost of each sequence in the vector `seq`.

    The cost is infinite if `cu_seqlens_q` is invalid.
    """
    _, query_count, _, length, q_offset, kv_start, invalid_offsets = read_sequence(
        seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
        entry_count, block_size, C.SEQ,
    )  # fmt: skip
    tile_count, key_count = count_tiles_and_keys(
        query_count, length, q_offset, kv_start, window_left, window_right, min_rows, max_rows, C
    )
    return (
        tile_count,
        key_count,
        tl.where(invalid_offsets, INFINITY, tile_count.to(tl.float32) * key_count.to(tl.float32)),
    )


@triton.jit
def _compute_split_rate(cost, tile_budget, C: tl.constexpr):
    """Return the splits per key for a batch of `cost`; 0 only if that is infinite.

    With n programs per SM, launching and combining them takes time in proportion to n, and the last
    one ends after a time in proportion to cost / n. So the best n grows as the square root of the
    cost. The 0.5 absorbs rounding errors.
    """
    work_count = divide(tile_budget, C.PROGRAMS_PER_SM)
    for n in tl.static_range(2, C.PROGRAMS_PER_SM + 1):
        worthwhile = cost >= tile_budget.to(tl.float32) * (C.RAMP * n * n / C.PROGRAMS_PER_SM)
        work_count = tl.where(worthwhile, divide(tile_budget * n, C.PROGRAMS_PER_SM), work_count)
    return tl.minimum((work_count + 0.5) / cost, 1.0001 / C.MIN_SPLIT_KEYS)


@triton.jit
def _apply_split_rate(key_count, split_rate, C: tl.constexpr):
    return tl.minimum(
        tl.maximum((key_count.to(tl.float32) * split_rate).to(tl.int32), 1), C.MAX_SPLITS
    )


@triton.jit
def count_splits(tile_count, key_count, split_rate, tile_budget, C: tl.constexpr):
    """Return the splits and partial results of each of `tile_count` tiles of `key_count` keys."""
    split_count = _apply_split_rate(key_count, split_rate, C)
    partial_count = split_count
    if C.INVARIANT:
        standalone_rate = _compute_split_rate(
            tile_count.to(tl.float32) * key_count.to(tl.float32), tile_budget, C
        )
        partial_count = _apply_split_rate(key_count, standalone_rate, C)
        # An unsplit program combines its partial results in registers, so it needs no workspace.
        split_count = tl.where(
            split_count * C.PARTIALS_PER_SPLIT < partial_count,
            1,
            tl.minimum(split_count, partial_count),
        )
    return split_count, partial_count


@triton.jit
def _count_work_tiles(tile_count, key_count, split_rate, tile_budget, C: tl.constexpr):
    """Return the work tiles of split sequences, and those of unsplit ones."""
    split_count, _ = count_splits(tile_count, key_count, split_rate, tile_budget, C)
    return tl.where(split_count > 1, tile_count * split_count, 0), tl.where(
        split_count > 1, 0, tile_count
    )


@triton.jit
def find_sequence(work_index, tile_count, key_count, cost, tile_budget, C: tl.constexpr):
    """Return the sequence of `work_index`, its first work index and the split rate.

    `tile_count`, `key_count` and `cost` are from `scan_sequences`. Past the last work tile, the
    sequence is `seq_count` or more, and in a ragged batch the index is the number of work tiles.
    """
    split_rate = _compute_split_rate(tl.sum(cost, 0), tile_budget, C)
    split_tiles, unsplit_tiles = _count_work_tiles(
        tile_count, key_count, split_rate, tile_budget, C
    )
    split_work_count = tl.sum(split_tiles, 0)
    must_search = split_work_count >= 0
    if not C.SEQ.RAGGED and C.GROUP_SIZE <= C.TILE_ROWS:
        must_search = split_work_count > 0  # otherwise each sequence is one work tile
    seq, first_work_index = work_index, work_index
    if must_search:
        skipped = tl.where(work_index < split_work_count, 0, split_work_count)
        work_count = tl.where(work_index < split_work_count, split_tiles, unsplit_tiles)
        precedes = skipped + tl.cumsum(work_count, 0) <= work_index
        seq = tl.sum(precedes.to(tl.int32), 0)
        first_work_index = skipped + tl.sum(tl.where(precedes, work_count, 0), 0)
    return seq, first_work_index, split_rate


@triton.jit
def look_up_sequence(work_index, schedule, seq_count):
    """Return the same as `find_sequence`, from the `schedule` that `schedule_kernel` wrote."""
    split_work_count = tl.load(schedule + seq_count)
    skipped = tl.where(work_index < split_work_count, 0, split_work_count)
    begins = schedule + tl.where(work_index < split_work_count, 0, seq_count + 1)
    seq = search_sorted(begins, 1, seq_count + 1, work_index - skipped)
    split_rate = tl.load(schedule + 2 * seq_count + 2).to(tl.float32, bitcast=True)
    return seq, skipped + tl.load(begins + seq), split_rate


@triton.jit
def locate_work_tile(
    local_index, split_rate, query_count, length, q_offset, kv_start, window_left, window_right,
    min_rows, max_rows, tile_budget, C: tl.constexpr,
):  # fmt: skip
    """Describe a sequence's work tile number `local_index`.

    Return its first row, row count, split index, split count and count of partial results.
    """
    tile_count, key_count = count_tiles_and_keys(
        query_count, length, q_offset, kv_start, window_left, window_right, min_rows, max_rows, C
    )
    split_count, partial_count = count_splits(tile_count, key_count, split_rate, tile_budget, C)
    split_index, tile_row, tile_row_count = (
        local_index,
        local_index * 0,
        local_index * 0 + C.GROUP_SIZE,
    )
    if C.SEQ.RAGGED or C.GROUP_SIZE > C.TILE_ROWS:
        # Under a causal mask the last tile is the longest, so it goes first.
        later_tiles = divide(split_index, split_count)
        split_index -= later_tiles * split_count
        tile_row = (tile_count - 1 - later_tiles) * C.TILE_ROWS
        tile_row_count = tl.minimum(query_count * C.GROUP_SIZE - tile_row, C.TILE_ROWS)
    return tile_row, tile_row_count, split_index, split_count, partial_count


@triton.jit
def schedule_kernel(
    schedule, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
    entry_count, block_size, window_left, window_right, min_rows, max_rows, tile_budget,
    C: tl.constexpr,
):  # fmt: skip
    """Write the `schedule` of a batch that is too large for every program to scan.

    It holds two exclusive prefix sums of `seq_count + 1` entries, over the work tiles of split and
    of unsplit sequences, and then the split rate. The grid is one program.
    """
    lane = tl.arange(0, C.SEQ.MAX_SCAN_SEQS)
    total_cost = 0.0
    for first in range(0, seq_count, C.SEQ.MAX_SCAN_SEQS):
        _, _, cost = scan_sequences(
            first + lane, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
            token_count, entry_count, block_size, window_left, window_right, min_rows, max_rows, C,
        )  # fmt: skip
        total_cost += tl.sum(cost, 0)
    split_rate = _compute_split_rate(total_cost, tile_budget, C)
    tl.store(schedule + 2 * seq_count + 2, split_rate.to(tl.int32, bitcast=True))
    split_work_count, unsplit_work_count = seq_count * 0, seq_count * 0
    for first in range(0, seq_count + 1, C.SEQ.MAX_SCAN_SEQS):
        seq = first + lane
        tile_count, key_count, unused = scan_sequences(
            seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
            token_count, entry_count, block_size, window_left, window_right, min_rows, max_rows, C,
        )  # fmt: skip
        split_tiles, unsplit_tiles = _count_work_tiles(
            tile_count, key_count, split_rate, tile_budget, C
        )
        tl.store(
            schedule + seq,
            split_work_count + tl.cumsum(split_tiles, 0) - split_tiles,
            mask=seq <= seq_count,
        )
        tl.store(
            schedule + seq_count + 1 + seq,
            unsplit_work_count + tl.cumsum(unsplit_tiles, 0) - unsplit_tiles,
            mask=seq <= seq_count,
        )
        split_work_count += tl.sum(split_tiles, 0)
        unsplit_work_count += tl.sum(unsplit_tiles, 0)
