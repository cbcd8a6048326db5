# mypy: allow-untyped-defs
"""The write and gather kernel: copy rows to their slots in a cache, or from them.

The grid has `PROGRAMS_PER_TOKEN` programs per slot, with the tiles of `token_copy.py`.
"""

from __future__ import annotations

import dataclasses

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedkv.backends.triton.cache.token_copy import TokenCopy, copy_token
from pagedkv.backends.triton.runtime.compiler import (
    VECTOR_BYTES,
    Kernel,
    Target,
    build_kernel,
    get_addresses,
    get_error_flag_address,
    get_pointer_type,
    get_scalar_types,
    reject_interpreted_bfloat16,
)
from pagedkv.backends.triton.runtime.launcher import get_current_stream, use_device
from pagedkv.core.errors import OP_CODES
from pagedkv.core.specs import SlotSpec


@triton.jit
def slot_kernel(
    k, v, k_cache, v_cache, slots, k_scale, v_scale, error_flag, slot_stride, block_count,
    block_size, k_token_stride, k_head_stride, v_token_stride, v_head_stride, k_block_stride,
    k_cache_head_stride, k_scale_value, v_block_stride, v_cache_head_stride, v_scale_value, op_code,
    C: tl.constexpr,
):  # fmt: skip
    """Call `copy_token` for each of `slots`, in a cache of `block_count` blocks of `block_size`."""
    token = tl.program_id(0) // C.PROGRAMS_PER_TOKEN
    slot = tl.load(slots + token.to(tl.int64) * slot_stride)
    past_end = slot >= block_count.to(tl.int64) * block_size
    copy_token(
        k, v, k_cache, v_cache, k_scale, v_scale, token, slot // block_size, slot % block_size,
        block_size, (slot >= 0) & (past_end == 0), past_end, k_token_stride, k_head_stride,
        v_token_stride, v_head_stride, k_block_stride, k_cache_head_stride, k_scale_value,
        v_block_stride, v_cache_head_stride, v_scale_value, error_flag, op_code, C,
    )  # fmt: skip
    if past_end:
        tl.store(error_flag, op_code)


class SlotCopy:
    """The `SlotKernel` that writes, or with `gather` reads, the slots of `spec` on `target`."""

    def __init__(self, target: Target, spec: SlotSpec, gather: bool) -> None:
        if spec.k_cache.quantised or (gather and spec.k_cache.kv_format):
            reject_interpreted_bfloat16(spec.k.dtype)
        self._slots, self._target = spec.slots, target
        v_cache = spec.v_cache
        if spec.view_scale is not None:
            v_cache = dataclasses.replace(spec.k_cache, scale=spec.view_scale)
        self._copy = TokenCopy((spec.k, spec.v), (spec.k_cache, v_cache), gather)
        self._program_count = (
            spec.slots.shape[0] * self._copy.create_settings(target, True).PROGRAMS_PER_TOKEN
        )
        self._scalars = (
            spec.slots.strides[0],
            spec.k_cache.blocks,
            spec.k_cache.block_size,
            *self._copy.scalars,
            OP_CODES["gather_kv" if gather else "write_kv"],
        )
        self._fixed_arguments = (get_error_flag_address(target), *self._scalars)
        self.kernel = self._build(aligned=True)

    def _build(self, aligned: bool) -> Kernel:
        types = (
            *self._copy.get_pointer_types(aligned),
            *map(get_pointer_type, (self._slots.dtype, torch.float32, torch.float32, torch.int32)),
            *get_scalar_types(self._scalars),
        )
        return build_kernel(
            slot_kernel, types, self._copy.create_settings(self._target, aligned), self._target
        )

    def __call__(self, *tensors: Tensor | None) -> None:
        gpu = self._target.gpu
        pointers = get_addresses(tensors)
        aligned = (pointers[0] | pointers[1] | pointers[2] | pointers[3]) % VECTOR_BYTES == 0
        kernel = self.kernel if aligned else self._build(aligned=False)
        with use_device(gpu):
            kernel.launch(
                self._program_count, get_current_stream(gpu), *pointers, *self._fixed_arguments
            )
