"""Sequences with a common prefix of blocks. With a plan, the CUDA backend loads those once.

On a GPU the cases are large enough for that. Every backend must be correct on them.
"""

import random

import pytest
import torch

import pagedkv
from tests.support.batch import Batch, replace_entry
from tests.support.cases import (
    MLA_FIELDS,
    Case,
    each_data,
    format_options,
    on_cuda,
    on_kernels,
    without_triton,
)
from tests.support.graphs import check_replays

HEADS = {"q_heads": 32, "kv_heads": 8}


def create_one_group_case(ops, query_count=1, **fields):
    """Return a case in which every sequence begins with the first one's prompt."""
    sequence_count = ops.select_size(48, 3)
    prefix_length = ops.select_size(1536, 32)
    lengths = [prefix_length + 1 + 7 * index for index in range(sequence_count)]
    block_count = prefix_length // fields.get("block_size", 16)
    forks = dict.fromkeys(range(1, sequence_count), (0, block_count))
    heads = HEADS if ops.on_gpu else {}
    return Case(lengths, forks=forks, plan=True, **{**heads, **fields}).with_queries(query_count)


def create_prefix_tree_case(
    ops, seed, max_query_count=1, prefill=False, sequence_count=None, **fields
):
    """Return a case of a few prompts, nested forks and unshared sequences, in random order."""
    rng = random.Random(seed)
    sequence_count = sequence_count or ops.select_size(rng.choice([64, 80, 100]), 7)
    block_size = fields.get("block_size", 16)
    order = rng.sample(range(sequence_count), sequence_count)
    root_count = rng.randint(1, ops.select_size(4, 2))
    unshared_count = sequence_count // rng.choice([6, 12])
    contexts, forks = {}, {}
    for order_index, index in enumerate(order):
        if order_index < root_count:
            contexts[index] = rng.randint(*ops.select_size((1400, 2600), (40, 90)))
        elif order_index >= sequence_count - unshared_count:
            contexts[index] = rng.randint(0, ops.select_size(1500, 50))
        else:
            parent = rng.choice(order[: rng.choice([root_count, order_index])])
            full_block_count = contexts[parent] // block_size
            block_count = rng.choice(
                [full_block_count] * 5
                + [max(full_block_count - 3, 0), rng.randint(0, full_block_count)]
            )
            forks[index] = (parent, block_count)
            contexts[index] = block_count * block_size + rng.choice(
                [0, rng.randint(0, ops.select_size(200, 20))]
            )

    queries = [rng.randint(1, max_query_count) for _ in range(sequence_count)]
    if prefill:
        queries[order[root_count]], queries[order[root_count + 1]] = ops.select_size(300, 30), 0
    lengths = [contexts[index] + query_count for index, query_count in enumerate(queries)]
    if max_query_count == 1 and not prefill:
        queries = None
    heads = HEADS if ops.on_gpu else {}
    return Case(lengths, queries, forks=forks, plan=True, seed=seed, **{**heads, **fields})


def check_both_kinds_of_data(ops, case):
    """Uniform scores expose a missing or repeated key, and peaked scores an incorrect key."""
    Batch(ops, case.replace(data="position")).check()
    Batch(ops, case).check()


@pytest.mark.sanitizer
@each_data
@pytest.mark.parametrize("query_count", [1, 3])
def test_one_group(ops, query_count, data):
    Batch(ops, create_one_group_case(ops, query_count, data=data)).check()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "options", [{}, {"max_query_count": 4}, {"prefill": True}], ids=["decode", "verify", "mixed"]
)
def test_random_prefix_trees(ops, options, seed):
    check_both_kinds_of_data(ops, create_prefix_tree_case(ops, seed, **options))


OPTIONS = [
    {"window": 100},
    {"window": 2000},  # masks out key 0 for only some members
    {"sinks": True, "softcap": 8.0},
    {"alibi": "sequences"},
    {"causal": False, "max_query_count": 3},
    {"kv_format": "int8", "sinks": True},
    {"kv_format": "int4", "append": True},
    {"kv_format": "e4m3", "scales": "heads"},
    {"tree": "random", "max_query_count": 4, "append": True},
    {"tree": "draft", "max_query_count": 12},
    {"append": True, "prefill": True},
    {"table": "flat", "index_dtype": torch.int64},
    {"batch_invariant": True},
    {"layout": "packed"},
    {"dtype": torch.bfloat16, "block_size": 1},
    {"block_size": 24, "head_dim": 64, "q_heads": 16, "kv_heads": 16},
    {"block_size": 256, "head_dim": 256, "q_heads": 28, "kv_heads": 4},
    MLA_FIELDS,
]


@without_triton
@pytest.mark.parametrize("options", OPTIONS, ids=format_options)
def test_with_other_options(ops, options):
    check_both_kinds_of_data(
        ops, create_prefix_tree_case(ops, 10 + OPTIONS.index(options), **options)
    )


@pytest.mark.parametrize("option", ["q_offsets", "kv_starts"])
def test_members_with_a_partly_masked_prefix(ops, option):
    case = create_one_group_case(ops)
    prefix_length = case.lengths[0] - 1
    values = [length - 1 if option == "q_offsets" else 0 for length in case.lengths]
    values[1:3] = [prefix_length // 2 + 3, prefix_length - 1]
    check_both_kinds_of_data(ops, case.replace(**{option: values}))


@pytest.mark.parametrize("query_count", [1, 4])
def test_equal_tables_with_other_lengths(ops, query_count):
    """The members' query tokens are in the shared blocks, and some end well inside them."""
    case = create_one_group_case(ops, query_count)
    max_length = case.lengths[-1]
    lengths = [
        max_length - (index**2 % ops.select_size(300, 40)) for index in range(len(case.lengths))
    ]
    forks = dict.fromkeys(case.forks, (0, max_length))
    check_both_kinds_of_data(ops, case.replace(lengths=lengths, forks=forks))


@on_cuda
def test_more_sequences_than_are_grouped(ops):
    forks = {index: (index % 3, 20) for index in range(3, 1100)}
    lengths = [321 + index % 40 for index in range(1100)]
    check_both_kinds_of_data(ops, Case(lengths, forks=forks, plan=True))


@on_cuda
def test_these_cases_are_large_enough_to_be_shared(ops):
    """Only a plan that has prefix groups can be stale for another table."""
    for case in (
        create_one_group_case(ops),
        create_prefix_tree_case(ops, 0),
        create_prefix_tree_case(ops, 1, kv_format="int4"),
    ):
        batch = Batch(ops, case)
        plan = ops.plan(**batch.arguments)
        distinct_blocks = ops.tensor(range(len(case.lengths)))
        batch.run(
            plan=plan, **replace_entry(batch, "block_table", (slice(None), 0), distinct_blocks)
        )
        with pytest.raises(pagedkv.MetadataError, match="paged_attention"):
            pagedkv.check_errors()


def test_layers_share_the_groups_and_repeat_their_bits(ops):
    batch = Batch(ops, create_prefix_tree_case(ops, 5))
    plan = ops.plan(**batch.arguments)
    results = [batch.check(plan=plan)[0] for _ in range(3)]
    assert all(torch.equal(result, results[0]) for result in results)


@on_kernels
def test_graph_finds_other_groups_at_each_replay(ops):
    capacities = {"sequence_count": 64, "width": 256, "blocks": 14000}
    trees = [create_prefix_tree_case(ops, seed, **capacities) for seed in (1, 2, 3)]
    unshared = trees[0].replace(forks=None)
    check_replays(ops, unshared, [trees[0], trees[1], unshared, trees[2]])


@pytest.mark.parametrize("member", [0, 2])
@pytest.mark.parametrize("page", [0, 1, -1])
def test_table_that_changed_since_the_plan_is_correct_or_reported(ops, page, member):
    """The plan has the group's block at `page` of `member`, which now has a private block."""
    case = create_one_group_case(ops)
    block_count = case.forks[1][1]
    page %= block_count
    leader = 1  # the group's leader once `member` has left
    forks = {index: (leader, block_count) for index in range(len(case.lengths)) if index != leader}
    batch = Batch(ops, case.replace(forks={**forks, member: (leader, page)}))
    table = batch.arguments["block_table"]
    planned_table = replace_entry(
        batch, "block_table", (member, slice(block_count)), table[leader, :block_count]
    )
    out, lse = batch.run(plan=ops.plan(**{**batch.arguments, **planned_table}))

    is_nan = out.isnan().all(2).all(1)
    batch.assert_close_to_reference(out, lse, row_mask=~is_nan)
    if is_nan.any():
        with pytest.raises(pagedkv.MetadataError, match="paged_attention"):
            pagedkv.check_errors()


@pytest.mark.sanitizer
@on_kernels
@pytest.mark.parametrize("block", [-1, 2**31 - 1])
def test_shared_block_outside_the_cache(ops, block):
    case = create_one_group_case(ops)
    batch = Batch(ops, case.replace(forks={n: fork for n, fork in case.forks.items() if n != 5}))
    members = ops.tensor([index != 5 for index in range(len(case.lengths))], torch.bool)
    batch.arguments["block_table"][members, 9] = block
    plan = ops.plan(**batch.arguments)
    out, lse = batch.run(plan=plan)
    with pytest.raises(pagedkv.MetadataError):
        pagedkv.check_errors()
    assert out[members].isnan().all()
    batch.assert_close_to_reference(out, lse, row_mask=~members)
