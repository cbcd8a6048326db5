"""PagedCache: the caches of all layers, and which of their blocks belong to which sequence."""

from __future__ import annotations

import functools
import threading
from array import array
from itertools import chain
from typing import Any, Callable, Hashable, Iterable, Mapping, TypeVar, cast

import torch
from torch import Tensor

from pagedkv import backends
from pagedkv.core import checks
from pagedkv.core.errors import is_capturing, postpone_reports
from pagedkv.ops.block_copy import copy_blocks, swap_blocks
from pagedkv.paged_cache.block_pool import BlockPool, CachedSequence
from pagedkv.paged_cache.device_tables import DeviceTables
from pagedkv.paged_cache.growth import Batch, Growth
from pagedkv.paged_cache.host_tables import HostTables
from pagedkv.paged_cache.prefixes import sort_by_prefix
from pagedkv.paged_cache.sizes import (
    MAX_INT32,
    check_size,
    divide_rounding_up,
    round_up_to_power_of_two,
)
from pagedkv.paged_cache.step import Step, WriteTracker, build_vectors
from pagedkv.paged_cache.storage import LayerStorage
from pagedkv.paged_cache.streams import StreamOrder
from pagedkv.paged_cache.tables import BlockTables

# The limits of one attention call.
MAX_STEP_TOKENS = 2**29 - 1
MAX_STEP_SEQUENCES = 2**24 - 1

Method = TypeVar("Method", bound=Callable[..., Any])


def _run_exclusively(method: Method) -> Method:
    """Run `method` under the cache's lock, and outside inference mode.

    A tensor from inference mode has no version counter, and cannot be written outside that mode.
    """

    @functools.wraps(method)
    def run(self: PagedCache, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            if not torch.is_inference_mode_enabled():
                return method(self, *arguments, **options)
            with torch.inference_mode(False), torch.no_grad():
                return method(self, *arguments, **options)

    return cast(Method, run)


def _create_tables(pool: BlockPool, device: torch.device, streams: StreamOrder) -> BlockTables:
    if device.type == "cpu":
        return HostTables(pool)
    return DeviceTables(pool, device, streams)


class PagedCache:
    """The KV caches of all layers of a model, and the allocation of their blocks to sequences.

    A sequence id is any hashable value other than a tensor. A call that raises has changed no
    sequence. See docs/paged-cache.md.

    Args:
        num_layers: The number of layers. All layers share one block table.
        num_blocks: The number of blocks in each layer's cache.
        block_size: The number of tokens in a block.
        kv_heads: The number of KV heads.
        head_dim: The head size of the keys.
        dtype: A torch dtype, or the format "e4m3", "e5m2", "int8" or "int4".
        device: The device of the caches.
        v_head_dim: The head size of the values. Defaults to `head_dim`.
        latent: Whether the values are a view of the keys' first `v_head_dim` channels, as in MLA.
        host_blocks: The number of blocks in host memory for `swap_out`. They are pinned if `device`
            is a GPU.
        backend: The backend of the block copies and swaps. By default it is selected for `device`.

    Attributes:
        layers: `(k_cache, v_cache)` for each layer.
        kv_format: The `kv_format` to pass to the ops: `dtype` if that names a format, else None.
    """

    def __init__(
        self,
        num_layers: int,
        num_blocks: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype | str,
        device: torch.device | str | int,
        v_head_dim: int | None = None,
        latent: bool = False,
        host_blocks: int = 0,
        backend: str | None = None,
    ) -> None:
        backends.check_name(backend)
        num_layers = check_size("num_layers", num_layers, 1, MAX_INT32)
        self.num_blocks = checks.check_integer("num_blocks", num_blocks, 1)
        self.block_size = checks.check_integer("block_size", block_size, 1)
        check_size("num_blocks * block_size", self.num_blocks * self.block_size, 1, MAX_INT32)
        host_blocks = check_size("host_blocks", host_blocks, 0, MAX_INT32)
        block_shape = (self.block_size, kv_heads, head_dim)
        latent = checks.check_boolean("latent", latent)
        storage = LayerStorage(num_layers, block_shape, dtype, device, v_head_dim, latent)
        storage.check_capacity(self.num_blocks, host_blocks)
        self.device = storage.device
        self.kv_format = dtype if isinstance(dtype, str) else None
        if backend is not None:
            # A backend that cannot be loaded for the device would otherwise fail at the first copy.
            backends.select_backend(backend, self.device, lambda loaded_backend: None)
        self._backend = backend

        with torch.inference_mode(False):
            tensors = storage.allocate_tensors(self.num_blocks, on_host=False)
            host_tensors = storage.allocate_tensors(host_blocks, on_host=True)
            self.layers: list[tuple[Tensor, Tensor]] = storage.view_as_layers(tensors)
        self._resident = BlockPool("cache", self.num_blocks, tensors)
        self._host = BlockPool("host", host_blocks, host_tensors)
        self._sequences: dict[Hashable, CachedSequence] = {}
        self._writes = WriteTracker(self.num_blocks)
        self._create_transient_state()

    def _create_transient_state(self) -> None:
        """Create the attributes that a copy or a pickle of the cache omits."""
        self._lock = threading.RLock()
        self._streams = StreamOrder(self.device, self._resident.tensors)
        self._tables = _create_tables(self._resident, self.device, self._streams)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_streams": None, "_tables": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_transient_state()

    # Queries

    def __contains__(self, seq: Hashable) -> bool:
        return seq in self._sequences

    @property
    def free_blocks(self) -> int:
        """The number of unallocated blocks in the cache."""
        return len(self._resident.free_list)

    @property
    def free_host_blocks(self) -> int:
        """The number of unallocated blocks in host memory."""
        return len(self._host.free_list)

    def length(self, seq: Hashable) -> int:
        """Return the number of tokens of the sequence `seq`."""
        return self._find_sequence(seq).length

    @_run_exclusively
    def blocks(self, seq: Hashable) -> list[int]:
        """Return the block indices of `seq`. While it is swapped out, they are host blocks."""
        return self._find_sequence(seq).blocks.tolist()

    def is_swapped(self, seq: Hashable) -> bool:
        """Return whether the blocks of `seq` are in host memory."""
        return self._find_sequence(seq).pool is self._host

    @_run_exclusively
    def blocks_needed(self, counts: Mapping[Hashable, int]) -> int:
        """Return the free blocks that `append(counts)` takes.

        That includes those for first swapping in, in one call, the sequences that are swapped out.
        """
        return Growth(self._read_counts(counts), self._resident, self.block_size).block_count

    # Sequence lifecycle

    @_run_exclusively
    def allocate(self, seq: Hashable) -> None:
        """Create an empty sequence with the unused id `seq`. It takes no blocks until `append`."""
        self._check_unused(seq)
        self._sequences[seq] = CachedSequence(self._resident)

    @_run_exclusively
    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Create the sequence `child` with the tokens of `parent`, sharing blocks copy-on-write."""
        original = self._find_sequence(parent)
        self._check_unused(child)
        forked = CachedSequence(original.pool, original.length, original.blocks[:])
        forked.pool.retain_prefix(forked.blocks, len(forked.blocks))
        self._tables.record_fork(original, forked)
        self._sequences[child] = forked

    @_run_exclusively
    def truncate(self, seq: Hashable, length: int) -> None:
        """Discard all but the first `length` tokens of `seq`, as after rejected speculation."""
        sequence = self._find_sequence(seq)
        length = checks.check_integer("length", length, 0)
        if length > sequence.length:
            raise ValueError(f"length must be at most {sequence.length} for {seq!r}, got {length}")
        block_count = divide_rounding_up(length, self.block_size)
        sequence.pool.retain_prefix(sequence.blocks, block_count)
        sequence.pool.release(sequence.blocks)
        del sequence.blocks[block_count:]
        sequence.length = length
        if not length:
            sequence.pool = self._resident
        self._tables.record_shrink(sequence)

    @_run_exclusively
    def free(self, seq: Hashable) -> None:
        """Remove the sequence `seq`, swapped out or not, and release its blocks."""
        self.truncate(seq, 0)
        del self._sequences[seq]

    # Steps

    @_run_exclusively
    def empty_step(self, *, max_tokens: int, max_seqs: int, max_length: int) -> Step:
        """Return a step of padding, for a CUDA graph to capture and `append(out=)` to refill.

        Args:
            max_tokens: The maximum number of new tokens in a batch.
            max_seqs: The maximum number of sequences in a batch.
            max_length: The maximum length of a sequence, including its new tokens.
        """
        token_count = check_size("max_tokens", max_tokens, 1, MAX_STEP_TOKENS)
        row_count = check_size("max_seqs", max_seqs, 1, MAX_STEP_SEQUENCES)
        max_length = check_size("max_length", max_length, 1, MAX_INT32)
        width = divide_rounding_up(max_length, self.block_size)
        check_size("max_seqs * max_length / block_size", row_count * width, 1, MAX_INT32)
        self._begin_device_work("empty_step")
        step = self._tables.create_step(token_count, row_count, width, [])
        vectors, _ = build_vectors(step, [], self.block_size)
        self._tables.fill_step(step, [], vectors)
        return step

    @_run_exclusively
    def append(self, counts: Mapping[Hashable, int], *, out: Step | None = None) -> Step:
        """Allocate slots for new tokens, and return the `Step` of their batch.

        A shared block is copied before a sequence writes to it.

        Args:
            counts: The number of new tokens for each sequence id, in the order of the batch.
            out: A step from this cache's `empty_step` to refill and return.

        Raises:
            OutOfBlocks: The cache has fewer free blocks than `blocks_needed(counts)`.
        """
        batch = self._read_counts(counts)
        for seq, (sequence, _) in zip(counts, batch):
            if sequence.pool is self._host:
                raise ValueError(f"sequence {seq!r} is swapped out: call swap_in first")
        sequences = [sequence for sequence, _ in batch]
        token_count = sum([count for _, count in batch])
        max_length = max([sequence.length + count for sequence, count in batch], default=0)
        if out is not None:
            self._check_out(out, token_count, len(batch), max_length)
        growth = Growth(batch, self._resident, self.block_size)
        new_blocks = self._resident.reserve(growth.block_count)
        self._begin_device_work("append")
        step = out
        if step is None:
            # The ops prepare once for each shape, so the table's width should seldom change.
            width = round_up_to_power_of_two(divide_rounding_up(max_length, self.block_size))
            step = self._tables.create_step(token_count, len(batch), width, sequences)

        # All that can fail writes only to blocks that are still free.
        try:
            pairs = growth.extend_tables(new_blocks)
            vectors, written_blocks = build_vectors(step, batch, self.block_size)
            if pairs:
                with postpone_reports():
                    copy_blocks(self._resident.tensors, pairs, backend=self._backend)
            self._tables.fill_step(step, sequences, vectors)
        except BaseException:
            growth.restore_tables()
            raise

        growth.commit(new_blocks)
        for sequence, count in batch:
            sequence.length += count
        self._writes.record_move("append", chain.from_iterable(pairs))
        step._write = self._writes.record_write(written_blocks)
        # A graph replay writes without reading the step's attributes.
        step._write.may_have_started = out is not None
        return step

    # Swapping

    @_run_exclusively
    def swap_out(self, *seqs: Hashable) -> None:
        """Move the sequences `seqs` to host memory, skipping those that are already there.

        Blocks that they share with each other stay shared.

        Raises:
            OutOfBlocks: There are too few free host blocks.
        """
        self._swap("swap_out", seqs, self._resident, self._host)

    @_run_exclusively
    def swap_in(self, *seqs: Hashable) -> None:
        """Move the sequences `seqs` back to the cache, skipping those that are already there.

        Blocks that they share with each other stay shared.

        Raises:
            OutOfBlocks: The cache has too few free blocks.
        """
        self._swap("swap_in", seqs, self._host, self._resident)

    def _swap(
        self, call_name: str, seqs: Iterable[Hashable], source: BlockPool, target: BlockPool
    ) -> None:
        sequences = map(self._find_sequence, dict.fromkeys(seqs))
        moving = sort_by_prefix(sequence for sequence in sequences if sequence.pool is source)
        target_blocks = target.reserve(
            sum(len(sequence.blocks) - shared_count for sequence, shared_count in moving)
        )
        source_blocks = array("i")
        for sequence, shared_count in moving:
            source_blocks += sequence.blocks[shared_count:]
        if source_blocks:
            self._begin_device_work(call_name)
            pairs = list(zip(source_blocks, target_blocks))
            with postpone_reports():
                swap_blocks(source.tensors, target.tensors, pairs, backend=self._backend)

        target.commit(target_blocks)
        cache_blocks = source_blocks if source is self._resident else target_blocks
        self._writes.record_move(call_name, cache_blocks)
        previous_blocks = array("i")
        offset = 0
        for sequence, shared_count in moving:
            end = offset + len(sequence.blocks) - shared_count
            source.release(sequence.blocks)
            target.retain_prefix(previous_blocks, shared_count)
            sequence.pool = target
            sequence.blocks = previous_blocks[:shared_count] + target_blocks[offset:end]
            self._tables.record_shrink(sequence)
            previous_blocks = sequence.blocks
            offset = end

    def _begin_device_work(self, call_name: str) -> None:
        if is_capturing(self.device):
            raise ValueError(
                f"{call_name} cannot be captured in a CUDA graph: call empty_step before the "
                "capture, and append with out= before each replay"
            )
        self._streams.wait_for_other_streams()

    # Arguments

    def _find_sequence(self, seq: Hashable) -> CachedSequence:
        sequence = self._sequences.get(seq)
        if sequence is None:
            raise KeyError(f"there is no sequence {seq!r}: allocate or fork it first")
        return sequence

    def _check_unused(self, seq: Hashable) -> None:
        if isinstance(seq, Tensor):
            raise TypeError("a sequence id must be a value such as an int or a str, got a Tensor")
        if seq in self._sequences:
            raise ValueError(f"a new sequence needs an unused id, got {seq!r}")

    def _read_counts(self, counts: Mapping[Hashable, int]) -> Batch:
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map sequences to tokens, got {type(counts).__name__}")
        batch = []
        for seq, count in counts.items():
            sequence = self._find_sequence(seq)
            if type(count) is not int:
                count = checks.read_scalar("each value of counts", count)
            # Only an error needs the id's repr, which for a request may list all its tokens.
            if type(count) is not int or count < 0:
                count = checks.check_integer(f"counts[{seq!r}]", count, 0)
            batch.append((sequence, count))
        return batch

    def _check_out(self, out: Step, token_count: int, row_count: int, max_length: int) -> None:
        if not isinstance(out, Step):
            raise TypeError(f"out must be a Step from empty_step, got {type(out).__name__}")
        if out not in self._tables:
            raise ValueError(
                f"out must be a Step from empty_step of this cache on {self.device}, got one of "
                f"another cache on {out.seq_lens.device}"
            )
        row_capacity, width = out._block_table.shape
        for name, required, limit in (
            ("max_tokens", token_count, out.positions.shape[0]),
            ("max_seqs", row_count, row_capacity),
            ("max_length", max_length, width * self.block_size),
        ):
            if required > limit:
                raise ValueError(f"out must have a {name} of at least {required}, got {limit}")
