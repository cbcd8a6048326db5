"""Merge partial attention results by their log-sum-exps."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from pagedkv import backends
from pagedkv.core import arguments, checks
from pagedkv.core.arguments import Descriptions
from pagedkv.core.errors import ErrorFlag, get_error_flag
from pagedkv.core.overlap import OverlapCheck
from pagedkv.ops import registration


def merge_states(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Combine attention over disjoint sets of keys into attention over their union.

    Args:
        outs: the partial outputs, each `[tokens, heads, head_dim]`, as a sequence or stacked.
        lses: their float32 log-sum-exps, each `[tokens, heads]`. A part at -inf is ignored.
        out: a contiguous tensor to fill, which overlaps no part.
        backend: "cuda", "triton" or "reference". None: the first that supports the call.

    Returns:
        `(out, lse)`, with the shapes of one part.
    """
    outs = _convert_parts("outs", outs)
    lses = _convert_parts("lses", lses)
    caller_out = None if out is None else arguments.as_tensor("out", out)
    lse = lses[0].new_empty(lses[0].shape)
    traced = registration.is_traced(outs[0])
    if caller_out is None or (traced and registration.OLD_INDUCTOR):
        out = outs[0].new_empty(outs[0].shape)
    else:
        out = caller_out
    if not traced:
        return _run_merge(outs, lses, out, lse, backend, may_overlap=caller_out is not None)
    registration.call_op("merge_states", outs, lses, out, lse, backend)
    if caller_out is not None and registration.OLD_INDUCTOR:
        out = caller_out.copy_(out)
    return out, lse


def _convert_parts(name: str, parts: Any) -> list[Tensor]:
    if not isinstance(parts, (list, tuple, Tensor)):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(parts).__name__}")
    if len(parts) == 0:
        raise ValueError(f"{name} must have at least one part, got none")
    return [arguments.as_tensor(f"each of {name}", part) for part in parts]


@arguments.cache_by_description
def _prepare_call(outs: Descriptions, lses: Descriptions) -> tuple[ErrorFlag, OverlapCheck]:
    if len(outs) != len(lses):
        raise ValueError(f"lses must have one part for each of {len(outs)} outs, got {len(lses)}")
    out_names = [f"outs[{index}]" for index in range(len(outs))]
    lse_names = [f"lses[{index}]" for index in range(len(lses))]
    specs = arguments.read_descriptions(out_names + lse_names, outs + lses)
    first = specs["outs[0]"]
    checks.check_rows("outs[0]", first, checks.FLOAT_DTYPES, tokens=None, heads=None, head_dim=None)
    tokens, heads, head_dim = first.shape
    checks.check_head_dim("outs[0]", head_dim)
    for name in out_names:
        checks.check_rows(
            name, specs[name], [first.dtype], tokens=tokens, heads=heads, head_dim=head_dim
        )
    for name in lse_names:
        checks.check_dtype(name, specs[name].dtype, [torch.float32])
        checks.check_shape(name, specs[name], tokens=tokens, heads=heads)
    out = first._replace(strides=(heads * head_dim, head_dim, 1))
    overlap_check = OverlapCheck([*specs, "out"], [*specs.values(), out], [len(specs)])
    return get_error_flag(checks.get_common_device(specs)), overlap_check


def _run_merge(
    outs: list[Tensor],
    lses: list[Tensor],
    out: Tensor,
    lse: Tensor,
    backend: str | None,
    may_overlap: bool = True,
) -> tuple[Tensor, Tensor]:
    flag, overlap_check = _prepare_call(
        arguments.describe_tensors(outs), arguments.describe_tensors(lses)
    )
    checks.check_contiguous("out", out, outs[0].shape, outs[0].dtype, flag.device)
    checks.check_contiguous("lse", lse, lses[0].shape, torch.float32, flag.device)
    if may_overlap:
        overlap_check.check_tensors([*outs, *lses, out])

    def launch_merge() -> tuple[Tensor, Tensor]:
        if out.numel():
            backends.select_backend(
                backend, flag.device, lambda b: b.merge_states(outs, lses, out, lse)
            )
        return out, lse

    return flag.run_op("merge_states", launch_merge)


def _run_registered(*values: Any) -> None:
    _run_merge(*values)


registration.register_op(
    "merge_states",
    "Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!) lse, str? backend",
    _run_registered,
)
