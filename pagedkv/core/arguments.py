"""Convert a caller's arguments and look up the prepared kernel for them.

A call is described by its tensors' shapes, strides, dtypes and devices and by its options. Each op
has a cached `prepare(descriptions, *options)` that checks a description the first time it is seen.
It returns None when some argument has to be converted first.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, Dict, Optional, Sequence, Tuple, TypeVar, Union

import torch
from torch import Tensor, is_grad_enabled
from torch.nn.utils.rnn import pad_sequence

from pagedkv.core import checks
from pagedkv.core.errors import is_capturing
from pagedkv.core.specs import TensorSpec

Indices = Union[Tensor, Sequence[int], Sequence[Sequence[int]]]
Floats = Union[Tensor, Sequence[float]]
Scale = Union[Tensor, float, None]
Descriptions = Tuple[Optional[tuple], ...]
Specs = Dict[str, TensorSpec]  # by argument name, without those that are None

T = TypeVar("T")

INDEX_ARGUMENTS = (
    *("block_table", "seq_lens", "cu_seqlens_q", "cu_seqlens_k", "table_offsets"),
    *("q_offsets", "kv_starts", "tree_mask", "slots", "pairs"),
)
SCALE_ARGUMENTS = ("k_scale", "v_scale")
FLOAT_ARGUMENTS = ("alibi_slopes", "sinks", *SCALE_ARGUMENTS)

_MAX_INT64 = 2**63 - 1

# Typed, because True, 1 and 1.0 are equal but not all valid for the same option.
cache_by_description = functools.lru_cache(maxsize=4096, typed=True)


def describe_tensors(tensors: Sequence[Any]) -> Descriptions:
    grad = is_grad_enabled()
    return tuple(
        [
            None
            if t is None
            else (t.shape, t.stride(), t.dtype, t.device, grad and t.requires_grad)
            for t in tensors
        ]
    )


def read_descriptions(names: Sequence[str], descriptions: Descriptions) -> Specs:
    specs = {}
    for name, description in zip(names, descriptions):
        if description is not None:
            shape, strides, dtype, device, requires_grad = description
            if requires_grad:
                raise _create_gradient_error(name)
            specs[name] = TensorSpec(tuple(shape), strides, dtype, device)
    return specs


def needs_conversion(specs: Specs, device: torch.device) -> bool:
    return any(
        _must_upload(name, spec, device) or _must_cast(name, spec.dtype, spec.strides)
        for name, spec in specs.items()
    )


def prepare_as_given(
    prepare: Callable[..., T | None], values: Sequence[Any], op: str, options: tuple
) -> T | None:
    """The fast path. Return None if an argument needs conversion or has the wrong type."""
    try:
        return prepare(describe_tensors(values), op, *options)
    except (AttributeError, TypeError):
        return None


def convert_and_prepare(
    prepare: Callable[..., T | None], names: Sequence[str], values: Sequence[Any], options: tuple
) -> tuple[T, list[Any], list[Any]]:
    """The slow path, which converts the arguments and raises every error with its full message.

    Returns the prepared call, its original tensors, and their copies on the device of the first.
    """
    originals = as_tensors(names, values)
    device = originals[0].device
    converted = []
    for name, tensor in zip(names, originals):
        if tensor is not None:
            if _must_cast(name, tensor.dtype, tensor.stride()):
                tensor = tensor.float().clone(memory_format=torch.contiguous_format)
            if _must_upload(name, tensor, device):
                tensor = upload_tensor(name, tensor, device)
        converted.append(tensor)
    try:
        hash(options)
    except TypeError:
        prepare = prepare.__wrapped__  # type: ignore[attr-defined]
    call = prepare(describe_tensors(converted), *options)
    assert call is not None
    return call, originals, converted


def as_tensors(names: Sequence[str], values: Sequence[Any]) -> list[Any]:
    """Return tensors unchanged and lists as host tensors. The first value is required."""
    return [
        None if value is None and index > 0 else as_tensor(names[index], value)
        for index, value in enumerate(values)
    ]


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if value.requires_grad and torch.is_grad_enabled():
            raise _create_gradient_error(name)
        return value
    if name not in INDEX_ARGUMENTS and name not in FLOAT_ARGUMENTS:
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    try:
        tensor = _convert_to_tensor(name, value)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(
            f"{name} must be a tensor or a list of numbers, got {type(value).__name__} ({error})"
        ) from None
    if tensor.numel() == 0 and name in INDEX_ARGUMENTS:
        return tensor.long()
    return tensor


def _convert_to_tensor(name: str, value: Any) -> Tensor:
    if _is_array(value):
        value = _normalise_array(name, value)
    elif name == "block_table":
        return _stack_table_rows(value)
    elif name == "tree_mask":
        value = [_as_signed_bits(operator.index(bits)) for bits in value]
    dtype = torch.float32 if name in FLOAT_ARGUMENTS else None
    return torch.tensor(value, dtype=dtype, device="cpu")


def _is_array(value: Any) -> bool:
    """Whether it is a numpy array. numpy is not a dependency, so this does not import it."""
    # Dynamo cannot look up the attributes of every built-in type.
    if isinstance(value, (list, tuple, range, dict, int, float)):
        return False
    return hasattr(value, "astype") and hasattr(value, "__len__")


def _normalise_array(name: str, array: Any) -> Any:
    """Return a copy that torch accepts: positive strides, and integers of 32 or 64 signed bits."""
    if array.dtype.kind not in "iu" or array.dtype == "int32":
        return array.copy()
    # Only a mask may wrap: an index of 2^63 or more must not become negative padding.
    if array.dtype == "uint64" and name != "tree_mask":
        array = array.clip(max=array.dtype.type(_MAX_INT64))
    return array.astype("int64")


def _as_signed_bits(bits: int) -> int:
    """Bit 63 is the sign of an int64."""
    if bits >> 63 == 1:
        return bits - (1 << 64)
    return bits


def _stack_table_rows(rows: Any) -> Tensor:
    """Pad a ragged table with -1. Entries that are not rows are those of a 1-D table."""
    if all(isinstance(row, (list, tuple)) for row in rows):
        width = max([0] + [len(row) for row in rows])
        return torch.tensor([list(row) + [-1] * (width - len(row)) for row in rows], device="cpu")
    if not all(hasattr(row, "__len__") and getattr(row, "ndim", 1) == 1 for row in rows):
        return torch.tensor(rows, device="cpu")
    tensors = [as_tensor("block_table", row) for row in rows]
    for tensor in tensors:
        checks.check_dtype("each row", tensor.dtype, checks.INDEX_DTYPES)
    # The result has the first row's dtype, which must hold the entries of all rows.
    if any(tensor.dtype == torch.int64 for tensor in tensors):
        tensors[0] = tensors[0].long()
    return pad_sequence(tensors, batch_first=True, padding_value=-1)


def upload_tensor(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the GPU. The caller is free to overwrite `tensor` at once."""
    if is_capturing(device):
        raise ValueError(
            f"{name} must be a tensor on {device} while a CUDA graph is captured, got host data, "
            "which a replay would not read again"
        )
    with torch.cuda.device(device):
        snapshot = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return snapshot.copy_(tensor).to(device, non_blocking=True)


def split_scales(k_scale: Any, v_scale: Any) -> tuple[Any, Any, Any, Any]:
    """Return `(k_tensor, v_tensor, k_number, v_number)`. Each scale is one of its two entries."""
    if k_scale is None and v_scale is None:
        return None, None, None, None
    k_tensor, k_number = _split_scale("k_scale", k_scale)
    v_tensor, v_number = _split_scale("v_scale", v_scale)
    return k_tensor, v_tensor, k_number, v_number


def _split_scale(name: str, scale: Any) -> tuple[Any, Any]:
    if scale is None or type(scale) is float:
        return None, scale
    if isinstance(scale, (Tensor, list, tuple)) or _is_array(scale):
        return scale, None
    return None, checks.read_scalar(name, scale)


def _must_upload(name: str, tensor: Tensor | TensorSpec, device: torch.device) -> bool:
    accepts_host_data = name in INDEX_ARGUMENTS or name in FLOAT_ARGUMENTS
    return accepts_host_data and tensor.device.type == "cpu" and device.type == "cuda"


def _must_cast(name: str, dtype: torch.dtype, strides: tuple[int, ...]) -> bool:
    if name not in FLOAT_ARGUMENTS or not dtype.is_floating_point:
        return False
    is_strided_scale = name in SCALE_ARGUMENTS and len(strides) == 1 and strides[0] != 1
    return dtype != torch.float32 or is_strided_scale


def _create_gradient_error(name: str) -> ValueError:
    return ValueError(
        f"{name} requires grad, but pagedkv has no backward pass: call it under torch.no_grad() "
        "or torch.inference_mode()"
    )
