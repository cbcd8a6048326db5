"""The tables of steps on a GPU: gathered from resident tables, after an upload of the changes."""

from __future__ import annotations

import weakref
from array import array

import torch

from pagedkv.paged_cache.block_pool import BlockPool, CachedSequence
from pagedkv.paged_cache.sizes import round_up_to_power_of_two
from pagedkv.paged_cache.step import Step
from pagedkv.paged_cache.streams import StreamOrder
from pagedkv.paged_cache.table_heap import EntryUpdates, TableHeap, upload_arrays
from pagedkv.paged_cache.tables import TableContents

# A row of an `out` step that lacks more entries than this is gathered again.
MAX_ROW_UPDATES = 16


class DeviceTables:
    """`BlockTables` that uses only torch ops, none of which waits for the device."""

    def __init__(self, pool: BlockPool, device: torch.device, streams: StreamOrder) -> None:
        self._pool = pool
        self._device = device
        self._streams = streams
        self._heap = TableHeap(pool, device)
        self._contents: weakref.WeakKeyDictionary[Step, TableContents] = weakref.WeakKeyDictionary()

    def __contains__(self, step: Step) -> bool:
        return step in self._contents

    def create_step(
        self, token_count: int, row_count: int, width: int, sequences: list[CachedSequence]
    ) -> Step:
        # The gather for a batch writes every entry.
        allocate = torch.empty if sequences else torch.zeros
        table = allocate((row_count, width), dtype=torch.int32, device=self._device)
        step = Step(token_count, table)
        self._contents[step] = TableContents()
        return step

    def fill_step(self, step: Step, sequences: list[CachedSequence], vectors: array) -> None:
        self._streams.record_use([self._heap.entries, step._block_table, step._vectors])
        try:
            self._write_tensors(step, sequences, vectors)
        except BaseException:
            # Both may hold blocks that the sequences will not get.
            self._heap.clear()
            self._contents[step] = TableContents()
            raise
        version = step._block_table._version
        self._contents[step] = TableContents(sequences, self._pool.time, version)

    def record_fork(self, parent: CachedSequence, child: CachedSequence) -> None:
        self._heap.share_table(parent, child)

    def record_shrink(self, sequence: CachedSequence) -> None:
        self._heap.trim_table(sequence)

    def _write_tensors(self, step: Step, sequences: list[CachedSequence], vectors: array) -> None:
        table = step._block_table
        max_block_count = max([len(sequence.blocks) for sequence in sequences], default=0)
        width = min(round_up_to_power_of_two(max_block_count), table.shape[1])
        heap_rows, heap_updates = self._heap.prepare_rows(sequences, width)
        stale_rows, table_updates = self._compare_rows(step, sequences)
        if stale_rows is not None:
            heap_rows = array("i", [heap_rows[row] for row in stale_rows])

        arrays = [vectors, heap_rows, stale_rows or array("i")]
        for updates in (heap_updates, table_updates):
            arrays += [updates.indices, updates.blocks]
        new_vectors, source_rows, target_rows, *scatters = upload_arrays(arrays, self._device)
        if heap_updates.indices:
            self._heap.entries.index_put_((scatters[0],), scatters[1])
        if stale_rows is None:
            target = table[: len(sequences), :width]
            torch.index_select(self._heap.view_rows(width), 0, source_rows, out=target)
        elif stale_rows:
            gathered = self._heap.view_rows(width).index_select(0, source_rows)
            table[:, :width].index_put_((target_rows,), gathered)
        if table_updates.indices:
            table.view(-1).index_put_((scatters[2],), scatters[3])
        step._vectors.copy_(new_vectors)

    def _compare_rows(
        self, step: Step, sequences: list[CachedSequence]
    ) -> tuple[array | None, EntryUpdates]:
        """Return the step's rows to gather, or None for all, and the updates of the others."""
        contents = self._contents[step]
        width = step._block_table.shape[1]
        updates = EntryUpdates()
        previous_sequences = contents.sequences
        if step._block_table._version != contents.version:
            previous_sequences = []
        stale_rows = array("i", range(len(previous_sequences), len(sequences)))
        for row, (sequence, previous) in enumerate(zip(sequences, previous_sequences)):
            blocks = sequence.blocks
            if sequence is not previous or self._has_many_changes(blocks, contents.fill_time):
                stale_rows.append(row)
                continue
            start = sequence.count_unchanged_blocks(contents.fill_time)
            if start < len(blocks):
                updates.add_row(row * width, blocks, start)
        # A gather of some rows needs a second copy to scatter them.
        if 2 * len(stale_rows) > len(sequences):
            return None, EntryUpdates()
        return stale_rows, updates

    def _has_many_changes(self, blocks: array, time: int) -> bool:
        index = len(blocks) - MAX_ROW_UPDATES - 1
        return index >= 0 and self._pool.allocation_times[blocks[index]] > time
