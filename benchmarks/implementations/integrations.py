"""Decode through each integration. With `-i host`, these show each one's host overhead.

The `via-ops*` implementations are the comparison: the public ops, on preconverted tensors.
"""

from __future__ import annotations

import importlib.util
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import pagedkv
from benchmarks.harness.implementation import Implementation, skip_unless
from pagedkv.bench import Batch
from pagedkv.bench.timers import Runner
from pagedkv.integrations import vllm_legacy
from pagedkv.integrations.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

# What a Llama layer of transformers passes in addition to q, k and v.
LAYER_OPTIONS = {"dropout": 0.0, "scaling": None, "position_ids": None, "use_cache": True}


def require_plain_decode(batch: Batch) -> None:
    """Skip `batch` unless it is 16-bit decode without a window, softcap or latent attention."""
    workload = batch.workload
    skip_unless(
        workload.is_decode
        and not (workload.kv_format or workload.window or workload.softcap or workload.latent_dim)
    )


def require_packed_decode(batch: Batch) -> None:
    """Skip `batch` unless it is plain decode with a block size that the packed layout supports."""
    require_plain_decode(batch)
    skip_unless(batch.workload.block_size % 8 == 0)


def get_common_length(batch: Batch) -> int:
    """Return the length of all sequences of `batch`. Skip it if they differ."""
    require_plain_decode(batch)
    skip_unless(len(set(batch.workload.kv_lens)) == 1)
    return batch.workload.kv_lens[0]


def make_key_offsets(batch: Batch) -> Tensor:
    """Return FlashAttention's `cu_seqlens_k` for `batch`."""
    return torch.nn.functional.pad(batch.seq_lens.cumsum(0), (1, 0)).int()


# Attention alone


def prepare_ops(batch: Batch) -> Runner:
    """Prepare `paged_attention` on `batch` without `out=`.

    The signatures of FlashAttention and transformers also require allocating the output.
    """
    require_plain_decode(batch)
    q, table, lens = batch.q, batch.block_table, batch.seq_lens
    return batch.make_runner(lambda k, v: pagedkv.paged_attention(q, k, v, table, lens))


def prepare_flash_attn(batch: Batch) -> Runner:
    """Prepare `flash_attn_with_kvcache` on `batch`."""
    require_plain_decode(batch)
    q, table, lens = batch.q[:, None], batch.block_table, batch.seq_lens
    return batch.make_runner(
        lambda k, v: flash_attn_with_kvcache(
            q, k, v, cache_seqlens=lens, block_table=table, causal=True
        )
    )


def prepare_ops_ragged(batch: Batch) -> Runner:
    """Prepare `paged_attention` on `batch` with `cu_seqlens_q`."""
    require_plain_decode(batch)
    q, pages = batch.q, (batch.block_table, batch.seq_lens, batch.cu_seqlens_q)
    return batch.make_runner(lambda k, v: pagedkv.paged_attention(q, k, v, *pages))


def prepare_flash_attn_varlen(batch: Batch) -> Runner:
    """Prepare `flash_attn_varlen_func` on `batch` with a block table."""
    require_plain_decode(batch)
    q, table = batch.q, batch.block_table
    sizes = (batch.cu_seqlens_q, make_key_offsets(batch), 1, max(batch.workload.kv_lens))
    return batch.make_runner(
        lambda k, v: flash_attn_varlen_func(q, k, v, *sizes, causal=True, block_table=table)
    )


def prepare_vllm_legacy(batch: Batch) -> Runner:
    """Prepare legacy vLLM's `paged_attention_v1` on `batch`."""
    require_packed_decode(batch)
    workload = batch.workload
    heads = (workload.heads.kv, workload.heads.dim**-0.5)
    pages = (batch.block_table, batch.seq_lens, workload.block_size, max(workload.kv_lens))

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        vllm_legacy.paged_attention_v1(batch.out, batch.q, k_cache, v_cache, *heads, *pages)
        return batch.out

    return batch.make_runner(attend, batch.packed_layers)


def prepare_vllm(batch: Batch) -> Runner:
    """Prepare vLLM's attention on `batch`, in a layer that reuses the first layer's plan."""
    require_plain_decode(batch)
    skip_unless(importlib.util.find_spec("vllm.v1.attention.backend"))
    from pagedkv.integrations.vllm.backend import PagedKVImpl

    heads = batch.workload.heads
    first, later = (PagedKVImpl(heads.query, heads.dim, heads.dim**-0.5, heads.kv) for _ in "12")
    metadata = SimpleNamespace(
        query_start_loc=batch.cu_seqlens_q,
        seq_lens=batch.seq_lens,
        block_table=batch.block_table,
        causal=True,
        plans={},
    )
    # Keys and values share one tensor here.
    layers = [(torch.cat(layer, dim=3).transpose(1, 2), None) for layer in batch.layers]
    first.forward(None, batch.q, None, None, layers[0][0], metadata, batch.out)
    return batch.make_runner(
        lambda cache, _: later.forward(None, batch.q, None, None, cache, metadata, batch.out),
        layers,
    )


def prepare_transformers(batch: Batch) -> Runner:
    """Prepare the attention function of `generate` on `batch`."""
    length = get_common_length(batch)
    from pagedkv.integrations.transformers.attention import attend
    from pagedkv.integrations.transformers.pages import History, LayerBlocks, create_pages

    q = batch.q[:, :, None]
    states = [rows[:, :, None] for rows in batch.new_rows]
    mask = make_decode_mask(batch, length)
    histories = (
        History(LayerBlocks(*layer, batch.block_table, None), 0, length, q.dtype)
        for layer in batch.layers
    )
    layers = [create_pages(history, *states) for history in histories]
    return batch.make_runner(lambda k, v: attend(None, q, k, v, mask, **LAYER_OPTIONS)[0], layers)


def make_decode_mask(batch: Batch, length: int) -> Any:
    """Return transformers' mask for a decode step of `batch` on `length` keys."""
    from pagedkv.integrations.transformers.mask import create_mask

    return create_mask(
        batch.workload.sequence_count, 1, length, length - 1, allow_is_causal_skip=True
    )


# Appending a token, and attention


def prepare_ops_append(batch: Batch) -> Runner:
    """Prepare `paged_attention` on `batch` with the fused append."""
    require_plain_decode(batch)
    q, table, lens = batch.q, batch.block_table, batch.seq_lens
    k_new, v_new = batch.new_rows

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        return pagedkv.paged_attention(q, k_cache, v_cache, table, lens, k_new=k_new, v_new=v_new)

    return batch.require_append(batch.make_runner(attend))


def prepare_ops_unfused(batch: Batch) -> Runner:
    """Prepare `write_kv` followed by `paged_attention` on `batch`."""
    require_plain_decode(batch)
    q, table, lens = batch.q, batch.block_table, batch.seq_lens
    k, v = batch.new_rows

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        pagedkv.write_kv(k, v, k_cache, v_cache, batch.new_slots)
        return pagedkv.paged_attention(q, k_cache, v_cache, table, lens)

    return batch.require_append(batch.make_runner(attend))


def prepare_flash_attn_append(batch: Batch) -> Runner:
    """Prepare `flash_attn_with_kvcache` on `batch` with new keys and values."""
    require_plain_decode(batch)
    q, k_new, v_new = (rows[:, None] for rows in (batch.q, *batch.new_rows))
    table, lens = batch.block_table, batch.seq_lens - 1
    runner = batch.make_runner(
        lambda k, v: flash_attn_with_kvcache(
            q, k, v, k_new, v_new, cache_seqlens=lens, block_table=table, causal=True
        )
    )
    return batch.require_append(runner)


def prepare_transformers_append(batch: Batch) -> Runner:
    """Prepare both calls of a layer in `generate` on `batch`: the cache update and attention."""
    length = get_common_length(batch)
    from pagedkv.integrations.transformers.attention import attend
    from pagedkv.integrations.transformers.cache import CacheSettings, PagedLayer

    q, k_new, v_new = (rows[:, :, None] for rows in (batch.q, *batch.new_rows))
    layer = PagedLayer(CacheSettings(batch.workload.block_size), None)
    mask = make_decode_mask(batch, length)
    earlier = (cache[batch.block_table].flatten(1, 2)[:, : length - 1] for cache in batch.layers[0])
    layer.update(*(states.transpose(1, 2) for states in earlier))
    layer.get_mask_sizes(1)

    def run_step() -> Tensor:
        layer._length = length - 1  # the same step again; `crop` would launch kernels
        k, v = layer.update(k_new, v_new)
        return attend(None, q, k, v, mask, **LAYER_OPTIONS)[0]

    return batch.make_runner(run_step, [()])


def prepare_transformers_batch(batch: Batch) -> Runner:
    """Prepare a decode step of `generate_batch` on `batch`, in a layer after the first."""
    require_plain_decode(batch)
    from pagedkv.integrations.transformers.batching import LayerViews, attend

    states = [rows[None].transpose(1, 2) for rows in (batch.q, *batch.new_rows)]
    pools = batch.layers[0]
    layers = dict.fromkeys((0, 1), LayerViews(0, None, pools, pools))
    step_arguments = {
        "cache": SimpleNamespace(pagedkv_layers=layers, allow_block_sharing=True),
        "cu_seq_lens_q": batch.cu_seqlens_q,
        "cu_seq_lens_k": make_key_offsets(batch),
        "block_table": [batch.block_table],
        "write_index": [],
        **LAYER_OPTIONS,
    }
    first, later = (SimpleNamespace(layer_idx=index) for index in layers)
    attend(first, *states, None, **step_arguments)
    runner = batch.make_runner(
        lambda *_: attend(later, *states, None, **step_arguments)[0], batch.layers[:1]
    )
    return batch.require_append(runner)


# New tokens after a cached prefix


def prepare_ops_prefix(batch: Batch) -> Runner:
    """Prepare attention over the cached prefix and the new tokens of `batch`, and their merge."""
    require_packed_decode(batch)
    q, table = batch.q, batch.block_table
    prefix_lens = batch.seq_lens - 1
    k, v = batch.new_rows
    offsets = batch.cu_seqlens_q

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        prefix_partial = pagedkv.paged_attention(
            q, k_cache, v_cache, table, prefix_lens, offsets, q_offsets=prefix_lens, return_lse=True
        )
        suffix_partial = pagedkv.varlen_attention(q, k, v, offsets, offsets, return_lse=True)
        return pagedkv.merge_states(
            (prefix_partial[0], suffix_partial[0]),
            (prefix_partial[1], suffix_partial[1]),
            out=batch.out,
        )[0]

    return batch.make_runner(attend, batch.packed_layers)


def prepare_vllm_legacy_prefix(batch: Batch) -> Runner:
    """Prepare legacy vLLM's `context_attention_fwd` on `batch`."""
    require_packed_decode(batch)
    rows = (batch.q, *batch.new_rows, batch.out)
    pages = (batch.block_table, batch.cu_seqlens_q[:-1], batch.seq_lens, batch.seq_lens - 1, 1)

    def attend(k_cache: Tensor, v_cache: Tensor) -> Tensor:
        vllm_legacy.context_attention_fwd(*rows, "auto", k_cache, v_cache, *pages)
        return batch.out

    return batch.make_runner(attend, batch.packed_layers)


IMPLEMENTATIONS = [
    Implementation("via-ops", "ours", "pagedkv", prepare_ops),
    Implementation("via-flash-attn", "ours", "pagedkv", prepare_flash_attn),
    Implementation("via-vllm-legacy", "ours", "pagedkv", prepare_vllm_legacy),
    Implementation("via-vllm", "ours", "vllm", prepare_vllm),
    Implementation("via-transformers", "ours", "transformers", prepare_transformers),
    Implementation("via-ops-ragged", "ours", "pagedkv", prepare_ops_ragged),
    Implementation("via-flash-attn-varlen", "ours", "pagedkv", prepare_flash_attn_varlen),
    Implementation("via-ops-append", "ours", "pagedkv", prepare_ops_append),
    Implementation("via-ops-write", "ours", "pagedkv", prepare_ops_unfused),
    Implementation("via-flash-attn-append", "ours", "pagedkv", prepare_flash_attn_append),
    Implementation("via-transformers-append", "ours", "transformers", prepare_transformers_append),
    Implementation("via-transformers-batch", "ours", "transformers", prepare_transformers_batch),
    Implementation("via-ops-prefix", "ours", "pagedkv", prepare_ops_prefix),
    Implementation("via-vllm-legacy-prefix", "ours", "pagedkv", prepare_vllm_legacy_prefix),
]
