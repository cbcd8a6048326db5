"""Put an attention call's arguments in the order of `argument_table`, and run the call.

The public ops and the integrations both enter here.
"""

from __future__ import annotations

from typing import Any, List, Sequence, Tuple

import torch
from torch import Tensor

from pagedkv.core.arguments import Floats, Indices, Scale, split_scales
from pagedkv.core.checks import read_scalar
from pagedkv.core.specs import AttentionTensors
from pagedkv.ops.attention import plans
from pagedkv.ops.attention.argument_table import TENSOR_INDEX
from pagedkv.ops.attention.eager import Call, attend, find_call
from pagedkv.ops.attention.plans import Plan
from pagedkv.ops.attention.traced import trace_attention, trace_plan
from pagedkv.ops.attention.validation import Window, get_window_sides
from pagedkv.ops.registration import is_traced

# The op's name, its inputs and its options.
Request = Tuple[str, List[Any], tuple]

_PLAN = TENSOR_INDEX["plan"]
_INDICES_IGNORED_BY_PLANS = [TENSOR_INDEX[field] for field in ("k_new", "v_new", "out")]


def build_request(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Indices | None,
    seq_lens: Indices | None,
    cu_seqlens_q: Indices | None = None,
    table_offsets: Indices | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: Window = None,
    q_offsets: Indices | None = None,
    kv_starts: Indices | None = None,
    tree_mask: Indices | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    kv_format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    metadata_form: str = "plain",
) -> Request:
    """For "varlen_attention", `table_offsets` holds `cu_seqlens_k`. See `AttentionSpec`."""
    k_scales = v_scales = None
    if k_scale is not None or v_scale is not None:
        k_scales, v_scales, k_scale, v_scale = split_scales(k_scale, v_scale)
    # Options are keys of a cache, and a tensor's value could change under its key.
    if scale is not None and type(scale) is not float:
        scale = read_scalar("scale", scale)
    if softcap is not None:
        softcap = read_scalar("softcap", softcap)
    if batch_invariant is not False:
        batch_invariant = read_scalar("batch_invariant", batch_invariant)
    left: int | None = None
    right: int | None = 0
    if causal is not True or window is not None:
        left, right = get_window_sides(causal, window)
    inputs = [q, k, v, block_table, seq_lens, cu_seqlens_q, table_offsets, q_offsets, kv_starts,
              alibi_slopes, sinks, tree_mask, k_scales, v_scales, k_new, v_new,
              None, out]  # fmt: skip
    options = (scale, left, right, softcap, kv_format, k_scale, v_scale, batch_invariant,
               metadata_form, backend)  # fmt: skip
    return op, inputs, options


def run_request(request: Request, plan: Plan | None = None, return_lse: bool = False) -> Any:
    op, inputs, options = request
    if is_traced(inputs[0]):
        return trace_attention(op, inputs, options, plan, return_lse)
    return attend(op, inputs, options, plan, return_lse)


def build_plan(request: Request, out: Plan | None = None) -> Plan:
    _, inputs, options = request
    inputs = list(inputs)
    for index in _INDICES_IGNORED_BY_PLANS:
        inputs[index] = None
    if is_traced(inputs[0]):
        return trace_plan(inputs, options, out)
    call, tensors = find_call("plan", inputs, options, out)
    if out is None:
        buffer = inputs[0].new_empty(
            plans.get_plan_size(call.spec.sequence_count), dtype=torch.int32
        )
        out = Plan(buffer, call.signature, call.backend)
    return call.flag.run_op("plan", _fill_plan, call, tensors, out)


def _fill_plan(call: Call, tensors: Sequence[Any], plan: Plan) -> Plan:
    call.kernel.plan(AttentionTensors._make((*tensors[:_PLAN], plan.buffer, None, None)))
    return plan
