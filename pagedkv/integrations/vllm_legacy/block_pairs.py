"""Split vLLM's block pairs into batches that one parallel launch can move.

With prefix caching, vLLM gives blocks of equal contents one number, and frees a duplicate within
the step that allocated it. So its pairs can repeat a target, or overwrite an earlier pair's source.
pagedkv's ops reject both. The result here is that of moving the pairs one by one, in order.
"""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor

from pagedkv.core.errors import is_capturing
from pagedkv.core.metadata import find_pair_errors
from pagedkv.ops.block_copy import Pairs, convert_pairs
from pagedkv.ops.registration import is_compiling


def split_pairs(block_mapping: Pairs, source: Tensor, target: Tensor) -> list[Pairs]:
    """Return at least one batch of pairs that go from the cache `source` to the cache `target`."""
    pairs = convert_pairs(block_mapping)
    if pairs.shape[1:] != (2,) or is_compiling() or is_capturing(pairs.device):
        return [pairs]
    in_place = source.data_ptr() == target.data_ptr()
    # This waits for pairs on a GPU. vLLM has just made them with a blocking copy.
    if not find_pair_errors(pairs, source.shape[0], target.shape[0], in_place):
        return [pairs]
    if in_place:
        return _group_by_dependencies(pairs.tolist())
    last_sources = {target_block: source_block for source_block, target_block in pairs.tolist()}
    return [list(zip(last_sources.values(), last_sources))]


def _group_by_dependencies(pairs: list[list[int]]) -> list[Pairs]:
    """Put each pair in the first batch after those of the earlier pairs that it conflicts with."""
    batches: dict[int, list[list[int]]] = defaultdict(list)
    last_read: dict[int, int] = defaultdict(int)
    last_write: dict[int, int] = defaultdict(int)
    for source, target in pairs:
        index = 1 + max(last_write[source], last_write[target], last_read[target])
        batches[index].append([source, target])
        last_read[source] = max(last_read[source], index)
        last_write[target] = index
    return [batches[index] for index in sorted(batches)]
