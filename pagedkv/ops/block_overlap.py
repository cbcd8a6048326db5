"""Which tensors of a copy or a swap may share bytes: those for which it changes no result."""

from __future__ import annotations

from typing import Mapping

from pagedkv.core.arguments import Specs
from pagedkv.core.overlap import OverlapCheck, is_leading_view, may_share_bytes
from pagedkv.core.specs import TensorSpec, get_element_size


def create_move_check(sources: Specs, targets: Specs | None) -> OverlapCheck:
    """The check for `sources` followed by `targets`, or for the caches of a copy.

    A byte may be moved twice to the same target, as with `(cache, cache[..., :512])`.
    """
    named_specs = {**sources, **(targets or {})}
    specs, move_count = list(named_specs.values()), len(sources)
    first_target = len(specs) - move_count

    def is_exempt(first: int, second: int, addresses: Mapping[int, int]) -> bool:
        def is_view(view: int, base: int) -> bool:
            return is_leading_view(specs[view], specs[base], addresses[view] - addresses[base])

        moves = (first % move_count, second % move_count)
        if all(is_view(first_target + move, move) for move in moves):
            offset = addresses[second] - addresses[first]
            return _overlaps_only_within_blocks(specs[first], specs[second], offset)
        return first >= first_target and is_view(first, second) and is_view(*moves)

    return OverlapCheck(list(named_specs), specs, range(first_target, len(specs)), is_exempt)


def _overlaps_only_within_blocks(first: TensorSpec, second: TensorSpec, offset: int) -> bool:
    """Return whether each byte that both have belongs to the same block index in both."""
    block_count = first.shape[0]
    if block_count == 1:
        return True
    block_stride = first.strides[0] * get_element_size(first.dtype)
    if block_stride != second.strides[0] * get_element_size(second.dtype):
        return False
    # With equal strides, only the difference of two block indices matters.
    first_block, second_block = _keep_blocks(first, 1), _keep_blocks(second, 1)
    first_rest = _keep_blocks(first, block_count - 1)
    second_rest = _keep_blocks(second, block_count - 1)
    return not (
        may_share_bytes(first_block, second_rest, offset + block_stride)
        or may_share_bytes(first_rest, second_block, offset - block_stride)
    )


def _keep_blocks(spec: TensorSpec, block_count: int) -> TensorSpec:
    return spec._replace(shape=(block_count, *spec.shape[1:]))
