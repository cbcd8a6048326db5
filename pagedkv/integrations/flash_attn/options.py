"""Convert FlashAttention's scalar options to those of the ops."""

from __future__ import annotations

from typing import Any, Optional, Tuple

from torch import Tensor

from pagedkv.core import checks
from pagedkv.integrations.flash_attn.positional_order import check_softcap_position

Window = Optional[Tuple[Optional[int], Optional[int]]]

_MIN_INT64 = -(1 << 63)


def read_options(
    head_count: int, softmax_scale: Any, causal: Any, window_size: Any, softcap: Any
) -> tuple[float | None, bool, Window, float | None]:
    """Return `scale`, `causal`, `window` and `softcap` as Python values.

    The exact type tests keep ordinary values from the slower general conversions.
    """
    if softmax_scale is not None and type(softmax_scale) is not float:
        softmax_scale = checks.check_number("softmax_scale", softmax_scale, positive=False)
    if type(causal) is not bool:
        causal = checks.check_boolean("causal", causal)
    if type(softcap) is not float:
        softcap = _read_softcap(softcap, head_count)
    if softcap <= 0:
        softcap = None

    if type(window_size) is not tuple or len(window_size) != 2:
        window_size = _read_pair(window_size)
    left, right = window_size
    if type(left) is not int or type(right) is not int:
        left = checks.check_integer("window_size[0], which is -1 for no limit,", left, _MIN_INT64)
        right = checks.check_integer("window_size[1], which is -1 for no limit,", right, _MIN_INT64)
    if left < 0 and (right < 0 or causal):
        return softmax_scale, causal, None, softcap
    if left < 0:
        left = None
    if right < 0 or causal:
        right = None
    return softmax_scale, causal, (left, right), softcap


def check_no_dropout(dropout_p: Any) -> None:
    if dropout_p:
        raise ValueError(f"dropout_p must be 0, as pagedkv is for inference, got {dropout_p}")


def is_sequence(value: Any) -> bool:
    """Return whether `value` is a list, a tuple, or a tensor or array with at least one axis."""
    if isinstance(value, (int, float)):
        return False
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _read_softcap(softcap: Any, head_count: int) -> float:
    if softcap is None or softcap is False:
        return 0.0
    check_softcap_position(softcap, head_count)
    return checks.check_number("softcap, which is 0.0 for no cap,", softcap, positive=False)


def _read_pair(window_size: Any) -> tuple[Any, Any]:
    if window_size is None:  # the default of vLLM's fork
        return -1, -1
    if not is_sequence(window_size) or len(window_size) != 2:
        raise ValueError(
            f"window_size must be (left, right), with -1 for no limit, got {window_size!r}"
        )
    if isinstance(window_size, Tensor) and window_size.device.type != "cpu":
        raise TypeError(
            "window_size must be two integers or a host tensor, got a tensor on "
            f"{window_size.device}; pagedkv does not wait for a GPU, so pass its .tolist()"
        )
    return window_size[0], window_size[1]
