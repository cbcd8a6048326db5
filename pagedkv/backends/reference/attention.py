"""Attention, one sequence at a time and in chunks, so that memory does not grow with length.

Nothing that is done for a sequence depends on the others, so every call is batch invariant.
"""

from __future__ import annotations

import math
from typing import Iterator, Sequence

import torch
from torch import Tensor

from pagedkv.backends.reference.cache import check_scales, reject_capture, report_error
from pagedkv.backends.reference.storage import CHUNK_ELEMENTS, Storage
from pagedkv.core import metadata, scales
from pagedkv.core.limits import MAX_LENGTH
from pagedkv.core.padding import fill_padding
from pagedkv.core.specs import AttentionSpec, AttentionTensors

QUERY_CHUNK = 256
_PLAN_RECORD_SIZE = 4


class Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.plan_size = _PLAN_RECORD_SIZE * spec.sequence_count

    def plan(self, tensors: AttentionTensors) -> None:
        """There is nothing to schedule. A plan only records what it was made for."""
        assert tensors.plan is not None
        sequences, errors = self._read_sequences(tensors._replace(plan=None, block_table=None))
        report_error("plan", tensors.q.device, next(iter(errors.values()), None))
        records = [value for sequence in sequences for value in _get_plan_record(sequence)]
        tensors.plan[: len(records)] = tensors.plan.new_tensor(records)

    def attend(self, tensors: AttentionTensors) -> None:
        out, lse = tensors.out, tensors.lse
        assert out is not None
        tensors = metadata.convert_to_plain_form(self.spec.metadata_form, tensors)
        sequences, errors = self._read_sequences(tensors)
        report_error(self.spec.op, out.device, next(iter(errors.values()), None))
        if self.spec.k.fp8:
            k_scale, v_scale = check_scales(
                self.spec.op,
                out.device,
                scales.select_scale(tensors.k_scale, self.spec.k.scale),
                scales.select_scale(tensors.v_scale, self.spec.v.scale),
                must_be_equal=self.spec.appends_keys_only,
            )
            tensors = tensors._replace(k_scale=k_scale, v_scale=v_scale)
        if tensors.k_new is not None:
            self._append(tensors, sequences)
        if lse is None:
            lse = out.new_empty(out.shape[:2], dtype=torch.float32)

        fill_padding(out, lse, tensors.sinks)
        for rows in errors:
            out[rows.start : rows.stop] = lse[rows.start : rows.stop] = math.nan
        with torch.autocast(out.device.type, enabled=False):
            for sequence in sequences:
                if sequence.rows in errors:
                    continue
                for rows in _split_range(sequence.rows, QUERY_CHUNK):
                    chunk = slice(rows.start, rows.stop)
                    out[chunk], lse[chunk] = self._attend_rows(tensors, sequence, rows)

    def _read_sequences(
        self, tensors: AttentionTensors
    ) -> tuple[list[metadata.Sequence], dict[range, str]]:
        """Return the sequences, and an error message for each range of invalid rows."""
        reject_capture(tensors.q.device)
        error = metadata.find_query_offsets_error(self.spec, tensors.cu_seqlens_q)
        if error is not None:
            return [], {range(len(tensors.q)): error}
        sequences = metadata.read_sequences(self.spec, tensors)
        plan = None
        if tensors.plan is not None:
            plan = tensors.plan[: self.plan_size].view(-1, _PLAN_RECORD_SIZE).tolist()
        errors = {}
        for sequence in sequences:
            error = metadata.find_sequence_error(self.spec, sequence, tensors.block_table)
            index, record = sequence.batch_index, _get_plan_record(sequence)
            if error is None and plan is not None and plan[index] != record:
                error = (
                    f"plan is stale: sequence {index} had (length, queries, q_offset, kv_start) "
                    f"{plan[index]}, got {record}"
                )
            if error is not None:
                errors[sequence.rows] = error
        return sequences, errors

    def _append(self, tensors: AttentionTensors, sequences: list[metadata.Sequence]) -> None:
        spec, table, device = self.spec, tensors.block_table, tensors.q.device
        sequences = [s for s in sequences if metadata.find_sequence_error(spec, s, None) is None]
        for sequence in sequences:
            report_error(spec.op, device, metadata.find_append_error(spec, sequence, table))
        for new, cache in zip((tensors.k_new, tensors.v_new), self._create_storages(tensors)):
            if new is None:
                continue
            for sequence in sequences:
                for keys in _split_range(sequence.get_new_keys(), CHUNK_ELEMENTS // new[0].numel()):
                    positions = torch.arange(keys.start, keys.stop, device=device)
                    rows = positions + sequence.rows.stop - sequence.length
                    slots = self._get_slots(table, sequence, positions)
                    is_in_cache = (slots >= 0) & (slots < spec.k.blocks * spec.k.block_size)
                    cache.write(slots[is_in_cache], new[rows[is_in_cache]])

    def _create_storages(self, tensors: AttentionTensors) -> tuple[Storage, Storage]:
        return (
            Storage(self.spec.k, tensors.k, tensors.k_scale, keys=True),
            Storage(self.spec.v, tensors.v, tensors.v_scale, keys=False),
        )

    def _attend_rows(
        self, tensors: AttentionTensors, sequence: metadata.Sequence, rows: range
    ) -> tuple[Tensor, Tensor]:
        """Axes: h is the KV head, g the query head within its group, q the query, k the key."""
        spec, device = self.spec, tensors.q.device
        k_cache, v_cache = self._create_storages(tensors)
        # A copy, since the order of a matrix product's sums can depend on strides and alignment.
        q = tensors.q[rows.start : rows.stop].float().clone(memory_format=torch.contiguous_format)
        q = q.unflatten(1, (spec.k.heads, -1))
        first_position = sequence.position + rows.start - sequence.rows.start
        q_positions = first_position + torch.arange(len(rows), device=device)

        # Online softmax. A sink is a first key with no value.
        row_max = q.new_full(q.shape[:3], -math.inf)
        if tensors.sinks is not None:
            row_max[:] = tensors.sinks.reshape(spec.k.heads, -1)
        row_sum = torch.ones_like(row_max)
        accumulator = q.new_zeros((*q.shape[:3], spec.v.head_dim))

        elements_per_key = max(row_max.numel(), spec.k.heads * spec.k.head_dim)
        for keys in _split_range(
            sequence.get_visible_keys(spec, rows), CHUNK_ELEMENTS // elements_per_key
        ):
            k_positions = torch.arange(keys.start, keys.stop, device=device)
            slots = self._get_slots(tensors.block_table, sequence, k_positions)
            dot_products = torch.einsum("qhgd,khd->qhgk", q, k_cache.read(slots).float())
            distances = (k_positions - q_positions[:, None])[:, None, None]
            scores = self._compute_scores(
                dot_products, distances, tensors.alibi_slopes, sequence.batch_index
            )
            if tensors.tree_mask is None:
                is_masked = self._get_window_mask(distances)
            else:
                bits = tensors.tree_mask[rows.start : rows.stop]
                is_masked = _get_tree_mask(bits, k_positions - sequence.position)[:, None, None]
            scores.masked_fill_(is_masked, -math.inf)

            previous, row_max = row_max, torch.maximum(row_max, scores.amax(-1))
            rescale_factor = _exp_relative_to_max(previous, row_max)
            probabilities = _exp_relative_to_max(scores, row_max[..., None])
            row_sum = row_sum * rescale_factor + probabilities.sum(-1)
            values = torch.einsum("qhgk,khd->qhgd", probabilities, v_cache.read(slots).float())
            accumulator = accumulator * rescale_factor[..., None] + values

        out, lse = _normalise(accumulator, row_sum, row_max)
        return out.flatten(1, 2), lse.flatten(1, 2)

    def _get_slots(self, table: Tensor | None, sequence: metadata.Sequence, keys: Tensor) -> Tensor:
        if table is None:
            return sequence.entries.start + keys
        block_size = self.spec.k.block_size
        # Clamped, so that no block outside the cache can overflow into it.
        blocks = sequence.get_blocks(table)[keys // block_size].long()
        blocks = blocks.clamp(-1, self.spec.k.blocks)
        return blocks * block_size + keys % block_size

    def _compute_scores(
        self, dot_products: Tensor, distances: Tensor, slopes: Tensor | None, sequence: int
    ) -> Tensor:
        spec = self.spec
        scores = spec.scale * dot_products
        if spec.softcap is not None:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        if slopes is not None:
            slopes = slopes[sequence] if slopes.dim() == 2 else slopes
            scores -= slopes.reshape(spec.k.heads, -1, 1) * distances.abs()
        return scores

    def _get_window_mask(self, distances: Tensor) -> Tensor:
        is_masked = torch.zeros_like(distances, dtype=torch.bool)
        if self.spec.window_left is not None:
            is_masked |= distances < -self.spec.window_left
        if self.spec.window_right is not None:
            is_masked |= distances > self.spec.window_right
        return is_masked


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    row_max = torch.stack(list(lses)).amax(0)
    row_sum = torch.zeros_like(row_max)
    accumulator = torch.zeros_like(out, dtype=torch.float32)
    for part_out, part_lse in zip(outs, lses):
        weight = _exp_relative_to_max(part_lse, row_max)
        row_sum += weight
        # The output of a partial result over no keys may hold anything.
        accumulator += weight[..., None] * part_out.masked_fill(part_lse.isneginf()[..., None], 0)
    out[:], lse[:] = _normalise(accumulator, row_sum, row_max)


def _get_tree_mask(bits: Tensor, tokens: Tensor) -> Tensor:
    """Return the masked `[queries, keys]`. `tokens` counts from the first query token."""
    return (tokens >= 0) & ((bits[:, None] >> tokens.clamp(min=0)) & 1 == 0)


def _exp_relative_to_max(score: Tensor, row_max: Tensor) -> Tensor:
    """exp(score - row_max), but 0 where both are -inf."""
    return torch.exp(score - row_max.masked_fill(row_max.isneginf(), 0))


def _normalise(accumulator: Tensor, row_sum: Tensor, row_max: Tensor) -> tuple[Tensor, Tensor]:
    return accumulator / row_sum.masked_fill(row_sum == 0, 1)[..., None], row_max + row_sum.log()


def _split_range(indices: range, size: int) -> Iterator[range]:
    size = max(size, 1)
    return (indices[start : start + size] for start in range(0, len(indices), size))


def _get_plan_record(sequence: metadata.Sequence) -> list[int]:
    length = min(max(sequence.length, -1), MAX_LENGTH + 1)  # to fit int32
    return [length, len(sequence.rows), sequence.position, sequence.kv_start]
