# mypy: allow-untyped-defs
"""The `merge_states` kernel: combine partial attention results by their LSEs, two per launch.

A program processes a tile of `[TILE_ROWS, WIDTH]`, where a row is a (token, head) pair. With more
than two inputs, the running state stays in float32, and `row_max` and `row_sum` stay separate,
because a large LSE would round too coarsely.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedkv.backends.triton import tuning
from pagedkv.backends.triton.attention.softmax import (
    INFINITY,
    create_softmax_state,
    finalise_softmax,
    merge_partial,
)
from pagedkv.backends.triton.formats.addressing import (
    get_row_pointers,
    get_tile_mask,
    get_tile_width,
)
from pagedkv.backends.triton.runtime.compiler import (
    VECTOR_BYTES,
    Kernel,
    Settings,
    Target,
    build_kernel,
    get_argument_types,
    get_pointer_type,
    reject_interpreted_bfloat16,
)
from pagedkv.backends.triton.runtime.launcher import get_current_stream, use_device

_VECTOR = 8  # elements; every head size is a multiple


@dataclass(frozen=True)
class MergeSettings(Settings):
    """The constants of `merge_kernel`."""

    DIM: int
    WIDTH: int
    TILE_ROWS: int
    ALIGNMENT: int


@triton.jit
def _load_partial(
    out, lse, token_stride, head_stride, lse_token_stride, lse_head_stride, token, head, valid,
    C: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, C.WIDTH)
    rows = get_row_pointers(out, token, head, token_stride, head_stride, C.ALIGNMENT)
    mask = get_tile_mask(valid, channel, C.DIM, C.WIDTH)
    lse += token * lse_token_stride + head * lse_head_stride
    partial = tl.load(rows + channel[None, :], mask=mask).to(tl.float32)
    return partial, tl.load(lse, mask=valid, other=-INFINITY)


@triton.jit
def merge_kernel(
    a, b, out, a_lse, b_lse, lse, row_sums, a_token_stride, a_head_stride, a_lse_token_stride,
    a_lse_head_stride, b_token_stride, b_head_stride, b_lse_token_stride, b_lse_head_stride,
    row_count, head_count, step, step_count, C: tl.constexpr,
):  # fmt: skip
    """Merge `a`, `a_lse` and `b`, `b_lse` into `out`, `lse`, as launch `step` of `step_count`.

    Between launches, `out`, `lse` and `row_sums` hold the accumulator, `row_max` and `row_sum`. If
    `step_count` is 0, `a` is the only input. There are `row_count` rows, `head_count` per token.
    """
    row = tl.program_id(0).to(tl.int64) * C.TILE_ROWS + tl.arange(0, C.TILE_ROWS)
    token, head = row // head_count, row % head_count
    valid = row < row_count
    row_max, row_sum, accumulator = create_softmax_state(row, C.WIDTH)
    partial, partial_lse = _load_partial(
        a, a_lse, a_token_stride, a_head_stride, a_lse_token_stride, a_lse_head_stride, token, head,
        valid, C,
    )  # fmt: skip
    if step == 1:
        row_max, row_sum, accumulator = merge_partial(
            row_max, row_sum, accumulator, partial, partial_lse
        )
    else:
        row_max, row_sum, accumulator = (
            partial_lse,
            tl.load(row_sums + row, mask=valid, other=0.0),
            partial,
        )
    partial, partial_lse = _load_partial(
        b,
        b_lse,
        b_token_stride,
        b_head_stride,
        b_lse_token_stride,
        b_lse_head_stride,
        token,
        head,
        valid & (step_count > 0),
        C,
    )
    row_max, row_sum, accumulator = merge_partial(
        row_max, row_sum, accumulator, partial, partial_lse
    )
    if step >= step_count:
        accumulator, row_max = finalise_softmax(row_max, row_sum, accumulator)
    else:
        tl.store(row_sums + row, row_sum, mask=valid)
    channel = tl.arange(0, C.WIDTH)
    mask = get_tile_mask(valid, channel, C.DIM, C.WIDTH)
    pointers = out + row[:, None] * C.DIM + channel[None, :]
    tl.store(pointers, accumulator.to(out.dtype.element_ty), mask=mask)
    tl.store(lse + row, row_max, mask=valid)


@functools.lru_cache(maxsize=None)
def _get_merge_types(dtypes: tuple[torch.dtype, ...], aligned: bool) -> tuple[str, ...]:
    row_types = (get_pointer_type(dtype, aligned) for dtype in dtypes)
    types = {
        **dict(zip(("a", "b", "out"), row_types)),
        **dict.fromkeys(("a_lse", "b_lse", "lse", "row_sums"), get_pointer_type(torch.float32)),
        **dict.fromkeys(("head_count", "step", "step_count"), "i32"),
    }
    return get_argument_types(merge_kernel, types)


def prepare_merge(
    target: Target, dtypes: Sequence[torch.dtype], dim: int, aligned: bool
) -> tuple[Kernel, int]:
    """Return the kernel for `target` and head dimension `dim`, and the rows of one program.

    `dtypes` are those of the two inputs and the output. `aligned` allows vector loads.
    """
    width = get_tile_width(dim)
    tile_rows = max(1, 2 * tuning.SLOT_ELEMENTS // width)
    types = _get_merge_types(tuple(dtypes), aligned)
    settings = MergeSettings(dim, width, tile_rows, _VECTOR if aligned else 1)
    return build_kernel(merge_kernel, types, settings, target), tile_rows


def merge_states(
    target: Target, outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor
) -> None:
    """Merge the partial results `outs` and `lses` into `out` and `lse` on `target`."""
    reject_interpreted_bfloat16(out.dtype)
    token_count, head_count, dim = out.shape
    a, a_lse = outs[0], lses[0]
    remaining = list(zip(outs[1:], lses[1:])) or [(a, a_lse)]
    row_sums = torch.empty_like(lse) if len(remaining) > 1 else lse
    for step, (b, b_lse) in enumerate(remaining, 1):
        merged, merged_lse = out, lse
        if step < len(remaining):
            merged, merged_lse = torch.empty_like(out, dtype=torch.float32), torch.empty_like(lse)
        aligned = all(
            x.data_ptr() % VECTOR_BYTES == 0 and (x.stride(0) | x.stride(1)) % _VECTOR == 0
            for x in (a, b, merged)
        )
        kernel, tile_rows = prepare_merge(target, (a.dtype, b.dtype, merged.dtype), dim, aligned)
        with use_device(target.gpu):
            kernel.launch(
                triton.cdiv(token_count * head_count, tile_rows),
                get_current_stream(target.gpu),
                *(x.data_ptr() for x in (a, b, merged, a_lse, b_lse, merged_lse, row_sums)),
                *(stride for x in (a, a_lse, b, b_lse) for stride in x.stride()[:2]),
                *(token_count * head_count, head_count, step, len(outs) - 1),
            )
        a, a_lse = merged, merged_lse
