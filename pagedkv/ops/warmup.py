"""Compile and load a layer's kernels before the first request."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pagedkv.core import arguments, checks
from pagedkv.formats import layouts
from pagedkv.ops.attention.api import paged_attention, varlen_attention
from pagedkv.ops.block_copy import copy_blocks
from pagedkv.ops.kv_cache import gather_kv, write_kv
from pagedkv.ops.merge import merge_states

_STORAGE = ("kv_format", "k_scale", "v_scale")


def warmup(
    q_heads: int,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    dtype: torch.dtype | None = None,
    index_dtype: torch.dtype = torch.int32,
    varlen: bool = False,
    backend: str | None = None,
    **options: Any,
) -> None:
    """Compile and load the kernels for one kind of layer, so that no request waits for them.

    It runs each op on empty sequences and does not change the contents of the caches.

    Args:
        q_heads: the number of query heads.
        k_cache, v_cache: one layer's caches.
        dtype: of the queries. It defaults to the caches' dtype, and is required with a
            `kv_format`.
        index_dtype: of block tables, lengths and offsets.
        varlen: also prepare `varlen_attention` on 16- or 32-bit keys.
        backend: "cuda", "triton" or "reference". None: the first that supports each op.
        options: those of `paged_attention`. For `table_offsets`, `q_offsets`, `kv_starts`,
            `tree_mask`, `k_new` and `v_new`, True stands for a tensor.
    """
    k_cache = arguments.as_tensor("k_cache", k_cache)
    v_cache = arguments.as_tensor("v_cache", v_cache)
    dtype = dtype or k_cache.dtype
    checks.check_dtype("dtype, that of the queries,", dtype, checks.FLOAT_DTYPES)
    checks.check_dtype("index_dtype", index_dtype, checks.INDEX_DTYPES)
    q_heads, device = checks.check_integer("q_heads", q_heads, 1), k_cache.device
    storage = {name: options.pop(name, None) for name in _STORAGE}
    k_shape, v_shape = layouts.get_row_shapes(k_cache, v_cache, storage["kv_format"])
    q, k, v = (
        torch.zeros((1, *shape), dtype=dtype, device=device)
        for shape in ((q_heads, *k_shape[1:]), k_shape, v_shape)
    )
    offsets = torch.zeros(2, dtype=index_dtype, device=device)
    lengths, table = offsets[:1], offsets[None]

    placeholders = {
        "table_offsets": offsets,
        "q_offsets": lengths,
        "kv_starts": lengths,
        "tree_mask": lengths.long(),
        "k_new": k,
        "v_new": v,
    }
    for name, tensor in placeholders.items():
        value = options.pop(name, None)
        if value is not None and value is not False:
            options[name] = tensor
    if "table_offsets" in options:
        table = offsets
    slopes = options.get("alibi_slopes")
    if isinstance(slopes, Tensor) and slopes.dim() == 2:
        options["alibi_slopes"] = slopes[:1]
    options.update(backend=backend, return_lse=True)

    for cu_seqlens_q in (None, offsets):
        out, lse = paged_attention(
            q, k_cache, v_cache, table, lengths, cu_seqlens_q, **storage, **options
        )
    merge_states([out] * 2, [lse] * 2, backend=backend)
    if varlen:
        for name in ("table_offsets", "k_new", "v_new"):
            options.pop(name, None)
        varlen_attention(q, k, v, offsets, offsets, **options)

    latent = v_cache.data_ptr() == k_cache.data_ptr()
    caches = [k_cache] if latent else [k_cache, v_cache]
    for slot_dtype in checks.INDEX_DTYPES:
        padding = torch.full((1,), -1, dtype=slot_dtype, device=device)
        write_kv(k, None if latent else v, k_cache, v_cache, padding, **storage, backend=backend)
        gather_kv(k_cache, v_cache, padding, dtype=dtype, **storage, backend=backend)
        if len(k_cache):
            copy_blocks(
                caches, torch.zeros((1, 2), dtype=slot_dtype, device=device), backend=backend
            )
