"""Wrappers of transformers functions that have no public hook. They affect only "pagedkv"."""

from __future__ import annotations

import functools
from typing import Any, Callable

from transformers import DynamicCache, GenerationMixin
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    initialization,
)
from transformers.generation.continuous_batching.model_runner import ModelRunner

from pagedkv.integrations.transformers import BLOCK_SIZE, NAME, batching
from pagedkv.integrations.transformers.cache import CacheSettings, install_paged_layers
from pagedkv.integrations.transformers.releases import (
    BATCHED_NAME,
    BLOCK_TABLE_CHECK,
    CACHE_ARGUMENT,
    MODELS_UPDATE_CACHE,
)


def _prepare_cache(
    original: Callable[..., Any],
    model: Any,
    config: Any,
    model_kwargs: dict,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Replace the layers of `generate`'s default cache with paged ones."""
    is_default = model_kwargs.get(CACHE_ARGUMENT) is None and config.cache_implementation is None
    result = original(model, config, model_kwargs, *args, **kwargs)
    cache = model_kwargs.get(CACHE_ARGUMENT)
    uses_pagedkv = model.config.get_text_config(decoder=True)._attn_implementation == NAME
    if uses_pagedkv and is_default and type(cache) is DynamicCache:
        install_paged_layers(cache, CacheSettings(BLOCK_SIZE))
    return result


def _select_batched_attention(
    original: Callable[..., None], manager: Any, model: Any, *args: Any
) -> None:
    """Prevent `generate_batch` from switching to FlashAttention where that is installed."""
    name = model.config._attn_implementation
    if name not in (NAME, BATCHED_NAME):
        original(manager, model, *args)
    elif name != BATCHED_NAME:
        model.set_attn_implementation(BATCHED_NAME)
        manager._original_attn_impl = NAME


def _allow_block_tables(original: Callable[..., None], config: Any, *args: Any) -> None:
    """Skip the check that reserves block tables for FlashAttention.

    Without block tables, each step lists every slot in Python.
    """
    layer_types = getattr(config, "layer_types", None)
    if layer_types:
        has_sliding_layers = "sliding_attention" in layer_types
    else:
        has_sliding_layers = bool(getattr(config, "sliding_window", None))
    # A sliding-window layer is a ring buffer, which has no block table.
    if config._attn_implementation != BATCHED_NAME or has_sliding_layers:
        original(config, *args)


def _finish_warmup_batch(
    original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wait for a warm-up batch to finish.

    The next batch would overwrite the offsets, from another stream, while kernels read them.
    """
    result = original(runner, *args, **kwargs)
    stream = runner.inputs_and_outputs.compute_stream
    if stream is not None and runner.cache.config._attn_implementation == BATCHED_NAME:
        stream.synchronize()
    return result


def _defer_cache_update(
    original: Callable[..., Any],
    cache: Any,
    key_states: Any,
    value_states: Any,
    layer_idx: int,
    kwargs: dict,
) -> Any:
    """Defer the update to `batching.attend`. The original would copy the whole history."""
    if cache.config._attn_implementation != NAME or batching.holds_latents(cache, layer_idx):
        return original(cache, key_states, value_states, layer_idx, kwargs)
    kwargs.update(cache=cache, unwritten_states=(key_states, value_states))
    return key_states, value_states


def _wrap_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def install_hooks() -> None:
    """Wrap the transformers functions. `register` calls this once."""
    _wrap_function(GenerationMixin, "_prepare_cache_for_generation", _prepare_cache)
    _wrap_function(
        ContinuousBatchingManager, "switch_to_cb_friendly_attn", _select_batched_attention
    )
    _wrap_function(initialization, BLOCK_TABLE_CHECK, _allow_block_tables)
    _wrap_function(ModelRunner, "run_one_warmup", _finish_warmup_batch)
    if MODELS_UPDATE_CACHE:
        _wrap_function(PagedAttentionCache, "update", _defer_cache_update)
