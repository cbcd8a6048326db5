"""Check an attention call once for each description of its arguments, and run its kernel."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch

from pagedkv import backends
from pagedkv.backends.interface import AttentionKernel
from pagedkv.core import arguments, checks, metadata, scales
from pagedkv.core.arguments import Descriptions
from pagedkv.core.errors import ErrorFlag, get_error_flag
from pagedkv.core.overlap import OverlapCheck
from pagedkv.core.padding import fill_padding
from pagedkv.core.specs import AttentionSpec, AttentionTensors
from pagedkv.ops import aliasing
from pagedkv.ops.attention import plans
from pagedkv.ops.attention.argument_table import NAMES, OPTION_INDEX, PAGED_NAMES, TENSOR_INDEX
from pagedkv.ops.attention.plans import Plan
from pagedkv.ops.attention.validation import build_attention_spec

_K, _V, _PLAN, _OUT = (TENSOR_INDEX[field] for field in ("k", "v", "plan", "out"))
_BACKEND = OPTION_INDEX["backend"]


class Call(NamedTuple):
    """Everything that follows from the descriptions of a call's arguments."""

    spec: AttentionSpec
    kernel: AttentionKernel
    backend: str
    signature: tuple
    flag: ErrorFlag
    needs_alias_check: bool
    overlap_check: OverlapCheck | None  # None: the call writes none of its arguments
    has_host_scales: bool


class _PaddingKernel:
    """The kernel of a call with no rows or no sequences."""

    plan_size = 0

    def plan(self, tensors: AttentionTensors) -> None:
        pass

    def attend(self, tensors: AttentionTensors) -> None:
        assert tensors.out is not None
        fill_padding(tensors.out, tensors.lse, tensors.sinks)


@arguments.cache_by_description
def prepare_call(descriptions: Descriptions, op: str, *options: Any) -> Call | None:
    specs = arguments.read_descriptions(NAMES[op], descriptions)
    device = checks.get_required_spec(specs, "q").device
    if arguments.needs_conversion(specs, device):
        return None
    paged = op != "varlen_attention"
    spec = build_attention_spec(specs, paged, *options[:_BACKEND])
    signature = plans.get_signature(list(map(specs.get, PAGED_NAMES)), options) if paged else ()

    def prepare(backend: backends.Backend) -> AttentionKernel:
        if spec.sequence_count == 0 or spec.q.shape[0] == 0:
            return _PaddingKernel()
        return backend.prepare_attention(spec)

    backend, kernel = backends.select_backend(options[_BACKEND], device, prepare)
    assert kernel.plan_size <= plans.get_plan_size(spec.sequence_count)
    return Call(
        spec,
        kernel,
        backend,
        signature,
        get_error_flag(device),
        aliasing.needs_alias_check(spec),
        _create_overlap_check(NAMES[op], specs, spec),
        scales.has_host_scales(specs),
    )


def _create_overlap_check(
    names: Sequence[str], specs: arguments.Specs, spec: AttentionSpec
) -> OverlapCheck | None:
    written_names = ["out"] if "out" in specs else []
    if spec.k_new is not None:
        written_names += ["k_cache", "v_cache"]
    if not written_names:
        return None
    row_names = ("k_new", "v_new")
    return aliasing.create_overlap_check(names, specs, written_names, row_names, (spec.k, spec.v))


def _check_host_scales(spec: AttentionSpec, inputs: Sequence[Any]) -> None:
    tensors = AttentionTensors._make((*inputs, None))
    scales.check_host_scales(
        scales.select_scale(tensors.k_scale, spec.k.scale),
        scales.select_scale(tensors.v_scale, spec.v.scale),
        must_be_equal=spec.appends_keys_only,
    )


def find_call(
    op: str, inputs: Sequence[Any], options: tuple, plan: Plan | None, call: Call | None = None
) -> tuple[Call, Sequence[Any]]:
    """Return the prepared call and the checked inputs. A given `call` must match the inputs."""
    if call is None:
        call = arguments.prepare_as_given(prepare_call, inputs, op, options)
    if call is None:
        call, originals, inputs = arguments.convert_and_prepare(
            prepare_call, NAMES[op], inputs, (op, *options)
        )
        if call.spec.k.fp8:
            _check_host_scales(call.spec, originals)
        if call.spec.q.device.type != "cpu":
            tensors = AttentionTensors._make((*originals, None))
            metadata.check_host_attention(op, call.spec, tensors)
    elif call.has_host_scales:
        _check_host_scales(call.spec, inputs)
    if call.needs_alias_check:
        aliasing.check_attention_aliasing(call.spec, inputs[_K], inputs[_V])
    if call.overlap_check is not None:
        call.overlap_check.check_tensors(inputs)
    if plan is not None:
        if plan.signature != call.signature:
            plans.check_signature(plan, call.signature)
        if plan.backend != call.backend:
            plans.check_backend(plan.backend, options[_BACKEND], call.backend)
    return call, inputs


def attend(
    op: str,
    inputs: Sequence[Any],
    options: tuple,
    plan: Plan | None,
    return_lse: bool,
    call: Call | None = None,
) -> Any:
    """Run a call. A plan's buffer is not among `inputs`: the plan's signature covers it."""
    call, inputs = find_call(op, inputs, options, plan, call)
    if call.flag.code.value:
        return call.flag.run_op(op, _launch_attention, call, inputs, plan, return_lse)
    return _launch_attention(call, inputs, plan, return_lse)


def _launch_attention(
    call: Call, inputs: Sequence[Any], plan: Plan | None, return_lse: bool
) -> Any:
    q, out, shape = inputs[0], inputs[_OUT], call.spec.out.shape
    if out is None:
        out = q.new_empty(*shape)
    lse = q.new_empty(*shape[:2], dtype=torch.float32) if return_lse else None
    plan_buffer = None if plan is None else plan.buffer
    # What `_make` does, at half its cost.
    call.kernel.attend(tuple.__new__(AttentionTensors, (*inputs[:_PLAN], plan_buffer, out, lse)))
    return (out, lse) if return_lse else out
