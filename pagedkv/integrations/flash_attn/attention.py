"""flash_attn_func and flash_attn_varlen_func."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from pagedkv.core.errors import MetadataError
from pagedkv.integrations.common.index_cache import get_strided_range
from pagedkv.integrations.flash_attn import diagnostics
from pagedkv.integrations.flash_attn.diagnostics import BATCH_AXES, CACHE_AXES, VARLEN_AXES
from pagedkv.integrations.flash_attn.execution import HEAD_DIM_MULTIPLE, run_with_steps
from pagedkv.integrations.flash_attn.options import check_no_dropout, read_options
from pagedkv.integrations.flash_attn.positional_order import check_attention_order
from pagedkv.integrations.flash_attn.shapes import check_out_shape, get_token_count, has_row_view
from pagedkv.ops.attention import (
    Request,
    build_request,
    make_channels_contiguous,
    run_batched_attention,
    run_request,
)

_VARLEN_RENAMES = {"k_cache": "k", "v_cache": "v", "seq_lens": "cu_seqlens_k.diff()"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Compute attention over a batch of equal-length sequences.

    Args:
        q: Queries, `[batch, queries, heads, head_dim]`.
        k, v: Keys and values, `[batch, keys, kv_heads, head_dim]`.
        dropout_p: Must be 0: pagedkv has no dropout.
        softmax_scale: The factor of the scores. Defaults to `head_dim ** -0.5`.
        causal: Whether to mask out later keys. The last query is aligned with the last key.
        window_size: `(left, right)`, the keys that a query attends to on each side of its position.
            A negative side has no limit.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: float32 ALiBi slopes, `[heads]` or `[batch, heads]`.
        deterministic: Ignored.
        return_attn_probs: Whether to return the LSE too. The probabilities are never stored.
        out: A tensor to write the output to.
        backend: "cuda", "triton" or "reference". By default it is selected for the device.

    Returns:
        The output, or with `return_attn_probs` `(output, lse [batch, heads, queries], None)`.
    """
    try:
        check_no_dropout(dropout_p)
        batch_size, query_count, head_count, head_dim = q.shape
        key_count = get_token_count(k, v, batch_size)
        scale, causal, window, cap = read_options(
            head_count, softmax_scale, causal, window_size, softcap
        )
        if out is not None:
            check_out_shape(out, q, v)
        cu_seqlens_q = cu_seqlens_k = get_strided_range(batch_size + 1, query_count, q.device)
        if key_count != query_count:
            cu_seqlens_k = get_strided_range(batch_size + 1, key_count, q.device)
        request = build_request(
            "varlen_attention",
            q,
            k,
            v,
            None,
            None,
            cu_seqlens_q,
            cu_seqlens_k,
            scale=scale,
            causal=causal,
            window=window,
            softcap=cap,
            alibi_slopes=alibi_slopes,
            out=out,
            backend=backend,
        )
        copies_out = out is not None and not has_row_view(out)
        if return_attn_probs or copies_out or head_dim % HEAD_DIM_MULTIPLE:
            return _attend_with_steps("flash_attn_func", request, return_attn_probs)
        return run_batched_attention(request)
    except Exception as error:
        with diagnostics.restate_error(error, {}):
            check_attention_order(window_size, alibi_slopes)
            diagnostics.check_queries_and_out(q, out, BATCH_AXES)
            diagnostics.check_keys_and_values(("k", "v"), k, v, BATCH_AXES, q)
        raise


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Compute attention over concatenated sequences of different lengths.

    Args:
        q: Queries, `[tokens, heads, head_dim]`.
        k, v: Keys and values, `[tokens, kv_heads, head_dim]`. With a `block_table`, the caches,
            `[blocks, block_size, kv_heads, head_dim]`.
        cu_seqlens_q: `[batch + 1]` offsets of the sequences in `q`.
        cu_seqlens_k: The same for `k` and `v`. With a `block_table`, only its differences are used,
            as the lengths.
        max_seqlen_q, max_seqlen_k: Ignored.
        dropout_p: Must be 0: pagedkv has no dropout.
        softmax_scale: The factor of the scores. Defaults to `head_dim ** -0.5`.
        causal: Whether to mask out later keys. The last query is aligned with the last key.
        window_size: `(left, right)`, the keys that a query attends to on each side of its position.
            A negative side has no limit.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: float32 ALiBi slopes, `[heads]` or `[batch, heads]`.
        deterministic: Ignored.
        return_attn_probs: Whether to return the LSE too. The probabilities are never stored.
        block_table: `[batch, max_blocks]`, the cache blocks of each sequence.
        out: A tensor to write the output to.
        backend: "cuda", "triton" or "reference". By default it is selected for the device.

    Returns:
        The output, or with `return_attn_probs` `(output, lse [heads, tokens], None)`.
    """
    is_paged = block_table is not None
    try:
        check_no_dropout(dropout_p)
        _, head_count, head_dim = q.shape
        scale, causal, window, cap = read_options(
            head_count, softmax_scale, causal, window_size, softcap
        )
        request = build_request(
            "paged_attention" if is_paged else "varlen_attention",
            make_channels_contiguous(q),
            k if is_paged else make_channels_contiguous(k),
            v if is_paged else make_channels_contiguous(v),
            block_table,
            cu_seqlens_k if is_paged else None,
            cu_seqlens_q,
            None if is_paged else cu_seqlens_k,
            scale=scale,
            causal=causal,
            window=window,
            softcap=cap,
            alibi_slopes=alibi_slopes,
            out=out,
            backend=backend,
            metadata_form="key_offsets" if is_paged else "plain",
        )
        if not return_attn_probs and head_dim % HEAD_DIM_MULTIPLE == 0:
            return run_request(request)
        if out is not None:
            check_out_shape(out, q, v)
        return _attend_with_steps("flash_attn_varlen_func", request, return_attn_probs)
    except Exception as error:
        with diagnostics.restate_error(error, _VARLEN_RENAMES):
            check_attention_order(window_size, alibi_slopes)
            diagnostics.check_queries_and_out(q, out, VARLEN_AXES)
            axes = CACHE_AXES if is_paged else VARLEN_AXES
            diagnostics.check_keys_and_values(("k", "v"), k, v, axes, q)
            if cu_seqlens_k is None:
                raise TypeError("cu_seqlens_k must be a tensor, got None") from None
        raise


def _attend_with_steps(function_name: str, request: Request, return_attn_probs: bool) -> Any:
    """The third result would be the attention probabilities, which the kernels never store."""
    if not return_attn_probs:
        return run_with_steps(function_name, request, False)
    try:
        return (*run_with_steps(function_name, request, True), None)
    except MetadataError as error:
        if error.result is not None:
            error.result = (*error.result, None)
        raise
