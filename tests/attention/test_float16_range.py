"""Values that leave float16's range inside a kernel give correct rows or NaN."""

import math

import pytest
import torch

from tests.support.batch import Batch
from tests.support.cases import Case, each_format

# One query count for each mainloop.
each_query_count = pytest.mark.parametrize(
    "query_count", [pytest.param(1, marks=pytest.mark.interpreter), 4, 150]
)


@each_query_count
@pytest.mark.parametrize("max_score", [17.5, 20.0])
@pytest.mark.parametrize(
    "storage",
    [{"kv_format": "e4m3", "dtype": torch.bfloat16}, {"kv_format": "e5m2"}, {}],
    ids=["e4m3-bf16", "e5m2-fp16", "fp16"],
)
def test_many_small_probabilities_beside_a_dominant_key(ops, storage, max_score, query_count):
    """The first key has the value 0, so the output is made of probabilities below 2^-24."""

    def fill(q, k, v):
        q.zero_()
        k.zero_()
        q[..., 0], k[0, :, 0] = 1, 0.96
        v.fill_(76.8)
        v[0] = 0

    # These values are exact in fp8 with the scales of `Batch`. `batch_invariant` makes the splits
    # long.
    length = ops.select_size(16384, 1024)
    case = Case(
        [length], scale=max_score / 0.96, kv_heads=1, q_heads=4, batch_invariant=True, **storage
    )
    batch = Batch(ops, case.with_queries(query_count), fill)
    out, _ = batch.run()
    # The relative error of bfloat16 probabilities, plus the absolute error of float16 ones.
    tolerance = 2 * torch.finfo(torch.bfloat16).eps * batch.expected.out + 76.8 * length * 2**-34
    assert ((out - batch.expected.out).abs() <= tolerance).all()
    assert (batch.expected.out > 4 * tolerance).all()


def assert_correct_or_nan(batch):
    out, lse = batch.run()
    is_nan = out.isnan().all(2).all(1)
    assert out[~is_nan].isfinite().all()
    batch.assert_close_to_reference(out, lse, row_mask=~is_nan)


@each_query_count
@each_format
@pytest.mark.parametrize("sign", [1, -1])
def test_key_that_decodes_beyond_float16(ops, kv_format, sign, query_count):
    """Its score is moderate, but would be infinite if a channel decoded to infinity."""

    def fill(q, k, v):
        q.zero_()
        k.zero_()
        q[..., 0] = -sign * 2**-14
        k[3, :, :2] = k.new_tensor([sign * 65504, -sign * 65504])
        v[3] = 50

    case = Case([20], kv_format=kv_format, kv_heads=1, q_heads=4)
    assert_correct_or_nan(Batch(ops, case.with_queries(query_count), fill))


@each_query_count
def test_query_that_rotates_beyond_float16(ops, query_count):
    def fill(q, k, v):
        q.fill_(20000)
        k.fill_(-(2**-10))

    case = Case([20], kv_format="int4", kv_heads=1, q_heads=4, scale=1 / math.sqrt(20000))
    assert_correct_or_nan(Batch(ops, case.with_queries(query_count), fill))
