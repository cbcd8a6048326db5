"""The functions whose queries, keys and values are stacked in one tensor."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from pagedkv.integrations.flash_attn import diagnostics
from pagedkv.integrations.flash_attn.attention import flash_attn_func, flash_attn_varlen_func

_QKV_RENAMES = {
    "q": "qkv[..., 0, :, :]",
    "k": "qkv[..., 1, :, :]",
    "v": "qkv[..., 2, :, :]",
    "cu_seqlens_q": "cu_seqlens",
    "cu_seqlens_k": "cu_seqlens",
}
_KV_RENAMES = {"k": "kv[..., 0, :, :]", "v": "kv[..., 1, :, :]"}


def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    """Call `flash_attn_func` on `qkv`, `[batch, tokens, 3, heads, head_dim]`.

    The result and the other parameters are those of `flash_attn_func`: `dropout_p`,
    `softmax_scale`, `causal`, `window_size`, `softcap`, `alibi_slopes`, `deterministic`,
    `return_attn_probs`, `out` and `backend`.
    """
    states = _unpack_states("qkv", qkv, ("batch", "tokens"), 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    arguments = (*states, *options, deterministic, return_attn_probs)
    return _call_unpacked(flash_attn_func, arguments, out, backend, _QKV_RENAMES)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    """Call `flash_attn_func` on `q` and on `kv`, `[batch, tokens, 2, kv_heads, head_dim]`.

    The result and the other parameters are those of `flash_attn_func`: `dropout_p`,
    `softmax_scale`, `causal`, `window_size`, `softcap`, `alibi_slopes`, `deterministic`,
    `return_attn_probs`, `out` and `backend`.
    """
    states = _unpack_states("kv", kv, ("batch", "tokens"), 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    arguments = (q, *states, *options, deterministic, return_attn_probs)
    return _call_unpacked(flash_attn_func, arguments, out, backend, _KV_RENAMES)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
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
    """Call `flash_attn_varlen_func` on `qkv`, `[tokens, 3, heads, head_dim]`.

    `cu_seqlens` holds the `[batch + 1]` offsets of the sequences, and `max_seqlen` is ignored. The
    result and the other parameters are those of `flash_attn_varlen_func`: `dropout_p`,
    `softmax_scale`, `causal`, `window_size`, `softcap`, `alibi_slopes`, `deterministic`,
    `return_attn_probs`, `out` and `backend`.
    """
    states = _unpack_states("qkv", qkv, ("tokens",), 3)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    arguments = (*states, *lengths, *options, deterministic, return_attn_probs)
    return _call_unpacked(flash_attn_varlen_func, arguments, out, backend, _QKV_RENAMES)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Call `flash_attn_varlen_func` on `q` and on `kv`, `[tokens, 2, kv_heads, head_dim]`.

    `cu_seqlens_q` and `cu_seqlens_k` hold the `[batch + 1]` offsets of the sequences in each.
    `max_seqlen_q` and `max_seqlen_k` are ignored. The result and the other parameters are those of
    `flash_attn_varlen_func`: `dropout_p`, `softmax_scale`, `causal`, `window_size`, `softcap`,
    `alibi_slopes`, `deterministic`, `return_attn_probs`, `out` and `backend`.
    """
    states = _unpack_states("kv", kv, ("tokens",), 2)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    arguments = (q, *states, *lengths, *options, deterministic, return_attn_probs)
    return _call_unpacked(flash_attn_varlen_func, arguments, out, backend, _KV_RENAMES)


def _unpack_states(
    name: str, packed: Tensor, leading_axes: tuple[str, ...], count: int
) -> tuple[Tensor, ...]:
    """Return `count` views of `packed`."""
    diagnostics.check_axes(name, packed, (*leading_axes, str(count), "heads", "head_dim"))
    if packed.shape[-3] != count:
        raise ValueError(
            f"{name} must have size {count} on axis {len(leading_axes)}, got {list(packed.shape)}"
        )
    return packed.unbind(-3)


def _call_unpacked(
    function: Callable[..., Any],
    arguments: tuple,
    out: Tensor | None,
    backend: str | None,
    renames: Mapping[str, str],
) -> Any:
    try:
        return function(*arguments, out=out, backend=backend)
    except (TypeError, ValueError) as error:
        diagnostics.rename_arguments(error, renames)
        raise
