# mypy: allow-untyped-defs
"""Read and validate sequence metadata, and record it in a plan.

The functions take one sequence or a vector of them. A plan is int32 `[seq_count, 4]`: each
sequence's `query_count`, `length`, `q_offset` and `kv_start`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.core.limits import MAX_LENGTH, MAX_TREE_QUERIES

MAX_KEYS = tl.constexpr(MAX_LENGTH)
MAX_TREE_SIZE = tl.constexpr(MAX_TREE_QUERIES)
PLAN_RECORD_SIZE = tl.constexpr(4)  # int32 words per sequence


@triton.jit
def _load(pointer, STRIDE: tl.constexpr, index, valid, C: tl.constexpr):
    pointer += index.to(tl.int64) * STRIDE
    return tl.load(pointer, mask=valid, other=0, cache_modifier=C.CACHE_MODIFIER)


@triton.jit
def _clamp_to_int32(value, minimum, maximum):
    return tl.minimum(tl.maximum(value, minimum), maximum).to(tl.int32)


@triton.jit
def _read(pointer, STRIDE: tl.constexpr, index, valid, minimum, maximum, C: tl.constexpr):
    return _clamp_to_int32(_load(pointer, STRIDE, index, valid, C), minimum, maximum)


@triton.jit
def _read_range(
    offsets, STRIDE: tl.constexpr, index, seq_count, valid, limit, OPEN: tl.constexpr,
    C: tl.constexpr,
):  # fmt: skip
    """Return the start and size of range `index` of `offsets`, and whether it is invalid."""
    begin = _read(offsets, STRIDE, index, valid, -1, limit + 1, C)
    if OPEN:
        end = _read(offsets, STRIDE, index + 1, index + 1 < seq_count, -1, limit + 1, C)
        end = tl.where(index + 1 == seq_count, limit, end)
    else:
        end = _read(offsets, STRIDE, index + 1, valid, -1, limit + 1, C)
    invalid = (begin < 0) | (end < begin) | (end > limit)
    return begin, tl.where(invalid, 0, end - begin), invalid


@triton.jit
def _read_length(seq_lens, seq, valid, query_count, C: tl.constexpr):
    """Return the length of `seq`: -1 if it is negative, and over `MAX_KEYS` if it is too long."""
    entry = _load(seq_lens, C.LENS_STRIDE, seq, valid, C)
    if C.KEY_OFFSETS:
        end = _load(seq_lens, C.LENS_STRIDE, seq + 1, valid, C)
        entry = tl.where((entry < 0) | (end < 0), -1, end - entry)
    length = _clamp_to_int32(entry, -1, MAX_KEYS + 1)
    if C.EARLIER_LENGTHS:
        length = tl.where(length < 0, -1, length + query_count)
    return length


@triton.jit
def read_sequence(
    seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
    entry_count, block_size, C: tl.constexpr,
):  # fmt: skip
    """Return the metadata of `seq`, an index or a vector. An index past the batch has no queries.

    A sequence with an invalid length, table range or tree gets the length -1, and so attends to no
    keys. The last result says whether its entries of `cu_seqlens_q` are invalid.
    """
    valid = seq < seq_count
    zero = seq * 0
    first_row, query_count, invalid_offsets = seq, valid.to(tl.int32), seq < 0
    if C.RAGGED:
        first_row, query_count, invalid_offsets = _read_range(
            cu_seqlens_q, C.CU_STRIDE, seq, seq_count, valid, token_count, C.OPEN_OFFSETS, C
        )
    first_entry, capacity, invalid = zero, zero + entry_count, seq < 0
    if C.FLAT_TABLE:
        first_entry, capacity, invalid = _read_range(
            table_offsets, C.OFFSETS_STRIDE, seq, seq_count, valid, entry_count, C.OPEN_KEYS, C
        )
    if C.TREE:
        invalid |= query_count > MAX_TREE_SIZE
    length = capacity
    if C.PAGED:
        length = _read_length(seq_lens, seq, valid, query_count, C)
    length = tl.where(
        invalid | (length > MAX_KEYS) | (length > capacity.to(tl.int64) * block_size), -1, length
    )
    q_offset = length - query_count
    if C.Q_OFFSETS:
        q_offset = _read(q_offsets, C.Q_OFFSETS_STRIDE, seq, valid, -MAX_KEYS, MAX_KEYS, C)
    kv_start = zero
    if C.KV_STARTS:
        kv_start = _read(kv_starts, C.KV_STARTS_STRIDE, seq, valid, 0, MAX_KEYS, C)
    return first_row, query_count, first_entry, length, q_offset, kv_start, invalid_offsets


@triton.jit
def search_sorted(sorted_values, STRIDE: tl.constexpr, count, value):
    """Return the index of the last of `count` `sorted_values` that is at most `value`, or 0.

    `STRIDE` is the stride of `sorted_values`.
    """
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(sorted_values + middle.to(tl.int64) * STRIDE) <= value
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def differs_from_plan(plan, seq, valid, query_count, length, q_offset, kv_start):
    """Return whether `seq` is `valid` and its metadata differs from its record in `plan`."""
    record = plan + seq * PLAN_RECORD_SIZE
    same = (tl.load(record, mask=valid) == query_count) & (
        tl.load(record + 1, mask=valid) == length
    )
    same &= (tl.load(record + 2, mask=valid) == q_offset) & (
        tl.load(record + 3, mask=valid) == kv_start
    )
    return valid & (same == 0)


@triton.jit
def any_differs_from_plan(
    plan, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
    entry_count, block_size, C: tl.constexpr,
):  # fmt: skip
    """Return whether the metadata of any sequence differs from its record in `plan`."""
    is_stale = tl.zeros([C.MAX_SCAN_SEQS], tl.int32)
    for first in range(0, seq_count, C.MAX_SCAN_SEQS):
        seq = first + tl.arange(0, C.MAX_SCAN_SEQS)
        _, query_count, _, length, q_offset, kv_start, _ = read_sequence(
            seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
            token_count, entry_count, block_size, C,
        )  # fmt: skip
        differs = differs_from_plan(
            plan, seq, seq < seq_count, query_count, length, q_offset, kv_start
        )
        is_stale |= differs.to(tl.int32)
    return tl.max(is_stale, 0) > 0


@triton.jit
def plan_kernel(
    plan, error_flag, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count,
    token_count, entry_count, block_size, op_code, C: tl.constexpr,
):  # fmt: skip
    """Write the records of `plan`, `MAX_SCAN_SEQS` sequences per program."""
    seq = tl.program_id(0) * C.MAX_SCAN_SEQS + tl.arange(0, C.MAX_SCAN_SEQS)
    _, query_count, _, length, q_offset, kv_start, invalid_offsets = read_sequence(
        seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
        entry_count, block_size, C,
    )  # fmt: skip
    record = plan + seq * PLAN_RECORD_SIZE
    tl.store(record, query_count, mask=seq < seq_count)
    tl.store(record + 1, length, mask=seq < seq_count)
    tl.store(record + 2, q_offset, mask=seq < seq_count)
    tl.store(record + 3, kv_start, mask=seq < seq_count)
    if tl.max((invalid_offsets | ((query_count > 0) & (length < 0))).to(tl.int32), 0) > 0:
        tl.store(error_flag, op_code)
