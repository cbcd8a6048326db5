"""Recognise arguments in the positional order of FlashAttention 2.5 and earlier.

FlashAttention 2.6 inserted `softcap` and `cache_leftpad`, which shifted the arguments after them.
"""

from __future__ import annotations

import numbers
from typing import Any

from torch import Tensor


def check_softcap_position(softcap: Any, head_count: int) -> None:
    """A tensor of one element is a number, unless it is also the ALiBi slope of a single head."""
    if softcap is True:
        raise _create_order_error("softcap", softcap, "2.3", "return_attn_probs", "window_size")
    is_vector = isinstance(softcap, Tensor) and softcap.ndim > 0
    if is_vector and (softcap.numel() > 1 or head_count == 1):
        raise _create_order_error("softcap", softcap, "2.5", "alibi_slopes", "window_size")


def check_attention_order(window_size: Any, alibi_slopes: Any) -> None:
    if isinstance(window_size, bool):
        raise _create_order_error("window_size", window_size, "2.2", "return_attn_probs", "causal")
    if isinstance(alibi_slopes, bool):
        raise _create_order_error(
            "alibi_slopes", alibi_slopes, "2.5", "deterministic", "window_size"
        )


def check_kvcache_order(cache_leftpad: Any, block_table: Any, softmax_scale: Any) -> None:
    is_table = isinstance(cache_leftpad, Tensor) and cache_leftpad.ndim == 2
    for is_shifted, name, value, release, earlier_name in (
        (is_table, "cache_leftpad", cache_leftpad, "2.5", "block_table"),
        (isinstance(cache_leftpad, float), "cache_leftpad", cache_leftpad, "2.3", "softmax_scale"),
        (isinstance(block_table, bool), "block_table", block_table, "2.3", "causal"),
        (isinstance(block_table, numbers.Real), "block_table", block_table, "2.5", "softmax_scale"),
        (isinstance(softmax_scale, bool), "softmax_scale", softmax_scale, "2.5", "causal"),
    ):
        if is_shifted:
            raise _create_order_error(name, value, release, earlier_name, "cache_batch_idx")


def _create_order_error(
    name: str, value: Any, release: str, earlier_name: str, last_positional_name: str
) -> TypeError:
    value_text = f"a tensor {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    return TypeError(
        f"{name} got {value_text}, which looks like {earlier_name} in the positional order of "
        f"FlashAttention {release}; pass the arguments after {last_positional_name} by keyword"
    )
