"""Build the kernels for an attention call, and launch them with its arguments and grids."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, NamedTuple, Sequence

import torch
from triton import cdiv

from pagedkv.backends.triton import tuning
from pagedkv.backends.triton.attention.append import Append
from pagedkv.backends.triton.attention.config import (
    SEQUENCE_FIELDS,
    AttentionSettings,
    apply_tile_config,
    create_attention_settings,
    create_sequence_settings,
    get_stride,
    get_table_strides,
    get_tensor_types,
)
from pagedkv.backends.triton.attention.kernel import attention_kernel
from pagedkv.backends.triton.attention.scheduler import schedule_kernel
from pagedkv.backends.triton.attention.sequences import (
    MAX_KEYS,
    MAX_TREE_SIZE,
    PLAN_RECORD_SIZE,
    plan_kernel,
)
from pagedkv.backends.triton.formats.addressing import get_cache_arguments, get_row_strides
from pagedkv.backends.triton.runtime.compiler import (
    RELEASE,
    VECTOR_BYTES,
    Kernel,
    SharedMemoryExceeded,
    Target,
    build_kernel,
    get_address,
    get_addresses,
    get_error_flag_address,
    get_pointer_type,
    get_scalar_types,
    reject_interpreted_bfloat16,
)
from pagedkv.backends.triton.runtime.counter_sets import get_counter_set
from pagedkv.backends.triton.runtime.counters import BANK_SIZE
from pagedkv.backends.triton.runtime.launcher import get_current_stream, use_device
from pagedkv.core.errors import OP_CODES, Unsupported
from pagedkv.core.specs import AttentionSpec, AttentionTensors

_NO_LIMIT = 1 << 30
_FLOAT_POINTER = get_pointer_type(torch.float32)
_INT_POINTER = get_pointer_type(torch.int32)


def _create_field_getter(*names: str) -> Callable[[Sequence[int]], Any]:
    return operator.itemgetter(*map(AttentionTensors._fields.index, names))


_get_row_addresses = _create_field_getter("q", "k", "v", "k_new", "v_new", "out")
_get_sequence_addresses = _create_field_getter(*SEQUENCE_FIELDS)


class BatchArguments(NamedTuple):
    """The int32 arguments that `attention_kernel` and `schedule_kernel` share, in their order."""

    seq_count: int
    token_count: int
    entry_count: int
    block_size: int
    window_left: int
    window_right: int
    min_rows: int
    max_rows: int
    tile_budget: int


_BATCH_TYPES = ("i32",) * len(BatchArguments._fields)


class _TiledKernel(NamedTuple):
    kernel: Kernel
    settings: AttentionSettings
    tile: tuning.TileConfig


class _Launch(NamedTuple):
    kernel: Kernel
    schedule_kernel: Kernel
    program_count: int
    workspace_size: int  # in elements of the queries' dtype
    batch_arguments: tuple[int, ...]  # `BatchArguments` as a plain tuple, which unpacks faster


@functools.lru_cache(maxsize=None)
def build_attention_kernel(
    settings: AttentionSettings, types: tuple[str, ...], target: Target
) -> _TiledKernel:
    """Build for `settings` and argument `types` with the first tile that fits `target`."""
    family = "hopper" if target.shared_bytes > 200_000 and RELEASE >= (3, 0) else "ampere"
    q_type = types[AttentionTensors._fields.index("q")]
    bits = 32 if q_type.startswith(_FLOAT_POINTER) else settings.K.BITS
    head_dim = max(settings.K.DIM, settings.V.DIM)
    path = "decode" if settings.DECODE else "prefill"
    # Before 3.3, Triton may fail to compile pipelined loads of transposed values.
    single_stage = settings.V.VECTOR_WIDTH == 1 and RELEASE < (3, 3)
    for tile in tuning.iterate_tile_configs(family, path, head_dim, settings.GROUP_SIZE, bits):
        tiled_settings = apply_tile_config(settings, tile)
        stage_count = 1 if single_stage else tile.stage_count
        resources = (tile.warp_count, stage_count, tile.max_registers, settings.PDL)
        try:
            kernel = build_kernel(attention_kernel, types, tiled_settings, target, *resources)
        except SharedMemoryExceeded as error:
            overflow = error
        else:
            return _TiledKernel(kernel, tiled_settings, tile)
    raise overflow


class Attention:
    """The kernels for calls of `spec` on `target`.

    Decode is one launch. A ragged batch adds a prefill launch for sequences with many query rows.
    """

    def __init__(self, target: Target, spec: AttentionSpec) -> None:
        reject_interpreted_bfloat16(spec.q.dtype)
        table, slopes = spec.block_table, spec.alibi_slopes
        token_count, head_count, _ = spec.q.shape
        entry_count = spec.k.blocks if table is None else table.shape[-1]
        sizes = {
            "tokens x heads": token_count * head_count,
            "blocks": spec.k.blocks,
            "table entries": entry_count,
            "sequences": spec.sequence_count,
        }
        for name, size in sizes.items():
            if size >= MAX_KEYS.value:
                raise Unsupported(f"the kernels support fewer than 2^29 {name}, got {size}")
        self._spec, self._target = spec, target
        self.plan_size = max(1, PLAN_RECORD_SIZE.value * spec.sequence_count)
        self._extent = (spec.sequence_count, token_count, entry_count, spec.k.block_size)
        self._sequence_types = get_tensor_types(spec, False, SEQUENCE_FIELDS)
        self._error_flag = get_error_flag_address(target)
        self._scalars = (
            spec.k.blocks,
            *get_table_strides(spec),
            slopes.strides[0] if slopes is not None and len(slopes.shape) == 2 else 0,
            get_stride(spec.tree_mask),
            *get_row_strides(spec.q),
            *get_row_strides(spec.out),
            *get_cache_arguments(spec.k),
            *get_cache_arguments(spec.v),
            float(spec.scale),
            float(spec.softcap or 1),
            OP_CODES[spec.op],
        )
        self._plan_scalars = (*self._extent, OP_CODES["plan"])
        plan_types = (
            _INT_POINTER,  # plan
            _INT_POINTER,  # error_flag
            *self._sequence_types,
            *["i32"] * len(self._plan_scalars),
        )
        self._plan_kernel = build_kernel(
            plan_kernel, plan_types, create_sequence_settings(spec), target
        )
        self.append = None if spec.k_new is None else Append(target, spec, self._extent)
        # By whether the data is aligned, and whether keys and values start at the same address.
        self._launches: dict[tuple[bool, bool], list[_Launch]] = {}
        is_likely_mla = (
            spec.v.head_dim < spec.k.head_dim and spec.v.token_stride == spec.k.token_stride
        )
        self._prepare_launches(aligned=True, same_address=is_likely_mla)

    @property
    def kernels(self) -> list[Kernel]:
        """The attention kernels prepared so far, for checks of the compiled code."""
        return [launch.kernel for launches in self._launches.values() for launch in launches]

    def _prepare_launches(self, aligned: bool, same_address: bool) -> list[_Launch]:
        spec, target = self._spec, self._target
        types = (
            *get_tensor_types(spec, aligned),
            get_pointer_type(torch.float32, aligned=True),  # partials
            _INT_POINTER,  # schedule
            _INT_POINTER,  # counters
            _INT_POINTER,  # error_flag
            *_BATCH_TYPES,
            *get_scalar_types(self._scalars),
        )

        def build_path(is_decode: bool) -> _TiledKernel:
            settings = create_attention_settings(spec, target, is_decode, aligned, same_address)
            return build_attention_kernel(settings, types, target)

        decode = build_path(is_decode=True)
        launches = [self._create_launch(decode, 1, _NO_LIMIT)]
        if spec.cu_seqlens_q is not None:
            # Compiled whether or not this batch needs it, so that no later batch has to wait.
            prefill = build_path(is_decode=False)
            token_count, group_size = spec.q.shape[0], decode.settings.GROUP_SIZE
            max_decode_rows = max(decode.tile.max_decode_tiles * decode.tile.rows, group_size)
            prefill_launch = self._create_launch(prefill, max_decode_rows + 1, _NO_LIMIT)
            # A batch with no more tokens than sequences is nearly always decode, so the decode
            # launch processes all of it.
            separates_paths = token_count > spec.sequence_count or spec.batch_invariant
            if separates_paths and token_count * group_size > max_decode_rows:
                launches = [prefill_launch, self._create_launch(decode, 1, max_decode_rows)]
        self._launches[aligned, same_address] = launches
        return launches

    def _create_launch(self, tiled_kernel: _TiledKernel, min_rows: int, max_rows: int) -> _Launch:
        """Return the launch for sequences of `min_rows` to `max_rows`, with any lengths."""
        kernel, settings, tile = tiled_kernel
        spec = self._spec
        token_count = spec.q.shape[0]
        head_count, group_size = settings.HEAD_COUNT, settings.GROUP_SIZE
        resident_programs = tile.programs_per_sm * self._target.sm_count
        tile_budget = min(resident_programs, BANK_SIZE.value) // head_count
        max_seqs = min(spec.sequence_count, token_count * group_size // min_rows)
        tile_count = min(
            (token_count * group_size + max_seqs * (tile.rows - 1)) // tile.rows,
            token_count * cdiv(group_size, tile.rows),
            max_seqs * cdiv(max_rows, tile.rows),
        )
        # Programs past the last work tile fill the padding, so there must be one even if the
        # budget allows no split.
        work_count = tile_count + max(tile_budget, 1)
        if spec.cu_seqlens_q is None:  # no padding, so the block table's width bounds the grid
            _, _, entry_count, block_size = self._extent
            max_keys = entry_count * block_size
            max_work_tiles = tuning.get_max_work_tiles(tile, tile_count, max_keys, tile_budget)
            work_count = min(work_count, max_work_tiles)
        window_left, window_right = (
            _NO_LIMIT if side is None else min(side, _NO_LIMIT)
            for side in (spec.window_left, spec.window_right)
        )
        if spec.tree_mask is not None:
            window_right = MAX_TREE_SIZE.value
        partial_count = (
            min(tile_budget, work_count) * head_count * settings.SCHEDULE.PARTIALS_PER_SPLIT
        )
        schedule_types = (_INT_POINTER, *self._sequence_types, *_BATCH_TYPES)
        batch_arguments = BatchArguments(
            *self._extent, window_left, window_right, min_rows, max_rows, tile_budget
        )
        return _Launch(
            kernel,
            build_kernel(schedule_kernel, schedule_types, settings.SCHEDULE, self._target),
            work_count * head_count,
            partial_count * settings.PARTIAL_FLOATS * 32 // torch.finfo(spec.q.dtype).bits,
            tuple(batch_arguments),
        )

    def plan(self, tensors: AttentionTensors) -> None:
        """Record the sequence metadata of `tensors` in `tensors.plan`."""
        gpu = self._target.gpu
        pointers = get_addresses(tensors)
        with use_device(gpu):
            self._plan_kernel.launch(
                max(1, cdiv(self._spec.sequence_count, tuning.MAX_SCAN_SEQS)),
                get_current_stream(gpu),
                get_address(tensors.plan),
                self._error_flag,
                *_get_sequence_addresses(pointers),
                *self._plan_scalars,
            )

    def attend(self, tensors: AttentionTensors) -> None:
        """Append any `tensors.k_new` and `tensors.v_new`, then compute attention."""
        gpu = self._target.gpu
        seq_count = self._spec.sequence_count
        pointers = get_addresses(tensors)
        q, k, v, k_new, v_new, out = _get_row_addresses(pointers)
        variant = ((q | k | v | out) % VECTOR_BYTES == 0, k == v)
        with use_device(gpu):
            stream = get_current_stream(gpu)
            counters = get_counter_set(gpu, stream)
            launches = self._launches.get(variant) or self._prepare_launches(*variant)
            if self.append is not None:
                aligned = (k | v | k_new | v_new) % VECTOR_BYTES == 0
                self.append.launch(stream, pointers, self._error_flag, aligned)
            for launch in launches:
                partials = tensors.q.new_empty(launch.workspace_size)
                schedule = None
                if seq_count > tuning.MAX_SCAN_SEQS:
                    schedule = tensors.q.new_empty(2 * seq_count + 3, dtype=torch.int32)
                    launch.schedule_kernel.launch(
                        1, stream, get_address(schedule), *_get_sequence_addresses(pointers),
                        *launch.batch_arguments,
                    )  # fmt: skip
                launch.kernel.launch(
                    launch.program_count, stream, *pointers, partials.data_ptr(),
                    get_address(schedule), counters, self._error_flag, *launch.batch_arguments,
                    *self._scalars,
                )  # fmt: skip
