"""`attn_implementation="pagedkv"` for Hugging Face transformers. See docs/transformers.md."""

from __future__ import annotations

import functools
from typing import Any

from pagedkv.core import checks
from pagedkv.core.kv_formats import INTEGER_FORMATS

__all__ = ["paged_cache", "register"]

NAME = "pagedkv"
BLOCK_SIZE = 16


@functools.lru_cache(maxsize=None)
def register() -> None:
    """Register `attn_implementation="pagedkv"` with transformers. A second call has no effect.

    Models with another implementation are unaffected.

    Raises:
        ImportError: The installed transformers release is not supported.
    """
    import transformers

    # This import comes first, since it raises for an unsupported release.
    from pagedkv.integrations.transformers.releases import BATCHED_NAME

    # isort: split
    from pagedkv.integrations.transformers import attention, batching, hooks, mask

    transformers.AttentionInterface.register(NAME, attention.attend)
    transformers.AttentionMaskInterface.register(NAME, mask.create_mask)
    if BATCHED_NAME != NAME:
        transformers.AttentionInterface.register(BATCHED_NAME, batching.attend)
    hooks.install_hooks()


def paged_cache(config: Any, block_size: int = BLOCK_SIZE, kv_format: str | None = None) -> Any:
    """Return an empty paged cache to pass as `past_key_values`. It also calls `register`.

    `generate` creates such a cache by default.

    Args:
        config: The model's configuration.
        block_size: The number of tokens in a block.
        kv_format: "int8" or "int4", or None to store the model's dtype.
    """
    register()
    from transformers import DynamicCache

    from pagedkv.integrations.transformers.cache import CacheSettings, install_paged_layers

    if kv_format is not None and kv_format not in INTEGER_FORMATS:
        raise ValueError(f"kv_format must be None or one of {INTEGER_FORMATS}, got {kv_format!r}")
    cache = DynamicCache(config=config)
    block_size = checks.check_integer("block_size", block_size, 1)
    install_paged_layers(cache, CacheSettings(block_size, kv_format))
    return cache
