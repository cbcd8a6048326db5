"""Run an attention request, with the steps around it that FlashAttention's interface requires.

The steps are a separate write of new tokens, padding of the head size, a copy to `out`, and the
conversion of the LSE. A call that needs none of them goes to the op directly.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

import pagedkv
from pagedkv.core import arguments, checks, metadata
from pagedkv.core.overlap import OverlapCheck
from pagedkv.core.specs import AttentionTensors
from pagedkv.integrations.common.reports import run_as_one_op
from pagedkv.integrations.flash_attn.shapes import has_row_view
from pagedkv.ops.attention import (
    NAMES,
    OPTION_INDEX,
    PAGED_NAMES,
    Request,
    as_rows,
    find_call,
    run_batched_attention,
    run_request,
)
from pagedkv.ops.registration import is_traced

HEAD_DIM_MULTIPLE = 8

_Q, _K, _V, _K_NEW, _V_NEW, _OUT = (
    PAGED_NAMES.index(name) for name in ("q", "k_cache", "v_cache", "k_new", "v_new", "out")
)
_SCALE = OPTION_INDEX["scale"]
_BACKEND = OPTION_INDEX["backend"]


def run_with_steps(
    function_name: str, request: Request, return_lse: bool, slots: Tensor | None = None
) -> Any:
    """Return the output, or `(output, lse)` with FlashAttention's LSE.

    With `slots`, the request's new tokens are written there before attention.
    """
    q = request[1][_Q]
    return run_as_one_op(function_name, q, _run_steps, request, return_lse, slots)


def _run_steps(request: Request, return_lse: bool, slots: Tensor | None) -> Any:
    op, original_inputs, options = request
    q, v, out = original_inputs[_Q], original_inputs[_V], original_inputs[_OUT]
    is_padded = q.shape[-1] % HEAD_DIM_MULTIPLE != 0
    inputs = list(original_inputs)

    # The op writes temporaries in place of these arguments.
    copied_indices = []
    if is_padded and inputs[_K_NEW] is not None:
        copied_indices += [_K, _V]
    if out is not None and (is_padded or not has_row_view(out)):
        copied_indices.append(_OUT)
        inputs[_OUT] = None
    if copied_indices and not is_traced(q):
        _check_copy_targets(NAMES[op], original_inputs, copied_indices)

    if is_padded:
        _pad_inputs(inputs)
        if options[_SCALE] is None:  # the default scale is that of the unpadded head size
            options = (*options[:_SCALE], q.shape[-1] ** -0.5, *options[_SCALE + 1 :])
    if slots is not None:
        _write_new_tokens(op, inputs, options, slots)
    run_attention = run_batched_attention if q.ndim == 4 else run_request
    result = run_attention((op, inputs, options), return_lse=return_lse)
    output = result[0] if return_lse else result

    inputs[_OUT] = output
    for index in copied_indices:
        target = original_inputs[index]
        target.copy_(inputs[index][..., : target.shape[-1]])
    if out is not None:
        output = out
    elif is_padded:
        output = output[..., : v.shape[-1]].contiguous()
    if return_lse:
        return output, _convert_lse(result[1], q.shape[:-1])
    return output


def _check_copy_targets(names: Sequence[str], inputs: list, target_indices: list[int]) -> None:
    """Apply the ops' checks of a written tensor to those that only a copy writes."""
    tensors = [value if isinstance(value, Tensor) else None for value in inputs]
    specs = arguments.read_descriptions(names, arguments.describe_tensors(tensors))
    if _OUT in target_indices:
        checks.check_dtype("out", specs["out"].dtype, [specs["q"].dtype])
        checks.get_common_device({name: specs[name] for name in ("q", "out")})
    for index in target_indices:
        checks.check_writable(names[index], specs[names[index]])
    OverlapCheck(names, [specs.get(name) for name in names], target_indices).check_tensors(tensors)


def _pad_inputs(inputs: list) -> None:
    """Zero channels change no score. Equal padding keeps unequal head sizes unequal for the op."""
    for indices in ((_Q, _K, _K_NEW), (_V, _V_NEW)):
        padding = -inputs[indices[0]].shape[-1] % HEAD_DIM_MULTIPLE
        for index in indices:
            if inputs[index] is not None:
                inputs[index] = torch.nn.functional.pad(inputs[index], (0, padding)).contiguous()


def _write_new_tokens(op: str, inputs: list, options: tuple, slots: Tensor) -> None:
    """Write `k_new` and `v_new`, and remove them from `inputs`."""
    k, v = as_rows(inputs[_K_NEW]), as_rows(inputs[_V_NEW])
    inputs[_K_NEW] = inputs[_V_NEW] = None
    if not is_traced(k):
        _check_attention(op, inputs, options)
    pagedkv.write_kv(k, v, inputs[_K], inputs[_V], slots, backend=options[_BACKEND])


def _check_attention(op: str, inputs: list, options: tuple) -> None:
    """Raise what attention would raise on the host, while the cache is still unchanged."""
    rows = list(inputs)
    rows[_Q] = as_rows(rows[_Q])
    if rows[_OUT] is not None:
        rows[_OUT] = rows[_OUT].flatten(0, 1)
    call, tensors = find_call(op, rows, options, None)
    if call.backend == "reference":  # which checks the metadata only when it runs
        metadata.check_host_attention(op, call.spec, AttentionTensors._make((*tensors, None)))


def _convert_lse(lse: Tensor, shape: Sequence[int]) -> Tensor:
    """FlashAttention-2 has heads before tokens, and +inf for a row that attends to no key."""
    lse = lse.view(shape).transpose(-1, -2).contiguous()
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
