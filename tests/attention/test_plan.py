"""One plan is valid for every layer of a step, and for no other call."""

import pytest
import torch

import pagedkv
from tests.support.batch import Batch
from tests.support.cases import Case, each_mainloop, on_kernels
from tests.support.reference import assert_same_bits

MIXED = Case([900, 0, 40, 300, 77], [1, 0, 4, 200, 1], rows=210)


@pytest.mark.sanitizer
@pytest.mark.interpreter
def test_layers_share_a_plan(ops):
    case = MIXED.replace(kv_format="e4m3", sinks=True, alibi="heads", window=250)
    plan = ops.plan(**Batch(ops, case).arguments)
    Batch(ops, case.replace(seed=1, blocks=200, scale=0.05)).check(plan=plan)
    Batch(ops, case.replace(seed=2, layout="head-major", scales="heads")).check(plan=plan)


def test_plan_neither_writes_nor_depends_on_new_tokens(ops):
    batch = Batch(ops, MIXED.replace(append=True))
    before = batch.arguments["k_cache"].clone()
    plan = ops.plan(**batch.arguments)
    assert_same_bits(batch.arguments["k_cache"], before)
    Batch(ops, MIXED).check(plan=plan)
    batch.check(plan=ops.plan(**Batch(ops, MIXED).arguments))


@each_mainloop
def test_plan_is_refreshed_in_place(ops, query_count):
    first, second = (
        Batch(ops, Case(lengths, width=200).with_queries(query_count))
        for lengths in ([5, 9], [3000, 0])
    )
    plan = ops.plan(**first.arguments)
    first.check(plan=plan)
    assert ops.plan(**second.arguments, out=plan) is plan
    second.check(plan=plan)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": 211}, "tokens = 210.*211"),
        ({"q_heads": 4}, "q_heads = 8.*4"),
        ({"head_dim": 64}, "head_dim"),
        ({"block_size": 32}, "v_cache"),
        ({"kv_format": "e5m2"}, "k_cache.dtype"),
        ({"layout": "packed"}, "rank"),
        ({"lengths": [900], "queries": [1]}, "sequences = 5.*1"),
        ({"window": 8}, "left window"),
        ({"causal": False}, "right window"),
        ({"kv_starts": [0] * 5}, "kv_starts"),
        ({"softcap": 30.0}, "softcap"),
        ({"tree": "random"}, "tree_mask given = False.*True"),
        ({"batch_invariant": True}, "batch_invariant = False.*True"),
    ],
    ids=str,
)
@pytest.mark.backends("reference", "cuda")
def test_plan_for_another_call_is_rejected(ops, changes, message):
    plan = ops.plan(**Batch(ops, MIXED).arguments)
    with pytest.raises(ValueError, match=f"plan was made for .*{message}"):
        Batch(ops, MIXED.replace(**changes)).run(plan=plan)


@on_kernels
def test_plan_of_another_backend_or_device_is_rejected(ops):
    batch = Batch(ops, MIXED)
    with pytest.raises(ValueError, match="plan was made for the reference backend"):
        batch.run(plan=pagedkv.plan(**batch.arguments, backend="reference"))
    on_host = {
        name: value.cpu() if torch.is_tensor(value) else value
        for name, value in batch.arguments.items()
    }
    with pytest.raises(ValueError, match="plan.* cpu"):
        batch.run(plan=pagedkv.plan(**on_host))
