"""Float32 reference attention on a sample of a workload's rows, to check a timed call."""

from __future__ import annotations

import random
from itertools import accumulate
from typing import Callable

import torch
from torch import Tensor

from pagedkv.bench.workload import Workload

SAMPLED_SEQUENCE_COUNT = 16
SAMPLED_QUERY_COUNT = 24


def _sample_indices(count: int, max_count: int) -> list[int]:
    """Return up to `max_count` indices below `count`: both ends and a stratified sample."""
    if count <= max_count:
        return list(range(count))
    rng = random.Random(count)
    edges = [count * i // (max_count - 2) for i in range(max_count - 1)]
    return sorted({0, count - 1, *map(rng.randrange, edges, edges[1:])})


def _compute_reference(
    workload: Workload,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    masked_out: Tensor | None,
) -> Tensor:
    """Return attention for queries at `positions`. `masked_out` replaces the causal mask."""
    grouped = q.float().unflatten(1, (workload.heads.kv, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * workload.heads.dim**-0.5
    if workload.softcap:
        scores = torch.tanh(scores / workload.softcap) * workload.softcap
    if masked_out is None:
        distance = positions[:, None] - torch.arange(len(k), device=q.device)
        masked_out = (distance < 0) | (distance >= (workload.window or len(k)))
    probabilities = scores.masked_fill(masked_out, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("hgqk,khd->qhgd", probabilities, v).flatten(1)


def _expand_tree_mask(masks: Tensor, first_position: int, length: int) -> Tensor:
    """Return [queries, length]: True where `masks` excludes a key from `first_position` on."""
    bits = torch.arange(length, device=masks.device) - first_position
    return (bits >= 0) & (masks[:, None] >> bits.clamp_min(0) & 1 == 0)


class AccuracyCheck:
    """The reference output for a sample of the rows of `q`.

    Args:
        workload: the shape and options of the call.
        q: all queries of the batch.
        read_sequence: returns the cached keys and values of a sequence index, in float32.
        tree_mask: one bit mask for each query, which replaces the causal mask.
    """

    def __init__(
        self,
        workload: Workload,
        q: Tensor,
        read_sequence: Callable[[int], tuple[Tensor, Tensor]],
        tree_mask: Tensor | None = None,
    ) -> None:
        self._token_count = len(q)
        q_starts = [0, *accumulate(workload.q_lens)]
        longest_sequences = (lens.index(max(lens)) for lens in (workload.q_lens, workload.kv_lens))
        all_rows, expected = [], []
        sampled_sequences = _sample_indices(workload.sequence_count, SAMPLED_SEQUENCE_COUNT)
        for seq in sorted({*sampled_sequences, *longest_sequences}):
            query_count, length = workload.q_lens[seq], workload.kv_lens[seq]
            first_position = length - query_count
            query_indices = _sample_indices(query_count, SAMPLED_QUERY_COUNT)
            queries = torch.tensor(query_indices, device=q.device)
            rows = queries + q_starts[seq]
            masked_out = None
            if tree_mask is not None:
                masked_out = _expand_tree_mask(tree_mask[rows], first_position, length)
            k, v = read_sequence(seq)
            positions = queries + first_position
            all_rows.append(rows)
            expected.append(_compute_reference(workload, q[rows], k, v, positions, masked_out))
        self._rows = torch.cat(all_rows)
        self._expected = torch.cat(expected)

    def compute_error(self, out: Tensor) -> float:
        """Return the maximum relative error of a sampled token of `out`.

        The result is infinite if any element of `out` is not finite.
        """
        if not out.isfinite().all():
            return torch.inf
        difference = out.reshape(self._token_count, -1)[self._rows].float() - self._expected
        return float((difference.norm(dim=1) / self._expected.norm(dim=1).clamp_min(1e-6)).max())
