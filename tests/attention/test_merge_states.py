"""merge_states: combining partial attention results by their log-sum-exp."""

import math

import pytest
import torch

from tests.support.batch import Batch, make_strided
from tests.support.cases import Case, each_mainloop
from tests.support.reference import assert_same_bits


def create_state(ops, value, lse):
    out = torch.full((3, 8, 128), value, dtype=torch.float16, device=ops.device)
    return out, torch.full((3, 8), lse, dtype=torch.float32, device=ops.device)


@pytest.mark.interpreter
def test_lse_is_a_natural_logarithm(ops):
    out, lse = ops.merge_states(
        *zip(create_state(ops, 0, math.log(96)), create_state(ops, 4, math.log(32)))
    )
    assert (out == 1).all() and (lse - math.log(128)).abs().max() < 1e-5


@pytest.mark.interpreter
def test_empty_partials_are_ignored(ops):
    empty = create_state(ops, 0, -math.inf)
    empty_with_nan = create_state(ops, math.nan, -math.inf)
    finite = create_state(ops, 3, -7)
    for partials, expected in [
        ((empty, empty), empty),
        ((empty_with_nan, finite), finite),
        ((finite, empty_with_nan), finite),
    ]:
        out, lse = ops.merge_states(*zip(*partials))
        assert_same_bits(out, expected[0])
        torch.testing.assert_close(lse, expected[1])


def test_out_is_filled_and_returned(ops):
    out = create_state(ops, math.nan, 0)[0]
    assert (
        ops.merge_states(*zip(create_state(ops, 1, 0), create_state(ops, 3, 0)), out=out)[0] is out
    )
    assert (out == 2).all()


def test_nan_partial_propagates(ops):
    nan_state = create_state(ops, math.nan, math.nan)
    for other in (create_state(ops, 1, 0), create_state(ops, 0, -math.inf)):
        for partials in ((nan_state, other), (other, nan_state)):
            assert all(result.isnan().all() for result in ops.merge_states(*zip(*partials)))


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 5, 3, 8), marks=pytest.mark.interpreter),
        (2, 70000, 1, 8),
        pytest.param((5, 33, 7, 120), marks=pytest.mark.interpreter),
        (70, 2, 4, 512),
        (2, 0, 8, 64),
    ],
)
def test_random_strided_partials(ops, shape, dtype):
    ops.require(dtype)
    outs = ops.randn(*shape, dtype=dtype)
    lses = 3 * ops.randn(*shape[:3], dtype=torch.float32) + 1000
    expected = (lses.double().softmax(0)[..., None] * outs).sum(0)
    head_major = outs[0].transpose(0, 1).contiguous().transpose(0, 1)
    strided = ([head_major, *outs[1:]], [make_strided(lses[0]), *lses[1:]])
    for partials in ((outs, lses), strided):
        out, lse = ops.merge_states(*partials)
        torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
        torch.testing.assert_close(lse, lses.logsumexp(0))


@each_mainloop
def test_context_attended_in_two_splits(ops, query_count):
    batch = Batch(ops, Case([700, 90], sinks=True, alibi="heads").with_queries(query_count))
    positions = batch.arguments["seq_lens"] - query_count
    split_positions = ops.tensor([300, 90])
    prefix_partial = batch.run(seq_lens=split_positions, q_offsets=positions)
    suffix_partial = batch.run(kv_starts=split_positions, sinks=None)
    batch.assert_close_to_reference(*ops.merge_states(*zip(prefix_partial, suffix_partial)))
