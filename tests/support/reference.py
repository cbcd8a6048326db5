"""Attention in float64 on unpaged keys, and a row-by-row comparison with it, without pagedkv."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch

UNWRITTEN = -31744.0  # fills `out` before a call; exact in every dtype
_MAX_SCORES_PER_CHUNK = 1 << 24


class Expected(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    magnitude: torch.Tensor  # the largest channel of sum(p |v|), which rounding errors scale with
    score_magnitude: torch.Tensor  # scale |q| |k| / sqrt(head_dim), probability-weighted over keys


def compute_attention(q, k, v, query_counts, lengths, **options):
    """Return the `Expected` result of attention, computed in float64.

    `q`, `k` and `v` hold the concatenated tokens of all sequences, whose sizes are `query_counts`
    and `lengths`. `options` are the mask and score options of `paged_attention`.
    """
    out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float64)
    expected = Expected(out, *(torch.full_like(out[..., 0], fill) for fill in (-math.inf, 0, 0)))
    if options.get("sinks") is not None:
        expected.lse[:] = options["sinks"]

    # Sequences of similar size are padded to one shape and computed together.
    groups = defaultdict(list)
    first_row = first_key = 0
    for sequence_index, (query_count, length) in enumerate(zip(query_counts, lengths)):
        if query_count and length:
            sequence = (sequence_index, first_row, query_count, first_key, length)
            groups[query_count.bit_length() // 2, length.bit_length()].append(sequence)
        first_row, first_key = first_row + query_count, first_key + length
    for group in groups.values():
        query_count, length = max(s[2] for s in group), max(s[4] for s in group)
        step = max(1, _MAX_SCORES_PER_CHUNK // (len(group) * length * q.shape[1]))
        sequences = torch.tensor(group, device=q.device)
        for start in range(0, query_count, step):
            stop = min(start + step, query_count)
            _compute_query_chunk(expected, q, k, v, sequences, start, stop, length, **options)
    return expected


def _compute_query_chunk(
    expected, q, k, v, sequences, start, stop, max_length, *, scale=None, causal=True, window=None,
    q_offsets=None, kv_starts=None, softcap=None, alibi_slopes=None, sinks=None, tree_mask=None,
):  # fmt: skip
    """Fill `expected` for queries `start:stop` of `sequences`, with keys padded to `max_length`."""
    sequence_index, first_row, query_count, first_key, length = sequences[:, :, None].unbind(1)
    query = torch.arange(start, stop, device=q.device)
    key = torch.arange(max_length, device=q.device)
    rows = first_row + torch.minimum(query, query_count - 1)
    keys = first_key + torch.minimum(key, length - 1)
    q_position = query + (length - query_count if q_offsets is None else q_offsets[sequence_index])
    distance = q_position[:, :, None] - key

    visible = (key < length)[:, None].expand_as(distance)
    if kv_starts is not None:
        visible = visible & (key >= kv_starts[sequence_index])[:, None]
    if tree_mask is not None:
        token = (key - (q_position - query)[:, :1])[:, None]
        is_bit_set = (tree_mask[rows][:, :, None] >> token.clamp(0, 63)) & 1 == 1
        visible = visible & ((token < 0) | (is_bit_set & (token < query_count[:, :, None])))
    elif causal:
        visible = visible & (distance >= 0)
    if isinstance(window, int):
        visible = visible & (distance < window)
    elif window is not None:
        left, right = (math.inf if side is None else side for side in window)
        visible = visible & (distance <= left) & (-distance <= right)

    grouped = q[rows].double().unflatten(2, (k.shape[1], -1))
    scale = q.shape[2] ** -0.5 if scale is None else scale
    scores = scale * torch.einsum("sqhgd,skhd->sqhgk", grouped, k[keys].double()).flatten(2, 3)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        slopes = alibi_slopes[sequence_index] if alibi_slopes.dim() == 2 else alibi_slopes
        scores -= slopes.double()[..., None] * distance.abs()[:, :, None]
    scores.masked_fill_(~visible[:, :, None], -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    probabilities = (scores - lse[..., None]).exp_().masked_fill_(~visible[:, :, None], 0)
    probabilities = probabilities.unflatten(2, (k.shape[1], -1))
    values = v[keys].double()
    out = torch.einsum("sqhgk,skhd->sqhgd", probabilities, values).flatten(2, 3)
    magnitude = (
        torch.einsum("sqhgk,skhd->sqhgd", probabilities, values.abs_()).flatten(2, 3).amax(-1)
    )
    k_norms = torch.einsum("sqhgk,skh->sqhg", probabilities, k[keys].double().norm(dim=-1))
    # With a sink, the probabilities sum to less than 1.
    k_norms = (k_norms / probabilities.sum(-1)).nan_to_num()
    score_magnitude = (
        (grouped.norm(dim=-1) * k_norms).flatten(2, 3) * abs(scale) * q.shape[2] ** -0.5
    )

    unpadded = torch.nonzero(query < query_count, as_tuple=True)
    for destination, chunk in zip(expected, (out, lse, magnitude, score_magnitude)):
        destination[rows[unpadded]] = chunk[unpadded]


def find_mismatches(
    out,
    lse,
    expected,
    query_counts,
    lengths,
    *,
    exact_probabilities=False,
    quantised=False,
    row_mask=None,
):
    """Return a report of the rows of `out` and `lse` that differ from `expected`, or None.

    `lse` may be None. `query_counts` and `lengths` assign rows to sequences in the report, and
    `row_mask` selects the rows to compare.

    Rounding the probabilities and the output costs half an epsilon each, and the tolerance is twice
    their sum. With `exact_probabilities`, only the output is rounded. A float32 score has an error
    of a few ULP, which grows with its magnitude.

    From a `quantised` cache a kernel may also round keys, values and rotated queries. The values
    cost half an epsilon. The others perturb a score at random, with a standard deviation of 0.3
    epsilon times its `score_magnitude`; the tolerance is 2 epsilon times `score_magnitude`.
    """
    lse_magnitude = expected.lse.abs().nan_to_num(posinf=0)
    epsilon = torch.finfo(out.dtype).eps
    rounding_error = ((1 if exact_probabilities else 2) + 0.5 * quantised) * epsilon
    score_noise = 2 * epsilon * expected.score_magnitude if quantised else 0
    tolerance = (rounding_error + score_noise + (lse_magnitude + 64) * 2**-21) * expected.magnitude
    tolerance += 1e-5 * (expected.magnitude > 0)  # probabilities that underflow fp16
    out_mismatches = ~((out - expected.out).abs() <= tolerance[..., None])
    lse_mismatches = torch.zeros_like(out_mismatches[..., 0])
    if lse is not None:
        lse_tolerance = (
            (2e-5 if exact_probabilities else 1e-3) + score_noise + lse_magnitude * 2**-20
        )
        lse_mismatches = ~((lse == expected.lse) | ((lse - expected.lse).abs() <= lse_tolerance))
    mismatches = out_mismatches.any(-1) | lse_mismatches
    if row_mask is not None:
        mismatches &= row_mask[:, None]
    if not mismatches.any():
        return None

    lines = [f"{int(mismatches.sum())} of {mismatches.numel()} (token, head) rows are incorrect"]
    row_sequences = [
        sequence_index
        for sequence_index, query_count in enumerate(query_counts)
        for _ in range(query_count)
    ]
    row_sequences = torch.tensor(
        row_sequences + [len(query_counts)] * (len(out) - len(row_sequences)), device=out.device
    )
    sequence_indices = row_sequences[mismatches.any(1)].unique().tolist()
    lines.append(
        f"in sequences {format_ranges(sequence_indices)} ({len(query_counts)} denotes padding)"
    )
    for sequence_index in sequence_indices[:4]:
        sequence_mismatches = mismatches & (row_sequences == sequence_index)[:, None]
        first_row = sum(query_counts[:sequence_index])
        tokens, heads = torch.nonzero(sequence_mismatches, as_tuple=True)
        values = out[sequence_mismatches]
        error_ratios = (
            (values - expected.out[sequence_mismatches]).abs()
            / tolerance[sequence_mismatches][:, None]
        ).nan_to_num(0)
        channels = torch.nonzero(out_mismatches[sequence_mismatches].any(0)).flatten().tolist()
        token, head = int(tokens[0]), int(heads[0])
        channel = int(out_mismatches[token, head].int().argmax())
        sample = (token, head, slice(channel, channel + 4))
        title = "padding"
        if sequence_index < len(query_counts):
            query_count, length = query_counts[sequence_index], lengths[sequence_index]
            title = f"sequence {sequence_index} ({query_count} queries, {length} keys)"
        lines += [
            f"{title}: queries {format_ranges((tokens - first_row).tolist())}, heads "
            f"{format_ranges(heads.tolist())}, channels {format_ranges(channels)}",
            f"  {int(values.isnan().sum())} NaN, {int(values.isinf().sum())} infinite and "
            f"{int((values == UNWRITTEN).sum())} unwritten of {values.numel()}; worst error "
            f"{float(error_ratios.max()):.3g} x tolerance; "
            f"{int(lse_mismatches[sequence_mismatches].sum())} incorrect LSEs",
            f"  query {token - first_row}, head {head}, channel {channel} on: got "
            f"{_format_values(out[sample])}, expected {_format_values(expected.out[sample])}; LSE "
            f"{None if lse is None else _format_values(lse[token, head])}, expected "
            f"{_format_values(expected.lse[token, head])}",
        ]
    return "\n".join(lines)


def assert_same_bits(actual, expected, label="the result"):
    """Assert that `actual` and `expected` are bitwise equal. A failure starts with `label`."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    mismatch_indices = torch.nonzero(actual.view(bits) != expected.view(bits).to(actual.device))
    if len(mismatch_indices):
        first = tuple(mismatch_indices[0].tolist())
        axes = "; ".join(format_ranges(axis.unique().tolist()) for axis in mismatch_indices.t())
        raise AssertionError(
            f"{label} {list(actual.shape)} differs in {len(mismatch_indices)} elements, "
            f"by axis at {axes}. "
            f"At {first}: got {actual[first].item()}, expected {expected[first].item()}"
        )


def format_ranges(indices):
    """Format the integers `indices` as ranges: [0, 1, 2, 5] gives "0-2,5"."""
    ranges = []
    for index in sorted(set(indices)):
        if ranges and ranges[-1][1] == index - 1:
            ranges[-1][1] = index
        else:
            ranges.append([index, index])
    text = ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in ranges[:12]
    )
    return (text or "none") + (f",...,{ranges[-1][1]}" if len(ranges) > 12 else "")


def _format_values(values):
    return " ".join(f"{value:.6g}" for value in values.flatten().tolist())
