# mypy: allow-untyped-defs
"""The Hadamard transform of int4 keys, on tiles of `[chunks, 64]` channels."""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.formats import integer

HADAMARD_SIZE = tl.constexpr(integer.HADAMARD_SIZE)


@triton.jit
def get_hadamard_rows(first, channel):
    """Return 64 rows from `first`, at columns `channel`, of the block-diagonal sign matrix."""
    common = tl.arange(0, HADAMARD_SIZE)[:, None] & channel[None, :]
    common ^= common >> 4
    common ^= common >> 2
    sign = 1 - 2 * ((common ^ (common >> 1)) & 1)
    return tl.where(channel[None, :] // HADAMARD_SIZE == first // HADAMARD_SIZE, sign, 0).to(
        tl.float32
    )


@triton.jit
def _apply_butterflies(chunks, DISTANCE: tl.constexpr):
    pairs = tl.reshape(chunks, [chunks.shape[0] * HADAMARD_SIZE // (2 * DISTANCE), 2, DISTANCE])
    second = tl.arange(0, 2)[None, :, None] == 1
    # Adding zero and flipping a sign are exact, so each result is rounded once.
    a, b = tl.sum(tl.where(second, 0.0, pairs), 1), tl.sum(tl.where(second, pairs, 0.0), 1)
    return tl.reshape(tl.where(second, (a - b)[:, None, :], (a + b)[:, None, :]), chunks.shape)


@triton.jit
def apply_hadamard(chunks, CAN_RESHAPE: tl.constexpr):
    """Transform the float32 `[16, 64]` tile `chunks`, in the summation order of the format.

    It uses butterflies if the compiler `CAN_RESHAPE`, and otherwise one GEMM per stage.
    """
    if CAN_RESHAPE:
        for stage in tl.static_range(6):
            chunks = _apply_butterflies(chunks, 1 << stage)
    else:
        # Each column has two non-zero entries, so this GEMM also rounds once.
        row, column = tl.arange(0, HADAMARD_SIZE)[:, None], tl.arange(0, HADAMARD_SIZE)[None, :]
        for stage in tl.static_range(6):
            sign = tl.where((row & column & (1 << stage)) == 0, 1.0, -1.0)
            matrix = tl.where(((row ^ column) | (1 << stage)) == 1 << stage, sign, 0.0)
            chunks = tl.dot(chunks, matrix, allow_tf32=False)
    return chunks * 0.125
