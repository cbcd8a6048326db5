"""Checks of the batch axis, which the ops cannot make: they get `[tokens, heads, head_dim]`."""

from __future__ import annotations

from torch import Tensor


def get_token_count(k: Tensor, v: Tensor, batch_size: int) -> int:
    """Return the number of tokens that `k` and `v` have for each sequence."""
    k_batch_size, k_count, _, _ = k.shape
    v_batch_size, v_count, _, _ = v.shape
    if k_batch_size != batch_size or v_batch_size != batch_size or k_count != v_count:
        raise ValueError(
            f"k and v must both be [{batch_size}, tokens, heads, head_dim], "
            f"got {list(k.shape)} and {list(v.shape)}"
        )
    return k_count


def check_out_shape(out: Tensor, q: Tensor, v: Tensor) -> None:
    expected = (*q.shape[:-1], v.shape[-1])
    if out.shape != expected:
        raise ValueError(f"out must be {list(expected)}, got {list(out.shape)}")


def has_row_view(out: Tensor) -> bool:
    """Return whether `out` can be viewed as `[tokens, heads, head_dim]`."""
    shape = out.shape
    if len(shape) == 3 or shape[0] <= 1 or shape[1] <= 1:
        return True
    return out.stride(0) == shape[1] * out.stride(1)
