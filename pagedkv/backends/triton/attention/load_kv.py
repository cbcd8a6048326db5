# mypy: allow-untyped-defs
"""Load a KV tile, `[TILE_KEYS, channels]`, through the block table and convert it for the MMA.

`tile` is the index of a KV tile in its sequence, and a page is a position in the sequence's block
table. `first_page` to `last_page`, inclusive, hold the split's keys. `L` is the cache's `Layout`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.formats.addressing import (
    divide,
    get_channel_offsets,
    get_tile_mask,
    is_in_range,
)
from pagedkv.backends.triton.formats.dequantise import (
    dequantise_rows,
    dequantise_words,
    locate_factors,
)
from pagedkv.backends.triton.formats.fp8 import upconvert, upconvert_pairs


@triton.jit
def clamp_block(block, block_count):
    """Return `block` as int32, with 0 for an index outside the cache."""
    return tl.where(is_in_range(block, block_count), block, 0).to(tl.int32)


@triton.jit
def get_page_and_offset(tile, block_size, C: tl.constexpr):
    """Return the page of each key of `tile`, and its offset in that page."""
    lane = tl.arange(0, C.TILE_KEYS)
    if C.BLOCK_SIZE == 0:
        index = divide(tile * C.TILE_KEYS + lane, block_size)
        block_offset = tile * C.TILE_KEYS + lane - index * block_size
    elif C.TILE_KEYS % C.BLOCK_SIZE == 0:
        index, block_offset = (
            tile * (C.TILE_KEYS // C.BLOCK_SIZE) + lane // C.BLOCK_SIZE,
            lane % C.BLOCK_SIZE,
        )
    else:
        index, block_offset = (
            (tile * C.TILE_KEYS + lane) // C.BLOCK_SIZE,
            (tile * C.TILE_KEYS + lane) % C.BLOCK_SIZE,
        )
    return index, block_offset


@triton.jit
def load_block_indices(
    block_table, table_stride, tile, first_page, last_page, block_size, C: tl.constexpr
):
    """Return the cache block of each key of `tile`, not validated."""
    # Keys outside the split are clamped to one of its pages, so the load needs no mask.
    index, _ = get_page_and_offset(tile, block_size, C)
    return tl.load(
        block_table
        + tl.minimum(tl.maximum(index, first_page), last_page).to(tl.int64) * table_stride
    )


@triton.jit
def has_invalid_block(
    block_table, table_stride, first_page, last_page, block_count, C: tl.constexpr
):
    """Return whether any page from `first_page` to `last_page` maps outside the cache."""
    invalid = tl.zeros([C.CHECKED_PAGES], tl.int32)
    for first in range(first_page, last_page + 1, C.CHECKED_PAGES):
        index = tl.minimum(first + tl.arange(0, C.CHECKED_PAGES), last_page)
        block = tl.load(block_table + index.to(tl.int64) * table_stride)
        invalid |= tl.where(is_in_range(block, block_count), 0, 1)
    return tl.max(invalid, 0) > 0


@triton.jit
def load_tile(
    rows, block_offset, block_size, key_valid, FIRST: tl.constexpr, WIDTH: tl.constexpr,
    dtype: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """Load `WIDTH` channels from `FIRST`, as `dtype`, of the keys that `rows` points to.

    `block_offset` is each key's offset in its block. Keys that are not `key_valid` are zeros, since
    their slots may hold NaN.
    """
    channel = FIRST + tl.arange(0, WIDTH)
    mask = get_tile_mask(key_valid, channel, L.DIM, WIDTH)
    if L.QUANTISED:
        factors = locate_factors(rows, block_offset[:, None], block_size, L)
        if L.DEQUANTISES_WORDS:
            tile = dequantise_words(rows, factors, key_valid, FIRST, WIDTH, dtype, L)
        else:
            tile = dequantise_rows(rows, factors, key_valid, channel[None, :], mask, L)
    else:
        pointers = rows + get_channel_offsets(channel, L)[None, :]
        if L.VECTOR_WIDTH == 1:
            # In this layout vector loads span keys, and a mask on keys would scalarise them.
            tile = tl.load(pointers, mask=(channel < L.DIM)[None, :], other=0)
            tile = tl.where(key_valid[:, None], tile, tl.zeros_like(tile))
        else:
            tile = tl.load(pointers, mask=mask, other=0)
        tile = upconvert(tile, L)
    return tile.to(dtype)


@triton.jit
def load_pairs(rows, key_valid, L: tl.constexpr):
    """Load the even and the odd channels of the fp8 `rows` that are `key_valid`.

    They are loaded as 16-bit pairs, because only 16-bit tiles transpose in one instruction.
    """
    pointers = rows.to(tl.pointer_type(tl.uint16)) + tl.arange(0, L.WIDTH // 2)[None, :]
    return upconvert_pairs(tl.load(pointers, mask=key_valid[:, None], other=0), L)
