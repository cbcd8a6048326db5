"""The ops as `torch.ops.pagedkv.*`, which is how torch.compile sees them.

Each writes into tensors that it is given and returns nothing, so a trace needs no shape rule.
Eager calls bypass the dispatcher, which would double their host time. `tracing`
rewrites the calls in a compiled graph, so that they do not copy a cache.
"""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch import Tensor

from pagedkv.versions import parse_release

TORCH_RELEASE = parse_release(torch.__version__)

_library = torch.library.Library("pagedkv", "DEF")

# Before torch 2.3 there is no way to detect a trace.
is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

# Inductor before torch 2.6 clones a view that an op writes to, and can overrun the clone. Without
# a tag on the op, it may also pass a tensor whose last axis is not contiguous.
OLD_INDUCTOR = (2, 4) <= TORCH_RELEASE < (2, 6)

# The function that implements each op, by its `torch.ops.pagedkv.<name>` and by its overload.
KERNELS: dict[Any, Callable[..., None]] = {}


def is_traced(tensor: Any) -> bool:
    """Whether a call on `tensor` must go through the torch op: in a trace, or for a subclass."""
    return is_compiling() or type(tensor) is not Tensor


def call_op(name: str, *arguments: Any) -> None:
    """Call `torch.ops.pagedkv.<name>` from a trace."""
    getattr(torch.ops.pagedkv, name)(*arguments)


def register_op(name: str, parameters: str, kernel: Callable[..., None]) -> None:
    tags = {"tags": (torch.Tag.needs_fixed_stride_order,)} if OLD_INDUCTOR else {}
    _library.define(f"{name}({parameters}) -> ()", **tags)  # type: ignore[arg-type]
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, _run_fake_kernel, "Meta")
    op = getattr(torch.ops.pagedkv, name)
    KERNELS[op] = KERNELS[op.default] = kernel


def _run_fake_kernel(*arguments: Any) -> None:
    """Dynamo runs this for each call that it traces, so other graphs are never rewritten."""
    if TORCH_RELEASE >= (2, 4) and "torch._dynamo" in sys.modules:
        from pagedkv.ops.tracing.rewrite import schedule_rewrite  # imports torch._dynamo

        schedule_rewrite()
