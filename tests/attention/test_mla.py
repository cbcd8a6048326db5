"""Multi-head latent attention (MLA): keys of 576 channels whose first 512 are the values."""

import random

import pytest
import torch

from tests.support.assertions import check_metadata_error
from tests.support.batch import Batch, replace_entry
from tests.support.cases import MLA_FIELDS, Case, each_data, each_dtype, on_cuda
from tests.support.graphs import check_replays
from tests.support.kernel_info import describe_cuda_kernel
from tests.support.reference import assert_same_bits

pytestmark = on_cuda

RAGGED_LENGTHS = [700, 1, 0, 47, 48, 49, 3000, 193]

each_head_count = pytest.mark.parametrize("q_heads", [16, 128])


def create_mla_case(lengths, queries=None, **options):
    return Case(lengths, queries, **{**MLA_FIELDS, "block_size": 64, **options})


def test_only_views_of_512_in_576_select_the_mla_kernel(ops):
    kernel = describe_cuda_kernel(head_dim=576, v_head_dim=512)
    assert kernel["mla"] == (kernel["arch"] >= 80)
    assert not describe_cuda_kernel(head_dim=576, v_head_dim=256)["mla"]
    assert not describe_cuda_kernel(head_dim=512)["mla"]


@each_data
@each_dtype
@pytest.mark.parametrize("q_heads", [1, 16, 20, 40, 64, 65, 128])
def test_any_number_of_heads(ops, q_heads, dtype, data):
    Batch(
        ops, create_mla_case(RAGGED_LENGTHS, q_heads=q_heads, dtype=dtype, data=data, period=256)
    ).check()


@pytest.mark.sanitizer
@each_head_count
@pytest.mark.parametrize(
    "lengths",
    [[40], [20000], [1500] * 8, [600] * 64, [100] * 300, [9000, *range(500)], [9, 50] * 600],
    ids=[
        "no split",
        "one sequence",
        "uniform split",
        "two splits",
        "waves",
        "stream-K",
        "uncached metadata",
    ],
)
@pytest.mark.parametrize("invariant", [False, True], ids=["default", "invariant"])
def test_each_split_strategy_is_correct_and_deterministic(ops, invariant, lengths, q_heads):
    batch = Batch(ops, create_mla_case(lengths, q_heads=q_heads, batch_invariant=invariant))
    first, _ = batch.check()
    assert_same_bits(batch.run()[0], first)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "options",
    [
        *({"block_size": size} for size in (1, 8, 20, 256)),
        {"table": "flat", "index_dtype": torch.int64},
        {"table": "none"},
        {"q_heads": 48, "kv_heads": 3},
        {"q_heads": 22, "kv_heads": 11},
        {"window": 100, "sinks": True},
        {"causal": False, "window": (60, 2), "alibi": "sequences"},
        {"softcap": 3.0, "scale": -0.1},
        {
            "kv_starts": [333, 0, 0, 50, 7, 48, 1001, 0],
            "q_offsets": [600, -2, 0, 9, 99, 0, 2000, 5],
        },
        {"plan": True},
        {"batch_invariant": True, "q_heads": 40, "window": 2500},
    ],
    ids=str,
)
@pytest.mark.parametrize("queries", [None, [2, 1, 0, 5, 0, 1, 3, 150]], ids=["decode", "mixed"])
def test_options(ops, queries, options):
    Batch(ops, create_mla_case(RAGGED_LENGTHS, queries, **options)).check()


@pytest.mark.sanitizer
@each_head_count
@pytest.mark.parametrize("options", [{"append": True}, {"tree": "random"}], ids=str)
@pytest.mark.parametrize("query_count", [1, 33])
def test_append_and_trees(ops, query_count, options, q_heads):
    Batch(
        ops,
        create_mla_case([700, 1, 48, 49, 3000], q_heads=q_heads, **options).with_queries(
            query_count
        ),
    ).check()


@each_head_count
def test_invariant_splits_of_several_sequences_in_one_cta(ops, q_heads):
    lengths = [2100 + 13 * index % 700 for index in range(200)]
    Batch(ops, create_mla_case(lengths, q_heads=q_heads, batch_invariant=True)).check()


@pytest.mark.parametrize("step", [0.01, 0.05, 1, 40])
def test_monotonically_increasing_scores(ops, step):
    """Lazy rescaling updates the row maximum only once a probability exceeds a threshold."""

    def fill(q, k, v):
        q[:], k[..., -1] = 0, torch.arange(len(k), device=k.device)[:, None] % 2000
        q[..., -1] = 1

    Batch(ops, create_mla_case([2000] * 70, scale=step), fill).check()


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(ops, seed):
    rng = random.Random(seed)
    sequence_count = rng.choice([2, 5, 30, 70, 450])
    lengths = [int(rng.expovariate(sequence_count / 30000)) for _ in range(sequence_count)]
    queries = [min(length, rng.choice([0, 1, 1, 1, 2, 4])) for length in lengths]
    Batch(
        ops,
        create_mla_case(lengths, queries, q_heads=rng.choice([16, 32, 128]), rows=sum(queries) + 3),
    ).check()


def test_values_that_only_have_the_strides_of_the_keys(ops):
    batch = Batch(ops, create_mla_case(RAGGED_LENGTHS))
    out, lse = batch.run(v_cache=(-batch.arguments["k_cache"])[..., :512])
    batch.assert_close_to_reference(-out, lse)


@each_head_count
def test_graph_replays_other_lengths(ops, q_heads):
    short = create_mla_case([1] * 4, q_heads=q_heads, width=128, blocks=200)
    check_replays(ops, short, [short.replace(lengths=[8192, 0, 17, 513]), short])


@pytest.mark.sanitizer
@pytest.mark.parametrize("block_size", [1, 64])
def test_block_outside_the_cache_affects_only_rows_that_attend_to_it(ops, block_size):
    batch = Batch(ops, create_mla_case([70, 2561, 33], [1, 3, 1], block_size=block_size))
    check_metadata_error(batch, slice(3, 4), **replace_entry(batch, "block_table", (1, -1), 2**30))


@pytest.mark.sanitizer
def test_invalid_lengths_offsets_and_plans(ops):
    batch = Batch(ops, create_mla_case([70, 2500, 33], [1, 2, 1]))
    check_metadata_error(batch, slice(1, 3), **replace_entry(batch, "seq_lens", 1, 2**31 - 1))
    check_metadata_error(batch, slice(None), **replace_entry(batch, "cu_seqlens_q", 2, 0))
    plan = ops.plan(**{**batch.arguments, **replace_entry(batch, "seq_lens", 1, 40)})
    check_metadata_error(batch, slice(1, 3), plan=plan)
