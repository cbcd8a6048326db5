# mypy: allow-untyped-defs
"""Causal, sliding-window and tree masks, on scores of shape `[TILE_ROWS, TILE_KEYS]`."""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.attention.softmax import INFINITY
from pagedkv.backends.triton.formats.addressing import divide, is_in_range


@triton.jit
def get_visible_range(position, kv_start, length, window_left, window_right):
    """Return the range of keys that a query at `position` attends to."""
    return tl.maximum(position - window_left, kv_start), tl.minimum(
        position + window_right + 1, length
    )


@triton.jit
def get_tile_key_range(
    tile_row, tile_row_count, q_offset, kv_start, length, window_left, window_right, C: tl.constexpr
):
    """Return the union, then the intersection, of the visible ranges of a tile's rows.

    The tile has `tile_row_count` rows from `tile_row`.
    """
    first_position = q_offset + divide(tile_row, C.GROUP_SIZE)
    last_position = q_offset + divide(tile_row + tile_row_count - 1, C.GROUP_SIZE)
    begin, common_high = get_visible_range(
        first_position, kv_start, length, window_left, window_right
    )
    common_low, end = get_visible_range(last_position, kv_start, length, window_left, window_right)
    return begin, tl.maximum(begin, end), common_low, common_high


@triton.jit
def apply_range_mask(scores, key, low, high):
    """Mask out the `scores` whose `key` is outside the row's range `low` to `high`."""
    visible = is_in_range(key[None, :] - low[:, None], (tl.maximum(high, low) - low)[:, None])
    return tl.where(visible, scores, -INFINITY)


@triton.jit
def apply_tree_mask(scores, token, tree_bits):
    """Mask `scores` by each row's `tree_bits`. `token` numbers the keys from the first query."""
    # Keys past the last query, for which the shift wraps, are already masked out.
    visible = (tree_bits[:, None] >> (token & 63).to(tl.int64)[None, :]).to(tl.int32) & 1
    return tl.where((token < 0)[None, :] | (visible != 0), scores, -INFINITY)
