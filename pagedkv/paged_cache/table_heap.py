"""The block tables of a cache's sequences, resident in one tensor on its device."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Iterable, Sequence

import torch
from torch import Tensor

from pagedkv.core import arguments
from pagedkv.paged_cache.block_pool import BlockPool, CachedSequence
from pagedkv.paged_cache.sizes import divide_rounding_up

CHUNK_ENTRIES = 16  # the unit of allocation
MIN_FREE_CHUNKS = 256  # so that a small heap is seldom compacted


def upload_arrays(arrays: Sequence[array], device: torch.device) -> Sequence[Tensor]:
    """Return int32 `arrays` as tensors on `device`, with one copy that does not block the host."""
    joined = array("i")
    for values in arrays:
        joined += values
    tensor = torch.frombuffer(joined, dtype=torch.int32)
    if device.type == "cuda":
        tensor = arguments.upload_tensor("the step", tensor, device)
    return tensor.to(device).split_with_sizes([len(values) for values in arrays])


class EntryUpdates:
    """Table entries to scatter into a flat tensor."""

    def __init__(self) -> None:
        self.indices = array("i")
        self.blocks = array("i")

    def add_row(self, row_offset: int, blocks: array, start: int) -> None:
        """Add `blocks[start:]`, for a row that begins at index `row_offset`."""
        self.indices.extend(range(row_offset + start, row_offset + len(blocks)))
        self.blocks += blocks[start:]


@dataclass(eq=False)
class _Extent:
    """Consecutive chunks that hold one table. Forks share it until their tables change."""

    start: int
    capacity: int
    filled_chunks: int
    fill_time: int = 0
    owner_count: int = 1


class TableHeap:
    """A bump allocator of extents, which is compacted when it is full or mostly unused.

    A sequence gets its extent in its first step. An extent has at most twice the chunks that its
    table needs, and after a step the heap has at most four times the chunks of its extents, plus
    twice `MIN_FREE_CHUNKS`.
    """

    def __init__(self, pool: BlockPool, device: torch.device) -> None:
        self._pool = pool
        self._device = device
        self.clear()

    def clear(self) -> None:
        """Forget all tables. Each is uploaded again in its sequence's next step."""
        self.entries = torch.empty(0, dtype=torch.int32, device=self._device)
        self._extents: dict[CachedSequence, _Extent] = {}
        self._live_chunks = 0
        self._end = 0

    def share_table(self, parent: CachedSequence, child: CachedSequence) -> None:
        extent = self._extents.get(parent)
        if extent is not None:
            extent.owner_count += 1
            self._extents[child] = extent

    def trim_table(self, sequence: CachedSequence) -> None:
        """Release the extent of a sequence that has left the pool or uses less than half of it."""
        extent = self._extents.get(sequence)
        if extent is None:
            return
        if sequence.pool is self._pool and extent.capacity <= 2 * _count_chunks(sequence.blocks):
            return
        self._release(self._extents.pop(sequence))
        if not self._extents:
            self.clear()

    def prepare_rows(
        self, sequences: list[CachedSequence], width: int
    ) -> tuple[array, EntryUpdates]:
        """Return each sequence's row in `view_rows(width)`, and the entries that those lack."""
        changes = []
        new_extents = []
        for sequence in sequences:
            extent = self._extents.get(sequence)
            start = 0 if extent is None else sequence.count_unchanged_blocks(extent.fill_time)
            if start == len(sequence.blocks):
                continue
            chunk_count = _count_chunks(sequence.blocks)
            if extent is None or extent.owner_count > 1 or extent.capacity < chunk_count:
                extent = self._replace_extent(sequence, start)
                new_extents.append(extent)
            changes.append((extent, sequence.blocks, start))
        self._allocate(new_extents, divide_rounding_up(width, CHUNK_ENTRIES))

        updates = EntryUpdates()
        for extent, blocks, start in changes:
            updates.add_row(extent.start * CHUNK_ENTRIES, blocks, start)
            extent.filled_chunks = _count_chunks(blocks)
            extent.fill_time = self._pool.time
        extents = map(self._extents.get, sequences)
        return array("i", [0 if extent is None else extent.start for extent in extents]), updates

    def view_rows(self, width: int) -> Tensor:
        """Return overlapping rows of `width` entries, of which row `i` begins at chunk `i`."""
        return self.entries.unfold(0, width, CHUNK_ENTRIES)

    def _replace_extent(self, sequence: CachedSequence, valid_count: int) -> _Extent:
        """Return a new extent for `_allocate`, whose `start` is still that of the old one."""
        chunk_count = _count_chunks(sequence.blocks)
        capacity = chunk_count + chunk_count // 4
        extent = _Extent(0, capacity, divide_rounding_up(valid_count, CHUNK_ENTRIES))
        previous = self._extents.get(sequence)
        if previous is not None:
            extent.start = previous.start
            self._release(previous)
        self._extents[sequence] = extent
        self._live_chunks += capacity
        return extent

    def _release(self, extent: _Extent) -> None:
        extent.owner_count -= 1
        if not extent.owner_count:
            self._live_chunks -= extent.capacity

    def _allocate(self, new_extents: list[_Extent], row_chunks: int) -> None:
        """Give `new_extents` their chunks, and keep `row_chunks` after the last for `view_rows`."""
        source = self.entries
        heap_chunks = source.shape[0] // CHUNK_ENTRIES
        required_chunks = self._end + sum(extent.capacity for extent in new_extents) + row_chunks
        if required_chunks <= heap_chunks <= 4 * self._live_chunks + 2 * MIN_FREE_CHUNKS:
            self._move_extents(new_extents, source)
            return
        heap_chunks = self._live_chunks * 3 // 2 + row_chunks + MIN_FREE_CHUNKS
        self.entries = source.new_zeros(heap_chunks * CHUNK_ENTRIES)
        self._end = 0
        self._move_extents(dict.fromkeys(self._extents.values()), source)

    def _move_extents(self, extents: Iterable[_Extent], source: Tensor) -> None:
        """Move `extents` from `source` to the end of the heap, with a fixed number of launches."""
        # Chunk `i` of all those that move is at index `i + shift`, with the shifts of its extent.
        source_shifts = array("i")
        target_shifts = array("i")
        chunk_counts = array("i")
        moved_chunks = 0
        for extent in extents:
            source_shifts.append(extent.start - moved_chunks)
            target_shifts.append(self._end - moved_chunks)
            chunk_counts.append(extent.filled_chunks)
            moved_chunks += extent.filled_chunks
            extent.start = self._end
            self._end += extent.capacity
        if not moved_chunks:
            return
        shifts, counts = upload_arrays([source_shifts + target_shifts, chunk_counts], self._device)
        # Without `output_size`, torch would read the counts back from the GPU.
        shifts = shifts.view(2, -1).repeat_interleave(counts, dim=1, output_size=moved_chunks)
        source_chunks, target_chunks = shifts + torch.arange(moved_chunks, device=self._device)
        moved = source.view(-1, CHUNK_ENTRIES).index_select(0, source_chunks)
        self.entries.view(-1, CHUNK_ENTRIES).index_copy_(0, target_chunks, moved)


def _count_chunks(blocks: array) -> int:
    return divide_rounding_up(len(blocks), CHUNK_ENTRIES)
