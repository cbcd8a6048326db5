"""Check the values of fp8 scales that arrive as data. The kernels check those on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from pagedkv.core import checks
from pagedkv.core.arguments import SCALE_ARGUMENTS, Specs
from pagedkv.core.specs import TensorSpec

_FLOAT32 = torch.finfo(torch.float32)


def is_valid_scale(scale: Tensor) -> Tensor:
    """Return which elements are positive, finite and not subnormal, as a number must be."""
    return (scale >= _FLOAT32.tiny) & (scale <= _FLOAT32.max)


def check_host_scales(
    k_scale: Tensor | float | None, v_scale: Tensor | float | None, must_be_equal: bool
) -> None:
    """Scales on a GPU are skipped. `must_be_equal`: the call writes values that are its keys."""
    keys, values = _read_host_scale("k_scale", k_scale), _read_host_scale("v_scale", v_scale)
    if must_be_equal and keys is not None and values is not None and (keys != values).any():
        raise ValueError(
            f"v_scale must be None or equal k_scale ({_format_scale(keys)}) when the values are a "
            f"view of the keys, got {_format_scale(values)}"
        )


def has_host_scales(specs: Specs) -> bool:
    return any(specs[name].device.type == "cpu" for name in SCALE_ARGUMENTS if name in specs)


def select_scale(
    tensor: Tensor | None, described: float | TensorSpec | None
) -> Tensor | float | None:
    """Return a scale in its original form: `tensor`, or the number in its spec."""
    if isinstance(described, TensorSpec):
        return tensor
    return described


def _read_host_scale(name: str, scale: Tensor | float | None) -> Tensor | None:
    if scale is None or (isinstance(scale, Tensor) and scale.device.type != "cpu"):
        return None
    values = torch.as_tensor(scale, dtype=torch.float32, device="cpu").detach().flatten()
    for value in values.tolist():
        checks.check_number(name, value, positive=True)
    return values


def _format_scale(values: Tensor) -> str:
    return ", ".join(f"{value:.9g}" for value in values.tolist())
