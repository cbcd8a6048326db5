"""The roofline time: a lower bound from the GPU's measured bandwidth and GEMM throughput."""

from __future__ import annotations

from functools import lru_cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedkv.bench.timers import GraphTimer, Runner, count_cold_buffers, measure_median_times

REPEATS = 3
READ_SHAPES = [(2048, 4), (4096, 8), (8192, 8), (16384, 16)]  # int32 elements and warps per CTA
MATMUL_SIZE = 8192


# Triton 2.0 treats every annotated argument as a constexpr.
@triton.jit
def _sum_elements(elements, sums, element_count, WIDTH: tl.constexpr):
    program = tl.program_id(0)
    offsets = program.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(elements + offsets, mask=offsets < element_count, other=0)
    tl.store(sums + program, tl.sum(values, 0))


def measure_read_microseconds(byte_count: int, device: torch.device) -> float:
    """Return the best time of a kernel that only reads `byte_count` contiguous bytes on `device`.

    The bytes are not in the L2 cache.
    """
    # A multiple of 16 elements lets Triton use its widest loads.
    element_count = byte_count // 64 * 16
    buffer_count = count_cold_buffers(byte_count)
    buffers = torch.empty(buffer_count, element_count, dtype=torch.int32, device=device)
    buffers.random_(generator=torch.Generator(device).manual_seed(0))
    sums = buffers.new_empty(triton.cdiv(element_count, READ_SHAPES[0][0]))

    def read(width: int, warp_count: int, elements: Tensor) -> None:
        _sum_elements[(triton.cdiv(element_count, width),)](
            elements, sums, element_count, WIDTH=width, num_warps=warp_count
        )

    layers = [(elements,) for elements in buffers]
    timers = [GraphTimer(Runner(partial(read, *shape), layers), device) for shape in READ_SHAPES]
    return min(measure_median_times(timers, REPEATS))


@lru_cache(maxsize=None)
def measure_flops_per_microsecond(dtype: torch.dtype, device: torch.device) -> float:
    """Return the throughput of a large GEMM on random matrices of `dtype` on `device`."""
    generator = torch.Generator(device).manual_seed(0)
    shape = (3, MATMUL_SIZE, MATMUL_SIZE)
    a, b, out = torch.randn(shape, dtype=dtype, device=device, generator=generator)
    timer = GraphTimer(Runner(partial(torch.mm, out=out), [(a, b)]), device)
    return 2 * MATMUL_SIZE**3 / measure_median_times([timer], REPEATS)[0]


def measure_roofline_microseconds(
    byte_count: int, flop_count: int, dtype: torch.dtype, device: torch.device
) -> float:
    """Return the longer of the times to read `byte_count` bytes and to compute `flop_count`.

    Both are measured on `device`, the latter in `dtype`.
    """
    return max(
        measure_read_microseconds(byte_count, device),
        flop_count / measure_flops_per_microsecond(dtype, device),
    )
