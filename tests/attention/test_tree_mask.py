"""tree_mask: which of its sequence's query tokens each query attends to."""

import pytest
import torch

import pagedkv
from tests.support.assertions import assert_row_values, check_metadata_error
from tests.support.batch import Batch, make_strided
from tests.support.cases import (
    MLA_FIELDS,
    Case,
    create_sized_case,
    each_data,
    on_all_backends,
    parametrize_options,
)

sanitizer = pytest.mark.sanitizer
each_tree = pytest.mark.parametrize("tree", ["draft", "random"])


@pytest.mark.interpreter
@on_all_backends
@pytest.mark.parametrize("table", ["dense", "none"])
def test_rows_with_known_values(ops, table):
    """Keys 0 and 1 are the context, and each row is the mean of its visible positions."""
    batch = Batch(ops, Case([7, 2], [5, 2], data="position", table=table))
    bits = [0b00001, 0b00011, 0b00101, 0b10000, -1 << 5, 0b00, 0b10]
    out, lse = batch.run(tree_mask=ops.tensor(bits, torch.int64))
    assert_row_values(out, [1, 1.5, 7 / 4, 7 / 3, 0.5, 0, 1])
    assert_row_values(lse.exp(), [3, 4, 4, 3, 2, 0, 1])


@sanitizer
@each_data
@each_tree
@pytest.mark.parametrize("query_count", [1, 2, 4, 5, 16, 31, 33, 64])
def test_every_tree_size(ops, query_count, tree, data):
    """The context lengths make the trees cross block and tile boundaries."""
    contexts = [0, 1, 63, 127 - query_count // 2, ops.select_size(3000, 20)]
    lengths = [context + query_count for context in contexts]
    Batch(
        ops, Case(lengths, [query_count] * 5, rows=5 * query_count + 2, tree=tree, data=data)
    ).check()


@each_data
@pytest.mark.parametrize("kind", ["small-decode", "large-decode", "large-verify"])
def test_batches(ops, kind, data):
    Batch(ops, create_sized_case(ops, kind, tree="random", data=data)).check()


OPTIONS = [
    {"sinks": True, "softcap": 5.0, "plan": True, "append": True},
    {"q_offsets": [-3, 20, 60, 900, 80], "kv_starts": [0, 25, 0, 0, 90]},
    {"table": "none"},
    {"kv_format": "int4", "batch_invariant": True},
]
SHAPES = [
    {"q_heads": 2, "table": "flat"},
    {"q_heads": 28, "kv_heads": 4, "head_dim": 64, "dtype": torch.bfloat16},
    {"head_dim": 256, "block_size": 3},
    {"layout": "packed"},
    {"kv_format": "e4m3"},
    {"kv_format": "int8"},
    MLA_FIELDS,
]


@parametrize_options(OPTIONS, SHAPES)
def test_with_other_options(ops, options):
    case = Case(
        [9, 40, 70, ops.select_size(2000, 200), 100], [9, 64, 3, 20, 30], tree="random", **options
    )
    Batch(ops, case).check()
    Batch(ops, case.replace(data="position")).check()


def test_chain_is_causal_in_every_form(ops):
    batch = Batch(ops, Case([100], [64]))
    chain = [(2 << token) - 1 for token in range(64)]
    batch.check(tree_mask=chain)
    batch.check(tree_mask=make_strided(ops.tensor([*chain[:-1], -1], torch.int64)))


def test_plan_is_valid_for_other_trees(ops):
    case = Case([300, 20], [12, 20], tree="draft")
    Batch(ops, case.replace(seed=1)).check(plan=ops.plan(**Batch(ops, case).arguments))


@sanitizer
@on_all_backends
@pytest.mark.parametrize("query_count", [65, 300])
def test_more_than_64_queries_are_invalid_metadata(ops, query_count):
    batch = Batch(ops, Case([20, 400, 70], [3, query_count, 64], tree="random"))
    check_metadata_error(batch, slice(3, 3 + query_count))
    with pytest.raises(pagedkv.MetadataError, match=f"at most 64 queries .* got {query_count}"):
        batch.run(cu_seqlens_q=batch.first_rows, seq_lens=batch.case.lengths)
