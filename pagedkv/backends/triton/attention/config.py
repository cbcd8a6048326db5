"""The compile-time constants of the attention kernels."""

from __future__ import annotations

import dataclasses
from typing import Sequence

import torch
from triton import next_power_of_2

from pagedkv.backends.triton import tuning
from pagedkv.backends.triton.formats.addressing import (
    Layout,
    create_layout,
    get_cache_pointer_type,
    get_row_strides,
    get_stride_alignment,
    get_tile_width,
    holds_fp8_pairs,
)
from pagedkv.backends.triton.runtime.compiler import (
    RELEASE,
    Settings,
    Target,
    get_pointer_type,
    supports_pdl,
)
from pagedkv.core.specs import AttentionSpec, AttentionTensors, TensorSpec

# The fields of `AttentionTensors` that `read_sequence` takes, in its order.
SEQUENCE_FIELDS = ("cu_seqlens_q", "seq_lens", "table_offsets", "q_offsets", "kv_starts")


@dataclasses.dataclass(frozen=True)
class SequenceSettings(Settings):
    """The form of the sequence metadata.

    No class of settings depends on lengths, the batch size or the block table's width.
    """

    PAGED: bool
    RAGGED: bool
    FLAT_TABLE: bool
    Q_OFFSETS: bool
    KV_STARTS: bool
    TREE: bool
    EARLIER_LENGTHS: bool  # these three are the values of `AttentionSpec.metadata_form`
    KEY_OFFSETS: bool
    OPEN_OFFSETS: bool
    OPEN_KEYS: bool  # the offsets of unpaged keys are open too
    CU_STRIDE: int
    LENS_STRIDE: int
    OFFSETS_STRIDE: int
    Q_OFFSETS_STRIDE: int
    KV_STARTS_STRIDE: int
    MAX_SCAN_SEQS: int
    CACHE_MODIFIER: str = ""  # of the metadata loads


@dataclasses.dataclass(frozen=True)
class ScheduleSettings(Settings):
    """The scheduler's constants. `apply_tile_config` sets those with defaults."""

    SEQ: SequenceSettings
    GROUP_SIZE: int
    INVARIANT: bool
    TILE_ROWS: int = 0
    MIN_SPLIT_KEYS: int = 0
    MAX_SPLITS: int = 0
    PROGRAMS_PER_SM: int = 0
    RAMP: int = 0
    PARTIALS_PER_SPLIT: int = 1  # workspace slots per split


@dataclasses.dataclass(frozen=True)
class AttentionSettings(Settings):
    """The attention kernel's constants. `apply_tile_config` sets those with defaults."""

    SCHEDULE: ScheduleSettings
    K: Layout
    V: Layout
    HEAD_COUNT: int
    BLOCK_SIZE: int  # 0: passed at run time
    K_WIDTH: int  # keys are multiplied as K_WIDTH + K_TAIL channels, both powers of two
    K_TAIL: int
    V_IN_K: bool  # the values are the first K_WIDTH channels of the keys, as in MLA
    V_PAIRS: bool  # fp8 values are read two channels at a time
    Q_ALIGNMENT: int
    OUT_ALIGNMENT: int
    UNIT_TABLE_STRIDE: bool
    SOFTCAP: bool
    ALIBI: bool
    SINKS: bool
    SLOPES_STRIDE: int
    SINKS_STRIDE: int
    MODIFIES_SCORES: bool  # scores are not just a positive multiple of QK^T
    RESCALES_Q: bool  # queries are scaled into the range of float16
    KEYS_OVERFLOW: bool  # a dequantised key may overflow the MMA operand type
    LOGIT_BIAS: int  # see `update_online_softmax`
    DECODE: bool
    PDL: bool
    GROUP_SIZE: int
    SPECULATES: bool = False  # a speculative schedule is computed before the PDL wait
    # Its loads bypass L1, which must not cache values that may still change.
    SPECULATIVE_SCHEDULE: ScheduleSettings | None = None
    PDL_TRIGGER_KEYS: int = 0  # a program with no more keys triggers the dependent launch at once
    THREAD_COUNT: int = 0
    TILE_ROWS: int = 0
    PARTIAL_ROWS: int = 0
    LSE_COPIES: int = 1  # per row of a partial result
    PARTIAL_FLOATS: int = 0
    TILE_KEYS: int = 0
    LOOP_BRANCHES: bool = False  # the compiler supports branches inside the loops
    PREFETCHES_BLOCKS: bool = False
    ALWAYS_MASK: bool = True
    SMALL_SCAN_SEQS: int = 0
    CHECKED_PAGES: int = 0
    COMBINE_ROWS: int = 0
    COMBINE_PARTIALS: int = 0


def get_stride(tensor: TensorSpec | None, axis: int = -1) -> int:
    """Return the stride of `axis` of `tensor`, or 1 for None.

    The stride of an axis of size 1 is arbitrary and must not cause a recompile, so it is 1 too.
    """
    return 1 if tensor is None or tensor.shape[axis] <= 1 else tensor.strides[axis]


def get_table_strides(spec: AttentionSpec) -> tuple[int, int]:
    """Return the strides of the block table of `spec`: between sequences, and between entries."""
    table = spec.block_table
    seq_stride = table.strides[0] if table and len(table.shape) == 2 else 0
    return seq_stride, get_stride(table)


def get_tensor_types(
    spec: AttentionSpec, aligned: bool, names: Sequence[str] = AttentionTensors._fields
) -> tuple[str, ...]:
    """Return the pointer types, in a call of `spec`, of the `AttentionTensors` fields in `names`.

    `aligned` says that the rows and caches start at multiples of `VECTOR_BYTES`.
    """
    float32 = get_pointer_type(torch.float32)
    types = {
        **dict.fromkeys(("q", "k_new", "v_new", "out"), get_pointer_type(spec.q.dtype, aligned)),
        **dict.fromkeys(("k", "v"), get_cache_pointer_type(spec.k, aligned)),
        **dict.fromkeys(("alibi_slopes", "sinks", "k_scale", "v_scale", "lse"), float32),
        "tree_mask": get_pointer_type(torch.int64),
        "plan": get_pointer_type(torch.int32),
    }
    for name in ("block_table", *SEQUENCE_FIELDS):
        index_tensor = getattr(spec, name)
        types[name] = get_pointer_type(torch.int32 if index_tensor is None else index_tensor.dtype)
    return tuple(types[name] for name in names)


def create_sequence_settings(spec: AttentionSpec) -> SequenceSettings:
    """Return the constants with which `read_sequence` reads the metadata of `spec`."""
    return SequenceSettings(
        PAGED=spec.block_table is not None,
        RAGGED=spec.cu_seqlens_q is not None,
        FLAT_TABLE=spec.table_offsets is not None,
        Q_OFFSETS=spec.q_offsets is not None,
        KV_STARTS=spec.kv_starts is not None,
        TREE=spec.tree_mask is not None,
        EARLIER_LENGTHS=spec.metadata_form == "earlier_lengths",
        KEY_OFFSETS=spec.metadata_form == "key_offsets",
        OPEN_OFFSETS=spec.metadata_form == "open_offsets",
        OPEN_KEYS=spec.metadata_form == "open_offsets" and spec.block_table is None,
        CU_STRIDE=get_stride(spec.cu_seqlens_q),
        LENS_STRIDE=get_stride(spec.seq_lens),
        OFFSETS_STRIDE=get_stride(spec.table_offsets),
        Q_OFFSETS_STRIDE=get_stride(spec.q_offsets),
        KV_STARTS_STRIDE=get_stride(spec.kv_starts),
        MAX_SCAN_SEQS=tuning.MAX_SCAN_SEQS,
    )


def create_attention_settings(
    spec: AttentionSpec, target: Target, is_decode: bool, aligned: bool, same_address: bool
) -> AttentionSettings:
    """Return the constants for `spec` on `target` that do not depend on the tile shape.

    `is_decode` selects the decode or the prefill kernel. `aligned` says that the tensors start at
    multiples of `VECTOR_BYTES`, and `same_address` that the key and value caches start together.
    """
    k, v = spec.k, spec.v
    k_width, k_tail = get_tile_width(k.head_dim), 0
    if 128 < k.head_dim <= k_width * 3 // 4:
        k_width //= 2
        k_tail = get_tile_width(k.head_dim - k_width)
    as_keys = dataclasses.replace(
        v, head_dim=k.head_dim, vector_width=k.vector_width, vector_stride=k.vector_stride
    )
    as_keys = dataclasses.replace(as_keys, scale=k.scale)
    keys, values = create_layout(k, target, aligned), create_layout(v, target, aligned)
    if spec.q.dtype != torch.float32:
        keys, values = (
            dataclasses.replace(side, DEQUANTISES_WORDS=side.ALIGNED and side.CAN_RESHAPE)
            for side in (keys, values)
        )
    v_in_k = (
        same_address and as_keys == k and not (v.packed or v.quantised) and k_width == values.WIDTH
    )
    can_load_pairs = (
        is_decode and aligned and not v_in_k and spec.q.dtype != torch.float32 and RELEASE >= (3, 6)
    )
    group_size = spec.q.shape[1] // k.heads
    # fp8 converts cheaply only to float16, and the Hadamard transform can overflow float16.
    rescales_q = keys.FP8 if spec.q.dtype == torch.bfloat16 else keys.BITS == 4
    rescales_q = rescales_q and spec.q.dtype != torch.float32
    # Other block sizes are rare, or are the length of an unpaged cache, which varies.
    fixed_block_size = k.block_size <= 256 and (k.packed or 256 % k.block_size == 0)
    return AttentionSettings(
        SCHEDULE=ScheduleSettings(create_sequence_settings(spec), group_size, spec.batch_invariant),
        K=keys,
        V=values,
        HEAD_COUNT=k.heads,
        GROUP_SIZE=group_size,
        BLOCK_SIZE=k.block_size if fixed_block_size else 0,
        K_WIDTH=k_width,
        K_TAIL=k_tail,
        V_IN_K=v_in_k,
        V_PAIRS=can_load_pairs and holds_fp8_pairs(values),
        Q_ALIGNMENT=get_stride_alignment(spec.q.dtype, get_row_strides(spec.q)),
        OUT_ALIGNMENT=get_stride_alignment(spec.out.dtype, get_row_strides(spec.out)),
        UNIT_TABLE_STRIDE=get_stride(spec.block_table) == 1,
        SOFTCAP=spec.softcap is not None,
        ALIBI=spec.alibi_slopes is not None,
        SINKS=spec.sinks is not None,
        SLOPES_STRIDE=get_stride(spec.alibi_slopes),
        SINKS_STRIDE=get_stride(spec.sinks),
        MODIFIES_SCORES=bool(
            spec.softcap or spec.alibi_slopes or keys.FP8 or rescales_q or spec.scale < 1e-30
        ),
        RESCALES_Q=rescales_q,
        KEYS_OVERFLOW=k.quantised and spec.q.dtype == torch.float16,
        LOGIT_BIAS=15 if rescales_q or spec.q.dtype == torch.float16 else 0,
        DECODE=is_decode,
        PDL=supports_pdl(target),
    )


def apply_tile_config(settings: AttentionSettings, tile: tuning.TileConfig) -> AttentionSettings:
    """Return `settings` with the constants that follow from `tile`."""
    thread_count = 32 * tile.warp_count
    # The decode combine is latency-bound, so it loads few rows of many splits at once.
    min_rows = next_power_of_2(settings.GROUP_SIZE) if settings.DECODE else tile.rows
    registers = tile.combine_registers * thread_count // settings.V.WIDTH
    combine_rows = min(
        tile.rows, max(4 * thread_count // settings.V.WIDTH, min(min_rows, registers // 4))
    )
    schedule = dataclasses.replace(
        settings.SCHEDULE,
        TILE_ROWS=tile.rows,
        MIN_SPLIT_KEYS=max(
            tile.min_split_keys, tuning.MIN_INVARIANT_KEYS * settings.SCHEDULE.INVARIANT
        ),
        MAX_SPLITS=tile.max_splits,
        PROGRAMS_PER_SM=tile.programs_per_sm,
        RAMP=tile.ramp,
        PARTIALS_PER_SPLIT=tile.max_splits // tuning.MIN_GUARANTEED_SPLITS
        if settings.SCHEDULE.INVARIANT
        else 1,
    )
    partial_rows = tile.rows if schedule.SEQ.RAGGED else min(tile.rows, settings.GROUP_SIZE)
    lse_copies = 4 if schedule.INVARIANT else 1
    through_l2 = dataclasses.replace(schedule.SEQ, CACHE_MODIFIER=".cg")
    triggers_dependents = settings.PDL and settings.DECODE
    return dataclasses.replace(
        settings,
        SCHEDULE=schedule,
        SPECULATIVE_SCHEDULE=dataclasses.replace(schedule, SEQ=through_l2),
        SPECULATES=triggers_dependents and not schedule.SEQ.RAGGED,
        PDL_TRIGGER_KEYS=tuning.PDL_TRIGGER_ITERATIONS * tile.keys * triggers_dependents,
        PARTIAL_ROWS=partial_rows,
        LSE_COPIES=lse_copies,
        PARTIAL_FLOATS=partial_rows * settings.V.WIDTH + tile.rows * lse_copies,
        THREAD_COUNT=thread_count,
        TILE_ROWS=tile.rows,
        TILE_KEYS=tile.keys,
        # Older pipeliners cannot schedule an address from the previous iteration, or a branch.
        PREFETCHES_BLOCKS=RELEASE >= (3, 3),
        LOOP_BRANCHES=RELEASE >= (3, 3),
        ALWAYS_MASK=settings.DECODE or RELEASE < (3, 3),
        # Before Triton 3, a prefix sum is correct only if every thread holds some of its elements.
        SMALL_SCAN_SEQS=32 if RELEASE >= (3, 0) else thread_count,
        CHECKED_PAGES=32 if settings.BLOCK_SIZE >= 8 else 8 * thread_count,
        COMBINE_ROWS=combine_rows,
        COMBINE_PARTIALS=min(16, registers // combine_rows) // (2 if schedule.INVARIANT else 1),
    )
