# mypy: allow-untyped-defs
"""Addresses of cache elements and of rows, shared by attention, write and gather.

Tiles are `[rows, channels]`, addressed as a column of row pointers plus channel offsets. In this
package, `L` is a cache's `Layout`.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Sequence

import torch
import triton
import triton.language as tl

from pagedkv.backends.triton.runtime.compiler import (
    RELEASE,
    VECTOR_BYTES,
    Settings,
    Target,
    get_pointer_type,
    supports_e4m3_conversion,
)
from pagedkv.core.specs import CacheSpec, TensorSpec

# As bits, because a global that is not equal to itself invalidates Triton's cache.
NAN = tl.constexpr(0x7FC00000)


@dataclass(frozen=True)
class Layout(Settings):
    """The compile-time description of a key or value cache; see `CacheSpec`."""

    DIM: int
    WIDTH: int  # DIM, padded to a power of two
    VECTOR_WIDTH: int
    VECTOR_STRIDE: int
    TOKEN_STRIDE: int
    ALIGNMENT: int  # divides the block and head strides
    BITS: int  # of an element
    QUANTISED: bool
    ALIGNED: bool  # quantised rows start at 32-bit boundaries
    CAN_RESHAPE: bool  # the compiler can reshape and join tiles
    INLINE_PTX: bool  # inline assembly is available; false in the interpreter
    FP8: bool
    E4M3: bool
    CONVERTS_E4M3: bool  # the GPU and ptxas have a conversion instruction for e4m3
    SCALE_TENSOR: bool
    SCALE_STRIDE: int
    DEQUANTISES_WORDS: bool = False  # attention uses `dequantise_words`


def get_tile_width(channels: int) -> int:
    """Return `channels` padded to a power of two that `tl.dot` accepts."""
    return max(16, triton.next_power_of_2(channels))


def get_stride_alignment(dtype: torch.dtype, strides: Sequence[int]) -> int:
    """Return the largest vector, in elements of `dtype`, whose size divides all `strides`."""
    return functools.reduce(math.gcd, strides, VECTOR_BYTES * 8 // torch.finfo(dtype).bits)


def get_row_strides(rows: TensorSpec) -> tuple[int, int]:
    """Return the token and head strides of `rows`, with 0 for an axis of size 1.

    The stride of such an axis is arbitrary, and must not cause a recompile.
    """
    return rows.strides[0] * (rows.shape[0] > 1), rows.strides[1] * (rows.shape[1] > 1)


def get_cache_arguments(cache: CacheSpec) -> tuple[int, int, float]:
    """Return the block stride, the head stride and the scalar scale of `cache`."""
    scale = 1.0 if isinstance(cache.scale, TensorSpec) else float(cache.scale)
    return cache.block_stride * (cache.blocks > 1), cache.head_stride * (cache.heads > 1), scale


def get_cache_pointer_type(cache: CacheSpec, aligned: bool) -> str:
    """Return the type of a pointer to `cache`, which may be `aligned` to `VECTOR_BYTES`."""
    return get_pointer_type(torch.uint8 if cache.kv_format else cache.dtype, aligned)


def create_layout(cache: CacheSpec, target: Target, aligned: bool) -> Layout:
    """Return the layout of `cache` on `target`. Its address may be `aligned` to `VECTOR_BYTES`."""
    strides = get_cache_arguments(cache)[:2]
    if cache.kv_format:
        # `head_dim` is included so that strides that depend on the token count cannot change the
        # alignment, and so cause a recompile.
        alignment = functools.reduce(math.gcd, (*strides, cache.head_dim), VECTOR_BYTES)
    else:
        alignment = get_stride_alignment(cache.dtype, strides)
    scale = cache.scale
    if cache.kv_format is None:
        bits = torch.finfo(cache.dtype).bits
    else:
        bits = 4 if cache.kv_format == "int4" else 8
    return Layout(
        DIM=cache.head_dim,
        WIDTH=get_tile_width(cache.head_dim),
        VECTOR_WIDTH=cache.vector_width,
        VECTOR_STRIDE=cache.vector_stride * cache.packed,
        TOKEN_STRIDE=cache.token_stride * (cache.block_size > 1 or cache.quantised),
        ALIGNMENT=alignment,
        BITS=bits,
        QUANTISED=cache.quantised,
        ALIGNED=cache.quantised and aligned and alignment % 4 == 0,
        CAN_RESHAPE=RELEASE >= (3, 2),
        INLINE_PTX=target.device.type != "cpu",
        FP8=cache.kv_format is not None and not cache.quantised,
        E4M3=cache.kv_format == "e4m3",
        CONVERTS_E4M3=cache.kv_format == "e4m3" and supports_e4m3_conversion(target),
        SCALE_TENSOR=isinstance(scale, TensorSpec),
        SCALE_STRIDE=int(isinstance(scale, TensorSpec) and math.prod(scale.shape) > 1),
    )


def holds_fp8_pairs(layout: Layout) -> bool:
    """Return whether each row of `layout` is fp8 and, read as 16-bit words, fills a tile."""
    even = layout.ALIGNMENT % 2 == 0 and layout.TOKEN_STRIDE % 2 == 0
    return layout.FP8 and even and layout.VECTOR_WIDTH == layout.DIM == layout.WIDTH >= 64


@triton.jit
def set_nan_if(condition, value):
    """Return NaN where `condition` is true, and `value` elsewhere."""
    nan = tl.full(value.shape, NAN, tl.int32).to(tl.float32, bitcast=True)
    return tl.where(condition, nan.to(value.dtype), value)


@triton.jit
def is_in_range(index, count):
    """Return `0 <= index < count` in one comparison: as unsigned, a negative index is huge."""
    if index.dtype == tl.int64:
        in_range = index.to(tl.uint64) < count.to(tl.uint64)
    else:
        in_range = index.to(tl.uint32) < count.to(tl.uint32)
    return in_range


@triton.jit
def divide(count, divisor):
    """Return `count // divisor` for a non-negative `count`, with no instructions for the sign."""
    return ((count & 0x7FFFFFFF) // divisor).to(tl.int32)


@triton.jit
def multiply_stride(index, stride, ALIGNMENT: tl.constexpr):
    """Return `index * stride` in 64 bits, so that the compiler infers a multiple of `ALIGNMENT`."""
    return index.to(tl.int64) * (stride // ALIGNMENT * ALIGNMENT)


@triton.jit
def get_tile_mask(valid, channel, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Return the mask of the `valid` rows and each `channel` below `DIM`, in a tile of `WIDTH`.

    Head dimensions are multiples of 8. Comparing groups of 8 keeps the loads vectorised.
    """
    mask = valid[:, None]
    if DIM % WIDTH != 0:
        mask = mask & (channel // 8 < DIM // 8)[None, :]
    return mask


@triton.jit
def get_row_pointers(base, token, head, token_stride, head_stride, ALIGNMENT: tl.constexpr):
    """Return a column of pointers into `base` for each `token` and `head`.

    `ALIGNMENT` divides both strides. Triton 2.1 loses alignment information when it adds an axis,
    so the axis is added first.
    """
    offsets = multiply_stride(token[:, None], token_stride, ALIGNMENT)
    return base + (offsets + multiply_stride(head[:, None], head_stride, ALIGNMENT))


@triton.jit
def get_token_offsets(block, token, block_stride, L: tl.constexpr):
    """Return the element offset of row `token` of `block`, for blocks `block_stride` apart."""
    return multiply_stride(block, block_stride, L.ALIGNMENT) + token.to(tl.int64) * L.TOKEN_STRIDE


@triton.jit
def get_channel_offsets(channel, L: tl.constexpr):
    """Return the element offset of each `channel` from the start of its row."""
    if L.VECTOR_WIDTH == L.DIM:
        offsets = channel
    else:
        offsets = (channel // L.VECTOR_WIDTH).to(
            tl.int64
        ) * L.VECTOR_STRIDE + channel % L.VECTOR_WIDTH
    return offsets
