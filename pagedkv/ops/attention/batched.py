"""Attention on states that have a batch axis, as FlashAttention and transformers hold them.

The ops take rows. A torch view of each tensor would add over half to a call's host time, and a GPU
kernel needs only addresses. So the axes are folded once, on the tensors' descriptions.
"""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from pagedkv.core import arguments
from pagedkv.core.arguments import Descriptions
from pagedkv.ops.attention.argument_table import NAMES, TENSOR_INDEX
from pagedkv.ops.attention.eager import Call, attend, prepare_call
from pagedkv.ops.attention.plans import get_signature
from pagedkv.ops.attention.request import Request, build_plan, run_request
from pagedkv.ops.registration import is_traced

_BATCHED = ("q", "k", "v", "k_new", "v_new", "out")
_CACHES = ("k_cache", "v_cache")
_Q, _OUT = TENSOR_INDEX["q"], TENSOR_INDEX["out"]


def run_batched_attention(
    request: Request,
    heads_first: tuple[str, ...] = (),
    plans: dict | None = None,
    return_lse: bool = False,
) -> Any:
    """Run a request that has `[batch, tokens, heads, head_dim]` in place of rows, the output too.

    The tensors named in `heads_first` have their middle axes swapped. The LSE stays in rows.
    `plans` starts empty for each step and block table; its first layers plan for the others.
    """
    op, inputs, options = request
    q, out, folded = inputs[_Q], inputs[_OUT], None
    if not is_traced(q):
        folded = arguments.prepare_as_given(_prepare_folded, inputs, op, (heads_first, *options))

    plan = None
    if plans is not None:
        if folded:
            signature = folded[0].signature
        else:
            signature = get_signature(_create_views(op, inputs, heads_first), options)
        plan = plans.get(signature)
        if plan is None:
            plan = build_plan((op, _create_views(op, inputs, heads_first), options))
            plans[signature] = plan
    if folded:
        call, out_shape = folded
        if out is None:
            inputs = inputs.copy()
            inputs[_OUT] = q.new_empty(*out_shape)
        return attend(op, inputs, options, plan, return_lse, call)

    result = run_request((op, _create_views(op, inputs, heads_first), options), plan, return_lse)
    if out is None:
        rows = result[0] if return_lse else result
        out = rows.view(*_get_batch_and_token_counts(q.shape, "q" in heads_first), *rows.shape[1:])
    return (out, result[1]) if return_lse else out


def as_rows(states: Tensor, heads_first: bool = False) -> Tensor:
    """Return `[batch * tokens, heads, head_dim]`: a view if possible, else a copy."""
    if heads_first:
        states = states.transpose(1, 2)
    return make_channels_contiguous(states.flatten(0, 1))


def make_channels_contiguous(states: Tensor) -> Tensor:
    return states if states.stride(-1) == 1 else states.contiguous()


def _get_batch_and_token_counts(shape: Sequence[int], heads_first: bool) -> tuple[int, int]:
    return shape[0], shape[2 if heads_first else 1]


def _create_views(op: str, inputs: list, heads_first: tuple[str, ...]) -> list:
    return [
        _create_view(name, value, name in heads_first) for name, value in zip(NAMES[op], inputs)
    ]


def _create_view(name: str, value: Any, heads_first: bool) -> Any:
    if value is None:
        return None
    if name == "out":  # a copy would never reach the caller
        return value.view(value.shape[0] * value.shape[1], *value.shape[2:])
    if name in _BATCHED:
        return as_rows(value, heads_first)
    return make_channels_contiguous(value.transpose(1, 2)) if heads_first else value


@arguments.cache_by_description
def _prepare_folded(
    descriptions: Descriptions, op: str, heads_first: tuple[str, ...], *options: Any
) -> tuple[Call, tuple[int, ...]] | None:
    """Return the call on the folded axes and its output's shape, or None if it needs views."""
    folded = list(descriptions)
    for index, (name, description) in enumerate(zip(NAMES[op], descriptions)):
        if description is not None and (name in _BATCHED or name in heads_first):
            folded[index] = _fold_description(description, name in heads_first, name not in _CACHES)
            if folded[index] is None:
                return None
    call = prepare_call(tuple(folded), op, *options)
    if call is None or call.backend == "reference":
        return None
    q = descriptions[_Q]
    assert q is not None
    batch_axes = _get_batch_and_token_counts(q[0], "q" in heads_first)
    return call, (*batch_axes, *call.spec.out.shape[1:])


def _fold_description(description: tuple, heads_first: bool, into_rows: bool) -> tuple | None:
    shape, strides, *rest = description
    if len(shape) != 4 or strides[3] != 1 or 0 in shape:
        return None
    if heads_first:
        shape, strides = ((axes[0], axes[2], axes[1], axes[3]) for axes in (shape, strides))
    if not into_rows:
        return (shape, strides, *rest)
    batch, tokens = shape[:2]
    if batch > 1 and tokens > 1 and strides[0] != tokens * strides[1]:
        return None
    row_stride = strides[0 if tokens == 1 else 1]
    return ((batch * tokens, *shape[2:]), (row_stride, *strides[2:]), *rest)
