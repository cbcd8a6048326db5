"""The ops with the signatures of each vLLM release.

vLLM passes arguments by position, and releases give the same position different meanings.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable

from torch import Tensor

from pagedkv.integrations.vllm_legacy import ops
from pagedkv.versions import parse_release

Op = Callable[..., None]


def ops_for(version: str) -> SimpleNamespace:
    """Return the ops, as attributes, with the positional signatures of one vLLM release.

    Args:
        version: The release, such as "0.4.3".

    Raises:
        ValueError: `version` is not from 0.2.1 to 0.6.x.
    """
    release = parse_release(version)
    if not (0, 2, 1) <= release < (0, 7):
        raise ValueError(
            f"the vLLM version must be 0.2.1 to 0.6.x, got {version!r}. "
            "From 0.26, start vLLM with --attention-backend CUSTOM instead."
        )
    release_ops: dict[str, Op] = {name: getattr(ops, name) for name in ops.__all__}
    if release < (0, 5, 5):
        release_ops["context_attention_fwd"] = _context_attention_fwd
    if release < (0, 4, 3):
        release_ops["convert_fp8"] = release_ops["convert_fp8_e5m2"] = _convert_e5m2
    if release < (0, 5, 3):
        adapt = _adapt_to_unscaled_e5m2 if release < (0, 4, 3) else _adapt_to_single_scale
        for name, dtype_index in _DTYPE_INDICES.items():
            release_ops[name] = adapt(release_ops[name], dtype_index)
    return SimpleNamespace(**release_ops)


# The argument index of `kv_cache_dtype`. From 0.4.1 to 0.5.2 one `kv_scale` follows it.
_DTYPE_INDICES = {"paged_attention_v1": 11, "paged_attention_v2": 14, "reshape_and_cache": 5}


def _adapt_to_single_scale(op: Op, dtype_index: int) -> Op:
    """Pass the single `kv_scale` as both `k_scale` and `v_scale`."""
    scale_index = dtype_index + 1
    return lambda *args: op(*args[: scale_index + 1], *args[scale_index:])


def _adapt_to_unscaled_e5m2(op: Op, dtype_index: int) -> Op:
    """Before 0.4.3, "fp8" on NVIDIA GPUs is e5m2, and the kernels ignore `kv_scale`."""

    def call_op(*args: Any) -> None:
        dtype = args[dtype_index] if len(args) > dtype_index else "auto"
        op(*args[:dtype_index], "fp8_e5m2" if dtype == "fp8" else dtype)

    return call_op


def _convert_e5m2(source: Tensor, target: Tensor) -> None:
    """The source comes first, although 0.4.1 and 0.4.2 name it `output`."""
    ops.convert_fp8(target, source, 1.0, "fp8_e5m2")


def _context_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    b_loc: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    b_ctx_len: Tensor,
    max_input_len: int,
    alibi_slopes: Tensor | None = None,
    sliding_window: int | None = None,
) -> None:
    if k_cache.element_size() == 1:
        raise ValueError(
            "k_cache must not be fp8: before 0.5.5, vLLM gives prefix prefill no format or scale. "
            "Turn off prefix caching and chunked prefill, or use kv_cache_dtype='auto'."
        )
    batch = (b_loc, b_start_loc, b_seq_len, b_ctx_len, max_input_len)
    ops.context_attention_fwd(
        q, k, v, o, "auto", k_cache, v_cache, *batch, 1.0, 1.0, alibi_slopes, sliding_window
    )
