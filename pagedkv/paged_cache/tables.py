"""The interface that the two implementations of `Step.block_table` share."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Protocol, Sequence

from pagedkv.paged_cache.block_pool import CachedSequence
from pagedkv.paged_cache.step import Step


@dataclass(eq=False)
class TableContents:
    """What a step's table holds, so that a refill writes only the difference."""

    sequences: Sequence[CachedSequence] = field(default_factory=list)  # of each row
    fill_time: int = 0  # the pool's time at the last fill
    version: int = 0  # torch's count of in-place changes at that time; a caller's change adds one


class BlockTables(Protocol):
    """The source of a cache's steps: `HostTables` on the CPU, and `DeviceTables` on a GPU."""

    def __contains__(self, step: Step) -> bool:
        """Return whether `step` is from `create_step`."""

    def create_step(
        self, token_count: int, row_count: int, width: int, sequences: list[CachedSequence]
    ) -> Step:
        """Return a step for `fill_step`. `sequences` is its batch, or empty if that is unknown."""

    def fill_step(self, step: Step, sequences: list[CachedSequence], vectors: array) -> None:
        """Write the tables of `sequences` and the result of `build_vectors` to `step`."""

    def record_fork(self, parent: CachedSequence, child: CachedSequence) -> None:
        """Note that `child` has started with the table of `parent`."""

    def record_shrink(self, sequence: CachedSequence) -> None:
        """Note that `sequence` has been truncated, freed or swapped."""
