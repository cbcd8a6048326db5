"""The attention function of `generate_batch`. It reads transformers' paged cache in place."""

from __future__ import annotations

from typing import Any, NamedTuple, Tuple

from torch import Tensor

import pagedkv
from pagedkv.integrations.common.reports import run_as_one_op
from pagedkv.integrations.transformers.arguments import (
    STATE_NAMES,
    ScoreOptions,
    read_score_options,
)
from pagedkv.integrations.transformers.releases import HAS_ALLOCATORS
from pagedkv.ops.aliasing import allow_shifted_caches
from pagedkv.ops.attention import as_rows, build_request, run_batched_attention

_States = Tuple[Tensor, Tensor, Tensor]  # queries, keys and values


class LayerViews(NamedTuple):
    """One layer's views of transformers' paged cache."""

    group: int
    window: int | None
    blocks: tuple[Tensor, Tensor]  # keys and values, `[blocks, block size, heads, head size]`
    slots: tuple[Tensor, Tensor]  # as blocks of one token, for which a list of slots is a table


class _GroupMetadata(NamedTuple):
    """The metadata that the layers of one cache group share in a step."""

    table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None = None
    table_offsets: Tensor | None = None  # the table is then a list of slots
    plans: dict | None = None


def holds_latents(cache: Any, layer_idx: int) -> bool:
    """Return whether the model expands the cached states before attention, as DeepSeek-V3 does."""
    return cache.layer_to_allocator[layer_idx].rows_per_token == 1


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Return the output, `[1, tokens, heads, head_dim]`, and None for the probabilities.

    `query`, `key` and `value` are `[1, heads, tokens, head_dim]`. If `kwargs` has a `cache`, they
    hold only the new tokens of the layer `module`. `attention_mask` is unused.
    """
    if "write_index" not in kwargs:
        raise ValueError(
            "the model is set up for continuous batching; stop its manager before any other call"
        )
    score_options = read_score_options(kwargs)
    cache = kwargs.get("cache")
    if cache is None and isinstance(kwargs["cu_seq_lens_k"], Tensor):
        # The model has gathered the history.
        offsets = (kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
        return _attend_unpaged((query, key, value), offsets, score_options), None
    unwritten_key, unwritten_value = kwargs.get("unwritten_states", (key, value))
    if cache is None or unwritten_key is not key or unwritten_value is not value:
        raise ValueError(
            "continuous batching with pagedkv requires attention over the unmodified cached "
            f"states, but {type(module).__name__} modifies them or uses those of another layer; "
            'use "sdpa"'
        )
    layer, group = _get_layer_and_group(cache, module.layer_idx, value, kwargs)
    if group is None or layer.window:
        arguments = ((query, key, value), layer, group, score_options, kwargs)
        return run_as_one_op("attention", query, _attend_then_write, *arguments), None

    table, seq_lens, cu_seqlens_q, table_offsets, plans = group
    k_cache, v_cache = layer.blocks if table_offsets is None else layer.slots
    request = build_request(
        "paged_attention",
        query,
        k_cache,
        v_cache,
        table,
        seq_lens,
        cu_seqlens_q,
        table_offsets,
        scale=score_options[0],
        softcap=score_options[1],
        sinks=score_options[2],
        k_new=key,
        v_new=value,
    )
    if plans is None:
        return run_batched_attention(request, STATE_NAMES), None
    # Planning is a separate op, and must not prevent the append.
    out = run_as_one_op("attention", query, run_batched_attention, request, STATE_NAMES, plans)
    return out, None


def _attend_then_write(
    states: _States,
    layer: LayerViews,
    group: _GroupMetadata | None,
    score_options: ScoreOptions,
    kwargs: dict[str, Any],
) -> Tensor:
    """Compute attention, and only then write the new tokens to the cache.

    This is for a step with no history, and for a sliding-window ring buffer, where the new tokens
    overwrite keys that they attend to.
    """
    offsets = (kwargs["cu_seq_lens_q"],) * 2
    if group is None:
        out = _attend_unpaged(states, offsets, score_options, window=layer.window)
    else:
        new_out, new_lse = _attend_unpaged(
            states, offsets, score_options, window=layer.window, return_lse=True
        )
        cached_request = build_request(
            "paged_attention",
            states[0],
            *layer.slots,
            group.table,
            group.seq_lens,
            group.cu_seqlens_q,
            group.table_offsets,
            scale=score_options[0],
            softcap=score_options[1],  # no sinks: only one partial result may include them
            window=layer.window,
            q_offsets=group.seq_lens,
        )
        cached_out, cached_lse = run_batched_attention(cached_request, STATE_NAMES, return_lse=True)
        out = pagedkv.merge_states([cached_out[0], new_out[0]], [cached_lse, new_lse])[0][None]
    k, v = (as_rows(unwritten, heads_first=True) for unwritten in states[1:])
    pagedkv.write_kv(k, v, *layer.slots, kwargs["write_index"][layer.group])
    return out


def _attend_unpaged(
    states: _States,
    offsets: tuple[Tensor, Tensor],
    score_options: ScoreOptions,
    window: int | None = None,
    return_lse: bool = False,
) -> Any:
    scale, softcap, sinks = score_options
    request = build_request(
        "varlen_attention",
        *(*states, None, None, *offsets),
        scale=scale,
        window=window,
        softcap=softcap,
        sinks=sinks,
    )
    return run_batched_attention(request, STATE_NAMES, return_lse=return_lse)


def _get_layer_and_group(
    cache: Any, layer_idx: int, value: Tensor, kwargs: dict
) -> tuple[LayerViews, _GroupMetadata | None]:
    """Return the layer and its group's metadata, or None for a group with no history.

    Both are stored on `cache`: a layer permanently, and a group until the next step begins.
    """
    if layer_idx == 0:
        cache.pagedkv_groups = {}
    layers = vars(cache).setdefault("pagedkv_layers", {})
    if layer_idx not in layers:
        layers[layer_idx] = _create_layer(cache, layer_idx, value.shape[3])
    layer = layers[layer_idx]
    groups = cache.pagedkv_groups
    if layer.group not in groups:
        groups[layer.group] = _create_group(layer, kwargs, cache.allow_block_sharing)
    return layer, groups[layer.group]


def _create_layer(cache: Any, layer_idx: int, v_head_dim: int) -> LayerViews:
    if HAS_ALLOCATORS:
        manager = cache.layer_to_allocator[layer_idx]
        group = manager.index
        keys, values = manager._kv_page_views[layer_idx]
        allow_shifted_caches(keys, values)
    else:
        group, index = cache.layer_index_to_group_indices[layer_idx]
        manager = cache.group_cache_managers[group]
        shape = (-1, cache.block_size)
        keys, values = (
            pools[index].unflatten(0, shape) for pools in (cache.key_cache, cache.value_cache)
        )
    blocks = (keys, values[..., :v_head_dim])
    k_slots, v_slots = (pool.view(-1, 1, *pool.shape[2:]) for pool in blocks)
    return LayerViews(group, getattr(manager, "sliding_window", None), blocks, (k_slots, v_slots))


def _create_group(
    layer: LayerViews, kwargs: dict[str, Any], may_share: bool
) -> _GroupMetadata | None:
    """Return the step's metadata for the group of `layer`, or None if it has no history."""
    cu_seqlens_q, cu_seqlens_k = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    if isinstance(cu_seqlens_k, dict):
        cu_seqlens_k = cu_seqlens_k["sliding_attention" if layer.window else "full_attention"]
    plans: dict | None = {} if may_share else None
    if kwargs.get("block_table") is not None:  # a decode step, whose padding has length 0
        return _GroupMetadata(kwargs["block_table"][layer.group], cu_seqlens_k.diff(), plans=plans)
    read_slots = kwargs["read_index"][layer.group]
    if not read_slots.numel():
        return None
    seq_lens = cu_seqlens_k.diff()
    if layer.window:  # only the tokens before the queries are in the ring buffer
        seq_lens -= cu_seqlens_q.diff()
    return _GroupMetadata(read_slots, seq_lens, cu_seqlens_q, cu_seqlens_k, plans)
