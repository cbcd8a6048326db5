"""The Triton backend. Its kernels are imported on first use, since Triton may be absent or old."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Sequence

import torch
from torch import Tensor

from pagedkv.backends.interface import AttentionKernel, MoveKernel, SlotKernel
from pagedkv.backends.triton.runtime.support import check_support
from pagedkv.core.specs import AttentionSpec, MoveSpec, SlotSpec


@functools.lru_cache(maxsize=None)
def _bind_target(device: torch.device, module: str, name: str) -> Any:
    """Return `name` of this package's `module`, with the target for `device` bound first."""
    check_support(device)
    from pagedkv.backends.triton.runtime.compiler import get_target

    attribute = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return functools.partial(attribute, get_target(device))


def prepare_attention(spec: AttentionSpec) -> AttentionKernel:
    """Compile the attention kernels for calls of `spec`."""
    return _bind_target(spec.q.device, "attention.launch", "Attention")(spec)


def prepare_write(spec: SlotSpec) -> SlotKernel:
    """Compile the kernel that writes rows to cache slots as described by `spec`."""
    return _bind_target(spec.k.device, "cache.write_gather", "SlotCopy")(spec, gather=False)


def prepare_gather(spec: SlotSpec) -> SlotKernel:
    """Compile the kernel that gathers rows from cache slots as described by `spec`."""
    return _bind_target(spec.k.device, "cache.write_gather", "SlotCopy")(spec, gather=True)


def prepare_move(spec: MoveSpec) -> MoveKernel:
    """Compile the kernels that copy blocks as described by `spec`."""
    return _bind_target(spec.device, "cache.block_copy", "BlockMove")(spec)


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    """Merge the partial results `outs` and `lses` into `out` and `lse`."""
    _bind_target(out.device, "attention.merge_states", "merge_states")(outs, lses, out, lse)
