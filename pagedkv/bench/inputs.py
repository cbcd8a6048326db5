"""Random tensors for a workload."""

from __future__ import annotations

import random
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

import pagedkv
from pagedkv.bench.accuracy import AccuracyCheck
from pagedkv.bench.timers import MAX_LAYERS, Runner, count_cold_buffers
from pagedkv.bench.workload import Workload, get_format_options
from pagedkv.core import arguments
from pagedkv.core.kv_formats import FORMAT_OF_DTYPE
from pagedkv.formats.layouts import PACKED_VECTOR_BYTES

# Rounding to bfloat16 alone gives a relative error of about 0.002.
TOLERANCE = 0.01
# Encoding a whole cache would be slow, so its blocks repeat after about this many tokens.
ENCODED_TOKEN_COUNT = 4096
MAX_CACHE_BYTES = 8 << 30  # summed over layers; reached only if blocks are nearly empty


def pack_cache(k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Return a copy of `k_cache` and `v_cache` in vLLM's packed layout."""
    vector_width = PACKED_VECTOR_BYTES // k_cache.element_size()
    head_dim = k_cache.shape[-1]
    if head_dim % vector_width:
        raise ValueError(
            f"a packed cache needs a head_dim that is a multiple of {vector_width}, got {head_dim}"
        )
    vectors = k_cache.unflatten(-1, (-1, vector_width))
    return vectors.permute(0, 2, 3, 1, 4).contiguous(), v_cache.permute(0, 2, 3, 1).contiguous()


class Batch:
    """Seeded random tensors of `dtype` on `device` for `workload`, in shuffled blocks.

    On a GPU there are enough layers that each is evicted from L2 before it is read again.
    """

    def __init__(self, workload: Workload, dtype: torch.dtype, device: torch.device) -> None:
        self.workload = workload
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)
        self._reference_options: dict[str, Any] = get_format_options(workload.kv_format)
        self._reference_options["backend"] = "reference"
        self._other_formats: dict[str, Batch] = {}
        heads = workload.heads
        self.q_starts = [0, *accumulate(workload.q_lens)]
        self.cu_seqlens_q = torch.tensor(self.q_starts, dtype=torch.int32, device=device)
        self.seq_lens = torch.tensor(workload.kv_lens, dtype=torch.int32, device=device)
        self.block_table, block_count = self._make_block_table()
        self.q = self._make_random_normal((self.q_starts[-1], heads.query, heads.dim), dtype)
        self.out = self.q.new_empty(len(self.q), heads.query, workload.v_head_dim)

        layer_count = self._count_layers(block_count) if device.type == "cuda" else 1
        caches = self._make_caches(layer_count * block_count)
        chunks = (cache.chunk(layer_count) for cache in caches)
        self.layers: list[tuple[Tensor, Tensor]] = list(zip(*chunks))

    def _count_layers(self, block_count: int) -> int:
        """Return the number of layers. A smaller format may need more to be evicted from L2."""
        workload = self.workload
        row_bytes = workload.get_row_bytes(self.q.dtype)
        max_layers = MAX_LAYERS * workload.heads.dim * self.q.element_size() // row_bytes
        layer_bytes = 2 * block_count * workload.block_size * workload.heads.kv * row_bytes
        max_layers = max(1, min(max_layers, MAX_CACHE_BYTES // layer_bytes))
        return count_cold_buffers(workload.count_bytes_moved(self.q.dtype), max_layers)

    def _make_random_normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def _make_block_table(self) -> tuple[Tensor, int]:
        """Return the block table and the number of distinct blocks in it."""
        workload = self.workload
        sequence_indices = torch.arange(workload.sequence_count, device=self.device)[:, None]
        starts = torch.arange(0, max(workload.kv_lens), workload.block_size, device=self.device)
        # The first sequence of a group allocates the shared blocks, and the others reuse the ids.
        owners = sequence_indices.expand(-1, len(starts))
        start = 0
        for group_count, token_count in workload.prefixes:
            shared = (starts >= start) & (starts < start + token_count)
            group_size = workload.sequence_count // group_count
            owners = torch.where(shared, sequence_indices - sequence_indices % group_size, owners)
            start += token_count
        allocated = (owners == sequence_indices) & (starts < self.seq_lens[:, None])
        if workload.window:  # blocks before the window are freed, as in an engine
            first_visible = self.seq_lens - self.cu_seqlens_q.diff() - workload.window + 1
            allocated &= starts + workload.block_size > first_visible[:, None]
        block_count = int(allocated.sum())
        block_ids = torch.randperm(block_count, device=self.device, generator=self._generator).int()
        table = block_ids.new_zeros(allocated.shape).masked_scatter_(allocated, block_ids)
        return table.gather(0, owners), block_count

    def _make_caches(self, block_count: int) -> Sequence[Tensor]:
        workload = self.workload
        distinct_count = block_count
        if workload.kv_format:
            distinct_count = min(ENCODED_TOKEN_COUNT // workload.block_size | 1, block_count)
        shape = (distinct_count, workload.block_size, workload.heads.kv, workload.heads.dim)
        cache_count = 1 if workload.latent_dim else 2
        caches = [self._make_random_normal(shape, self.q.dtype) for _ in range(cache_count)]
        if workload.kv_format:
            self._unquantised_rows = [cache.flatten(0, 1) for cache in caches]
            quantised = self._make_quantised_caches(shape)
            caches = [self._repeat_blocks(cache, block_count) for cache in quantised]
        if workload.layout == "head-major":
            caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
        if workload.latent_dim:
            return caches[0], caches[0][..., : workload.latent_dim]
        return torch.stack(caches, 1).unbind(1) if workload.layout == "interleaved" else caches

    def _make_quantised_caches(self, shape: tuple[int, int, int, int]) -> Sequence[Tensor]:
        rows = self._unquantised_rows
        caches = pagedkv.allocate_cache(
            *shape, dtype=self._reference_options["kv_format"], device=self.device
        )[: len(rows)]
        self._write_rows(rows, caches, torch.arange(len(rows[0]), device=self.device))
        return caches

    def _repeat_blocks(self, cache: Tensor, block_count: int) -> Tensor:
        # The baselines detect an fp8 cache from its dtype.
        dtypes: dict[Any, torch.dtype] = {name: d for d, name in FORMAT_OF_DTYPE.items()}
        repeated = cache.repeat(-(-block_count // len(cache)), 1, 1, 1)[:block_count]
        return repeated.view(dtypes.get(self.workload.kv_format, torch.uint8))

    def _write_rows(self, rows: Sequence[Tensor], caches: Sequence[Tensor], slots: Tensor) -> None:
        v, v_cache = (None, None) if self.workload.latent_dim else (rows[1], caches[1])
        pagedkv.write_kv(rows[0], v, caches[0], v_cache, slots, **self._reference_options)

    def _get_slots(self, sequence_indices: Tensor | int, positions: Tensor) -> Tensor:
        block_size = self.workload.block_size
        block_ids = self.block_table[sequence_indices, positions // block_size]
        return block_ids.long() * block_size + positions % block_size

    def _read_sequence(self, seq: int) -> tuple[Tensor, Tensor]:
        slots = self._get_slots(seq, torch.arange(self.workload.kv_lens[seq], device=self.device))
        return pagedkv.gather_kv(
            *self.layers[0], slots, dtype=torch.float32, **self._reference_options
        )

    def get_batch_in_format(self, kv_format: str) -> Batch:
        """Return a batch of the same workload with separate caches in `kv_format`."""
        if kv_format not in self._other_formats:
            workload = replace(self.workload, kv_format=kv_format, layout="dense")
            self._other_formats[kv_format] = Batch(workload, self.q.dtype, self.device)
        return self._other_formats[kv_format]

    @cached_property
    def packed_layers(self) -> list[tuple[Tensor, Tensor]]:
        """A copy of `layers` in vLLM's packed layout."""
        return [pack_cache(*layer) for layer in self.layers]

    @cached_property
    def new_slots(self) -> Tensor:
        """The cache slot of each query token's key and value."""
        sequence_indices = torch.repeat_interleave(self.cu_seqlens_q.diff().long())
        rows = torch.arange(len(self.q), device=self.device)
        positions = rows + (self.seq_lens - self.cu_seqlens_q[1:])[sequence_indices]
        return self._get_slots(sequence_indices, positions)

    @cached_property
    def new_rows(self) -> tuple[Tensor, Any]:
        """The keys and values that reproduce the first layer's bytes at `new_slots`."""
        if self.workload.kv_format:
            rows = [side[self.new_slots % len(side)] for side in self._unquantised_rows]
        else:
            rows = list(
                pagedkv.gather_kv(*self.layers[0], self.new_slots, **self._reference_options)
            )
        return rows[0], None if self.workload.latent_dim else rows[1]

    @cached_property
    def tree_mask(self) -> Tensor:
        """A random tree for each sequence, in which a query attends to itself and its ancestors."""
        rng = random.Random(0)
        masks = []
        for query_count in self.workload.q_lens:
            tree: list[int] = []
            for node in range(query_count):
                tree.append(1 << node | rng.choice(tree or [0]))
            masks += tree
        return arguments.as_tensor("tree_mask", masks).to(self.device)

    @cached_property
    def check(self) -> AccuracyCheck:
        """The reference for causal attention on the first layer."""
        return AccuracyCheck(self.workload, self.q, self._read_sequence)

    @cached_property
    def tree_check(self) -> AccuracyCheck:
        """The reference for attention with `tree_mask` on the first layer."""
        return AccuracyCheck(self.workload, self.q, self._read_sequence, self.tree_mask)

    def make_runner(
        self,
        attend: Callable[[Tensor, Tensor], Tensor],
        layers: Sequence[tuple[Tensor, Tensor]] | None = None,
        tolerance: float = TOLERANCE,
    ) -> Runner:
        """Wrap `attend(k_cache, v_cache) -> out` for timing.

        `layers` replaces the batch's caches, and `tolerance` is the maximum relative error.
        """
        error = self.check.compute_error
        return Runner(attend, layers or self.layers, lambda o: o.fill_(torch.nan), error, tolerance)

    def require_append(self, runner: Runner) -> Runner:
        """Return a copy of `runner` whose result is correct only if its call writes `new_rows`."""
        stale = torch.full_like(self.new_rows[0], torch.nan)

        def poison(out: Tensor) -> None:
            runner.poison(out)
            self._write_rows([stale, stale], runner.layers[0], self.new_slots)

        return replace(runner, poison=poison)
