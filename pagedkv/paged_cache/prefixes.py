"""Common prefixes of block tables, found by binary search."""

from __future__ import annotations

from functools import cmp_to_key
from typing import Callable, Iterable

from pagedkv.paged_cache.block_pool import CachedSequence


def find_prefix_length(limit: int, is_in_prefix: Callable[[int], bool]) -> int:
    """Return the first index below `limit` for which `is_in_prefix` is false, or `limit`."""
    # Most pairs of tables share everything or nothing.
    if not limit or is_in_prefix(limit - 1):
        return limit
    if not is_in_prefix(0):
        return 0
    low = 1
    high = limit - 1
    while low < high:
        middle = (low + high) // 2
        if is_in_prefix(middle):
            low = middle + 1
        else:
            high = middle
    return low


def sort_by_prefix(sequences: Iterable[CachedSequence]) -> list[tuple[CachedSequence, int]]:
    """Sort the sequences of one pool by table, each with its blocks shared with the previous one.

    In this order, the blocks that follow that shared count are in no earlier sequence.
    """
    ordered = sorted(sequences, key=cmp_to_key(_compare_tables))
    return list(zip(ordered, [0, *map(_count_shared_blocks, ordered, ordered[1:])]))


def _count_shared_blocks(first: CachedSequence, second: CachedSequence) -> int:
    # Tables that have one block in common also have all earlier blocks in common.
    limit = min(len(first.blocks), len(second.blocks))
    return find_prefix_length(limit, lambda index: first.blocks[index] == second.blocks[index])


def _compare_tables(first: CachedSequence, second: CachedSequence) -> int:
    index = _count_shared_blocks(first, second)
    if index in (len(first.blocks), len(second.blocks)):
        return len(first.blocks) - len(second.blocks)
    return first.blocks[index] - second.blocks[index]
