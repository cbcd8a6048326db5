"""The blocks of one memory, and the sequences that hold them."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from torch import Tensor


class OutOfBlocks(RuntimeError):
    """A `PagedCache` has too few free blocks for a call, which has changed nothing."""


class BlockPool:
    """A free list and reference counts.

    Sequences share only prefixes, so the allocated blocks form a forest: the parent of a block is
    the one before it in every sequence that holds it. A block is referenced by its children and by
    the sequences that end in it. A fork therefore adds one reference, whatever its length.

    Attributes:
        time: a logical clock, which each `reserve` advances.
        allocation_times: the `time` of each block's allocation. Sequences grow only by newly
            allocated blocks, so this tells which entries an earlier copy of a table lacks.
    """

    def __init__(self, name: str, block_count: int, tensors: list[Tensor]) -> None:
        self.name = name
        self.tensors = tensors
        self.free_list = array("i", reversed(range(block_count)))
        self.reference_counts = array("i", [0]) * block_count
        self.allocation_times = array("q", [0]) * block_count
        self.time = 0

    def reserve(self, count: int) -> array:
        """Return `count` free blocks. They stay free until `commit`, so the caller may fail."""
        free_count = len(self.free_list)
        if count > free_count:
            raise OutOfBlocks(
                f"{count} more {self.name} blocks are needed, but {free_count} of "
                f"{len(self.reference_counts)} are free"
            )
        blocks = self.free_list[free_count - count :][::-1]
        self.time += 1
        for block in blocks:
            self.allocation_times[block] = self.time
        return blocks

    def commit(self, reserved_blocks: array) -> None:
        """Allocate the blocks of the last `reserve`, with one reference each."""
        del self.free_list[len(self.free_list) - len(reserved_blocks) :]
        for block in reserved_blocks:
            self.reference_counts[block] = 1

    def retain_prefix(self, blocks: array, count: int) -> None:
        """Add a reference that keeps `blocks[:count]` allocated."""
        if count:
            self.reference_counts[blocks[count - 1]] += 1

    def release(self, blocks: array) -> None:
        """Remove the reference to the last of `blocks`, and free those that then have none."""
        for block in reversed(blocks):
            self.reference_counts[block] -= 1
            if self.reference_counts[block]:
                return
            self.free_list.append(block)


@dataclass(eq=False)
class CachedSequence:
    """A sequence's token count, and its block table in `pool`."""

    pool: BlockPool
    length: int = 0
    blocks: array = field(default_factory=lambda: array("i"))

    def count_unchanged_blocks(self, time: int) -> int:
        """Return how many leading entries of `blocks` are as they were at the pool's `time`."""
        count = len(self.blocks)
        while count and self.pool.allocation_times[self.blocks[count - 1]] > time:
            count -= 1
        return count
