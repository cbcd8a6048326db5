# mypy: allow-untyped-defs
"""Copy some heads of one token between its rows and its cache slot, in any layout and format.

A program's tile is `[HEAD_TILE, WIDTH]`. For int8 and int4 it is `[16, 64]`, with `HEAD_CHUNKS`
chunks of 64 channels per head.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from pagedkv.backends.triton import tuning
from pagedkv.backends.triton.formats.addressing import (
    Layout,
    create_layout,
    get_cache_arguments,
    get_cache_pointer_type,
    get_channel_offsets,
    get_row_pointers,
    get_row_strides,
    get_stride_alignment,
    get_tile_mask,
    get_token_offsets,
    multiply_stride,
    set_nan_if,
)
from pagedkv.backends.triton.formats.dequantise import dequantise_rows, locate_factors
from pagedkv.backends.triton.formats.fp8 import (
    are_scales_invalid,
    quantise_fp8,
    read_scale,
    upconvert,
)
from pagedkv.backends.triton.formats.hadamard import HADAMARD_SIZE, apply_hadamard
from pagedkv.backends.triton.formats.quantise import pack_nibbles, quantise_rows
from pagedkv.backends.triton.runtime.compiler import Settings, Target, get_pointer_type
from pagedkv.core.specs import CacheSpec, TensorSpec

_TILE_CHUNKS = 16  # per tile of quantised rows: the minimum that `tl.dot` accepts


@dataclass(frozen=True)
class CopySettings(Settings):
    """The constants of `copy_token`."""

    K: Layout
    V: Layout
    HAS_V: bool
    HAS_V_SCALE: bool
    COMPARES_SCALES: bool  # the values are a view of the keys, so their scales must be equal
    GATHER: bool
    HEAD_COUNT: int
    HEAD_TILE: int
    HEAD_CHUNKS: int  # per quantised row
    PROGRAMS_PER_TOKEN: int
    ROW_ALIGNMENT: int


class TokenCopy:
    """The constants, types and scalar arguments of a kernel that calls `copy_token`.

    `rows` and `caches` are (keys, values) pairs. `gather` copies from the caches to the rows.
    """

    def __init__(
        self,
        rows: tuple[TensorSpec, TensorSpec | None],
        caches: tuple[CacheSpec, CacheSpec | None],
        gather: bool,
    ) -> None:
        self._rows, self._gather = rows, gather
        self._has_v_scale = caches[1] is not None
        self._caches = k, v = caches[0], caches[1] or caches[0]
        self._strides = (*get_row_strides(rows[0]), *get_row_strides(rows[1] or rows[0]))
        # The arguments from `k_token_stride` to `v_scale_value`.
        self.scalars = (*self._strides, *get_cache_arguments(k), *get_cache_arguments(v))

    def get_pointer_types(self, aligned: bool) -> tuple[str, ...]:
        """Return the types of the keys, the values and their caches, which may be `aligned`."""
        rows = get_pointer_type(self._rows[0].dtype, aligned)
        cache = get_cache_pointer_type(self._caches[0], aligned)
        return rows, rows, cache, cache

    def create_settings(self, target: Target, aligned: bool) -> CopySettings:
        """Return the constants for `target`, with tensors that may be `aligned`."""
        k, v = (create_layout(cache, target, aligned) for cache in self._caches)
        head_count = self._caches[0].heads
        chunk_count = triton.cdiv(max(k.WIDTH, v.WIDTH), HADAMARD_SIZE.value)
        head_tile = max(1, min(triton.next_power_of_2(head_count), tuning.SLOT_ELEMENTS // k.WIDTH))
        if k.QUANTISED:
            head_tile = _TILE_CHUNKS // chunk_count
        return CopySettings(
            K=k,
            V=v,
            HAS_V=self._rows[1] is not None,
            HAS_V_SCALE=self._has_v_scale,
            COMPARES_SCALES=self._has_v_scale and self._rows[1] is None,
            GATHER=self._gather,
            HEAD_COUNT=head_count,
            HEAD_TILE=head_tile,
            HEAD_CHUNKS=chunk_count,
            PROGRAMS_PER_TOKEN=triton.cdiv(head_count, head_tile),
            ROW_ALIGNMENT=get_stride_alignment(self._rows[0].dtype, self._strides),
        )


@triton.jit
def _locate_heads(
    rows, token_stride, head_stride, cache, block_stride, cache_head_stride, token, head, block,
    block_offset, L: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Return columns of pointers to each `head`, in the rows and in the cache."""
    rows = get_row_pointers(
        rows, token + head * 0, head, token_stride, head_stride, C.ROW_ALIGNMENT
    )
    cache += get_token_offsets(block, block_offset, block_stride, L)
    return rows, cache + multiply_stride(head[:, None], cache_head_stride, L.ALIGNMENT)


@triton.jit
def _get_channels_and_mask(head, L: tl.constexpr, C: tl.constexpr):
    """Return the channel of each element of the tile, and whether it exists."""
    if L.QUANTISED:
        chunk = tl.arange(0, head.shape[0]) % C.HEAD_CHUNKS
        channel = chunk[:, None] * HADAMARD_SIZE + tl.arange(0, HADAMARD_SIZE)[None, :]
        mask = (head < C.HEAD_COUNT)[:, None] & (channel // 16 < L.DIM // 16)
    else:
        channel = tl.arange(0, L.WIDTH)[None, :]
        mask = get_tile_mask(head < C.HEAD_COUNT, tl.arange(0, L.WIDTH), L.DIM, L.WIDTH)
    return channel, mask


@triton.jit
def _load_heads(
    rows, slot, head, block_offset, block_size, in_bounds, scale, HADAMARD: tl.constexpr,
    L: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    channel, mask = _get_channels_and_mask(head, L, C)
    if not C.GATHER:
        data = tl.load(rows + channel, mask=mask, other=0.0)
    elif L.QUANTISED:
        factors = locate_factors(slot, block_offset, block_size, L)
        data = dequantise_rows(
            slot, factors, (head < C.HEAD_COUNT) & in_bounds, channel, mask & in_bounds, L
        )
    else:
        data = upconvert(
            tl.load(slot + get_channel_offsets(channel, L), mask=mask & in_bounds, other=0), L
        )
        if L.FP8:
            data = tl.where(in_bounds, data.to(tl.float32) * scale, 0.0)
    if HADAMARD:
        data = apply_hadamard(data.to(tl.float32), L.CAN_RESHAPE)
    return data


@triton.jit
def _store_quantised(
    data, slot, head, block_offset, block_size, in_bounds, L: tl.constexpr, C: tl.constexpr
):
    channel, mask = _get_channels_and_mask(head, L, C)
    codes, factors = quantise_rows(data.to(tl.float32), mask, head, L)
    chunk = (tl.arange(0, head.shape[0]) % C.HEAD_CHUNKS)[:, None]
    valid = (head < C.HEAD_COUNT)[:, None] & in_bounds
    if L.BITS == 8:
        tl.store(slot + channel, codes.to(tl.uint8), mask=mask & in_bounds)
    else:
        pointers = slot + (chunk * (HADAMARD_SIZE // 2) + tl.arange(0, HADAMARD_SIZE // 2)[None, :])
        tl.store(
            pointers,
            pack_nibbles(codes, L.CAN_RESHAPE),
            mask=valid & (chunk < L.DIM // HADAMARD_SIZE),
        )
    byte = tl.arange(0, 4)[None, :]
    factor_bytes = (factors >> 8 * byte).to(tl.uint8)
    tl.store(
        locate_factors(slot, block_offset, block_size, L) + byte,
        factor_bytes,
        mask=valid & (chunk == 0),
    )


@triton.jit
def _store_heads(
    data, rows, slot, head, block_offset, block_size, in_bounds, past_end, scale, L: tl.constexpr,
    C: tl.constexpr,
):  # fmt: skip
    channel, mask = _get_channels_and_mask(head, L, C)
    if C.GATHER:
        tl.store(rows + channel, set_nan_if(past_end, data.to(rows.dtype.element_ty)), mask=mask)
    elif L.QUANTISED:
        _store_quantised(data, slot, head, block_offset, block_size, in_bounds, L, C)
    else:
        if L.FP8:
            data = quantise_fp8(data, scale, L)
        tl.store(slot + get_channel_offsets(channel, L), data, mask=mask & in_bounds)


@triton.jit
def copy_token(
    k, v, k_cache, v_cache, k_scale, v_scale, token, block, block_offset, block_size, in_bounds,
    past_end, k_token_stride, k_head_stride, v_token_stride, v_head_stride, k_block_stride,
    k_cache_head_stride, k_scale_value, v_block_stride, v_cache_head_stride, v_scale_value,
    error_flag, op_code, C: tl.constexpr,
):  # fmt: skip
    """Copy row `token` of `k` and `v` to or from row `block_offset` of `block` in the caches.

    A slot that is not `in_bounds` is not written, and gathers as 0, or as NaN if it is `past_end`.
    `k_scale` and `v_scale` point to fp8 scale tensors; without one, `k_scale_value` or
    `v_scale_value` applies. An invalid scale stores `op_code` in `error_flag`.
    """
    if C.K.QUANTISED:
        head = tl.arange(0, C.HEAD_TILE * C.HEAD_CHUNKS) // C.HEAD_CHUNKS
    else:
        head = tl.arange(0, C.HEAD_TILE)
    head += tl.program_id(0) % C.PROGRAMS_PER_TOKEN * C.HEAD_TILE
    scale_head = tl.minimum(head, C.HEAD_COUNT - 1)[:, None]
    k_factor = read_scale(k_scale, k_scale_value, scale_head, C.K)
    v_factor = k_factor
    if C.HAS_V_SCALE:
        v_factor = read_scale(v_scale, v_scale_value, scale_head, C.V)
    if C.K.SCALE_TENSOR or C.V.SCALE_TENSOR:
        k_factor, v_factor = tl.broadcast(k_factor, v_factor)
        invalid = are_scales_invalid(k_factor, v_factor, C.COMPARES_SCALES)
        column = tl.zeros(scale_head.shape, tl.int32)
        k_factor, v_factor = set_nan_if(invalid, k_factor), set_nan_if(invalid, v_factor)
        tl.store(error_flag + column, op_code + column, mask=invalid)

    # Both loads come before either store, so that they overlap.
    k_rows, k_slot = _locate_heads(
        k, k_token_stride, k_head_stride, k_cache, k_block_stride, k_cache_head_stride, token, head,
        block, block_offset, C.K, C,
    )  # fmt: skip
    keys = _load_heads(
        k_rows, k_slot, head, block_offset, block_size, in_bounds, k_factor, C.K.BITS == 4, C.K, C
    )
    if C.HAS_V:
        v_rows, v_slot = _locate_heads(
            v, v_token_stride, v_head_stride, v_cache, v_block_stride, v_cache_head_stride, token,
            head, block, block_offset, C.V, C,
        )  # fmt: skip
        values = _load_heads(
            v_rows, v_slot, head, block_offset, block_size, in_bounds, v_factor, False, C.V, C
        )
        _store_heads(
            values, v_rows, v_slot, head, block_offset, block_size, in_bounds, past_end, v_factor,
            C.V, C,
        )  # fmt: skip
    _store_heads(
        keys, k_rows, k_slot, head, block_offset, block_size, in_bounds, past_end, k_factor, C.K, C
    )
