"""Reject a written tensor that shares bytes with another argument. Interleaved views share none."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, Callable, Collection, Mapping, Sequence, Tuple

from torch import Tensor

from pagedkv.core.specs import TensorSpec, get_element_size

# The exact test is a bounded knapsack problem. Views of one pool take a few steps.
_MAX_SEARCH_STEPS = 100_000

_Term = Tuple[int, int]  # a stride in bytes, and the largest index that multiplies it
# (first index, second index, the address of each tensor) -> whether their overlap is harmless
Exemption = Callable[[int, int, Mapping[int, int]], bool]


class OverlapCheck:
    """For calls with the tensors of `specs`, of which those at `written_indices` are written."""

    def __init__(
        self,
        names: Sequence[str],
        specs: Sequence[TensorSpec | None],
        written_indices: Collection[int],
        is_exempt: Exemption | None = None,
    ) -> None:
        self._names, self._written_indices, self._is_exempt = names, written_indices, is_exempt
        self._specs = {
            index: spec
            for index, spec in enumerate(specs)
            if spec is not None and 0 not in spec.shape
        }
        self._extents = {index: _get_extent(spec) for index, spec in self._specs.items()}
        # Interleaved views, such as the halves of a pool, have the same offset in every layer.
        self._disjoint_offsets: dict[tuple[int, int], int] = {}
        self._passed_addresses: list[int] | None = None

    @functools.cached_property
    def _pairs(self) -> list[tuple[int, int, int, int]]:
        """Two indices, and the offsets between which the tensors' extents intersect."""
        return [
            (first, second, -self._extents[second], self._extents[first])
            for first, second in itertools.combinations(self._specs, 2)
            if first in self._written_indices or second in self._written_indices
        ]

    def check_tensors(self, tensors: Sequence[Any]) -> None:
        """For a few tensors, whose addresses change from call to call."""
        addresses = {index: tensors[index].data_ptr() for index in self._specs}
        for first, second, lowest, highest in self._pairs:
            if lowest < addresses[second] - addresses[first] < highest:
                self._check_pair(first, second, addresses)

    def check_many_tensors(self, tensors: Sequence[Tensor]) -> None:
        """For the caches of all layers, whose addresses seldom change."""
        all_addresses = [tensor.data_ptr() for tensor in tensors]
        if all_addresses == self._passed_addresses:
            return
        addresses = dict(enumerate(all_addresses))
        by_address = sorted(self._specs, key=addresses.__getitem__)
        for position, lower in enumerate(by_address, 1):
            end = addresses[lower] + self._extents[lower]
            for upper in itertools.islice(by_address, position, None):
                if addresses[upper] >= end:
                    break
                if lower in self._written_indices or upper in self._written_indices:
                    self._check_pair(min(lower, upper), max(lower, upper), addresses)
        self._passed_addresses = all_addresses

    def _check_pair(self, first: int, second: int, addresses: Mapping[int, int]) -> None:
        offset = addresses[second] - addresses[first]
        if self._disjoint_offsets.get((first, second)) == offset:
            return
        if self._is_exempt is not None and self._is_exempt(first, second, addresses):
            return
        if not may_share_bytes(self._specs[first], self._specs[second], offset):
            self._disjoint_offsets[first, second] = offset
            return
        if second not in self._written_indices:
            first, second = second, first
        raise ValueError(
            f"{self._names[second]} must not overlap {self._names[first]}, because it is written; "
            f"got views of the same memory that start {abs(offset)} bytes apart"
        )


@functools.lru_cache(maxsize=4096)
def may_share_bytes(first: TensorSpec, second: TensorSpec, offset: int) -> bool:
    """Return whether `second`, which starts `offset` bytes after `first`, has a byte of it.

    Counting the indices of `second` from its end turns the equation of two addresses into one sum
    of non-negative terms. A search that exceeds `_MAX_SEARCH_STEPS` counts as an overlap.
    """
    terms = _merge_terms(_get_terms(first) + _get_terms(second))
    # For each term, the largest sum and the common divisor of all smaller ones.
    sums = [0, *itertools.accumulate(stride * last for stride, last in terms)]
    divisors = [0, *itertools.accumulate((stride for stride, _ in terms), math.gcd)]
    pending = [(len(terms), offset + _get_extent(second) - 1)]
    step_count = 0
    while pending:
        term_count, target = pending.pop()
        if target == 0:
            return True
        if not 0 < target <= sums[term_count] or target % divisors[term_count]:
            continue
        stride, last = terms[term_count - 1]
        lowest = max(0, -((sums[term_count - 1] - target) // stride))
        indices = range(lowest, min(last, target // stride) + 1)
        step_count += len(indices)
        if step_count > _MAX_SEARCH_STEPS:
            return True
        pending.extend((term_count - 1, target - index * stride) for index in indices)
    return False


def is_leading_view(view: TensorSpec, base: TensorSpec, offset: int) -> bool:
    """Return whether an index names one element in both tensors, as in `x` and `x[..., :n]`."""
    if offset != 0 or view.dtype != base.dtype or len(view.shape) != len(base.shape):
        return False
    # The stride of an axis of one element is arbitrary.
    axes = zip(view.shape, base.shape, view.strides, base.strides)
    return all(min(size, base_size) <= 1 or a == b for size, base_size, a, b in axes)


def _get_terms(spec: TensorSpec) -> list[_Term]:
    """One term for each axis, and one for the bytes of an element."""
    size = get_element_size(spec.dtype)
    axes = [(stride * size, count - 1) for stride, count in zip(spec.strides, spec.shape)]
    return [(stride, last) for stride, last in [(1, size - 1), *axes] if stride and last]


def _get_extent(spec: TensorSpec) -> int:
    """The bytes from the first of a tensor to its last."""
    return 1 + sum(stride * last for stride, last in _get_terms(spec))


def _merge_terms(terms: list[_Term]) -> list[_Term]:
    """Sort by stride, and merge two terms whose sums are all multiples of the smaller stride."""
    merged: list[_Term] = []
    for stride, last in sorted(terms):
        if merged:
            inner_stride, inner_last = merged[-1]
            ratio, remainder = divmod(stride, inner_stride)
            if remainder == 0 and ratio <= inner_last + 1:
                merged[-1] = (inner_stride, inner_last + ratio * last)
                continue
        merged.append((stride, last))
    return merged
