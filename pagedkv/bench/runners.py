"""Runners for pagedkv's ops on a batch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import pagedkv
from pagedkv.bench.inputs import TOLERANCE, Batch
from pagedkv.bench.timers import Runner
from pagedkv.bench.workload import get_format_options

PLANS_PER_SAMPLE = 16


def _get_common_arguments(batch: Batch, backend: str | None) -> dict[str, Any]:
    """Return the arguments after the caches that `plan` and `paged_attention` have in common."""
    workload = batch.workload
    return {
        "block_table": batch.block_table,
        "seq_lens": batch.seq_lens,
        "cu_seqlens_q": None if workload.is_decode else batch.cu_seqlens_q,
        "window": workload.window,
        "softcap": workload.softcap,
        "backend": backend,
        **(get_format_options(workload.kv_format) if workload.kv_format else {}),
    }


def make_attention_runner(
    batch: Batch,
    backend: str | None,
    *,
    planned: bool = False,
    packed: bool = False,
    kv_format: str | None = None,
    tree: bool = False,
    append: str | None = None,
    **overrides: Any,
) -> Runner:
    """Return a runner for `pagedkv.paged_attention`.

    Args:
        batch: the inputs.
        backend: the backend's name, or None for the default.
        planned: make a plan here, outside the timed call.
        packed: read a copy of the caches in vLLM's layout.
        kv_format: read caches of this format instead of the batch's.
        tree: give each sequence a random tree mask.
        append: write the query tokens' keys and values, "fused" into the call or "separate".
        overrides: arguments to add or replace, such as `batch_invariant=True`.
    """
    batch = batch.get_batch_in_format(kv_format) if kv_format else batch
    workload = batch.workload
    q = batch.q
    layers = batch.packed_layers if packed or workload.layout == "packed" else batch.layers
    options = {**_get_common_arguments(batch, backend), **overrides}
    if tree:
        options["tree_mask"] = batch.tree_mask
    if planned:
        options["plan"] = pagedkv.plan(q, *layers[0], **options)
    options["out"] = batch.out
    if not append and workload.appends:
        append = "fused"
    if append == "fused":
        options["k_new"], options["v_new"] = batch.new_rows
    table, lens, offsets = map(options.pop, ("block_table", "seq_lens", "cu_seqlens_q"))

    def attend(k_cache: Tensor, v_cache: Tensor) -> Any:
        return pagedkv.paged_attention(q, k_cache, v_cache, table, lens, offsets, **options)

    runner = batch.make_runner(attend, layers)
    if tree:
        runner = replace(runner, compute_error=batch.tree_check.compute_error)
    if append == "separate":
        k, v = batch.new_rows
        slots = batch.new_slots
        storage = get_format_options(workload.kv_format)

        def write_and_attend(k_cache: Tensor, v_cache: Tensor) -> Any:
            pagedkv.write_kv(k, v, k_cache, v_cache, slots, **storage, backend=backend)
            return attend(k_cache, v_cache)

        runner = replace(runner, call=write_and_attend)
    return batch.require_append(runner) if append else runner


def make_plan_runner(batch: Batch, backend: str | None) -> Runner:
    """Return a runner for `pagedkv.plan` on `batch` and `backend`.

    The plan is checked through the result of an attention call that uses it.
    """
    packed = batch.workload.layout == "packed"
    tensors = (batch.q, *(batch.packed_layers if packed else batch.layers)[0])
    options = _get_common_arguments(batch, backend)
    stale = {**options, "seq_lens": torch.zeros_like(batch.seq_lens)}
    plan = pagedkv.plan(*tensors, **options)
    check = batch.check
    return Runner(
        lambda: pagedkv.plan(*tensors, **options, out=plan),
        [()] * PLANS_PER_SAMPLE,
        lambda _: pagedkv.plan(*tensors, **stale, out=plan),
        lambda _: check.compute_error(pagedkv.paged_attention(*tensors, **options, plan=plan)),
        TOLERANCE,
    )
