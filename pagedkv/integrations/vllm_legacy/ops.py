"""vLLM 0.6's ops on vLLM's cache layouts, so that each can replace its original independently.

Packed caches are keys `[blocks, kv_heads, head_dim / x, block_size, x]`, with 16 bytes in `x`, and
values `[blocks, kv_heads, head_dim, block_size]`. As in vLLM, scales apply only to fp8 caches.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

import pagedkv
from pagedkv.core.errors import postpone_reports
from pagedkv.formats.layouts import PACKED_VECTOR_BYTES
from pagedkv.integrations.common.index_cache import get_strided_range
from pagedkv.integrations.common.vllm_versions import get_kv_format
from pagedkv.integrations.vllm_legacy.block_pairs import split_pairs
from pagedkv.integrations.vllm_legacy.block_tables import clamp_lengths
from pagedkv.integrations.vllm_legacy.stream_order import order_after_earlier_moves
from pagedkv.ops.attention import build_request, run_request
from pagedkv.ops.block_copy import Pairs

__all__ = [
    "context_attention_fwd",
    "convert_fp8",
    "copy_blocks",
    "gather_cached_kv",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]

_CONVERSION_WIDTH = 256  # the largest head size that every backend supports


def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int | Tensor,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor | None = None,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """Decode one token for each sequence from a packed cache.

    Args:
        out: The output, `[seqs, heads, head_dim]`.
        query: The queries, `[seqs, heads, head_dim]`.
        key_cache: `[blocks, kv_heads, head_dim / x, block_size, x]`, with 16 bytes in `x`.
        value_cache: `[blocks, kv_heads, head_dim, block_size]`.
        num_kv_heads: The KV heads of the cache, or the `head_mapping` of vLLM 0.2, in which
            consecutive query heads share a KV head.
        scale: The factor of the scores.
        block_tables: `[seqs, max_blocks]`, the cache blocks of each sequence.
        seq_lens: `[seqs]`, the number of keys of each sequence.
        block_size: The block size of the cache.
        max_seq_len: A bound on `seq_lens`. If it exceeds the table, the lengths are clamped to the
            table with a `RuntimeWarning`.
        alibi_slopes: float32 ALiBi slopes, `[heads]`.
        kv_cache_dtype: "auto" for an unquantised cache, or "fp8", "fp8_e4m3" or "fp8_e5m2".
        k_scale, v_scale: The scales of an fp8 cache. `v_scale` defaults to `k_scale`.
        blocksparse_vert_stride: Must be 0 or 1: block-sparse attention is not supported.
        tp_rank, blocksparse_local_blocks, blocksparse_block_size: Ignored.
        blocksparse_head_sliding_step: Ignored.
    """
    if type(v_scale) is int:
        raise TypeError(
            f"v_scale must be a float or a tensor, got the int {v_scale}. Before 0.5.3, vLLM "
            "passes tp_rank at that position: take the op from ops_for(version)."
        )
    if blocksparse_vert_stride > 1:
        raise ValueError(
            "blocksparse_vert_stride must be 0 or 1, as pagedkv has no block-sparse attention, "
            f"got {blocksparse_vert_stride}"
        )
    shape = key_cache.shape
    if len(shape) != 5 or shape[3] != block_size:
        raise ValueError(
            f"key_cache must be [blocks, kv_heads, head_dim / x, block_size={block_size}, x], "
            f"got {list(shape)}"
        )
    if isinstance(num_kv_heads, Tensor):
        _check_head_mapping(num_kv_heads, query.shape[1], shape[1])
    elif num_kv_heads != shape[1]:
        raise ValueError(f"num_kv_heads must be key_cache's {shape[1]}, got {num_kv_heads}")
    capacity = block_tables.shape[-1] * block_size
    if max_seq_len > capacity:
        seq_lens = clamp_lengths(seq_lens, capacity)
    pagedkv.paged_attention(
        query,
        key_cache,
        value_cache,
        block_tables,
        seq_lens,
        scale=scale,
        alibi_slopes=alibi_slopes,
        out=out,
        **_get_format_options(kv_cache_dtype, k_scale, v_scale),
    )


def paged_attention_v2(
    out: Tensor, exp_sum: Tensor, max_logits: Tensor, tmp_out: Tensor, *args: Any, **kwargs: Any
) -> None:
    """Call `paged_attention_v1(out, *args, **kwargs)`.

    vLLM's split-KV workspaces `exp_sum`, `max_logits` and `tmp_out` are neither read nor written.
    """
    paged_attention_v1(out, *args, **kwargs)


def context_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    kv_cache_dtype: str,
    k_cache: Tensor,
    v_cache: Tensor,
    b_loc: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    b_ctx_len: Tensor,
    max_input_len: int,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sliding_window: int | None = None,
) -> None:
    """Compute causal attention of new tokens over a cached prefix and over themselves.

    Args:
        q: The queries, `[tokens, heads, head_dim]`.
        k, v: The new tokens, `[tokens, kv_heads, head_dim]`. They need not be in the cache.
        o: The output, with the shape of `q`.
        kv_cache_dtype: "auto" for an unquantised cache, or "fp8", "fp8_e4m3" or "fp8_e5m2".
        k_cache, v_cache: The packed caches, as for `paged_attention_v1`.
        b_loc: `[seqs, max_blocks]`, the cache blocks of each sequence.
        b_start_loc: `[seqs]`, each sequence's first row. Its rows end where the next one's begin.
        b_seq_len: Ignored.
        b_ctx_len: `[seqs]`, the number of cached tokens of each sequence.
        max_input_len: Ignored.
        k_scale, v_scale: The scales of an fp8 cache. `v_scale` defaults to `k_scale`.
        alibi_slopes: float32 ALiBi slopes, `[heads]`.
        sliding_window: If positive, the number of keys that a query attends to, including itself.
    """
    # vLLM 0.3 has padding rows after a sequence's real rows, where the causal mask excludes them.
    options: dict[str, Any] = {
        "window": sliding_window if sliding_window and sliding_window > 0 else None,
        "alibi_slopes": alibi_slopes,
        "metadata_form": "open_offsets",
    }
    format_options = _get_format_options(kv_cache_dtype, k_scale, v_scale)
    if k_cache.ndim == 5 and k_cache.shape[4] * k_cache.element_size() != PACKED_VECTOR_BYTES:
        # vLLM's kernel takes any `x`, and its tests use 8 for every dtype. The engine never does.
        k_cache = k_cache.permute(0, 3, 1, 2, 4).flatten(3)
        v_cache = v_cache.permute(0, 3, 1, 2).contiguous()
    cached_request = build_request(
        "paged_attention", q, k_cache, v_cache, b_loc, b_ctx_len, b_start_loc,
        q_offsets=b_ctx_len, **format_options, **options,
    )  # fmt: skip
    new_request = build_request(
        "varlen_attention", q, k, v, None, None, b_start_loc, b_start_loc, **options
    )
    with postpone_reports():
        outs, lses = zip(
            run_request(cached_request, return_lse=True), run_request(new_request, return_lse=True)
        )
        if not o.is_contiguous():
            o.copy_(pagedkv.merge_states(outs, lses)[0])
            return
    pagedkv.merge_states(outs, lses, out=o)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor | None = None,
) -> None:
    """Write keys and values to a cache. `reshape_and_cache_flash` is the same function.

    Args:
        key, value: `[tokens, kv_heads, head_dim]`.
        key_cache, value_cache: Packed caches, or `[blocks, block_size, kv_heads, head_dim]`.
        slot_mapping: `[tokens]`, each token's `block * block_size + offset`, or -1 to skip it.
        kv_cache_dtype: "auto" for an unquantised cache, or "fp8", "fp8_e4m3" or "fp8_e5m2".
        k_scale, v_scale: The scales of an fp8 cache. `v_scale` defaults to `k_scale`.
    """
    format_options = _get_format_options(kv_cache_dtype, k_scale, v_scale)
    pagedkv.write_kv(key, value, key_cache, value_cache, slot_mapping, **format_options)


reshape_and_cache_flash = reshape_and_cache


def gather_cached_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
) -> None:
    """Read keys and values from a cache.

    Args:
        key, value: The outputs, `[tokens, kv_heads, head_dim]`.
        key_cache, value_cache: The caches, as for `reshape_and_cache`.
        slot_mapping: `[tokens]`, each token's `block * block_size + offset`.
    """
    with postpone_reports():
        gathered: Any = pagedkv.gather_kv(key_cache, value_cache, slot_mapping)
    for name, target, rows in zip(("key", "value"), (key, value), gathered):
        if target.shape != rows.shape:
            raise ValueError(f"{name} must be {list(rows.shape)}, got {list(target.shape)}")
        target.copy_(rows)


def copy_blocks(
    key_caches: Sequence[Tensor],
    value_caches: Sequence[Tensor],
    block_mapping: Pairs,
) -> None:
    """Copy blocks within each cache, with the result of copying the pairs one by one.

    Args:
        key_caches, value_caches: The caches of all layers.
        block_mapping: `[pairs, 2]` of source and target, or a dict from a source to its targets.
    """
    caches = [*key_caches, *value_caches]
    if caches:
        copy = functools.partial(pagedkv.copy_blocks, caches)
        _move_in_order(copy, block_mapping, caches[0], caches[0])


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Pairs) -> None:
    """Copy blocks from one cache to another, with the result of copying the pairs one by one.

    Args:
        src, dst: The source and the target cache. Either may be in host memory.
        block_mapping: `[pairs, 2]` of source and target, or a dict from a source to its target.
    """
    _move_in_order(functools.partial(pagedkv.swap_blocks, src, dst), block_mapping, src, dst)


def convert_fp8(
    output: Tensor,
    input: Tensor,
    scale: float = 1.0,
    kv_dtype: str = "fp8",
) -> None:
    """Convert a cache to or from fp8. Exactly one of the two tensors has 1-byte elements.

    Args:
        output: The tensor to write. Elements are matched in row-major order, so its shape may
            differ from that of `input`.
        input: The tensor to convert.
        scale: The fp8 scale: a stored value times `scale` is the real value.
        kv_dtype: "fp8" or "fp8_e4m3" for e4m3, or "fp8_e5m2".
    """
    format_options: dict[str, Any] = {"kv_format": get_kv_format(kv_dtype), "k_scale": scale}
    if format_options["kv_format"] is None:
        raise ValueError(f"kv_dtype must name an fp8 format, got {kv_dtype!r}")
    is_encoding = output.element_size() == 1
    element_count = input.numel()
    if output.numel() != element_count or is_encoding == (input.element_size() == 1):
        raise ValueError(
            "output and input must have the same number of elements, and just one of them must be "
            f"fp8, got {output.dtype} {list(output.shape)} and {input.dtype} {list(input.shape)}"
        )
    if element_count == 0:
        return
    # The conversion is elementwise, so any tensor can be viewed as a cache of one-row blocks.
    elements = input.contiguous().view(-1)
    padding = -element_count % _CONVERSION_WIDTH
    if padding or elements.data_ptr() % PACKED_VECTOR_BYTES:
        elements = torch.cat([elements, elements.new_zeros(padding)])
    rows = elements.view(-1, 1, _CONVERSION_WIDTH)
    slots = get_strided_range(len(rows), 1, rows.device)
    with postpone_reports():
        if is_encoding:
            converted = torch.empty_like(rows, dtype=output.dtype)
            pagedkv.write_kv(rows, None, converted.unsqueeze(1), None, slots, **format_options)
        else:
            converted, _ = pagedkv.gather_kv(
                rows.unsqueeze(1), None, slots, dtype=output.dtype, **format_options
            )
    output.copy_(converted.view(-1)[:element_count].view(output.shape))


def _move_in_order(
    move: Callable[[Pairs], None], block_mapping: Pairs, source: Tensor, target: Tensor
) -> None:
    *earlier_batches, last_batch = split_pairs(block_mapping, source, target)
    with order_after_earlier_moves(source, target):
        for batch in earlier_batches:
            with postpone_reports():
                move(batch)
        move(last_batch)


def _get_format_options(kv_cache_dtype: str, k_scale: Any, v_scale: Any) -> dict[str, Any]:
    kv_format = get_kv_format(kv_cache_dtype)
    if kv_format is None:
        return {}
    return {
        "kv_format": kv_format,
        "k_scale": k_scale,
        "v_scale": k_scale if v_scale is None else v_scale,
    }


def _check_head_mapping(mapping: Tensor, q_heads: int, kv_heads: int) -> None:
    """A mapping on a GPU is checked by shape only. vLLM always creates the expected one."""
    is_valid = mapping.shape == (q_heads,)
    if is_valid and not mapping.is_cuda:
        is_valid = mapping.tolist() == [head * kv_heads // q_heads for head in range(q_heads)]
    if not is_valid:
        raise ValueError(
            f"head_mapping must map the {q_heads} query heads to the {kv_heads} KV heads in "
            f"equal consecutive groups, got {mapping}"
        )
