"""Random merges of partial results."""

import math

import torch

from tests.fuzzing.generators import draw_storage
from tests.support.batch import make_strided


def check_merge(ops, kernel_rng, data_rng):
    """Check `merge_states` on random partial results against float64."""
    case = draw_storage(ops, kernel_rng)
    partial_count = data_rng.draw_log_uniform(1, 40)
    row_shape = (case.q_heads, case.v_head_dim)
    token_count = data_rng.draw_log_uniform(
        1, (1 << 23 if ops.is_large else 1 << 19) // (partial_count * math.prod(row_shape))
    )
    outs = ops.randn(partial_count, token_count, *row_shape, dtype=case.dtype)
    lses = 3 * ops.randn(*outs.shape[:3], dtype=torch.float32) + data_rng.choice([0, 0, -500, 1000])
    is_empty = torch.rand_like(lses) < data_rng.choice([0, 0.1, 0.9])
    lses[is_empty] = -math.inf
    rescale_factors = lses.double().softmax(0).nan_to_num()[..., None]
    expected = (rescale_factors * outs).sum(0)
    outs[is_empty] = math.nan

    arguments = [list(outs), list(lses)] if data_rng.maybe_choose(0.7) else [outs, lses]
    if kernel_rng.maybe_choose(0.3):
        arguments = [[out.transpose(0, 1).contiguous().transpose(0, 1) for out in outs]]
        arguments.append([make_strided(lse) for lse in lses])
    out, lse = ops.merge_states(*arguments)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps, atol=1e-5)
    torch.testing.assert_close(lse.double(), lses.double().logsumexp(0), rtol=2e-7, atol=1e-5)
