"""Workloads that write tokens to a cache or move its blocks, with their tensors and checks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Callable, Sequence

import torch
from torch import Tensor

from pagedkv.bench import pack_cache
from pagedkv.bench.timers import Runner

BLOCK_SIZE = 16
HEAD_DIM = 128
LAYER_COUNT = 32


def compute_mismatch_fraction(actual: Tensor, expected: Tensor) -> float:
    """Return the fraction of the elements of `actual` that differ from `expected`."""
    return int(torch.count_nonzero(actual != expected)) / actual.numel()


@dataclass(frozen=True)
class WriteWorkload:
    """A write of Llama-3-8B's keys and values, sliced from a fused projection, to random slots."""

    name: str
    token_count: int
    query_heads: int = 32
    kv_heads: int = 8
    block_count: int = 1024

    def count_bytes_moved(self, dtype: torch.dtype) -> int:
        """Return the bytes read plus the bytes written, for keys and values of `dtype`."""
        return 4 * self.token_count * self.kv_heads * HEAD_DIM * torch.finfo(dtype).bits // 8


class WriteBatch:
    """Seeded rows, slots and caches of `dtype` on `device` for `workload`."""

    def __init__(self, workload: WriteWorkload, dtype: torch.dtype, device: torch.device) -> None:
        self.workload = workload
        generator = torch.Generator(device).manual_seed(0)
        heads = [workload.query_heads, workload.kv_heads, workload.kv_heads]
        shape = (LAYER_COUNT, workload.token_count, sum(heads), HEAD_DIM)
        fused = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        self.rows = [layer.split(heads, dim=1)[1:] for layer in fused]
        slot_count = workload.block_count * BLOCK_SIZE
        slots = torch.randperm(slot_count, device=device, generator=generator)
        self.slots = slots[: workload.token_count]
        cache_shape = (workload.block_count, BLOCK_SIZE, workload.kv_heads, HEAD_DIM)
        self.caches = [tuple(layer) for layer in fused.new_zeros(LAYER_COUNT, 2, *cache_shape)]

    @cached_property
    def packed_caches(self) -> list[tuple[Tensor, ...]]:
        """A copy of `caches` in vLLM's packed layout."""
        return [pack_cache(*cache) for cache in self.caches]

    def make_runner(self, write: Callable[..., None], packed: bool) -> Runner:
        """Wrap `write(k, v, k_cache, v_cache)` for timing, on packed caches if `packed` is set.

        The check also requires that all other slots are unchanged.
        """
        caches = self.packed_caches if packed else self.caches
        sentinel = -64.0

        def compute_error(_: None) -> float:
            expected = [torch.full_like(cache, sentinel) for cache in self.caches[0]]
            for cache, rows in zip(expected, self.rows[0]):
                cache.flatten(0, 1)[self.slots] = rows
            if packed:
                expected = pack_cache(*expected)
            return max(map(compute_mismatch_fraction, caches[0], expected))

        layers = [(*rows, *cache) for rows, cache in zip(self.rows, caches)]
        return Runner(
            write, layers, lambda _: [t.fill_(sentinel) for t in caches[0]], compute_error
        )


@dataclass(frozen=True)
class MoveWorkload:
    """A swap or copy of scattered blocks of the keys and values of every layer."""

    name: str
    direction: str  # "out" to pinned host memory, "in" from it, or "copy" within the caches
    block_bytes: int
    pair_count: int = 256

    def count_bytes_moved(self, dtype: torch.dtype) -> int:
        """Return the size of the moved blocks, which does not depend on `dtype`."""
        return 2 * LAYER_COUNT * self.pair_count * self.block_bytes


class MoveBatch:
    """Seeded tensors of `dtype` on `device` for `workload`.

    `source` and `target` are [tensors, blocks, ...]. `pairs` is on the host.
    """

    def __init__(self, workload: MoveWorkload, dtype: torch.dtype, device: torch.device) -> None:
        self.workload = workload
        self.device = device
        self.is_swap = workload.direction != "copy"
        block_count = 2 * workload.pair_count
        head_count = workload.block_bytes * 8 // (BLOCK_SIZE * HEAD_DIM * torch.finfo(dtype).bits)
        shape = (2 * LAYER_COUNT, block_count, BLOCK_SIZE, head_count, HEAD_DIM)
        generator = torch.Generator(device).manual_seed(0)
        self._original = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        self.source = self.target = self._original.clone()
        if self.is_swap:
            host = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
            if workload.direction == "out":
                self.target = host
            else:
                self.source = host.copy_(self._original)
        block_ids = torch.randperm(block_count, generator=torch.Generator().manual_seed(0))
        self.pairs = block_ids.view(-1, 2)

    def make_runner(
        self, move: Callable[[], object], indices: Sequence[object] | None = None
    ) -> Runner:
        """Wrap `move()` for timing. `indices` replaces `pairs` as its (source, target) indices."""
        source_index, target_index = indices or [
            (slice(None), block_ids) for block_ids in self.pairs.T
        ]

        def poison(_: object) -> None:
            poisoned = self._original.clone()
            poisoned[target_index] = torch.nan
            self.source.copy_(self._original)
            self.target.copy_(poisoned)

        def compute_error(_: object) -> float:
            expected = self._original.clone()
            expected[target_index] = self._original[source_index]
            return compute_mismatch_fraction(self.target.to(self.device), expected)

        return Runner(move, [()], poison, compute_error, eager_only=self.is_swap)
