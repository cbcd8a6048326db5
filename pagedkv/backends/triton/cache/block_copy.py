# mypy: allow-untyped-defs
"""The block copy kernels: copy blocks within a GPU, or between it and pinned host memory.

`count_kernel` finds conflicting pairs, `TILE` pairs per program. A program of `move_kernel` then
copies `TILE` words of one block of one tensor.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedkv.backends.triton import tuning
from pagedkv.backends.triton.runtime.compiler import (
    VECTOR_BYTES,
    Kernel,
    Settings,
    Target,
    build_kernel,
    get_address,
    get_addresses,
    get_argument_types,
    get_pointer_type,
)
from pagedkv.backends.triton.runtime.launcher import get_current_stream, use_device
from pagedkv.core.errors import OP_CODES, Unsupported, get_flag_address
from pagedkv.core.specs import MoveSpec

TENSORS_PER_LAUNCH = 8  # their addresses are kernel arguments, so a graph can capture them
_MAX_PROGRAMS = 2**31 - 1
_INT32_PARAMETERS = ("pair_count", "in_place", "tensor_count", "checked", "op_code")
_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class MoveSettings(Settings):
    """Sizes are in words: the widest integers that all addresses and strides allow."""

    SEGMENT_WORDS: int
    MIDDLE: int
    INNER: int
    WORDS: int  # in a block
    TILE: int
    VECTOR: int  # words per aligned vector


@dataclass(frozen=True)
class CountSettings(Settings):
    """The constants of `count_kernel`."""

    TILE: int = 128


@triton.jit
def _read_pair(
    pairs, index, valid, pair_stride, side_stride, source_block_count, target_block_count
):
    pair = pairs + index.to(tl.int64) * pair_stride
    source, target = tl.load(pair, mask=valid), tl.load(pair + side_stride, mask=valid)
    source_valid = valid & (source >= 0) & (source < source_block_count)
    return source, target, source_valid, valid & (target >= 0) & (target < target_block_count)


@triton.jit
def count_kernel(
    use_counts, pairs, pair_count, pair_stride, side_stride, source_block_count, target_block_count,
    in_place, C: tl.constexpr,
):  # fmt: skip
    """Add to `use_counts` the `pairs` that write each block, or read it `in_place` for another."""
    index = tl.program_id(0) * C.TILE + tl.arange(0, C.TILE)
    source, target, source_valid, target_valid = _read_pair(
        pairs,
        index,
        index < pair_count,
        pair_stride,
        side_stride,
        source_block_count,
        target_block_count,
    )
    one = tl.full([C.TILE], 1, tl.int32)
    tl.atomic_add(use_counts + target, one, mask=target_valid)
    tl.atomic_add(
        use_counts + source, one, mask=source_valid & (source != target) & (in_place != 0)
    )


@triton.jit
def _select(index, p0, p1, p2, p3, p4, p5, p6, p7):
    low = tl.where(index < 2, tl.where(index == 0, p0, p1), tl.where(index == 2, p2, p3))
    high = tl.where(index < 6, tl.where(index == 4, p4, p5), tl.where(index == 6, p6, p7))
    return tl.where(index < 4, low, high)


@triton.jit
def _get_word_offsets(distance, block, word, block_stride, outer, middle, inner, C: tl.constexpr):
    """`distance` and the strides are in vectors, so that the compiler infers their alignment."""
    start = (distance + block.to(tl.int64) * block_stride) * C.VECTOR
    if C.SEGMENT_WORDS == C.WORDS:
        offsets = start + word
    else:
        segment = word // C.SEGMENT_WORDS
        across = segment // (C.MIDDLE * C.INNER) * outer + segment // C.INNER % C.MIDDLE * middle
        offsets = start + (across + segment % C.INNER * inner) * C.VECTOR + word % C.SEGMENT_WORDS
    return offsets


@triton.jit
def move_kernel(
    sources, targets, use_counts, error_flag, pairs, tensor_count, checked, op_code,
    pair_stride, side_stride, source_block_count, target_block_count,
    source_stride, source_outer, source_middle, source_inner,
    target_stride, target_outer, target_middle, target_inner,
    s0, s1, s2, s3, s4, s5, s6, s7, t0, t1, t2, t3, t4, t5, t6, t7, C: tl.constexpr,
):  # fmt: skip
    """Copy each of `pairs` in `tensor_count` tensors, or store `op_code` if the pair is invalid.

    Tensor i starts `s[i]` vectors after `sources`, and `t[i]` after `targets`. The strides are
    those of `MoveSpec`, in vectors. `use_counts` is read unless the host has `checked` the pairs.
    """
    tile_count: tl.constexpr = (C.WORDS + C.TILE - 1) // C.TILE
    block = tl.program_id(0) // tile_count
    index, tensor = block // tensor_count, block % tensor_count
    source, target, source_valid, target_valid = _read_pair(
        pairs, index, index >= 0, pair_stride, side_stride, source_block_count, target_block_count
    )
    use_count = tl.load(use_counts + target, mask=target_valid & (checked == 0), other=1)
    if source_valid & target_valid & (use_count == 1):
        word = tl.program_id(0) % tile_count * C.TILE + tl.arange(0, C.TILE)
        read = _get_word_offsets(
            _select(tensor, s0, s1, s2, s3, s4, s5, s6, s7), source, word,
            source_stride, source_outer, source_middle, source_inner, C,
        )  # fmt: skip
        written = _get_word_offsets(
            _select(tensor, t0, t1, t2, t3, t4, t5, t6, t7), target, word,
            target_stride, target_outer, target_middle, target_inner, C,
        )  # fmt: skip
        tl.store(
            targets + written, tl.load(sources + read, mask=word < C.WORDS), mask=word < C.WORDS
        )
    else:
        tl.store(error_flag, op_code)


class BlockMove:
    """The `MoveKernel` for copies of `spec` on `target`."""

    def __init__(self, target: Target, spec: MoveSpec) -> None:
        self._spec, self._target = spec, target
        self._block_bytes = math.prod(spec.counts) * spec.segment_bytes
        if self._block_bytes >= 2**30:
            raise Unsupported(f"blocks must be under 1 GiB, got {self._block_bytes} bytes")
        self._strides = (*spec.source_strides, *spec.target_strides)
        self._alignment = functools.reduce(
            math.gcd, (spec.segment_bytes, *self._strides), VECTOR_BYTES
        )
        self._kernels: dict[tuple[int, torch.dtype], tuple[Kernel, Kernel]] = {}
        self.get_kernels(self._alignment, torch.int64)

    def get_kernels(self, alignment: int, index_dtype: torch.dtype) -> tuple[Kernel, Kernel]:
        """Return the count and move kernels for `alignment` in bytes and `index_dtype` pairs."""
        if (alignment, index_dtype) not in self._kernels:
            spec = self._spec
            word = min(alignment, 4)
            data = get_pointer_type(_WORD_TYPES[word], aligned=alignment == VECTOR_BYTES)
            settings = MoveSettings(
                SEGMENT_WORDS=spec.segment_bytes // word,
                MIDDLE=spec.counts[1],
                INNER=spec.counts[2],
                WORDS=self._block_bytes // word,
                TILE=min(triton.next_power_of_2(self._block_bytes), tuning.MOVE_BYTES) // word,
                VECTOR=alignment // word,
            )
            types = {
                **dict.fromkeys(("sources", "targets"), data),
                **dict.fromkeys(("use_counts", "error_flag"), get_pointer_type(torch.int32)),
                **dict.fromkeys(_INT32_PARAMETERS, "i32"),
                "pairs": get_pointer_type(index_dtype),
            }
            count_types = get_argument_types(count_kernel, types)
            move_types = get_argument_types(move_kernel, types)
            self._kernels[alignment, index_dtype] = (
                build_kernel(count_kernel, count_types, CountSettings(), self._target),
                build_kernel(move_kernel, move_types, settings, self._target),
            )
        return self._kernels[alignment, index_dtype]

    def __call__(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Tensor, checked: bool
    ) -> None:
        spec = self._spec
        device = self._target.device
        pair_count = pairs.shape[0]
        read, written = get_addresses(sources), get_addresses(targets)
        alignment = functools.reduce(math.gcd, read + written, self._alignment)
        counter, mover = self.get_kernels(alignment, pairs.dtype)
        program_count = pair_count * triton.cdiv(self._block_bytes, tuning.MOVE_BYTES)
        if program_count * TENSORS_PER_LAUNCH > _MAX_PROGRAMS:
            raise ValueError(f"pairs must move under 2 TiB of each tensor, got {pair_count} blocks")
        extents = (*pairs.stride(), spec.source_blocks, spec.target_blocks)
        strides = [stride // alignment for stride in self._strides]

        def get_distances(starts: list[int]) -> list[int]:
            return [
                (start - starts[0]) // alignment
                for start in (starts * TENSORS_PER_LAUNCH)[:TENSORS_PER_LAUNCH]
            ]

        with use_device(self._target.gpu):
            stream = get_current_stream(self._target.gpu)
            use_counts = None
            if not checked:
                use_counts = torch.zeros(spec.target_blocks, dtype=torch.int32, device=device)
                counter.launch(
                    triton.cdiv(pair_count, CountSettings.TILE), stream, get_address(use_counts),
                    get_address(pairs), pair_count, *extents, int(spec.in_place),
                )  # fmt: skip
            for first in range(0, len(read), TENSORS_PER_LAUNCH):
                source_batch = read[first : first + TENSORS_PER_LAUNCH]
                target_batch = written[first : first + TENSORS_PER_LAUNCH]
                mover.launch(
                    program_count * len(source_batch), stream, source_batch[0], target_batch[0],
                    get_address(use_counts), get_flag_address(device), get_address(pairs),
                    len(source_batch), int(checked), OP_CODES[spec.op], *extents, *strides,
                    *get_distances(source_batch), *get_distances(target_batch),
                )  # fmt: skip
