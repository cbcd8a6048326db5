"""The CUDA backend. `pagedkv._C` reads the descriptions itself; this adds streams and scratch."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from pagedkv import architectures
from pagedkv.backends.interface import MoveKernel, SlotKernel
from pagedkv.core.errors import OP_CODES, Unsupported, get_flag_address
from pagedkv.core.specs import AttentionSpec, AttentionTensors, MoveSpec, SlotSpec, TensorSpec

try:
    import pagedkv._C as _C
except ModuleNotFoundError as error:
    raise ImportError("pagedkv was installed without it, because nvcc was not found") from error

# The extension reads the tensors of a call by index. An editable install can have a stale one.
if tuple(getattr(_C, "attention_tensor_names", ())) != AttentionTensors._fields:
    raise ImportError(f"{_C.__file__} was built from another version of pagedkv")


def _get_current_stream(device_index: int) -> int:
    # What Triton and Inductor call too; torch.cuda.current_stream takes several microseconds.
    return torch._C._cuda_getCurrentRawStream(device_index)


@contextlib.contextmanager
def _translate_unsupported(device: torch.device) -> Iterator[None]:
    try:
        yield
    except _C.MissingKernels:
        capability = torch.cuda.get_device_capability(device)
        raise Unsupported(
            architectures.describe_missing_kernels(capability, get_built_architectures())
        ) from None
    except _C.Unsupported as reason:
        raise Unsupported(str(reason)) from None


def get_built_architectures() -> list[str]:
    return _C.architectures.split(";")


def describe_kernel(spec: AttentionSpec) -> dict[str, Any]:
    """Return the architecture, mainloop, tiles and shared memory of the kernel for `spec`."""
    return prepare_attention(spec).kernel.describe()


class _Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        device = spec.q.device
        with _translate_unsupported(device):
            self.kernel = _C.Attention(spec)
        self.plan_size = self.kernel.plan_size
        self._scratch_elements = [
            self.kernel.scratch_bytes(planned) // 2 for planned in (False, True)
        ]
        self._device = device.index
        self._flag = get_flag_address(device)
        self._code = OP_CODES[spec.op]

    def plan(self, tensors: AttentionTensors) -> None:
        self.kernel.launch(
            tensors, None, self._flag, OP_CODES["plan"], _get_current_stream(self._device)
        )

    def attend(self, tensors: AttentionTensors) -> None:
        scratch = tensors.q.new_empty(self._scratch_elements[tensors.plan is not None])
        self.kernel.launch(
            tensors, scratch, self._flag, self._code, _get_current_stream(self._device)
        )


def prepare_attention(spec: AttentionSpec) -> _Attention:
    return _Attention(spec)


def _prepare_slots(spec: SlotSpec, op: str) -> SlotKernel:
    device = spec.k.device
    with _translate_unsupported(device):
        transfer = _C.SlotTransfer(spec, op == "gather_kv", get_flag_address(device), OP_CODES[op])
    launch = transfer.launch
    index = device.index
    return lambda *tensors: launch(_get_current_stream(index), *tensors)


def prepare_write(spec: SlotSpec) -> SlotKernel:
    return _prepare_slots(spec, "write_kv")


def prepare_gather(spec: SlotSpec) -> SlotKernel:
    return _prepare_slots(spec, "gather_kv")


def prepare_move(spec: MoveSpec) -> MoveKernel:
    with _translate_unsupported(spec.device):
        move_blocks = _C.BlockMove(spec, get_flag_address(spec.device), OP_CODES[spec.op]).launch

    def move(
        sources: Sequence[Tensor], targets: Sequence[Tensor], pairs: Tensor, checked: bool
    ) -> None:
        claims = None if checked else pairs.new_empty(spec.target_blocks, dtype=torch.int32)
        uses_host_memory = not (sources[0].is_cuda and targets[0].is_cuda)
        move_blocks(
            sources,
            targets,
            pairs,
            claims,
            uses_host_memory,
            _get_current_stream(spec.device.index),
        )

    return move


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    count = len(outs)
    if count > _C.max_separate_parts:
        outs, lses = [torch.cat(list(outs))], [torch.cat(list(lses))]
    out_spec = TensorSpec(out.shape, (), out.dtype, out.device)
    with _translate_unsupported(out_spec.device):
        _C.merge_states(
            outs, lses, count, out_spec, out, lse, _get_current_stream(out_spec.device.index)
        )
