"""The attention function of `generate`, and of a plain forward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pagedkv.integrations.common.index_cache import get_identity_block_table
from pagedkv.integrations.common.reports import run_as_one_op
from pagedkv.integrations.transformers import batching
from pagedkv.integrations.transformers.arguments import STATE_NAMES, read_score_options
from pagedkv.integrations.transformers.mask import Mask
from pagedkv.integrations.transformers.pages import History, Pages
from pagedkv.ops.attention import build_request, run_batched_attention

_STATE_NAMES_AS_CACHES = ("q", "k_cache", "v_cache")


@torch.compiler.disable
def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Return the output, `[batch, queries, heads, head_dim]`, and None for the probabilities.

    The signature is that of transformers' `AttentionInterface`: `module` is the layer, and `query`,
    `key` and `value` are `[batch, heads, tokens, head_dim]`. `attention_mask` is a `Mask` or None.
    """
    if "write_index" in kwargs:
        return batching.attend(module, query, key, value, attention_mask, **kwargs)
    mask = attention_mask
    if mask is None:
        mask = _create_implicit_mask(module, query, key, kwargs)
    if not isinstance(mask, Mask) or kwargs.get("cu_seq_lens_q") is not None:
        raise ValueError(
            'attention_mask must be [batch, tokens] with attn_implementation="pagedkv", got a '
            'prepared mask or packed sequences; use "sdpa"'
        )
    history = _get_unmodified_history(key, value)
    batch_size, _, query_count, _ = query.shape
    key_count = key.shape[2] if history is None else history.token_count
    if (
        batch_size != len(mask.token_ranges)
        or query_count != mask.query_count
        or key_count != mask.key_count
    ):
        raise ValueError(
            f"the mask is for {len(mask.token_ranges)} rows of {mask.query_count} queries and "
            f"{mask.key_count} keys, but {type(module).__name__} has "
            f"{(batch_size, query_count, key_count)}"
        )
    scale, softcap, sinks = read_score_options(kwargs)
    metadata = mask.get_metadata(0 if history is None else history.skipped_count, query.device)
    seq_lens, cu_seqlens_q, q_offsets, kv_starts, can_append, plans = metadata

    k_new = v_new = None
    if history is None:  # any other cache has one block for each row
        k_cache = key.as_tensor() if type(key) is Pages else key
        v_cache = value.as_tensor() if type(value) is Pages else value
        table = get_identity_block_table(batch_size, query.device)
        kv_format = None
        may_share_prefixes = False
    else:
        k_cache, v_cache, table, kv_format, may_share_prefixes = history.blocks
        if history.unwritten and can_append and history.unwritten_count == query_count:
            k_new, v_new = history.unwritten
        elif history.unwritten:
            history.write()
    request = build_request(
        "paged_attention",
        query,
        k_cache,
        v_cache,
        table,
        seq_lens,
        cu_seqlens_q,
        scale=scale,
        causal=mask.causal,
        window=mask.window,
        q_offsets=q_offsets,
        kv_starts=kv_starts,
        softcap=softcap,
        sinks=sinks,
        kv_format=kv_format,
        k_new=k_new,
        v_new=v_new,
    )
    if history is None:
        return run_batched_attention(request, _STATE_NAMES_AS_CACHES), None
    if may_share_prefixes:  # planning is a separate op
        out = run_as_one_op("attention", query, run_batched_attention, request, STATE_NAMES, plans)
    else:
        out = run_batched_attention(request, STATE_NAMES)
    history.unwritten = None
    return out, None


def _create_implicit_mask(module: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Mask:
    """Return the mask for a model that creates none, such as most image encoders."""
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    query_count = query.shape[2]
    key_count = key.shape[2]
    window = kwargs.get("sliding_window") if causal else None
    token_ranges = [(0, key_count)] * len(query)
    return Mask(query_count, key_count, key_count - query_count, token_ranges, bool(causal), window)


def _get_unmodified_history(key: Tensor, value: Tensor) -> History | None:
    """Return the history behind `key` and `value`, or None if its blocks cannot be read instead.

    Once a model has gathered the states, it may also have changed them in place.
    """
    if type(key) is not Pages or type(value) is not Pages or key.gathered:
        return None
    is_pair = key.history is value.history and key.index_in_pair < value.index_in_pair
    return key.history if is_pair else None
