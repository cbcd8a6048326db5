"""copy_blocks and swap_blocks."""

from __future__ import annotations

from operator import methodcaller
from typing import Any, Mapping, NamedTuple, Optional, Sequence, Union

import torch
from torch import Tensor

from pagedkv import backends
from pagedkv.backends.interface import MoveKernel
from pagedkv.core import arguments, checks, metadata
from pagedkv.core.arguments import Descriptions, Indices, describe_tensors
from pagedkv.core.errors import ErrorFlag, get_error_flag, is_capturing
from pagedkv.core.overlap import OverlapCheck
from pagedkv.core.specs import MoveSpec, TensorSpec, get_element_size
from pagedkv.ops import pinned_memory, registration
from pagedkv.ops.block_overlap import create_move_check

Caches = Union[Tensor, Sequence[Union[Tensor, Sequence[Optional[Tensor]]]]]
Pairs = Union[Indices, Mapping[int, Union[int, Sequence[int]]]]

_MAX_STRIDED_AXES = 3
# torch.compile 2.4 cannot trace an op that writes to a list, so there the ops take one tensor.
_LISTS_CAN_BE_WRITTEN = registration.TORCH_RELEASE >= (2, 5)


def copy_blocks(caches: Caches, pairs: Pairs, *, backend: str | None = None) -> None:
    """In every cache, copy block `source` to block `target` for each `(source, target)` of `pairs`.

    Args:
        caches: a tensor, or a sequence of tensors or of `(k_cache, v_cache)`. Blocks are axis 0.
        pairs: `[n, 2]` as a tensor or a list, or a dict from a source to one or many targets.
            No target may be repeated or be another pair's source.
        backend: "cuda", "triton" or "reference". None: the first that supports the call.
    """
    tensors = _flatten_caches("caches", caches)
    if not tensors:
        return
    if registration.is_traced(tensors[0]):
        _trace_copy(tensors, convert_pairs(pairs), backend)
    else:
        _run_copy(tensors, convert_pairs(pairs), backend)


def swap_blocks(
    sources: Caches, targets: Caches, pairs: Pairs, *, backend: str | None = None
) -> None:
    """Copy blocks of each source cache to its target: on the host, on this GPU or on another.

    With pinned host memory the call does not wait, like `copy_(non_blocking=True)`: synchronise the
    stream before the host accesses that memory.

    Args:
        sources, targets: each a tensor, or a sequence of tensors or of `(k_cache, v_cache)`. Blocks
            are axis 0, and each target has the dtype and block shape of its source.
        pairs: `(source, target)` block indices, in any form that `copy_blocks` takes.
        backend: "cuda", "triton" or "reference". None: the first that supports the call.
    """
    read, written = _flatten_caches("sources", sources), _flatten_caches("targets", targets)
    if len(read) != len(written):
        raise ValueError(f"targets must match the {len(read)} sources, got {len(written)} tensors")
    if not read:
        return
    if registration.is_traced(read[0]):
        _trace_swap(read, written, convert_pairs(pairs), backend)
    else:
        _run_swap(read, written, convert_pairs(pairs), backend)


def _flatten_caches(name: str, caches: Any) -> list[Tensor]:
    if isinstance(caches, Tensor):
        return [caches]
    if not isinstance(caches, (list, tuple)):
        raise TypeError(f"{name} must be a tensor or a list of them, got {type(caches).__name__}")
    tensors = []
    for cache in caches:
        for tensor in cache if isinstance(cache, (list, tuple)) else (cache,):
            if isinstance(tensor, Tensor):
                tensors.append(tensor)
            elif tensor is not None:
                raise TypeError(f"{name} must hold tensors, got {type(tensor).__name__}")
    return tensors


def convert_pairs(pairs: Any) -> Tensor:
    if isinstance(pairs, dict):
        pairs = [
            (source, target) for source, targets in pairs.items() for target in _as_list(targets)
        ]
    elif isinstance(pairs, (list, tuple)) and pairs and isinstance(pairs[0], Tensor):
        pairs = [_as_list(pair) for pair in pairs]
    tensor = arguments.as_tensor("pairs", pairs)
    return tensor.new_empty((0, 2), dtype=torch.int64) if tensor.shape == (0,) else tensor


def _as_list(blocks: Any) -> list[Any]:
    """One block or many, as a number, a collection, an array or a tensor."""
    if isinstance(blocks, int):
        return [blocks]
    if hasattr(blocks, "tolist"):
        blocks = blocks.tolist()
    if isinstance(blocks, (list, tuple, range, set)):
        return list(blocks)
    return [blocks]


def _trace_copy(caches: list[Tensor], pairs: Tensor, backend: str | None) -> None:
    for part in [caches] if _LISTS_CAN_BE_WRITTEN else caches:
        registration.call_op("copy_blocks", part, pairs, backend)


def _trace_swap(
    sources: list[Tensor], targets: list[Tensor], pairs: Tensor, backend: str | None
) -> None:
    for part in [(sources, targets)] if _LISTS_CAN_BE_WRITTEN else zip(sources, targets):
        registration.call_op("swap_blocks", part[0], part[1], pairs, backend)


class _Call(NamedTuple):
    groups: list[tuple[MoveKernel, list[int]]]  # a kernel, and the indices of its tensors
    source_blocks: int
    target_blocks: int
    flag: ErrorFlag
    overlap_check: OverlapCheck


def _run_copy(caches: list[Tensor], pairs: Tensor, backend: str | None) -> None:
    backends.check_name(backend)
    call = _prepare_call(describe_tensors(caches), None, True, backend)
    call.overlap_check.check_many_tensors(caches)
    _run_move("copy_blocks", call, caches, caches, pairs, in_place=True, uses_torch_copy=False)


def _run_swap(
    sources: list[Tensor], targets: list[Tensor], pairs: Tensor, backend: str | None
) -> None:
    backends.check_name(backend)
    source_device, target_device = sources[0].device, targets[0].device
    in_place = uses_torch_copy = False
    storages = {}
    if source_device == target_device:
        in_place = not {s.data_ptr() for s in sources}.isdisjoint(t.data_ptr() for t in targets)
    else:
        # A kernel accesses only its GPU and pinned memory. The reference uses torch's copies.
        remote_tensors = targets if source_device.type == "cuda" else sources
        # The driver query is slow, and its result holds for a whole storage.
        storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in remote_tensors}
        uses_torch_copy = not all(tensor.is_pinned() for tensor in storages.values())
    call = _prepare_call(
        describe_tensors(sources),
        describe_tensors(targets),
        in_place,
        "reference" if uses_torch_copy else backend,
    )
    if uses_torch_copy and is_capturing(call.flag.device):
        raise ValueError(
            "sources and targets must be on one GPU or in pinned memory while a CUDA graph is "
            "captured, got pageable memory or two GPUs"
        )
    call.overlap_check.check_many_tensors(sources + targets)
    if storages and not uses_torch_copy:
        pinned_memory.record_stream(storages.values(), call.flag.device)
    _run_move("swap_blocks", call, sources, targets, pairs, in_place, uses_torch_copy)


def _run_move(
    op: str,
    call: _Call,
    sources: list[Tensor],
    targets: list[Tensor],
    pairs: Tensor,
    in_place: bool,
    uses_torch_copy: bool,
) -> None:
    device = call.flag.device
    spec = TensorSpec(pairs.shape, pairs.stride(), pairs.dtype, pairs.device)
    checks.check_indices("pairs", spec, n=None, source_and_target=2)
    checked = spec.device.type == "cpu"
    groups = call.groups
    if pairs.shape[0] == 0:
        groups = []
    elif checked:
        errors = metadata.find_pair_errors(pairs, call.source_blocks, call.target_blocks, in_place)
        metadata.raise_metadata_error(op, next(iter(errors.values()), None))
    if groups and spec.device != device and not uses_torch_copy:
        pairs = arguments.upload_tensor("pairs", pairs, device) if checked else pairs.to(device)

    def launch_moves() -> None:
        for kernel, indices in groups:
            if len(indices) == len(sources):
                kernel(sources, targets, pairs, checked)
            else:
                kernel([sources[i] for i in indices], [targets[i] for i in indices], pairs, checked)

    call.flag.run_op(op, launch_moves)


@arguments.cache_by_description
def _prepare_call(
    sources: Descriptions, targets: Descriptions | None, in_place: bool, backend: str | None
) -> _Call:
    """`targets` is None for a copy."""
    op = "copy_blocks" if targets is None else "swap_blocks"
    read = _describe_side("caches" if targets is None else "sources", sources)
    written = read if targets is None else _describe_side("targets", targets)
    source, target = next(iter(read.values())), next(iter(written.values()))
    device = source.device if source.device.type == "cuda" else target.device

    indices_by_layout: dict[tuple[TensorSpec, TensorSpec], list[int]] = {}
    for index, (source, (name, target)) in enumerate(zip(read.values(), written.items())):
        if (source, target) not in indices_by_layout:
            checks.check_dtype(f"{name}, like its source,", target.dtype, [source.dtype])
            checks.check_writable(name, target)
            if target.shape[1:] != source.shape[1:]:
                raise ValueError(
                    f"{name} must have blocks of shape {list(source.shape[1:])}, like its source, "
                    f"got {list(target.shape[1:])}"
                )
        indices_by_layout.setdefault((source, target), []).append(index)

    groups = []
    for (source, target), indices in indices_by_layout.items():
        if 0 not in source.shape[1:]:
            spec = _build_move_spec(op, device, source, target, in_place)
            _, kernel = backends.select_backend(backend, device, methodcaller("prepare_move", spec))
            groups.append((kernel, indices))
    overlap_check = create_move_check(read, None if targets is None else written)
    return _Call(groups, source.shape[0], target.shape[0], get_error_flag(device), overlap_check)


def _describe_side(name: str, descriptions: Descriptions) -> arguments.Specs:
    names = [f"tensor {index} of {name}" for index in range(len(descriptions))]
    specs = arguments.read_descriptions(names, descriptions)
    checks.get_common_device(specs)
    blocks = specs[names[0]].shape[:1]
    for tensor_name, spec in specs.items():
        if not spec.shape or spec.shape[:1] != blocks:
            raise ValueError(
                f"{tensor_name} must have as many blocks on axis 0 as the first, {list(blocks)}, "
                f"got shape {list(spec.shape)}"
            )
    return specs


def _build_move_spec(
    op: str, device: torch.device, source: TensorSpec, target: TensorSpec, in_place: bool
) -> MoveSpec:
    """Fuse the axes of a block wherever both sides allow it."""
    size = get_element_size(source.dtype)
    axes = [(size, 1, 1)]  # (count, source stride, target stride) in bytes, innermost first
    for target_stride, source_stride, count in sorted(
        zip(target.strides[1:], source.strides[1:], source.shape[1:])
    ):
        inner, inner_source, inner_target = axes[-1]
        strides = (source_stride * size, target_stride * size)
        if strides == (inner * inner_source, inner * inner_target):
            axes[-1] = (inner * count, inner_source, inner_target)
        elif count > 1:
            axes.append((count, *strides))
    if len(axes) > 1 + _MAX_STRIDED_AXES:
        raise ValueError(
            f"a block may have at most {_MAX_STRIDED_AXES} non-contiguous axes, got shape "
            f"{list(source.shape)} with strides {source.strides} and {target.strides}"
        )
    inner_axis, middle_axis, outer_axis = (axes + [(1, 0, 0)] * _MAX_STRIDED_AXES)[1:4]
    counts, source_strides, target_strides = zip(outer_axis, middle_axis, inner_axis)
    return MoveSpec(
        device=device,
        source_blocks=source.shape[0],
        target_blocks=target.shape[0],
        segment_bytes=axes[0][0],
        counts=counts,
        source_strides=(source.strides[0] * size, *source_strides),
        target_strides=(target.strides[0] * size, *target_strides),
        in_place=in_place,
        op=op,
    )


_CACHES = "[]" if _LISTS_CAN_BE_WRITTEN else ""

registration.register_op(
    "copy_blocks",
    f"Tensor(a!){_CACHES} caches, Tensor pairs, str? backend",
    lambda caches, *rest: _run_copy(_flatten_caches("caches", caches), *rest),
)
registration.register_op(
    "swap_blocks",
    f"Tensor{_CACHES} sources, Tensor(a!){_CACHES} targets, Tensor pairs, str? backend",
    lambda read, written, *rest: _run_swap(
        _flatten_caches("sources", read), _flatten_caches("targets", written), *rest
    ),
)
