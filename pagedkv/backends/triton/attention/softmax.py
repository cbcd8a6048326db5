# mypy: allow-untyped-defs
"""Score modifiers and online softmax.

The softmax state is float32: `row_max` and `row_sum` of shape `[rows]`, and the unnormalised
`accumulator` of shape `[rows, channels]`.
"""

from __future__ import annotations

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _tanh(x):
    # The exponential form cancels near zero, where a large cap would magnify its error.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.02, series, 1 - 2 / (tl.math.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def modify_scores(raw_scores, scale, softcap, slope, position, key, C: tl.constexpr):
    """Apply `scale`, any `softcap` and any ALiBi `slope` to `raw_scores`, which is Q K^T.

    `scale`, `slope` and `position` have an entry for each row, and `key` one for each column.
    """
    if C.SOFTCAP:
        scores = softcap * _tanh(raw_scores * (scale / softcap)[:, None])
    else:
        scores = raw_scores * scale[:, None]
    if C.ALIBI:
        scores -= slope[:, None] * tl.abs((position[:, None] - key[None, :]).to(tl.float32))
    return scores


@triton.jit
def get_safe_max(row_max):
    """Return `row_max` with 0 for -inf, so that a fully masked row does not compute inf - inf."""
    return tl.where(row_max == -INFINITY, 0.0, row_max)


@triton.jit
def update_online_softmax(row_max, scores, log2_scale, BIAS: tl.constexpr):
    """Return the new `row_max`, the rescale factor for the state, and the probabilities P.

    `row_max` and `scores * log2_scale` are base-2 exponents, and `log2_scale` is positive.
    `row_max` is kept `BIAS` below the true maximum, so that P uses the upper range of float16: it
    underflows below 2^-24, where the sum over many keys can still matter next to one dominant key.
    """
    tile_max = tl.max(scores, 1) * log2_scale
    if BIAS > 0:
        # The rounding error of a huge score would make its probability overflow float16.
        tile_max -= tl.where(tl.abs(tile_max) < 1048576.0, BIAS * 1.0, 0.0)
    new_row_max = tl.maximum(row_max, tile_max)
    safe_max = get_safe_max(new_row_max)
    return (
        new_row_max,
        tl.math.exp2(row_max - safe_max),
        tl.math.exp2(scores * log2_scale - safe_max[:, None]),
    )


@triton.jit
def update_row_statistics(row_max, row_sum, lse):
    """Add a partial result's `lse` to `row_max` and `row_sum`.

    Return them, the rescale factor for the accumulator, and the weight of the partial result.
    """
    new_row_max = tl.maximum(row_max, lse)
    safe_max = get_safe_max(new_row_max)
    rescale_factor, partial_weight = tl.exp(row_max - safe_max), tl.exp(lse - safe_max)
    # The FMA is explicit, since the compiler might contract, and so round, differently in each use.
    return (
        new_row_max,
        tl.math.fma(row_sum, rescale_factor, partial_weight),
        rescale_factor,
        partial_weight,
    )


@triton.jit
def accumulate_partial(accumulator, rescale_factor, out, partial_weight):
    """Return `accumulator * rescale_factor + out * partial_weight`, with an explicit FMA."""
    return tl.math.fma(
        accumulator, tl.broadcast_to(rescale_factor, accumulator.shape), out * partial_weight
    )


@triton.jit
def merge_partial(row_max, row_sum, accumulator, out, lse):
    """Add the partial result `out`, `lse` to a state whose `row_max` is a natural logarithm."""
    row_max, row_sum, rescale_factor, partial_weight = update_row_statistics(row_max, row_sum, lse)
    out = tl.where(lse[:, None] == -INFINITY, 0.0, out)  # an empty result is uninitialised
    return (
        row_max,
        row_sum,
        accumulate_partial(accumulator, rescale_factor[:, None], out, partial_weight[:, None]),
    )


@triton.jit
def create_softmax_state(rows, WIDTH: tl.constexpr):
    """Return an empty state with the length of the vector `rows` and `WIDTH` channels."""
    row_sum = tl.zeros(rows.shape, tl.float32)
    return row_sum - INFINITY, row_sum, tl.zeros([rows.shape[0], WIDTH], tl.float32)


@triton.jit
def finalise_softmax(row_max, row_sum, accumulator):
    """Return the output and LSE of a state: 0 and -inf if it is empty, NaN if `row_sum` is NaN."""
    return accumulator * tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None], row_max + tl.log(
        row_sum
    )
