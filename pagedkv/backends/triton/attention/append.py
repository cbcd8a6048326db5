# mypy: allow-untyped-defs
"""The append kernel: write `k_new` and `v_new` to the slots that the block table assigns.

The grid has `PROGRAMS_PER_TOKEN` programs per query token, with the tiles of `token_copy.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import torch
import triton
import triton.language as tl

from pagedkv.backends.triton.attention.config import (
    SequenceSettings,
    create_sequence_settings,
    get_table_strides,
    get_tensor_types,
)
from pagedkv.backends.triton.attention.sequences import read_sequence, search_sorted
from pagedkv.backends.triton.cache.token_copy import CopySettings, TokenCopy, copy_token
from pagedkv.backends.triton.formats.addressing import divide, is_in_range
from pagedkv.backends.triton.runtime.compat import gdc_launch_dependents, gdc_wait
from pagedkv.backends.triton.runtime.compiler import (
    Kernel,
    Settings,
    Target,
    build_kernel,
    get_pointer_type,
    get_scalar_types,
    supports_pdl,
)
from pagedkv.core.errors import OP_CODES
from pagedkv.core.specs import AttentionSpec


@dataclass(frozen=True)
class AppendSettings(Settings):
    """The constants of `append_kernel`."""

    SEQ: SequenceSettings
    COPY: CopySettings
    PDL: bool


@triton.jit
def append_kernel(
    q, k, v, block_table, seq_lens, cu_seqlens_q, table_offsets, q_offsets, kv_starts, alibi_slopes,
    sinks, tree_mask, k_scale, v_scale, k_new, v_new, plan, out, lse, error_flag, seq_count,
    token_count, entry_count, block_size, block_count, table_seq_stride, table_stride,
    k_token_stride, k_head_stride, v_token_stride, v_head_stride, k_block_stride,
    k_cache_head_stride, k_scale_value, v_block_stride, v_cache_head_stride, v_scale_value, op_code,
    C: tl.constexpr,
):  # fmt: skip
    """The leading parameters are the fields of `AttentionTensors`, by name and in order."""
    if C.PDL:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0) // C.COPY.PROGRAMS_PER_TOKEN
    seq = token
    if C.SEQ.RAGGED:
        seq = search_sorted(cu_seqlens_q, C.SEQ.CU_STRIDE, seq_count, token)
    first_row, query_count, first_entry, length, q_offset, _, _ = read_sequence(
        seq, cu_seqlens_q, seq_lens, table_offsets, q_offsets, kv_starts, seq_count, token_count,
        entry_count, block_size, C.SEQ,
    )  # fmt: skip
    position = q_offset + token - first_row
    must_write = is_in_range(token - first_row, query_count) & (length >= 0) & (position >= 0)
    index = divide(position, block_size)
    entry = seq.to(tl.int64) * table_seq_stride + (first_entry + index).to(tl.int64) * table_stride
    block = tl.load(block_table + entry, mask=must_write, other=-1)
    in_bounds = is_in_range(block, block_count)
    copy_token(
        k_new, v_new, k, v, k_scale, v_scale, token, block, position - index * block_size,
        block_size, in_bounds, in_bounds, k_token_stride, k_head_stride, v_token_stride,
        v_head_stride, k_block_stride, k_cache_head_stride, k_scale_value, v_block_stride,
        v_cache_head_stride, v_scale_value, error_flag, op_code, C.COPY,
    )  # fmt: skip
    if must_write & (in_bounds == 0):
        tl.store(error_flag, op_code)


class Append:
    """The append kernel for calls of `spec` on `target`.

    It is a separate launch, since any sequence of the call may read what another one writes.
    `extent` is the kernel's arguments from `seq_count` to `block_size`.
    """

    def __init__(self, target: Target, spec: AttentionSpec, extent: Sequence[int]) -> None:
        assert spec.k_new is not None
        self._spec, self._target = spec, target
        self._copy = TokenCopy((spec.k_new, spec.v_new), (spec.k, spec.v), gather=False)
        self._program_count = (
            spec.q.shape[0] * self._copy.create_settings(target, True).PROGRAMS_PER_TOKEN
        )
        self._scalars = (
            *extent,
            spec.k.blocks,
            *get_table_strides(spec),
            *self._copy.scalars,
            OP_CODES["paged_attention"],
        )
        self.kernel = self._build(aligned=True)

    def _build(self, aligned: bool) -> Kernel:
        spec, target = self._spec, self._target
        types = (
            *get_tensor_types(spec, aligned),
            get_pointer_type(torch.int32),
            *get_scalar_types(self._scalars),
        )
        settings = AppendSettings(
            SEQ=create_sequence_settings(replace(spec, q_offsets=None, kv_starts=None)),
            COPY=self._copy.create_settings(target, aligned),
            PDL=supports_pdl(target),
        )
        return build_kernel(append_kernel, types, settings, target, pdl=settings.PDL)

    def launch(self, stream: int, pointers: Sequence[int], error_flag: int, aligned: bool) -> None:
        """Launch on `stream` with the `pointers` of `AttentionTensors` and `error_flag`.

        `aligned` says that the rows and caches start at multiples of `VECTOR_BYTES`.
        """
        kernel = self.kernel if aligned else self._build(aligned=False)
        kernel.launch(self._program_count, stream, *pointers, error_flag, *self._scalars)
