"""Restate the error of a failed call with the caller's argument names and shapes.

The ops check every argument, but they have other names and no batch axis. The checks here run
only after an exception, so they add no host time to a valid call.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any, Iterator, Mapping

from torch import Tensor

from pagedkv.core import checks
from pagedkv.core.errors import MetadataError

BATCH_AXES = ("batch", "tokens", "heads", "head_dim")
VARLEN_AXES = BATCH_AXES[1:]
CACHE_AXES = ("blocks", "block_size", "kv_heads", "head_dim")

_COMMON_RENAMES = {"scale": "softmax_scale"}


@contextlib.contextmanager
def restate_error(error: Exception, renames: Mapping[str, str]) -> Iterator[None]:
    """Rename the arguments in `error`, unless a check in the `with` block raises a better one."""
    try:
        yield
    except (TypeError, ValueError) as cause:
        raise cause from None
    rename_arguments(error, {**_COMMON_RENAMES, **renames})


def rename_arguments(error: Exception, renames: Mapping[str, str]) -> None:
    """Replace the keys of `renames`, where they are whole words of the message of `error`."""
    is_from_earlier_op = isinstance(error, MetadataError) and error.result is not None
    if isinstance(error, (TypeError, ValueError)) and not is_from_earlier_op:
        error.args = (re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), str(error)),)


def check_axes(name: str, tensor: Any, axes: tuple[str, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got {list(tensor.shape)}")


def check_queries_and_out(q: Any, out: Any, axes: tuple[str, ...]) -> None:
    check_axes("q", q, axes)
    checks.check_dtype("q", q.dtype, checks.FLOAT_DTYPES)
    if out is not None:
        _check_like_queries("out", out, axes, q)


def check_keys_and_values(
    names: tuple[str, str], k: Any, v: Any, axes: tuple[str, ...], q: Tensor
) -> None:
    k_name, v_name = names
    _check_like_queries(k_name, k, axes, q)
    _check_like_queries(v_name, v, axes, q)
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"{k_name} must have the head size of q, {q.shape[-1]}, got {list(k.shape)}"
        )
    expected = list(k.shape[:-1])
    if axes == BATCH_AXES:
        expected[0] = q.shape[0]
    if list(k.shape[:-1]) != expected or list(v.shape[:-1]) != expected:
        raise ValueError(
            f"{k_name} and {v_name} must both be [{', '.join(map(str, expected))}, head_dim], "
            f"got {list(k.shape)} and {list(v.shape)}"
        )


def check_new_tokens_fit(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    for name, tokens, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if tokens.shape[2:] != cache.shape[2:]:
            raise ValueError(
                f"{name} must have the heads and head size of {name}_cache, "
                f"{list(cache.shape[2:])}, got {list(tokens.shape)}"
            )


def check_entry_for_each_sequence(name: str, entries: Any, batch_size: int) -> None:
    if entries is None:
        return
    if isinstance(entries, Tensor):
        checks.check_dtype(name, entries.dtype, checks.INDEX_DTYPES)
    if isinstance(entries, (list, tuple)):
        shape = [len(entries)]
    else:
        shape = list(getattr(entries, "shape", ()))
    if shape != [batch_size]:
        raise ValueError(
            f"{name} must be [{batch_size}], one entry for each sequence of q, got shape {shape}"
        )


def check_block_table(block_table: Any, batch_size: int) -> None:
    if isinstance(block_table, Tensor):
        shape = list(block_table.shape)
        if len(shape) != 2 or shape[0] != batch_size or shape[1] == 0:
            raise ValueError(
                f"block_table must be [{batch_size}, max_blocks], with blocks for {batch_size} "
                f"sequences, got {shape}"
            )


def _check_like_queries(name: str, tensor: Any, axes: tuple[str, ...], q: Tensor) -> None:
    check_axes(name, tensor, axes)
    checks.check_dtype(f"{name}, like q,", tensor.dtype, [q.dtype])
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on {q.device}, like q, got {tensor.device}")
