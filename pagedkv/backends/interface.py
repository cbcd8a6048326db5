"""The interface between the public ops and a backend.

An op works in two steps. The first call with given shapes, strides, dtypes and options is checked,
and the backend prepares a kernel from that description alone. Later calls find the kernel in a
cache and only pass tensors, which keeps an eager call short.
"""

from __future__ import annotations

from typing import Callable, Optional, Protocol, Sequence

from torch import Tensor

from pagedkv.core.specs import AttentionSpec, AttentionTensors, MoveSpec, SlotSpec


class AttentionKernel(Protocol):
    @property
    def plan_size(self) -> int:
        """The length of a plan. It depends on `sequence_count` and the device alone."""

    def plan(self, tensors: AttentionTensors) -> None:
        """Fill `tensors.plan`."""

    def attend(self, tensors: AttentionTensors) -> None:
        """Write any `k_new` and `v_new`, then fill `tensors.out` and any `tensors.lse`."""


# (k, v, k_cache, v_cache, slots, k_scale, v_scale)
SlotKernel = Callable[
    [
        Tensor,
        Optional[Tensor],
        Tensor,
        Optional[Tensor],
        Tensor,
        Optional[Tensor],
        Optional[Tensor],
    ],
    None,
]


# (sources, targets, pairs, checked). `pairs` is [n, 2] with n > 0 on `MoveSpec.device`, int32 or
# int64 with any strides; `checked` says that the host has already validated it.
MoveKernel = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor, bool], None]


class Backend(Protocol):
    """A backend is a module with these functions. Each may raise `Unsupported`, and none checks
    what the public ops have checked. Calls with nothing to do never reach a kernel.

    A backend checks the values of what is on a GPU: metadata, and fp8 scales that are tensors.
    """

    def prepare_attention(self, spec: AttentionSpec) -> AttentionKernel: ...

    def prepare_write(self, spec: SlotSpec) -> SlotKernel: ...

    def prepare_gather(self, spec: SlotSpec) -> SlotKernel:
        """The kernel fills every row: zeros for a negative slot, NaN for one past the cache."""

    def prepare_move(self, spec: MoveSpec) -> MoveKernel: ...

    def merge_states(
        self, outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor
    ) -> None:
        """`outs` are [tokens, heads, dim] with a contiguous last axis, `lses` float32
        [tokens, heads] with any strides. `out` and `lse` are contiguous."""
