"""Lists, numpy values and host tensors give the same result as the standard argument types."""

import numpy
import pytest
import torch

import pagedkv
from tests.support.batch import Batch
from tests.support.cases import Case
from tests.support.reference import assert_same_bits


def test_tree_mask_with_bit_63(ops):
    batch = Batch(ops, Case([70], [64], tree="draft"))
    unsigned = batch.arguments["tree_mask"].cpu().numpy().view(numpy.uint64)
    assert unsigned[-1] >= 2**63
    for tree_mask in (unsigned, list(unsigned), unsigned.tolist()):
        batch.check(tree_mask=tree_mask)


def test_block_table_as_a_list_of_rows(ops):
    batch = Batch(ops, Case([40, 0, 17]))
    table = batch.arguments["block_table"]
    rows = [table[0], table[1, :0], table[2, :2]]
    for block_table in (
        rows,
        [row.cpu() for row in rows],
        [row.cpu().numpy() for row in rows],
        [rows[0].cpu(), [], rows[2].tolist()],
    ):
        batch.check(block_table=block_table)
    with pytest.raises(TypeError, match="block_table .*each row must be torch.int32"):
        batch.run(block_table=[rows[0], rows[1], rows[2].float()])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_numpy_lengths_of_any_integer_type(ops, dtype):
    reversed_view = numpy.array([17, 0, 40], dtype)[::-1]
    Batch(ops, Case([40, 0, 17])).check(seq_lens=reversed_view)


def test_huge_unsigned_slot_is_not_padding(ops):
    cache = ops.randn(2, 16, 2, 64)
    with pytest.raises(pagedkv.MetadataError, match="slots must be below 32"):
        ops.gather_kv(cache, None, numpy.array([2**63 + 1], "uint64"))


@pytest.mark.parametrize("form", [torch.tensor, numpy.array], ids=["tensor", "array"])
def test_options_as_host_data(ops, form):
    options = {"scale": 0.25, "softcap": 8.0, "window": (5, 2), "causal": False}
    batch = Batch(ops, Case([40, 17], [9, 3], **options))
    batch.check(**{name: form(value) for name, value in options.items()})
    Batch(ops, Case([40, 17], [9, 3], window=7)).check(window=form(7))


def test_option_in_a_tensor_is_read_at_every_call(ops):
    scale = torch.tensor(0.0)
    for value in (0.25, 0.125):
        Batch(ops, Case([40, 17], scale=value)).check(scale=scale.fill_(value))


def test_pairs_with_arrays_and_tensors(ops):
    for pairs in (
        {0: numpy.array([1, 2])},
        {numpy.int64(0): torch.tensor([1, 2])},
        {0: range(1, 3)},
        [torch.tensor([0, 1]), torch.tensor([0, 2])],
        numpy.array([[0, 1], [0, 2]], "uint32"),
    ):
        cache = ops.randn(3, 16, 2, 64)
        ops.copy_blocks(cache, pairs)
        assert_same_bits(cache, cache[:1].expand_as(cache))
