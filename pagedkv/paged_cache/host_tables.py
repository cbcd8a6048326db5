"""The tables of steps on the CPU.

Here the copy of a whole table would be host time. So a new step takes over the table of a recent
step that nothing refers to any more, and only the entries that differ are written.
"""

from __future__ import annotations

import mmap
import operator
import weakref
from array import array
from collections import deque

import torch
from torch import Tensor

from pagedkv.paged_cache.block_pool import BlockPool, CachedSequence
from pagedkv.paged_cache.prefixes import find_prefix_length
from pagedkv.paged_cache.sizes import round_up_to_power_of_two
from pagedkv.paged_cache.step import Step
from pagedkv.paged_cache.tables import TableContents

RECENT_STEP_COUNT = 8


class _Table(TableContents):
    """Memory for a table, which outlives the tensors that are made of it."""

    def __init__(self, row_capacity: int, width: int) -> None:
        super().__init__()
        self.shape = (row_capacity, width)
        # The pages are zero, and take memory only once written: short rows stay small.
        memory = mmap.mmap(-1, 4 * row_capacity * width, flags=mmap.MAP_PRIVATE)
        self._entries = memoryview(memory).cast("i")
        self._entry_counts: list[int] = []
        self._lease: weakref.ref[memoryview] | None = None
        self._version_probe: Tensor | None = None

    def is_in_use(self) -> bool:
        return self._lease is not None and self._lease() is not None

    def create_tensor(self, row_count: int) -> Tensor:
        self._discard_if_modified()
        width = self.shape[1]
        # The tensor's storage owns `lease`, which therefore lives as long as any view or alias.
        lease = self._entries[: max(row_count, 1) * width]
        self._lease = weakref.ref(lease)
        tensor = torch.frombuffer(lease, dtype=torch.int32)
        tensor = tensor.as_strided((row_count, width), (width, 1))
        # An alias shares the version counter, and keeps it when it releases the storage.
        self._version_probe = tensor.detach()
        self._version_probe.data = tensor.new_empty(0)
        self.version = tensor._version
        return tensor

    def fill_rows(self, sequences: list[CachedSequence], pool: BlockPool) -> None:
        self._discard_if_modified()
        entries = self._entries
        allocation_times = pool.allocation_times
        fill_time = self.fill_time
        entry_counts = self._entry_counts + [0] * (len(sequences) - len(self._entry_counts))
        self._entry_counts = []  # no row is valid if the loop is interrupted

        def is_current(index: int) -> bool:
            # A block has the same predecessors as long as it stays allocated, in any sequence.
            block = blocks[index]
            return entries[offset + index] == block and allocation_times[block] <= fill_time

        offset = 0
        for sequence, entry_count in zip(sequences, entry_counts):
            blocks = sequence.blocks
            count = len(blocks)
            start = find_prefix_length(min(count, entry_count), is_current)
            if start < count:
                entries[offset + start : offset + count] = memoryview(blocks)[start:]
            offset += self.shape[1]
        self.sequences = sequences
        self.fill_time = pool.time
        self._entry_counts = [len(sequence.blocks) for sequence in sequences]

    def _discard_if_modified(self) -> None:
        if self._version_probe is not None and self._version_probe._version != self.version:
            self.version = self._version_probe._version
            self._entry_counts = []


class HostTables:
    """`BlockTables` for the CPU, where rows are copied from the sequences' own arrays."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._tables: weakref.WeakKeyDictionary[Step, _Table] = weakref.WeakKeyDictionary()
        self._recent_tables: deque[_Table] = deque(maxlen=RECENT_STEP_COUNT)

    def __contains__(self, step: Step) -> bool:
        return step in self._tables

    def create_step(
        self, token_count: int, row_count: int, width: int, sequences: list[CachedSequence]
    ) -> Step:
        shape = (round_up_to_power_of_two(row_count), width)
        table = self._find_reusable_table(shape, sequences)
        if table is None:
            table = _Table(*shape)
        step = Step(token_count, table.create_tensor(row_count))
        self._tables[step] = table
        return step

    def fill_step(self, step: Step, sequences: list[CachedSequence], vectors: array) -> None:
        table = self._tables[step]
        table.fill_rows(sequences, self._pool)
        step._vectors.copy_(torch.frombuffer(vectors, dtype=torch.int32))
        self._recent_tables.append(table)

    def record_fork(self, parent: CachedSequence, child: CachedSequence) -> None:
        """There is no other copy of the table to share."""

    def record_shrink(self, sequence: CachedSequence) -> None:
        # An idle cache makes no steps that would displace the recent tables.
        if len(self._pool.free_list) == len(self._pool.reference_counts):
            self._recent_tables.clear()

    def _find_reusable_table(
        self, shape: tuple[int, int], sequences: list[CachedSequence]
    ) -> _Table | None:
        """Return the unused table that has the most of `sequences` in the same rows."""
        batch_sequences = set(sequences)
        # The table of an unrelated batch is left for that batch, as when micro-batches alternate.
        candidates = [
            table
            for table in dict.fromkeys(reversed(self._recent_tables))
            if table.shape == shape
            and not table.is_in_use()
            and (not batch_sequences.isdisjoint(table.sequences) or self._is_expiring(table))
        ]
        return max(
            candidates,
            key=lambda table: sum(map(operator.is_, table.sequences, sequences)),
            default=None,
        )

    def _is_expiring(self, table: _Table) -> bool:
        recent = self._recent_tables
        return len(recent) == RECENT_STEP_COUNT and recent[0] is table and recent.count(table) == 1
