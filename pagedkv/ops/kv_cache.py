"""allocate_cache, write_kv and gather_kv."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from pagedkv import backends
from pagedkv.backends.interface import SlotKernel
from pagedkv.core import arguments, checks, metadata, scales
from pagedkv.core.arguments import Descriptions, Indices, Scale, split_scales
from pagedkv.core.errors import ErrorFlag, get_error_flag
from pagedkv.core.kv_formats import FORMAT_OF_DTYPE, INTEGER_FORMATS, KV_FORMATS
from pagedkv.core.overlap import OverlapCheck
from pagedkv.core.specs import SlotSpec
from pagedkv.formats import integer, layouts
from pagedkv.ops import aliasing, registration
from pagedkv.ops.registration import is_compiling, is_traced

_NAMES = ("k", "v", "k_cache", "v_cache", "slots", "k_scale", "v_scale")


def allocate_cache(
    num_blocks: int,
    block_size: int,
    kv_heads: int,
    head_dim: int,
    *,
    dtype: torch.dtype | str,
    device: torch.device | str | int,
    v_head_dim: int | None = None,
    pin_memory: bool = False,
) -> tuple[Tensor, Tensor]:
    """Allocate a key cache and a value cache, filled with zeros.

    Args:
        num_blocks: the number of blocks (pages).
        block_size: the tokens in a block.
        kv_heads: the number of KV heads.
        head_dim: the channels of a key.
        dtype: a torch dtype, or a `kv_format` ("e4m3", "e5m2", "int8", "int4"). A format gives
            uint8 caches, and every op on them then needs that `kv_format`.
        device: the device of both caches.
        v_head_dim: the channels of a value. None: `head_dim`.
        pin_memory: use pinned host memory, for `swap_blocks`. `device` must be the CPU.

    Returns:
        `(k_cache, v_cache)`, each `[num_blocks, block_size, kv_heads, head_dim]`. In int8 and int4
        the last axis counts the bytes of a row, its scale and offset included.
    """
    shape = (
        checks.check_integer("num_blocks", num_blocks, 0),
        checks.check_integer("block_size", block_size, 1),
        checks.check_integer("kv_heads", kv_heads, 1),
    )
    checks.check_dtype("dtype", dtype, (*checks.FLOAT_DTYPES, *FORMAT_OF_DTYPE, *KV_FORMATS))
    if pin_memory and torch.device(device).type != "cpu":
        raise ValueError(f"device must be the CPU with pin_memory=True, got {device}")
    storage = torch.uint8 if isinstance(dtype, str) else dtype
    k_width = _get_last_axis_size("head_dim", head_dim, dtype, block_size)
    v_width = k_width
    if v_head_dim is not None:
        v_width = _get_last_axis_size("v_head_dim", v_head_dim, dtype, block_size)
    return (
        torch.zeros((*shape, k_width), dtype=storage, device=device, pin_memory=pin_memory),
        torch.zeros((*shape, v_width), dtype=storage, device=device, pin_memory=pin_memory),
    )


def write_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Indices,
    *,
    kv_format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str | None = None,
) -> None:
    """Store row `i` of `k` and `v` in slot `slots[i]` of the caches.

    Args:
        k, v: `[tokens, kv_heads, head_dim]`. `v` is None if the values are a view of the keys.
        k_cache, v_cache: `[blocks, block_size, kv_heads, head_dim]`, or vLLM's packed layout.
        slots: `block * block_size + offset` for each row. Rows with a negative slot, and rows
            beyond the last slot, are skipped.
        kv_format: the format of uint8 caches: "e4m3", "e5m2", "int8" or "int4".
        k_scale, v_scale: for fp8 caches, which store `value / scale`: a positive number, or 1 or
            `kv_heads` of them.
        backend: "cuda", "triton" or "reference". None: the first that supports the call.
    """
    if v is None and v_cache is not None:
        caches = arguments.as_tensors(("k_cache", "v_cache"), (k_cache, v_cache))
        aliasing.check_view_of_keys("v", caches[0], caches[1], has_addresses=not is_compiling())
        v_cache = None
    k_scales, v_scales, k_scale, v_scale = split_scales(k_scale, v_scale)
    inputs = (k, v, k_cache, v_cache, slots, k_scales, v_scales)
    options = (kv_format, k_scale, v_scale, backend)
    if is_traced(k):
        registration.call_op("write_kv", *arguments.as_tensors(_NAMES, inputs), *options)
    else:
        _run_op("write_kv", inputs, options)


def gather_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Indices,
    *,
    dtype: torch.dtype | None = None,
    kv_format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    backend: str | None = None,
) -> tuple[Tensor, Any]:
    """Read the keys and values in `slots` from the caches.

    Args:
        k_cache, v_cache: `[blocks, block_size, kv_heads, head_dim]`, or vLLM's packed layout.
            `v_cache` may be None.
        slots: `block * block_size + offset` for each row. A negative slot gives zeros.
        dtype: of the results. None: the caches' dtype, or float16 for fp8, int8 and int4.
        kv_format: the format of uint8 caches: "e4m3", "e5m2", "int8" or "int4".
        k_scale, v_scale: for fp8 caches, which store `value / scale`: a positive number, or 1 or
            `kv_heads` of them.
        backend: "cuda", "triton" or "reference". None: the first that supports the call.

    Returns:
        `(k, v)`, each `[len(slots), kv_heads, head_dim]`. `v` is None if `v_cache` is.
    """
    k_scales, v_scales, k_scale, v_scale = split_scales(k_scale, v_scale)
    inputs = arguments.as_tensors(_NAMES[2:], (k_cache, v_cache, slots, k_scales, v_scales))
    k_cache, v_cache, indices = inputs[:3]
    if dtype is not None:
        checks.check_dtype("dtype", dtype, checks.FLOAT_DTYPES)
    if indices is None:
        raise TypeError("slots must be a tensor, got None")
    gathered = k_cache.dtype if k_cache.dtype in checks.FLOAT_DTYPES else dtype or torch.float16

    k_shape, v_shape = layouts.get_row_shapes(k_cache, v_cache, kv_format)
    k = k_cache.new_empty((indices.numel(), *k_shape), dtype=gathered)
    v = None if v_cache is None else k.new_empty((indices.numel(), *v_shape))
    options = (kv_format, k_scale, v_scale, backend)

    def convert_rows() -> tuple[Tensor, Any]:
        return k.to(dtype or gathered), None if v is None else v.to(dtype or gathered)

    if is_traced(k):
        registration.call_op("gather_kv", k, v, *inputs, *options)
        return convert_rows()
    call, tensors = _find_call("gather_kv", (k, v, *inputs), options)

    def gather_rows() -> tuple[Tensor, Any]:
        call.kernel(*tensors)
        return convert_rows()

    return call.flag.run_op("gather_kv", gather_rows)


def _get_last_axis_size(name: str, head_dim: Any, dtype: Any, block_size: int) -> int:
    head_dim = checks.check_integer(name, head_dim, 1)
    layouts.check_head_dim(name, head_dim, dtype)
    if dtype in INTEGER_FORMATS:
        return integer.get_row_bytes(dtype, head_dim, block_size)
    return head_dim


class _Call(NamedTuple):
    spec: SlotSpec
    kernel: SlotKernel
    flag: ErrorFlag
    overlap_check: OverlapCheck | None  # None: the call writes none of its arguments
    has_host_scales: bool


@arguments.cache_by_description
def _prepare_call(
    descriptions: Descriptions, op: str, kv_format: Any, k_scale: Any, v_scale: Any, backend: Any
) -> _Call | None:
    specs = arguments.read_descriptions(_NAMES, descriptions)
    k, slots = checks.get_required_spec(specs, "k"), checks.get_required_spec(specs, "slots")
    if arguments.needs_conversion(specs, k.device):
        return None
    device = checks.get_common_device(specs)
    k_cache, v_cache = layouts.describe_caches(specs, True, kv_format, k_scale, v_scale)
    checks.check_indices("slots", slots, tokens=None)

    dtypes = layouts.get_row_dtypes(k_cache)
    checks.check_rows(
        "k", k, dtypes, tokens=None, kv_heads=k_cache.heads, head_dim=k_cache.head_dim
    )
    tokens, heads, _ = k.shape
    view_scale = None
    if v_cache is not None:
        v = checks.get_required_spec(specs, "v")
        checks.check_rows(
            "v", v, [k.dtype], tokens=tokens, kv_heads=heads, head_dim=v_cache.head_dim
        )
    elif "v" in specs:
        raise TypeError("v_cache must be a tensor when v is given, got None")
    elif op == "write_kv":
        v_scale = specs.get("v_scale", v_scale)
        if v_scale is not None:
            view_scale = layouts.describe_scale("v_scale", v_scale, k_cache.kv_format, heads)
        aliasing.check_without_values("v", k_cache, view_scale)
    if slots.shape[0] > tokens or (op == "gather_kv" and slots.shape[0] < tokens):
        raise ValueError(f"slots must have at most {tokens} entries, like k, got {slots.shape[0]}")
    for name in ("k_cache", "v_cache") if op == "write_kv" else ("k", "v"):
        if name in specs:
            checks.check_writable(name, specs[name])

    spec = SlotSpec(k, specs.get("v"), k_cache, v_cache, slots, view_scale)

    def prepare(backend: backends.Backend) -> SlotKernel:
        if slots.shape[0] == 0:
            return _skip_launch
        return backend.prepare_write(spec) if op == "write_kv" else backend.prepare_gather(spec)

    overlap_check = None
    if op == "write_kv":
        overlap_check = aliasing.create_overlap_check(
            _NAMES, specs, ("k_cache", "v_cache"), ("k", "v"), (k_cache, v_cache)
        )
    _, kernel = backends.select_backend(backend, device, prepare)
    return _Call(spec, kernel, get_error_flag(device), overlap_check, scales.has_host_scales(specs))


def _skip_launch(*tensors: Tensor | None) -> None:
    """The kernel of a call with no slots."""


def _find_call(op: str, inputs: Sequence[Any], options: tuple) -> tuple[_Call, Sequence[Any]]:
    """Return the prepared call, and the checked inputs in the form that its kernel takes."""
    call = arguments.prepare_as_given(_prepare_call, inputs, op, options)
    if call is None:
        call, originals, inputs = arguments.convert_and_prepare(
            _prepare_call, _NAMES, inputs, (op, *options)
        )
        if call.spec.k_cache.fp8:
            _check_host_scales(call.spec, originals)
        slots = originals[_NAMES.index("slots")]
        if slots.device != call.flag.device:
            metadata.raise_metadata_error(op, metadata.find_slot_error(call.spec.k_cache, slots))
    elif call.has_host_scales:
        _check_host_scales(call.spec, inputs)
    if call.overlap_check is not None:
        call.overlap_check.check_tensors(inputs)
    return call, inputs


def _check_host_scales(spec: SlotSpec, inputs: Sequence[Any]) -> None:
    k_tensor, v_tensor = inputs[-2:]
    scales.check_host_scales(
        scales.select_scale(k_tensor, spec.k_cache.scale),
        scales.select_scale(v_tensor, spec.v_scale),
        must_be_equal=spec.view_scale is not None,
    )


def _run_op(op: str, inputs: Sequence[Any], options: tuple) -> None:
    call, tensors = _find_call(op, inputs, options)
    if call.flag.code.value:
        call.flag.run_op(op, call.kernel, *tensors)
    else:
        call.kernel(*tensors)


_SLOTS_AND_OPTIONS = (
    "Tensor slots, Tensor? k_scales, Tensor? v_scales, str? kv_format, float? k_scale, "
    "float? v_scale, str? backend"
)

registration.register_op(
    "write_kv",
    f"Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, {_SLOTS_AND_OPTIONS}",
    lambda *a: _run_op("write_kv", a[: len(_NAMES)], a[len(_NAMES) :]),
)
registration.register_op(
    "gather_kv",
    f"Tensor(a!) k, Tensor(b!)? v, Tensor k_cache, Tensor? v_cache, {_SLOTS_AND_OPTIONS}",
    lambda *a: _run_op("gather_kv", a[: len(_NAMES)], a[len(_NAMES) :]),
)
