"""write_kv, gather_kv and block moves."""

from __future__ import annotations

import functools
import math
from typing import Sequence

import torch
from torch import Tensor

from pagedkv.backends.interface import MoveKernel, SlotKernel
from pagedkv.backends.reference.storage import CHUNK_ELEMENTS, Storage
from pagedkv.core import metadata, scales
from pagedkv.core.errors import defer_error, is_capturing
from pagedkv.core.specs import MoveSpec, SlotSpec

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def report_error(op: str, device: torch.device, error: str | None) -> None:
    """Raise immediately on the host. On a GPU, leave the error for later as a kernel does."""
    if device.type == "cpu":
        metadata.raise_metadata_error(op, error)
    elif error is not None:
        defer_error(op, device)


def reject_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise ValueError(
            "the reference backend reads metadata on the host, so a CUDA graph cannot capture it"
        )


def check_scales(
    op: str,
    device: torch.device,
    k_scale: Tensor | float | None,
    v_scale: Tensor | float | None,
    must_be_equal: bool,
) -> tuple[Tensor, Tensor]:
    """Return the fp8 scales as tensors, with both NaN for a head that has an invalid one."""
    # Dividing by a Python number would multiply by its rounded reciprocal on a GPU.
    keys = torch.as_tensor(k_scale, dtype=torch.float32, device=device)
    values = keys
    if v_scale is not None:
        values = torch.as_tensor(v_scale, dtype=torch.float32, device=device)
    valid = scales.is_valid_scale(keys) & scales.is_valid_scale(values)
    if must_be_equal:
        valid &= keys == values
    if not valid.all():
        report_error(op, device, f"invalid fp8 scales {keys.tolist()} and {values.tolist()}")
    return torch.where(valid, keys, math.nan), torch.where(valid, values, math.nan)


def prepare_write(spec: SlotSpec) -> SlotKernel:
    return functools.partial(_transfer_rows, "write_kv", spec)


def prepare_gather(spec: SlotSpec) -> SlotKernel:
    return functools.partial(_transfer_rows, "gather_kv", spec)


def prepare_move(spec: MoveSpec) -> MoveKernel:
    return functools.partial(_move_blocks, spec)


def _transfer_rows(
    op: str,
    spec: SlotSpec,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    reject_capture(k.device)
    report_error(op, k.device, metadata.find_slot_error(spec.k_cache, slots))
    if spec.k_cache.fp8:
        k_scale, v_scale = check_scales(
            op,
            k.device,
            scales.select_scale(k_scale, spec.k_cache.scale),
            scales.select_scale(v_scale, spec.v_scale),
            must_be_equal=spec.view_scale is not None,
        )
    slots = slots.long()
    is_past_cache = slots >= spec.k_cache.blocks * spec.k_cache.block_size
    valid_indices = torch.nonzero((slots >= 0) & ~is_past_cache).flatten()

    sides = [(k, Storage(spec.k_cache, k_cache, k_scale, keys=True))]
    if v is not None and v_cache is not None and spec.v_cache is not None:
        sides.append((v, Storage(spec.v_cache, v_cache, v_scale, keys=False)))
    for rows, cache in sides:
        chunks = valid_indices.split(max(1, CHUNK_ELEMENTS // rows[0].numel()))
        if op == "write_kv":
            for chunk in chunks:
                cache.write(slots[chunk], rows[chunk])
        else:
            rows.zero_().masked_fill_(is_past_cache[:, None, None], math.nan)
            for chunk in chunks:
                rows[chunk] = cache.read(slots[chunk]).to(rows.dtype)


def _move_blocks(
    spec: MoveSpec,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    pairs: Tensor,
    checked: bool,
) -> None:
    """The tensors and `pairs` may be on any devices."""
    reject_capture(spec.device)
    if not checked:
        errors = metadata.find_pair_errors(
            pairs, spec.source_blocks, spec.target_blocks, spec.in_place
        )
        report_error(spec.op, spec.device, next(iter(errors.values()), None))
        pairs = pairs[[index for index in range(len(pairs)) if index not in errors]]
    if sources[0].device != targets[0].device:
        # Earlier kernels may still be using the host memory that the copies below access.
        torch.cuda.current_stream(spec.device).synchronize()

    for chunk in pairs.long().split(max(1, CHUNK_ELEMENTS // math.prod(sources[0].shape[1:]))):
        read, written = chunk[:, 0].to(sources[0].device), chunk[:, 1].to(targets[0].device)
        for source, target in zip(sources, targets):
            # Not every dtype can be indexed.
            bits = _INTEGER_OF_SIZE.get(source.element_size(), source.dtype)
            target.view(bits)[written] = source.view(bits)[read].to(target.device)
