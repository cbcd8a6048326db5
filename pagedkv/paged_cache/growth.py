"""The blocks that a batch needs for its new tokens, including those for copy-on-write."""

from __future__ import annotations

from array import array
from collections import Counter
from typing import List, NamedTuple, Tuple

from pagedkv.paged_cache.block_pool import BlockPool, CachedSequence
from pagedkv.paged_cache.prefixes import sort_by_prefix
from pagedkv.paged_cache.sizes import divide_rounding_up

Batch = List[Tuple[CachedSequence, int]]  # each sequence, and its count of new tokens


class _Extension(NamedTuple):
    blocks: array  # the sequence's table
    start: int  # the index of its first new block
    block_count: int
    shared_block: int | None  # the block at `start`, if a copy replaces it


class Growth:
    """The changes that an append makes to the block tables.

    Attributes:
        block_count: the free blocks that it takes, with those for first swapping in, in one call,
            the sequences that are not in `pool`.
    """

    def __init__(self, batch: Batch, pool: BlockPool, block_size: int) -> None:
        self._pool = pool
        self._extensions: list[_Extension] = []
        self.block_count = 0
        other_references: dict[tuple[BlockPool, int], int] = {}
        swapped = [sequence for sequence, _ in batch if sequence.pool is not pool]
        if swapped:
            self.block_count, other_references = _simulate_swap_in(swapped)

        for sequence, token_count in batch:
            blocks = sequence.blocks
            start = len(blocks)
            shared_block = None
            if token_count and sequence.length % block_size:
                key = (sequence.pool, blocks[-1])
                reference_count = other_references.get(key)
                if reference_count is None:
                    reference_count = pool.reference_counts[blocks[-1]] - 1
                # The last holder of a block writes in place.
                if reference_count:
                    other_references[key] = reference_count - 1
                    shared_block = blocks[-1]
                    start -= 1
            count = divide_rounding_up(sequence.length + token_count, block_size) - start
            if count:
                self._extensions.append(_Extension(blocks, start, count, shared_block))
                self.block_count += count

    def extend_tables(self, reserved_blocks: array) -> list[tuple[int, int]]:
        """Enter `reserved_blocks` in the tables, and return the `(source, target)` to copy."""
        pairs = []
        offset = 0
        for blocks, start, count, shared_block in self._extensions:
            blocks[start:] = reserved_blocks[offset : offset + count]
            offset += count
            if shared_block is not None:
                pairs.append((shared_block, blocks[start]))
        return pairs

    def restore_tables(self) -> None:
        """Undo `extend_tables`."""
        for blocks, start, _, shared_block in self._extensions:
            del blocks[start:]
            if shared_block is not None:
                blocks.append(shared_block)

    def commit(self, reserved_blocks: array) -> None:
        """Update the pool for the extended tables."""
        self._pool.commit(reserved_blocks)
        for blocks, start, _, shared_block in self._extensions:
            if shared_block is not None:
                self._pool.retain_prefix(blocks, start)
                self._pool.reference_counts[shared_block] -= 1


def _simulate_swap_in(
    sequences: list[CachedSequence],
) -> tuple[int, dict[tuple[BlockPool, int], int]]:
    """Return the blocks that one `swap_in` takes, and the other references to each last block.

    After a swap, a block is shared only among the sequences that moved together.
    """
    block_count = 0
    other_references: Counter[tuple[BlockPool, int]] = Counter()
    ordered = sort_by_prefix(sequence for sequence in sequences if sequence.blocks)
    successor_counts = [shared_count for _, shared_count in ordered[1:]] + [0]
    for (sequence, shared_count), successor_count in zip(ordered, successor_counts):
        block_count += len(sequence.blocks) - shared_count
        is_prefix_of_successor = successor_count == len(sequence.blocks)
        other_references[sequence.pool, sequence.blocks[-1]] += is_prefix_of_successor
    return block_count, other_references
