"""Read and validate metadata on the host.

The public ops use this for metadata that arrives on the host, and the reference for all of it.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.core.errors import MetadataError
from pagedkv.core.limits import MAX_LENGTH, MAX_TREE_QUERIES
from pagedkv.core.specs import AttentionSpec, AttentionTensors, CacheSpec


class Sequence(NamedTuple):
    batch_index: int
    rows: range  # of q
    length: int
    position: int  # of the first query
    kv_start: int
    entries: range  # of a 1-D table, of this sequence's row of a 2-D one, or of unpaged keys

    def get_visible_keys(self, spec: AttentionSpec, rows: range) -> range:
        """Return the keys that at least one of `rows` attends to."""
        if spec.tree_mask is not None:
            rows = self.rows
        first_position = self.position + rows.start - self.rows.start
        start, stop = self.kv_start, self.length
        if spec.window_left is not None:
            start = max(start, first_position - spec.window_left)
        if spec.window_right is not None:
            stop = min(stop, first_position + len(rows) + spec.window_right)
        return range(start, stop)

    def get_new_keys(self) -> range:
        """Return the positions that `k_new` is written to. Negative positions are skipped."""
        return range(max(self.length - len(self.rows), 0), self.length)

    def get_blocks(self, table: Tensor) -> Tensor:
        if table.dim() == 2:
            return table[self.batch_index]
        return table[self.entries.start : self.entries.stop]


def convert_to_plain_form(form: str, tensors: AttentionTensors) -> AttentionTensors:
    """Convert another `metadata_form` with torch ops. Invalid metadata stays invalid."""
    lengths, q_starts, k_starts = tensors.seq_lens, tensors.cu_seqlens_q, tensors.table_offsets
    if form == "earlier_lengths" and lengths is not None:
        queries = 1 if q_starts is None else q_starts.diff().to(lengths.device)
        lengths = torch.where(lengths < 0, lengths, lengths + queries)
    elif form == "key_offsets" and lengths is not None:
        minimum = torch.minimum(lengths[:-1], lengths[1:])
        lengths = torch.where(minimum < 0, minimum, lengths.diff())
    elif form == "open_offsets":
        q_starts = _append_last_offset(q_starts, tensors.q)
        k_starts = _append_last_offset(k_starts, tensors.k) if lengths is None else k_starts
    return AttentionTensors(*tensors[:4], lengths, q_starts, k_starts, *tensors[7:])


def read_sequences(spec: AttentionSpec, tensors: AttentionTensors) -> list[Sequence]:
    rows = _read_ranges(tensors.cu_seqlens_q) or [
        range(s, s + 1) for s in range(spec.sequence_count)
    ]
    entries = (
        _read_ranges(tensors.table_offsets) or [range(_get_table_size(spec))] * spec.sequence_count
    )
    lengths = _read_values(tensors.seq_lens) or [e.stop - e.start for e in entries]
    positions = _read_values(tensors.q_offsets) or [n - len(r) for n, r in zip(lengths, rows)]
    starts = _read_values(tensors.kv_starts) or [0] * spec.sequence_count
    positions = [min(max(position, -MAX_LENGTH), MAX_LENGTH) for position in positions]
    starts = [min(max(start, 0), MAX_LENGTH) for start in starts]
    return list(
        map(Sequence, range(spec.sequence_count), rows, lengths, positions, starts, entries)
    )


def find_query_offsets_error(spec: AttentionSpec, cu_seqlens_q: Tensor | None) -> str | None:
    token_count = spec.q.shape[0]
    previous = 0
    for index, offset in enumerate(_read_values(cu_seqlens_q)):
        if not previous <= offset <= token_count:
            return (
                f"cu_seqlens_q must be non-decreasing and within the {token_count} rows of q, so "
                f"entry {index} must be {previous} to {token_count}, got {offset}"
            )
        previous = offset
    return None


def find_sequence_error(
    spec: AttentionSpec, sequence: Sequence, table: Tensor | None
) -> str | None:
    """Without `table`, block indices are not checked."""
    index, rows, length, _, _, entries = sequence
    if not rows:
        return None
    if not 0 <= entries.start <= entries.stop <= _get_table_size(spec):
        name = "cu_seqlens_k" if spec.block_table is None else "table_offsets"
        return (
            f"{name} must be non-decreasing and within 0 to {_get_table_size(spec)}, got "
            f"{entries.start} then {entries.stop} for sequence {index}"
        )
    capacity = min(len(entries) * spec.k.block_size, MAX_LENGTH)
    if not 0 <= length <= capacity:
        return f"seq_lens[{index}] must be 0 to {capacity}, its table's capacity, got {length}"
    if spec.tree_mask is not None and len(rows) > MAX_TREE_QUERIES:
        return (
            f"a sequence must have at most {MAX_TREE_QUERIES} queries with a tree_mask, got "
            f"{len(rows)} for sequence {index}"
        )
    return _find_block_error(spec, sequence, table, sequence.get_visible_keys(spec, rows))


def find_append_error(spec: AttentionSpec, sequence: Sequence, table: Tensor | None) -> str | None:
    """For a sequence whose length and offsets are valid."""
    if spec.k_new is None:
        return None
    return _find_block_error(spec, sequence, table, sequence.get_new_keys())


def _find_block_error(
    spec: AttentionSpec, sequence: Sequence, table: Tensor | None, keys: range
) -> str | None:
    if table is None or not keys:
        return None
    block_size = spec.k.block_size
    first_entry, last_entry = keys[0] // block_size, keys[-1] // block_size
    needed = sequence.get_blocks(table)[first_entry : last_entry + 1].tolist()
    for block in (min(needed), max(needed)):
        if not 0 <= block < spec.k.blocks:
            return (
                f"block_table must name blocks 0 to {spec.k.blocks - 1}, got {block} for "
                f"sequence {sequence.batch_index}"
            )
    return None


def check_host_attention(op: str, spec: AttentionSpec, tensors: AttentionTensors) -> None:
    """Raise for any metadata error that can be found without reading GPU memory."""
    if not _are_on_host(tensors.cu_seqlens_q):
        return
    tensors = convert_to_plain_form(spec.metadata_form, tensors)
    raise_metadata_error(op, find_query_offsets_error(spec, tensors.cu_seqlens_q))
    if not _are_on_host(tensors.seq_lens, tensors.table_offsets):
        return
    table = tensors.block_table
    if not _are_on_host(table, tensors.q_offsets, tensors.kv_starts):
        table, tensors = None, tensors._replace(q_offsets=None, kv_starts=None)
    for sequence in read_sequences(spec, tensors):
        raise_metadata_error(
            op,
            find_sequence_error(spec, sequence, table) or find_append_error(spec, sequence, table),
        )


def find_slot_error(cache: CacheSpec, slots: Tensor) -> str | None:
    capacity = cache.blocks * cache.block_size
    largest = int(slots.max()) if len(slots) else -1
    if largest >= capacity:
        return f"slots must be below {capacity}, the size of the cache, got {largest}"
    return None


def find_pair_errors(
    pairs: Tensor, source_blocks: int, target_blocks: int, in_place: bool
) -> dict[int, str]:
    """Return the error message of each invalid pair, by its index."""
    sources, targets = pairs.t().tolist()
    written = set(targets)
    if not sources or (
        len(written) == len(targets)
        and _are_all_below(sources, source_blocks)
        and _are_all_below(targets, target_blocks)
        and (not in_place or written.isdisjoint(sources))
    ):
        return {}
    reads, writes = Counter(sources if in_place else ()), Counter(targets)
    errors = {}
    for index, (source, target) in enumerate(zip(sources, targets)):
        if not 0 <= source < source_blocks:
            error = f"its source must be 0 to {source_blocks - 1}"
        elif not 0 <= target < target_blocks:
            error = f"its target must be 0 to {target_blocks - 1}"
        elif writes[target] > 1:
            error = "its target is repeated"
        elif target in reads and reads[target] > (source == target):
            error = "its target is another pair's source"
        else:
            continue
        errors[index] = f"pairs[{index}] is ({source}, {target}), but {error}"
    return errors


def raise_metadata_error(op: str, error: str | None) -> None:
    if error is not None:
        raise MetadataError(f"{op}: {error}")


def _append_last_offset(starts: Tensor | None, rows: Tensor) -> Tensor | None:
    if starts is None:
        return None
    return torch.cat((starts, starts.new_full((1,), rows.shape[0])))


def _are_all_below(blocks: list[int], count: int) -> bool:
    return min(blocks) >= 0 and max(blocks) < count


def _get_table_size(spec: AttentionSpec) -> int:
    return spec.k.blocks if spec.block_table is None else spec.block_table.shape[-1]


def _are_on_host(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.device.type == "cpu" for tensor in tensors)


def _read_values(tensor: Tensor | None) -> list[int]:
    return [] if tensor is None else tensor.tolist()


def _read_ranges(offsets: Tensor | None) -> list[range]:
    values = _read_values(offsets)
    return list(map(range, values, values[1:]))
