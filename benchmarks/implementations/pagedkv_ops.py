"""The implementations that call pagedkv's ops directly."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from torch import Tensor

import pagedkv
from benchmarks.harness.implementation import Implementation, skip_unless
from benchmarks.workloads.cache_ops import MoveBatch, WriteBatch
from pagedkv.bench import Batch, make_attention_runner, make_plan_runner
from pagedkv.bench.timers import Runner
from pagedkv.core.kv_formats import KV_FORMATS
from pagedkv.core.limits import MAX_TREE_QUERIES


def prepare_with_offsets(batch: Batch) -> Runner:
    """Prepare decode on `batch` with `cu_seqlens_q`, which some engines always pass."""
    skip_unless(batch.workload.is_decode)
    return make_attention_runner(batch, "cuda", planned=True, cu_seqlens_q=batch.cu_seqlens_q)


def prepare_packed(batch: Batch) -> Runner:
    """Prepare `batch` on the packed layout, without a plan: engines with that layout make none."""
    skip_unless(batch.workload.block_size % 8 == 0 and not batch.workload.latent_dim)
    return make_attention_runner(batch, "cuda", packed=True)


def prepare_replayed(batch: Batch) -> Runner:
    """Prepare `batch` for capture with no cached history, and replay at the workload's lengths."""
    seq_lens = batch.seq_lens.clone()
    return replace(
        make_attention_runner(batch, "cuda", seq_lens=seq_lens),
        before_capture=lambda: seq_lens.copy_(batch.cu_seqlens_q.diff()),
        before_timing=lambda: seq_lens.copy_(batch.seq_lens),
    )


def prepare_quantised(batch: Batch, backend: str, kv_format: str) -> Runner:
    """Prepare `batch` on `backend` with caches of `kv_format`. The baselines read 16-bit caches."""
    workload = batch.workload
    skip_unless(not (workload.kv_format or workload.latent_dim) and workload.layout == "dense")
    skip_unless(workload.heads.dim % KV_FORMATS[kv_format].head_dim_step == 0)
    return make_attention_runner(batch, backend, planned=True, kv_format=kv_format)


def prepare_tree(batch: Batch, backend: str) -> Runner:
    """Prepare `batch` on `backend` with a random tree mask."""
    workload = batch.workload
    skip_unless(1 < max(workload.q_lens) <= MAX_TREE_QUERIES and not workload.window)
    return make_attention_runner(batch, backend, planned=True, tree=True)


def prepare_unfused(batch: Batch, backend: str) -> Runner:
    """Prepare `batch` on `backend` with a separate `write_kv` instead of the fused append."""
    skip_unless(batch.workload.appends)
    return make_attention_runner(batch, backend, planned=True, append="separate")


def prepare_write(batch: WriteBatch, backend: str, packed: bool = False) -> Runner:
    """Prepare `write_kv` of `batch` on `backend`, to packed caches if `packed` is set."""

    def call(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
        pagedkv.write_kv(k, v, k_cache, v_cache, batch.slots, backend=backend)

    return batch.make_runner(call, packed)


def prepare_move(batch: MoveBatch, backend: str) -> Runner:
    """Prepare `swap_blocks` or `copy_blocks` of `batch` on `backend`."""
    sources, targets = list(batch.source), list(batch.target)
    if batch.is_swap:
        return batch.make_runner(
            lambda: pagedkv.swap_blocks(sources, targets, batch.pairs, backend=backend)
        )
    pairs = batch.pairs.to(batch.device)
    return batch.make_runner(lambda: pagedkv.copy_blocks(targets, pairs, backend=backend))


def make_backend_implementations(backend: str, package: str) -> list[Implementation]:
    """Return the variants that every `backend` has. They are skipped without `package`."""
    prepare_planned = partial(make_attention_runner, planned=True)
    variants = {
        "noplan": make_attention_runner,
        "int8": partial(prepare_quantised, kv_format="int8"),
        "int4": partial(prepare_quantised, kv_format="int4"),
        "invariant": partial(prepare_planned, batch_invariant=True),
        "tree": prepare_tree,
        "unfused": prepare_unfused,
    }
    return [
        Implementation(
            backend,
            "ours",
            package,
            *(
                partial(op, backend=backend)
                for op in (prepare_planned, prepare_write, prepare_move)
            ),
        ),
        *(
            Implementation(f"{backend}-{name}", "ours", package, partial(prepare, backend=backend))
            for name, prepare in variants.items()
        ),
        Implementation(
            f"{backend}-plan", "setup", package, partial(make_plan_runner, backend=backend)
        ),
    ]


IMPLEMENTATIONS = [
    *make_backend_implementations("cuda", "pagedkv._C"),
    Implementation("cuda-offsets", "ours", "pagedkv._C", prepare_with_offsets),
    Implementation(
        "cuda-packed",
        "ours",
        "pagedkv._C",
        prepare_packed,
        partial(prepare_write, backend="cuda", packed=True),
    ),
    Implementation("cuda-replayed", "ours", "pagedkv._C", prepare_replayed),
    *make_backend_implementations("triton", "triton"),
]
