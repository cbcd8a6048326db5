"""The kernels in vLLM 0.22.1's wheel: vLLM's, FlashAttention-3 and FlashMLA."""

from __future__ import annotations

import enum
import importlib
import importlib.util
import logging
import sys
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch import Tensor

from benchmarks.harness.implementation import FP8_ARITHMETIC_TOLERANCE, Implementation, skip_unless
from benchmarks.workloads.cache_ops import MoveBatch, WriteBatch
from pagedkv.bench import TOLERANCE, Batch
from pagedkv.bench.timers import Runner

V1_MAX_LENGTH = 40_000  # its scores must fit in shared memory
V1_HEAD_DIMS = (32, 64, 80, 96, 112, 120, 128, 192, 256)
V2_PARTITION = 512
MAX_SPLIT_BYTES = 4 << 30  # of partial results; a larger batch fills the GPU without split-KV
TRITON_SEGMENTS = 16
TRITON_FULL_GRID = 128  # vLLM splits the keys until sequences x KV heads reaches this


@lru_cache(maxsize=None)
def load_library(library: str) -> None:
    """Register the ops of vLLM's `library` without importing the engine, which takes seconds."""
    (directory,) = importlib.util.find_spec("vllm").submodule_search_locations
    torch.ops.load_library(str(Path(directory, f"{library}.abi3.so")))


def order_arguments(op: Any, **named: Any) -> list[Any]:
    """Return the `named` arguments in the order of the schema of `op`, and None for the others.

    Keyword arguments would add host time to the timed call.
    """
    names = [argument.name for argument in op.default._schema.arguments]
    if unknown := set(named) - set(names):
        raise TypeError(f"this version of {op} takes no {sorted(unknown)}")
    return [named.get(name) for name in names]


def is_hopper() -> bool:
    """Return whether the current GPU has compute capability 9.x."""
    return torch.cuda.get_device_capability()[0] == 9


def prepare_flash_attention_3(batch: Batch, num_splits: int) -> Runner:
    """Prepare FlashAttention-3 on `batch`. With `num_splits=0` it selects the split count."""
    workload = batch.workload
    heads = workload.heads
    skip_unless(is_hopper() and num_splits * batch.out.numel() * 4 <= MAX_SPLIT_BYTES)
    skip_unless(
        not workload.kv_format or (batch.q.dtype == torch.bfloat16 and not workload.latent_dim)
    )
    load_library("vllm_flash_attn/_vllm_fa3_C")
    ops = torch.ops._vllm_fa3_C
    # With an fp8 cache it takes fp8 queries and computes in fp8.
    q = batch.q.to(batch.layers[0][0].dtype)
    layers = batch.layers
    latent_q = None
    if workload.latent_dim:
        # The channels that are also values go through a separate QK GEMM.
        latent_q, q = q[..., : workload.latent_dim], q[..., workload.latent_dim :]
        layers = [(k[..., workload.latent_dim :], v) for k, v in layers]
    descale = (
        torch.ones(workload.sequence_count, heads.kv, device=batch.device)
        if workload.kv_format
        else None
    )
    common = {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "seqused_k": batch.seq_lens,
        "max_seqlen_q": max(workload.q_lens),
        "max_seqlen_k": max(workload.kv_lens),
        "is_causal": True,
        "window_size_left": workload.window - 1 if workload.window else -1,
        "window_size_right": 0 if workload.window else -1,
        "num_splits": num_splits,
        "sm_margin": 0,
    }
    schedule_arguments = order_arguments(
        ops.get_scheduler_metadata,
        batch_size=workload.sequence_count,
        num_heads=heads.query,
        num_heads_k=heads.kv,
        headdim=q.shape[2],
        headdim_v=workload.v_head_dim,
        qkv_dtype=q.dtype,
        page_size=workload.block_size,
        max_seqlen_k_new=0,
        has_softcap=workload.softcap is not None,
        **common,
    )
    after_qkv = order_arguments(
        ops.fwd,
        q_v=latent_q,
        out=batch.out,
        page_table=batch.block_table,
        q_descale=descale,
        k_descale=descale,
        v_descale=descale,
        softmax_scale=heads.dim**-0.5,
        softcap=workload.softcap or 0.0,
        is_rotary_interleaved=True,
        scheduler_metadata=ops.get_scheduler_metadata(*schedule_arguments),
        cp_world_size=1,
        cp_rank=0,
        **common,
    )[3:]
    tolerance = FP8_ARITHMETIC_TOLERANCE if workload.kv_format else TOLERANCE
    return batch.make_runner(lambda k, v: ops.fwd(q, k, v, *after_qkv)[0], layers, tolerance)


def prepare_flash_mla(batch: Batch) -> Runner:
    """Prepare FlashMLA's decode kernel on `batch`."""
    workload = batch.workload
    skip_unless(
        is_hopper()
        and workload.latent_dim
        and len(set(workload.q_lens)) == 1
        and workload.block_size == 64
    )
    skip_unless(not (workload.window or workload.softcap or workload.kv_format))
    load_library("_flashmla_C")
    decode = torch.ops._flashmla_C.dense_decode_fwd
    q = batch.q.unflatten(0, (workload.sequence_count, -1))
    causal = not workload.is_decode
    fixed = (
        workload.latent_dim,
        batch.seq_lens,
        batch.block_table,
        workload.heads.dim**-0.5,
        causal,
    )
    # A call without a schedule makes one and returns it.
    _, _, tiles, splits = decode(q, batch.layers[0][0], *fixed, None, None, None)
    return batch.make_runner(lambda k, _: decode(q, k, *fixed, tiles, splits, None)[0])


def prepare_paged_attention(batch: Batch, version: int) -> Runner:
    """Prepare `paged_attention_v1` or `_v2`, by `version`, on packed caches of `batch`."""
    workload = batch.workload
    heads = workload.heads
    max_length = max(workload.kv_lens)
    skip_unless(
        workload.is_decode and workload.block_size in (8, 16, 32) and heads.dim in V1_HEAD_DIMS
    )
    skip_unless(not (workload.window or workload.softcap or workload.latent_dim))
    skip_unless(version == 2 or max_length <= V1_MAX_LENGTH)
    load_library("_C")
    op = getattr(torch.ops._C, f"paged_attention_v{version}")
    leading = [batch.out, batch.q]
    if version == 2:
        partial_shape = (workload.sequence_count, heads.query, -(-max_length // V2_PARTITION))
        sums, maxima = torch.empty(2, *partial_shape, device=batch.device)
        leading[1:1] = [sums, maxima, batch.q.new_empty(*partial_shape, heads.dim)]
    one = torch.ones((), device=batch.device)
    trailing = order_arguments(
        op,
        num_kv_heads=heads.kv,
        scale=heads.dim**-0.5,
        block_tables=batch.block_table,
        seq_lens=batch.seq_lens,
        block_size=workload.block_size,
        max_seq_len=max_length,
        kv_cache_dtype="fp8" if workload.kv_format else "auto",
        k_scale=one,
        v_scale=one,
        tp_rank=0,
        blocksparse_local_blocks=0,
        blocksparse_vert_stride=0,
        blocksparse_block_size=64,
        blocksparse_head_sliding_step=0,
    )[len(leading) + 2 :]

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        op(*leading, k_cache, v_cache, *trailing)
        return batch.out

    return batch.make_runner(attend, batch.packed_layers)


@lru_cache(maxsize=None)
def import_triton_kernel() -> Any:
    """Import the module of vLLM's Triton kernel.

    A copy of only vLLM's kernel files has no `__init__.py`. In that case, the names that the module
    imports from the engine are stubbed here.
    """
    if importlib.util.find_spec("vllm").origin is None:
        import triton.language

        modes = ["NONE", "FP8_PER_TENSOR", "INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD"]
        quant_mode = enum.IntEnum("KVQuantMode", modes, start=0)
        gpu = SimpleNamespace(fp8_dtype=lambda: torch.float8_e4m3fn)
        sys.modules["vllm.envs"] = SimpleNamespace(VLLM_BATCH_INVARIANT=False)
        sys.modules["vllm.logger"] = SimpleNamespace(init_logger=logging.getLogger)
        sys.modules["vllm.platforms"] = SimpleNamespace(current_platform=gpu)
        sys.modules["vllm.triton_utils"] = SimpleNamespace(triton=triton, tl=triton.language)
        sys.modules["vllm.v1.kv_cache_interface"] = SimpleNamespace(KVQuantMode=quant_mode)
    return importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")


def prepare_triton_attention(batch: Batch) -> Runner:
    """Prepare vLLM's Triton kernel on `batch`."""
    workload = batch.workload
    heads = workload.heads
    skip_unless(not workload.latent_dim)
    module = import_triton_kernel()
    max_split_sequences = TRITON_FULL_GRID // heads.kv
    segments = (max_split_sequences, heads.query, TRITON_SEGMENTS)
    padded_dim = 1 << (heads.dim - 1).bit_length()
    ones = torch.ones(1, device=batch.device).expand(workload.sequence_count, heads.kv)
    modes = module.KVQuantMode
    options = {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "max_seqlen_q": max(workload.q_lens),
        "seqused_k": batch.seq_lens,
        "max_seqlen_k": max(workload.kv_lens),
        "softmax_scale": heads.dim**-0.5,
        "causal": True,
        "window_size": (workload.window - 1 if workload.window else -1, 0),
        "block_table": batch.block_table,
        "softcap": workload.softcap or 0.0,
        "q_descale": None,
        "k_descale": ones if workload.kv_format else None,
        "v_descale": ones if workload.kv_format else None,
        "seq_threshold_3D": max_split_sequences,
        "num_par_softmax_segments": TRITON_SEGMENTS,
        "softmax_segm_output": torch.empty(*segments, padded_dim, device=batch.device),
        "softmax_segm_max": torch.empty(segments, device=batch.device),
        "softmax_segm_expsum": torch.empty(segments, device=batch.device),
        "kv_quant_mode": modes.FP8_PER_TENSOR if workload.kv_format else modes.NONE,
    }

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        module.unified_attention(batch.q, k_cache, v_cache, batch.out, **options)
        return batch.out

    return batch.make_runner(attend)


def make_write_function(slots: Tensor, packed: bool) -> Callable[..., None]:
    """Return `write(k, v, k_cache, v_cache)` for `slots`, in the packed layout if `packed`."""
    load_library("_C")
    ops = torch.ops._C_cache_ops
    op = ops.reshape_and_cache if packed else ops.reshape_and_cache_flash
    one = torch.ones((), device=slots.device)
    return lambda *tensors: op(*tensors, slots, "auto", one, one)


def prepare_write(batch: WriteBatch, packed: bool) -> Runner:
    """Prepare vLLM's cache write on `batch`, in the packed layout if `packed`."""
    return batch.make_runner(make_write_function(batch.slots, packed), packed)


def add_cache_write(baseline: Implementation) -> Implementation:
    """Return `baseline` with vLLM's cache write before its attention on workloads that append."""

    def prepare(batch: Batch) -> Runner:
        if not batch.workload.appends:
            return baseline.attend(batch)
        skip_unless(importlib.util.find_spec("vllm"))
        runner = baseline.attend(batch)
        rows = batch.new_rows
        write_rows = make_write_function(batch.new_slots, baseline.reads_packed)

        def call(*caches: Tensor) -> Tensor:
            write_rows(*rows, *caches)
            return runner.call(*caches)

        return batch.require_append(replace(runner, call=call))

    return replace(baseline, attend=prepare) if baseline.attend else baseline


def prepare_swap(batch: MoveBatch) -> Runner:
    """Prepare vLLM's batched swap on `batch`, with its address lists precomputed."""
    skip_unless(batch.is_swap)
    load_library("_C")
    block_bytes = batch.workload.block_bytes

    def get_addresses(tensors: Tensor, blocks: Tensor) -> Tensor:
        return torch.cat([tensor.data_ptr() + blocks * block_bytes for tensor in tensors])

    sources, targets = map(get_addresses, (batch.source, batch.target), batch.pairs.T)
    sizes = torch.full_like(sources, block_bytes)
    return batch.make_runner(
        lambda: torch.ops._C_cache_ops.swap_blocks_batch(sources, targets, sizes)
    )


IMPLEMENTATIONS = [
    Implementation("fa3", "paged", "vllm", partial(prepare_flash_attention_3, num_splits=0)),
    Implementation(
        "fa3-split32", "paged", "vllm", partial(prepare_flash_attention_3, num_splits=32)
    ),
    Implementation("flashmla", "paged", "vllm", prepare_flash_mla),
    Implementation(
        "vllm-v1", "paged", "vllm", partial(prepare_paged_attention, version=1), reads_packed=True
    ),
    Implementation(
        "vllm-v2", "paged", "vllm", partial(prepare_paged_attention, version=2), reads_packed=True
    ),
    Implementation("vllm-triton", "paged", "vllm", prepare_triton_attention),
    Implementation(
        "vllm-cache", "paged", "vllm", write=partial(prepare_write, packed=False), move=prepare_swap
    ),
    Implementation("vllm-cache-packed", "paged", "vllm", write=partial(prepare_write, packed=True)),
]
