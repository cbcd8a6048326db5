"""A schedule that the layers of one step share, and the calls that it is valid for."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import Tensor

from pagedkv.ops.attention.argument_table import OPTIONS, PAGED_NAMES, TENSOR_INDEX, TENSORS

_Q, _K, _V, _TABLE, _LENGTHS = (
    TENSOR_INDEX[field] for field in ("q", "k", "v", "block_table", "seq_lens")
)
_TENSOR_INDICES = [index for index, tensor in enumerate(TENSORS) if tensor.is_in_plan_signature]
_OPTION_INDICES = [index for index, option in enumerate(OPTIONS) if option.plan_label]

# The names of the entries of `get_signature`.
_SIGNATURE_LABELS = (
    *("device", "q.dtype", "tokens", "q_heads", "head_dim", "k_cache.dtype", "k_cache's rank"),
    *("v_cache.shape[1]", "v_cache.shape[2]", "v_cache.shape[3]"),
    *("sequences", "block_table's width"),
    *(f"{PAGED_NAMES[index]} given" for index in _TENSOR_INDICES),
    *(OPTIONS[index].plan_label for index in _OPTION_INDICES),
)


class Plan(NamedTuple):
    """What `pagedkv.plan` returns. Its fields are private."""

    buffer: Tensor
    signature: tuple
    backend: str | None  # None: selected when a compiled graph runs


def get_plan_size(sequence_count: Any) -> Any:
    """Return the int32 elements that hold any backend's plan. The count may be symbolic."""
    return 16384 + 64 * sequence_count


def get_signature(inputs: Sequence[Any], options: Sequence[Any]) -> tuple:
    """Return what a plan depends on. `inputs` are tensors or their specs."""
    q, k_cache, v_cache = inputs[_Q], inputs[_K], inputs[_V]
    return (
        *(q.device, q.dtype, *q.shape),
        *(k_cache.dtype, len(k_cache.shape), *v_cache.shape[1:]),
        *(inputs[_LENGTHS].shape[0], inputs[_TABLE].shape[-1]),
        *[inputs[index] is not None for index in _TENSOR_INDICES],
        *[options[index] for index in _OPTION_INDICES],
    )


def check_type(name: str, plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"{name} must come from pagedkv.plan, got {type(plan).__name__}")


def check_signature(plan: Plan, call_signature: tuple) -> None:
    for label, planned, actual in zip(_SIGNATURE_LABELS, plan.signature, call_signature):
        if planned != actual:
            raise ValueError(f"plan was made for {label} = {planned}, got a call with {actual}")


def check_backend(planned: str | None, requested: str | None, selected: str) -> None:
    if planned != selected and planned != requested:
        origin = "backend=None" if planned is None else f"the {planned} backend"
        raise ValueError(f"plan was made for {origin}, got a call for the {selected} backend")
