"""flash_attn_with_kvcache."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from pagedkv.core import arguments, checks
from pagedkv.integrations.common.index_cache import (
    get_constant_vector,
    get_identity_block_table,
    get_strided_range,
)
from pagedkv.integrations.flash_attn import diagnostics
from pagedkv.integrations.flash_attn.append import (
    apply_rotary_embedding,
    check_rotary_tables,
    compute_positions,
    compute_slots,
)
from pagedkv.integrations.flash_attn.diagnostics import BATCH_AXES, CACHE_AXES
from pagedkv.integrations.flash_attn.execution import HEAD_DIM_MULTIPLE, run_with_steps
from pagedkv.integrations.flash_attn.options import is_sequence, read_options
from pagedkv.integrations.flash_attn.positional_order import check_kvcache_order
from pagedkv.integrations.flash_attn.shapes import check_out_shape, get_token_count, has_row_view
from pagedkv.ops.attention import build_request, run_batched_attention
from pagedkv.ops.registration import is_compiling


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Append `k` and `v` to the cache, if given, and compute attention over the cache.

    Args:
        q: Queries, `[batch, queries, heads, head_dim]`.
        k_cache, v_cache: `[blocks, block_size, kv_heads, head_dim]`. Without a `block_table`, each
            sequence has one block.
        k, v: Tokens to append at `cache_seqlens`, `[batch, new_tokens, kv_heads, head_dim]`.
        rotary_cos, rotary_sin: `[positions, rotary_dim / 2]`, for rotary embedding of `q` and `k`.
            They require `k` and `v`.
        cache_seqlens: The lengths before the append, as one integer or `[batch]`. It is not
            updated. Without `k` and `v` it defaults to the capacity.
        cache_batch_idx: `[batch]`, the block of each sequence if there is no `block_table`.
        cache_leftpad: `[batch]`, the position of each sequence's first key.
        block_table: `[batch, max_blocks]`, the cache blocks of each sequence.
        softmax_scale: The factor of the scores. Defaults to `head_dim ** -0.5`.
        causal: Whether to mask out later keys. The last query is aligned with the last key.
        window_size: `(left, right)`, the keys that a query attends to on each side of its position.
            A negative side has no limit.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        rotary_interleaved: Whether rotary embedding pairs adjacent channels instead of halves.
        alibi_slopes: float32 ALiBi slopes, `[heads]` or `[batch, heads]`.
        num_splits: Ignored.
        return_softmax_lse: Whether to return the LSE too.
        out: A tensor to write the output to.
        backend: "cuda", "triton" or "reference". By default it is selected for the device.

    Returns:
        The output, or with `return_softmax_lse` `(output, lse [batch, heads, queries])`.
    """
    try:
        batch_size, query_count, head_count, head_dim = q.shape
        scale, causal, window, cap = read_options(
            head_count, softmax_scale, causal, window_size, softcap
        )
        if k_cache.ndim != 4:  # the op would take 5 axes for the packed layout
            diagnostics.check_axes("k_cache", k_cache, CACHE_AXES)
        table: Any = block_table
        if cache_batch_idx is not None or type(table) is not Tensor:
            table = _get_block_table(q, batch_size, k_cache, cache_batch_idx, block_table)
        if out is not None:
            check_out_shape(out, q, v_cache)
        lengths: Any = cache_seqlens
        if not isinstance(lengths, Tensor) or lengths.ndim == 0:
            lengths = _read_lengths(lengths, batch_size)

        rotated_q, rotated_k = q, k
        slots = None
        new_count = 0
        has_rotary = rotary_cos is not None or rotary_sin is not None
        if k is not None and v is not None:
            new_count = get_token_count(k, v, batch_size)
            if lengths is None:
                raise ValueError("cache_seqlens must say where to append k and v, got None")
            if has_rotary:
                cos, sin = check_rotary_tables(rotary_cos, rotary_sin, q, k_cache, table)
                interleaved = checks.check_boolean("rotary_interleaved", rotary_interleaved)
                positions = _get_positions(lengths, max(query_count, new_count), q)
                # Without any mask, FlashAttention puts every query at the first new position.
                position_count = query_count if causal or window else 1
                rotated_q = apply_rotary_embedding(
                    q, positions[:, :position_count], cos, sin, interleaved
                )
                rotated_k = apply_rotary_embedding(
                    k, positions[:, :new_count], cos, sin, interleaved
                )
            if new_count != query_count:  # attention appends exactly one token for each query
                positions = _get_positions(lengths, new_count, q)
                slots = compute_slots(positions, _move_to_device("block_table", table, q), k_cache)
        elif k is not None or v is not None:
            raise ValueError("k and v must be given together, got one of them")
        elif has_rotary:
            raise ValueError("rotary_cos and rotary_sin need k and v to append, got neither")
        elif lengths is None:
            lengths = table.shape[-1] * k_cache.shape[1]

        metadata_form = "plain"
        if not isinstance(lengths, Tensor):
            lengths = get_constant_vector(batch_size, lengths + new_count, q.device)
        elif slots is not None:
            lengths = lengths + new_count
        elif k is not None:
            metadata_form = "earlier_lengths"
        request = build_request(
            "paged_attention",
            rotated_q,
            k_cache,
            v_cache,
            table,
            lengths,
            None if query_count == 1 else get_strided_range(batch_size + 1, query_count, q.device),
            scale=scale,
            causal=causal,
            window=window,
            kv_starts=cache_leftpad,
            softcap=cap,
            alibi_slopes=alibi_slopes,
            k_new=rotated_k,
            v_new=v,
            out=out,
            backend=backend,
            metadata_form=metadata_form,
        )
        copies_out = out is not None and not has_row_view(out)
        if return_softmax_lse or copies_out or slots is not None or head_dim % HEAD_DIM_MULTIPLE:
            return run_with_steps("flash_attn_with_kvcache", request, return_softmax_lse, slots)
        return run_batched_attention(request)
    except Exception as error:
        renames = _get_renames(k is not None, cache_batch_idx is not None and block_table is None)
        with diagnostics.restate_error(error, renames):
            check_kvcache_order(cache_leftpad, block_table, softmax_scale)
            diagnostics.check_queries_and_out(q, out, BATCH_AXES)
            _check_states(q, k_cache, v_cache, k, v)
            _check_metadata(len(q), cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
        raise


def _get_block_table(
    q: Tensor, batch_size: int, k_cache: Tensor, cache_batch_idx: Any, block_table: Any
) -> Tensor:
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx must be None with a block_table, got both")
        return arguments.as_tensor("block_table", cache_batch_idx).unsqueeze(-1)
    if block_table is not None:
        return arguments.as_tensor("block_table", block_table)
    if k_cache.shape[0] < batch_size:
        raise ValueError(
            f"k_cache must hold the {batch_size} sequences of q unless cache_batch_idx or "
            f"block_table is given, got {list(k_cache.shape)}"
        )
    return get_identity_block_table(batch_size, q.device)


def _read_lengths(cache_seqlens: Any, batch_size: int) -> int | Tensor | None:
    """Convert anything but a tensor with an entry for each sequence."""
    if cache_seqlens is None:
        return None
    # Reading such a tensor would synchronise with the GPU, or break the traced graph.
    if isinstance(cache_seqlens, Tensor) and (cache_seqlens.is_cuda or is_compiling()):
        return cache_seqlens.expand(batch_size)
    if is_sequence(cache_seqlens):
        return arguments.as_tensor("seq_lens", cache_seqlens)
    return checks.check_integer("cache_seqlens", cache_seqlens, 0)


def _get_positions(lengths: int | Tensor, count: int, q: Tensor) -> Tensor:
    """Return the `count` positions after each sequence's cached tokens, on the device of `q`."""
    if not isinstance(lengths, Tensor):
        lengths = get_constant_vector(q.shape[0], lengths, q.device)
    return compute_positions(_move_to_device("cache_seqlens", lengths, q), count)


def _move_to_device(name: str, indices: Tensor, q: Tensor) -> Tensor:
    if q.is_cuda and not indices.is_cuda:
        return arguments.upload_tensor(name, indices, q.device)
    return indices


# Diagnostics of a failed call


def _get_renames(has_new_tokens: bool, uses_batch_indices: bool) -> dict[str, str]:
    return {
        "k_new": "k",
        "v_new": "v",
        "kv_starts": "cache_leftpad",
        "block_table": "cache_batch_idx" if uses_batch_indices else "block_table",
        "seq_lens": "(cache_seqlens + k.shape[1])" if has_new_tokens else "cache_seqlens",
        "slots": "the slots that cache_seqlens selects",
    }


def _check_states(q: Tensor, k_cache: Any, v_cache: Any, k: Any, v: Any) -> None:
    diagnostics.check_keys_and_values(("k_cache", "v_cache"), k_cache, v_cache, CACHE_AXES, q)
    if k is not None and v is not None:
        diagnostics.check_keys_and_values(("k", "v"), k, v, BATCH_AXES, q)
        diagnostics.check_new_tokens_fit(k, v, k_cache, v_cache)


def _check_metadata(
    batch_size: int, cache_seqlens: Any, cache_batch_idx: Any, cache_leftpad: Any, block_table: Any
) -> None:
    diagnostics.check_block_table(block_table, batch_size)
    diagnostics.check_entry_for_each_sequence("cache_batch_idx", cache_batch_idx, batch_size)
    diagnostics.check_entry_for_each_sequence("cache_leftpad", cache_leftpad, batch_size)
    if is_sequence(cache_seqlens):
        diagnostics.check_entry_for_each_sequence("cache_seqlens", cache_seqlens, batch_size)
