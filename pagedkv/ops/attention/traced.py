"""Attention and plans under torch.compile: what is traced, and the torch ops that it calls."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch

from pagedkv.core import arguments, checks, metadata
from pagedkv.core.specs import AttentionTensors
from pagedkv.formats import layouts
from pagedkv.ops import registration
from pagedkv.ops.attention import plans
from pagedkv.ops.attention.argument_table import (
    NAMES,
    OPTION_INDEX,
    PAGED_NAMES,
    TENSOR_INDEX,
    TENSORS,
    build_schema,
)
from pagedkv.ops.attention.eager import find_call
from pagedkv.ops.attention.plans import Plan

_LENGTHS, _K_NEW, _PLAN = (TENSOR_INDEX[field] for field in ("seq_lens", "k_new", "plan"))
_KV_FORMAT = OPTION_INDEX["kv_format"]


def trace_attention(
    op: str, inputs: Sequence[Any], options: tuple, plan: Plan | None, return_lse: bool
) -> Any:
    *tensors, _, caller_out = arguments.as_tensors(NAMES[op], inputs)
    q, k, v = tensors[:3]
    *kernel_options, metadata_form, backend = options
    if metadata_form != "plain":
        without_results = AttentionTensors(*tensors, *[None] * 3)
        tensors = list(metadata.convert_to_plain_form(metadata_form, without_results)[:_PLAN])
    if caller_out is None:
        v_shape: Any = v.shape
        if op != "varlen_attention":
            _, v_shape = layouts.get_row_shapes(k, v, options[_KV_FORMAT])
        out = q.new_empty((*q.shape[:2], *v_shape[-1:]))
    elif registration.OLD_INDUCTOR:
        out = torch.empty_like(caller_out)
    else:
        out = caller_out
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    plan_buffer = plan_backend = None
    if plan is not None:
        plans.check_signature(plan, plans.get_signature(tensors, options))
        plan_buffer, plan_backend = plan.buffer, plan.backend
    op_name = op if tensors[_K_NEW] is None else "append_and_attend"
    registration.call_op(
        op_name, *tensors, plan_buffer, out, lse, *kernel_options, backend, plan_backend
    )
    if caller_out is not None and registration.OLD_INDUCTOR:
        out = caller_out.copy_(out)
    return (out, lse) if return_lse else out


def trace_plan(inputs: Sequence[Any], options: tuple, out: Plan | None) -> Plan:
    tensors = arguments.as_tensors(PAGED_NAMES, inputs)[:_PLAN]
    signature = plans.get_signature(tensors, options)
    *kernel_options, _, backend = options
    if out is None:
        plan_size = plans.get_plan_size(tensors[_LENGTHS].shape[0])
        out = Plan(tensors[0].new_empty(plan_size, dtype=torch.int32), signature, backend)
    else:
        plans.check_signature(out, signature)
    registration.call_op(
        "plan", *tensors, out.buffer, None, None, *kernel_options, backend, out.backend
    )
    return out


def _run_registered(op: str, written_names: Sequence[str], *values: Any) -> None:
    """The kernel of the torch ops, whose callers may have built any argument themselves."""
    originals = AttentionTensors(*values[: len(TENSORS)])
    *kernel_options, backend, plan_backend = values[len(TENSORS) :]
    if originals.k_new is not None and "k_cache" not in written_names:
        raise ValueError("k_new must be None for an op that declares no write to the caches")
    call, tensors = find_call(op, originals[:-1], (*kernel_options, "plain", backend), None)
    device = call.spec.q.device
    if originals.plan is not None:
        plans.check_backend(plan_backend, backend, call.backend)
        checks.check_contiguous(
            "plan",
            originals.plan,
            (plans.get_plan_size(call.spec.sequence_count),),
            torch.int32,
            device,
        )
    if originals.lse is not None:
        checks.check_contiguous(
            "lse", originals.lse, call.spec.out.shape[:2], torch.float32, device
        )
    launch = call.kernel.plan if op == "plan" else call.kernel.attend
    call.flag.run_op(op, launch, AttentionTensors._make((*tensors, originals.lse)))


def _register(name: str, op: str, written_names: tuple[str, ...]) -> None:
    """All take `AttentionTensors` and the options. They differ in which tensors they write."""
    kernel = functools.partial(_run_registered, op, written_names)
    registration.register_op(name, build_schema(op, written_names), kernel)


_register("paged_attention", "paged_attention", ("out", "lse"))
_register("append_and_attend", "paged_attention", ("out", "lse", "k_cache", "v_cache"))
_register("varlen_attention", "varlen_attention", ("out", "lse"))
_register("plan", "plan", ("plan",))
