"""Recognise the memory layout and the storage format of keys and values."""

from __future__ import annotations

import math
from typing import Any, Sequence, Tuple

import torch
from torch import Tensor

from pagedkv.core import checks
from pagedkv.core.arguments import Specs
from pagedkv.core.kv_formats import FORMAT_OF_DTYPE, FP8_FORMATS, INTEGER_FORMATS, KV_FORMATS
from pagedkv.core.specs import CacheSpec, TensorSpec, get_element_size
from pagedkv.formats import integer

PACKED_VECTOR_BYTES = 16

_FORMAT_NAMES = tuple(KV_FORMATS)

_Layout = Tuple[int, int, int, int, int, int, int, int, int]  # the first fields of a `CacheSpec`


def describe_caches(
    specs: Specs, paged: bool, kv_format: Any, k_scale: Any, v_scale: Any
) -> tuple[CacheSpec, CacheSpec | None]:
    """Describe the keys and any values. `k_scale` and `v_scale` are numbers; see also `specs`."""
    k_name, v_name = ("k_cache", "v_cache") if paged else ("k", "v")
    k, v = checks.get_required_spec(specs, k_name), specs.get(v_name)
    kv_format = _resolve_format(k_name, k.dtype, kv_format)
    packed = paged and len(k.shape) == 5
    if kv_format in INTEGER_FORMATS and (packed or not paged):
        raise ValueError(
            f"kv_format={kv_format!r} needs caches [blocks, block_size, kv_heads, row_bytes] from "
            f"allocate_cache, got {'the packed layout' if packed else 'unpaged keys'}"
        )

    if packed:
        k_layout = _describe_packed_keys(k)
    else:
        k_layout = _describe_plain_layout(k_name, k, paged, kv_format)
    blocks, block_size, heads, head_dim = k_layout[:4]
    if block_size == 0 or heads == 0:
        raise ValueError(f"{k_name} must have at least one head and slot, got {list(k.shape)}")
    check_head_dim(k_name, head_dim, kv_format)
    k_scale = describe_scale("k_scale", specs.get("k_scale", k_scale), kv_format, heads)
    k_spec = CacheSpec(*k_layout, k.dtype, kv_format, k_scale)
    if v is None:
        return k_spec, None

    checks.check_dtype(f"{v_name}, like {k_name},", v.dtype, [k.dtype])
    if packed:
        v_layout = _describe_packed_values(v, blocks, block_size, heads)
    else:
        v_layout = _describe_plain_layout(v_name, v, paged, kv_format, blocks, block_size, heads)
    check_head_dim(v_name, v_layout[3], kv_format)
    v_scale = describe_scale("v_scale", specs.get("v_scale", v_scale), kv_format, heads)
    return k_spec, CacheSpec(*v_layout, v.dtype, kv_format, v_scale)


def check_head_dim(name: str, size: int, kv_format: Any) -> None:
    if kv_format not in INTEGER_FORMATS:
        return checks.check_head_dim(name, size)
    step, largest = KV_FORMATS[kv_format].head_dim_step, KV_FORMATS[kv_format].max_head_dim
    if size % step or not 0 < size <= largest:
        raise ValueError(
            f"{name} must have a head size that is a multiple of {step} up to {largest} in "
            f"{kv_format}, got {size}; allocate_cache(dtype={kv_format!r}) adds the scales' bytes"
        )


def get_row_dtypes(cache: CacheSpec) -> tuple[torch.dtype, ...]:
    """Return the dtypes that queries, keys and values may have with `cache`."""
    return (cache.dtype,) if cache.kv_format is None else checks.FLOAT_DTYPES


def get_row_shapes(
    k_cache: Tensor, v_cache: Tensor | None, kv_format: Any = None
) -> tuple[tuple, tuple]:
    """Return `(kv_heads, head_dim)` of the keys and of the values. The caches are unchecked."""
    k_shape, v_shape = k_cache.shape, () if v_cache is None else v_cache.shape
    if len(k_shape) == 5:
        return (k_shape[1], k_shape[2] * k_shape[4]), tuple(v_shape[1:3])
    return _get_row_shape(k_shape, kv_format), _get_row_shape(v_shape, kv_format)


def _get_row_shape(shape: Sequence[int], kv_format: Any) -> tuple:
    if kv_format in INTEGER_FORMATS and len(shape) == 4:
        return shape[2], integer.get_head_dim(kv_format, shape[3], shape[1])
    return tuple(shape[2:])


def _describe_plain_layout(
    name: str,
    spec: TensorSpec,
    paged: bool,
    kv_format: str | None,
    blocks: int | None = None,
    block_size: int | None = None,
    heads: int | None = None,
) -> _Layout:
    shape, strides = spec.shape, spec.strides
    if paged:
        checks.check_shape(
            name, spec, blocks=blocks, block_size=block_size, kv_heads=heads, head_dim=None
        )
    else:
        checks.check_shape(name, spec, tokens=blocks, kv_heads=heads, head_dim=None)
        shape, strides = (shape[0], 1, *shape[1:]), (strides[0], *strides)
    if kv_format in INTEGER_FORMATS:
        return _describe_integer_layout(name, spec, kv_format)
    checks.check_contiguous_last_axis(name, spec)
    blocks, block_size, heads, dim = shape
    return blocks, block_size, heads, dim, strides[0], strides[1], strides[2], dim, dim


def _describe_integer_layout(name: str, spec: TensorSpec, kv_format: str) -> _Layout:
    blocks, block_size, heads, row_bytes = spec.shape
    axes = zip(spec.shape[1:], spec.strides[1:], (heads * row_bytes, row_bytes, 1))
    is_contiguous = all(size <= 1 or actual == expected for size, actual, expected in axes)
    if 0 not in spec.shape and not is_contiguous:
        raise ValueError(
            f"{name} must be contiguous on its last three axes in {kv_format}, where they only "
            f"give the size of a block, got shape {list(spec.shape)} with strides {spec.strides}"
        )
    dim = integer.get_head_dim(kv_format, row_bytes, block_size)
    strides = (spec.strides[0], dim * KV_FORMATS[kv_format].bits // 8, block_size * row_bytes)
    return (blocks, block_size, heads, dim, *strides, dim, dim)


def _describe_packed_keys(spec: TensorSpec) -> _Layout:
    name = "k_cache, in the packed layout,"
    width = PACKED_VECTOR_BYTES // get_element_size(spec.dtype)
    checks.check_shape(
        name, spec, blocks=None, kv_heads=None, vectors=None, block_size=None, vector_width=width
    )
    checks.check_contiguous_last_axis(name, spec)
    blocks, heads, vector_count, block_size, _ = spec.shape
    block_stride, head_stride, vector_stride, token_stride, _ = spec.strides
    strides = (block_stride, token_stride, head_stride)
    return (blocks, block_size, heads, vector_count * width, *strides, width, vector_stride)


def _describe_packed_values(spec: TensorSpec, blocks: int, block_size: int, heads: int) -> _Layout:
    name = "v_cache, in the packed layout,"
    checks.check_shape(
        name, spec, blocks=blocks, kv_heads=heads, head_dim=None, block_size=block_size
    )
    checks.check_contiguous_last_axis(name, spec)
    block_stride, head_stride, channel_stride, _ = spec.strides
    head_dim = spec.shape[2]
    return blocks, block_size, heads, head_dim, block_stride, 1, head_stride, 1, channel_stride


def _resolve_format(name: str, dtype: torch.dtype, kv_format: Any) -> str | None:
    if kv_format is not None and kv_format not in _FORMAT_NAMES:
        raise ValueError(f"kv_format must be None or one of {_FORMAT_NAMES}, got {kv_format!r}")
    checks.check_dtype(name, dtype, (*checks.FLOAT_DTYPES, torch.uint8, *FORMAT_OF_DTYPE))
    if dtype == torch.uint8:
        if kv_format is None:
            raise ValueError(
                f"kv_format must be one of {_FORMAT_NAMES} for a uint8 {name}, got None"
            )
        return kv_format
    implied = FORMAT_OF_DTYPE.get(dtype)
    if kv_format not in (None, implied):
        raise ValueError(f"kv_format must be {implied!r} for a {dtype} {name}, got {kv_format!r}")
    return implied


def describe_scale(name: str, scale: Any, kv_format: str | None, heads: int) -> float | TensorSpec:
    if kv_format not in FP8_FORMATS:
        if scale is not None:
            actual = "a tensor" if isinstance(scale, TensorSpec) else scale
            raise ValueError(f"{name} must be None unless the cache is fp8, got {actual}")
        return 1.0
    if scale is None:
        raise ValueError(f"{name} must be a number or a tensor for an fp8 cache, got None")
    if not isinstance(scale, TensorSpec):
        return checks.check_number(name, scale, positive=True)
    checks.check_dtype(name, scale.dtype, [torch.float32])
    if scale.shape not in ((), (1,), (heads,)):
        raise ValueError(
            f"{name} must have shape [], [1] or [kv_heads={heads}], got {list(scale.shape)}"
        )
    return scale._replace(shape=(math.prod(scale.shape),), strides=(1,))
