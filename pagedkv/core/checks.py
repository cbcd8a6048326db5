"""Checks of single arguments. Each error names the argument, and its expected and actual value."""

from __future__ import annotations

import math
import numbers
from typing import Any, Mapping, Sequence

import torch

from pagedkv.core.specs import TensorSpec

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)

_FLOAT32 = torch.finfo(torch.float32)


def get_required_spec(specs: Mapping[str, TensorSpec], name: str) -> TensorSpec:
    if name not in specs:
        raise TypeError(f"{name} must be a tensor, got None")
    return specs[name]


def get_common_device(specs: Mapping[str, TensorSpec]) -> torch.device:
    first, device = next((name, spec.device) for name, spec in specs.items())
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"{first} must be on the CPU or a CUDA device, got {device}")
    for name, spec in specs.items():
        if spec.device != device:
            raise ValueError(f"{name} must be on {device}, like {first}, got {spec.device}")
    return device


def check_shape(name: str, spec: TensorSpec, **axes: int | None) -> None:
    """`axes` gives each axis a name and its size, or None for any."""
    if len(spec.shape) != len(axes) or any(
        size not in (None, actual) for size, actual in zip(axes.values(), spec.shape)
    ):
        expected = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} must have shape [{expected}], got {list(spec.shape)}")


def check_dtype(name: str, actual: Any, allowed: Sequence[Any]) -> None:
    if actual not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(repr, allowed))}, got {actual!r}")


def check_indices(name: str, spec: TensorSpec, **axes: int | None) -> None:
    check_dtype(name, spec.dtype, INDEX_DTYPES)
    check_shape(name, spec, **axes)


def check_rows(
    name: str, spec: TensorSpec, dtypes: Sequence[torch.dtype], **axes: int | None
) -> None:
    check_dtype(name, spec.dtype, dtypes)
    check_shape(name, spec, **axes)
    check_contiguous_last_axis(name, spec)


def check_contiguous_last_axis(name: str, spec: TensorSpec) -> None:
    if spec.strides[-1] != 1 and spec.shape[-1] > 1 and 0 not in spec.shape:
        raise ValueError(f"{name} must have stride 1 on its last axis, got strides {spec.strides}")


def check_writable(name: str, spec: TensorSpec) -> None:
    extent = 1
    for stride, size in sorted(zip(spec.strides, spec.shape)):
        if size > 1 and stride < extent and 0 not in spec.shape:
            raise ValueError(
                f"{name} is written, so its elements must not overlap, got shape "
                f"{list(spec.shape)} with strides {spec.strides}"
            )
        extent += stride * (size - 1)


def check_head_dim(name: str, size: int) -> None:
    if size <= 0 or size % 8:
        raise ValueError(f"{name} must have a head size that is a multiple of 8, got {size}")


def read_scalar(name: str, value: Any) -> Any:
    """Return a numpy scalar, or an array or host tensor of one element, as a Python value."""
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, torch.Tensor) and value.device.type != "cpu":
        raise TypeError(
            f"{name} must be a Python number or a host tensor, got a tensor on {value.device}; "
            "pagedkv does not wait for a GPU, so pass its .item()"
        )
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        return value.item()
    return value


def check_boolean(name: str, value: Any) -> bool:
    value = read_scalar(name, value)
    if not isinstance(value, numbers.Real) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_integer(name: str, value: Any, minimum: int) -> int:
    value = read_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def check_number(name: str, value: Any, positive: bool) -> float:
    value = read_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    value = float(value)
    if math.isnan(value) or abs(value) > _FLOAT32.max or (positive and value < _FLOAT32.tiny):
        kind = "positive and finite" if positive else "finite"
        raise ValueError(f"{name} must be {kind} in float32, got {value}")
    return value


def check_contiguous(
    name: str,
    tensor: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    actual = (tensor.shape, tensor.dtype, tensor.device)
    if actual != (shape, dtype, device) or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} {list(shape)} on {device}, got a {tensor.dtype} "
            f"{list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
