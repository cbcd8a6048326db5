"""Random copies and swaps of blocks."""

import functools
import math

import torch

from tests.fuzzing.guards import catch_metadata_error
from tests.support import reference
from tests.support.cache_bytes import apply_layout
from tests.support.cases import LAYOUTS


def draw_pairs(data_rng, block_count, in_place, corrupt, dtype):
    """Draw `(valid pairs, invalid pairs)` of indices below `block_count` that fit `dtype`.

    There are invalid pairs only if `corrupt`. A block of an invalid pair is in another pair only to
    cause the conflict. If `in_place`, sources and targets are in the same tensors.
    """
    free = data_rng.sample(range(block_count), block_count)
    a, b, c, *free = free
    targets = free[: data_rng.draw_log_uniform(1, len(free) // 2)]
    sources = free[len(targets) :] if in_place else range(block_count)
    pairs = [(data_rng.choice(sources), target) for target in targets]
    if not corrupt:
        return pairs + [(a, a)] * data_rng.randint(0, 1), []
    out_of_range = data_rng.draw_out_of_range(block_count, dtype)
    corruptions = [([], [(out_of_range, a)]), ([], [(a, out_of_range)]), ([], [(a, b), (c, b)])]
    if in_place:
        corruptions += [([(b, c)], [(a, b)]), ([], [(a, b), (b, a)])]
    valid_pairs, invalid_pairs = data_rng.choice(corruptions)
    return pairs + valid_pairs, invalid_pairs


def check_moves(ops, kernel_rng, data_rng, corrupt=False):
    """Check a random `copy_blocks` or `swap_blocks` call, with invalid pairs if `corrupt`."""
    block_shape = kernel_rng.choice(
        [(16, 2, 128), (16, 8, 64), (8, 1, 16), (3, 5, 36), (1, 1, 2), (64, 1, 576)]
    )
    dtype = kernel_rng.choice([torch.uint8, torch.float16, torch.bfloat16, torch.float32])
    layouts = [layout for layout in LAYOUTS if layout != "packed" or block_shape[2] % 16 == 0]
    layout = kernel_rng.choice(layouts)
    index_dtype = kernel_rng.choice([torch.int32, torch.int64])
    in_place = kernel_rng.maybe_choose(0.5)
    layer_count = data_rng.draw_log_uniform(1, 12)
    max_block_count = (1 << 23 if ops.is_large else 1 << 18) // (
        layer_count * math.prod(block_shape)
    )
    block_count = data_rng.draw_log_uniform(6, min(max_block_count, 3000))

    def create_caches():
        values = torch.empty(layer_count, 2, block_count, *block_shape, device=ops.device).uniform_(
            0, 255
        )
        return [tuple(apply_layout(*layer, layout)) for layer in values.to(dtype)]

    sources = create_caches()
    targets = sources if in_place else create_caches()
    host_arguments = {}
    if ops.on_gpu and not in_place and data_rng.maybe_choose(0.8):
        host_arguments[data_rng.choice(["pinned", "pinned", "pageable"])] = [
            data_rng.choice(["sources", "targets"])
        ]
    move_blocks = (
        ops.copy_blocks
        if in_place
        else functools.partial(ops.swap_blocks, sources, **host_arguments)
    )

    def check_pairs(pairs, invalid_pairs):
        all_pairs = data_rng.sample(pairs + invalid_pairs, len(pairs + invalid_pairs))
        if invalid_pairs or ops.backend == "triton" or data_rng.maybe_choose(0.7):
            all_pairs = ops.tensor(all_pairs, index_dtype)
        read, written = map(list, zip(*pairs))
        before = [cache.clone() for layer in targets for cache in layer]
        expected = [cache.clone() for cache in before]
        for cache, source in zip(expected, (cache for layer in sources for cache in layer)):
            cache[written] = source[read]
        # Invalid pairs that the host can read are rejected immediately, and no block is copied.
        finished, reported = catch_metadata_error(lambda: move_blocks(targets, all_pairs) is None)
        assert reported == bool(invalid_pairs), f"{reported=} for the invalid pairs {invalid_pairs}"
        actual = (cache for layer in targets for cache in layer)
        for index, pair in enumerate(zip(actual, expected if finished else before)):
            reference.assert_same_bits(
                *pair, f"with the invalid pairs {invalid_pairs}, tensor {index}"
            )

    check_pairs(*draw_pairs(data_rng, block_count, in_place, corrupt, index_dtype))
    if corrupt:
        check_pairs(*draw_pairs(data_rng, block_count, in_place, False, index_dtype))


check_corrupt_moves = functools.partial(check_moves, corrupt=True)
