"""A written tensor may share no byte with another argument. Views that interleave are valid."""

import random

import pytest
import torch

from pagedkv.core.overlap import may_share_bytes
from pagedkv.core.specs import TensorSpec
from tests.support.batch import Batch
from tests.support.cases import Case
from tests.support.reference import assert_same_bits

OVERLAP_MESSAGE = "must not overlap"


def draw_view(rng):
    """Return a random view of a buffer: its spec, its first byte and the set of all its bytes."""
    dtype, element_size = rng.choice([(torch.uint8, 1), (torch.float16, 2), (torch.float32, 4)])
    shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(0, 4)))
    strides = tuple(rng.choice([0, 1, 2, 3, 4, 8, 12, 17, 32, 40]) for _ in shape)
    start = element_size * rng.randrange(24)
    offsets = set(range(start, start + element_size))
    for size, stride in zip(shape, strides):
        offsets = {offset + element_size * stride * i for offset in offsets for i in range(size)}
    return TensorSpec(shape, strides, dtype, torch.device("cpu")), start, offsets


def test_overlap_test_is_exact():
    rng, overlap_count = random.Random(0), 0
    for _ in range(3000):
        first, first_start, first_bytes = draw_view(rng)
        second, second_start, second_bytes = draw_view(rng)
        expected = not first_bytes.isdisjoint(second_bytes)
        assert may_share_bytes(first, second, second_start - first_start) == expected
        overlap_count += expected
    assert 500 < overlap_count < 2500


def test_output_that_overlaps_an_input(ops):
    arguments = Batch(ops, Case([40, 7, 9], append=True)).arguments
    buffer = ops.randn(4, 8, 128)
    in_cache = arguments["v_cache"][1, :12].view(3, 8, 128)
    for changes in (
        {"q": buffer[:-1], "out": buffer[1:]},
        {"out": in_cache},
        {"out": in_cache, "k_new": None, "v_new": None},
        {"out": buffer[:3], "k_new": buffer[:3, 6:]},
        {"out": buffer[:3], "seq_lens": buffer.view(torch.int32)[2, 7, -3:]},
    ):
        with pytest.raises(ValueError, match=OVERLAP_MESSAGE):
            ops.paged_attention(**{**arguments, **changes})


def test_output_that_interleaves_with_the_queries(ops):
    batch = Batch(ops, Case([40, 7, 9]))
    q, out = torch.stack([batch.q, batch.q], 2).unbind(2)
    batch.assert_close_to_reference(ops.paged_attention(**{**batch.arguments, "q": q}, out=out))


def test_addresses_are_checked_at_every_call(ops):
    batch = Batch(ops, Case([40, 7, 9]))
    buffer = batch.q.repeat(2, 1, 1)
    arguments = {**batch.arguments, "q": buffer[:3]}
    batch.assert_close_to_reference(ops.paged_attention(**arguments, out=buffer[3:]))
    with pytest.raises(ValueError, match="out must not overlap q"):
        ops.paged_attention(**arguments, out=buffer[2:5])


@pytest.mark.parametrize("op", ["write_kv", "append"])
def test_caches_that_overlap(ops, op):
    pool = ops.randn(5, 16, 2, 128)
    q, k, v = ops.randn(1, 12, 128).split([8, 2, 2], 1)
    before = pool.clone()
    for rows, caches in (
        ((k, v), (pool, pool)),
        ((k, v), (pool[:4], pool[1:])),
        ((k, v[..., :64]), (pool, pool[..., :64])),
        ((k, k[..., :64]), (pool, pool[..., 64:])),
        ((pool[4, :1], v), (pool, before.clone())),
    ):
        with pytest.raises(ValueError, match=OVERLAP_MESSAGE):
            if op == "write_kv":
                ops.write_kv(*rows, *caches, [3])
            else:
                ops.paged_attention(q, *caches, [[0]], [4], k_new=rows[0], v_new=rows[1])
    assert_same_bits(pool, before)


def test_values_that_are_a_view_of_the_keys_in_rows_and_cache(ops):
    cache, k = ops.randn(2, 16, 2, 128), ops.randn(1, 2, 128)
    ops.write_kv(k, k[..., :64], cache, cache[..., :64], [3])
    ops.write_kv(k[:0], k[:0, :, :64], cache, cache[..., :64], [])
    assert_same_bits(cache[0, 3:4], k)
    stored, scales = cache.view(torch.uint8)[..., :128], {"k_scale": 1.0, "v_scale": 2.0}
    with pytest.raises(ValueError, match="v_cache must not overlap k_cache"):
        ops.write_kv(k, k[..., :64], stored, stored[..., :64], [3], kv_format="e4m3", **scales)


def test_merged_output_that_overlaps_a_partial(ops):
    buffer, lses = ops.randn(7, 8, 64), ops.randn(2, 3, 8, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"out must not overlap outs\[1\]"):
        ops.merge_states([buffer[:3], buffer[3:6]], lses, out=buffer[4:])


def test_moved_tensors_that_overlap(ops):
    pool, other = ops.randn(2, 6, 16, 2, 64)
    before = pool.clone()
    with pytest.raises(ValueError, match=OVERLAP_MESSAGE):
        ops.copy_blocks([pool[:4], pool[2:]], [(0, 2)])
    for sources, targets in (
        (pool[:4], pool[1:5]),
        ([other[:3], other[3:]], [pool[:3], pool[:3]]),
        ([pool, other], [other, pool]),
    ):
        with pytest.raises(ValueError, match=OVERLAP_MESSAGE):
            ops.swap_blocks(sources, targets, [(0, 0), (1, 1)])
    assert_same_bits(pool, before)


def test_moves_that_write_the_same_bytes_twice(ops):
    pool, other = ops.randn(2, 4, 16, 2, 64)
    ops.copy_blocks([pool, pool[..., :32], pool[:, 1], pool], [(0, 1)])
    ops.swap_blocks([(pool, pool[..., :32])], [(other, other[..., :32])], [(1, 3)])
    ops.swap_blocks(other[1::2], other[::2], [(1, 0)])
    assert_same_bits(other[0], pool[0])
