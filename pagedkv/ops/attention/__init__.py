"""The attention ops and their plans, and what an integration may use beyond the public ops."""

from pagedkv.ops.attention.argument_table import NAMES, OPTION_INDEX, PAGED_NAMES, TENSOR_INDEX
from pagedkv.ops.attention.batched import as_rows, make_channels_contiguous, run_batched_attention
from pagedkv.ops.attention.eager import find_call
from pagedkv.ops.attention.request import Request, build_plan, build_request, run_request
from pagedkv.ops.attention.validation import Window

__all__ = [
    "NAMES",
    "OPTION_INDEX",
    "PAGED_NAMES",
    "TENSOR_INDEX",
    "Request",
    "Window",
    "as_rows",
    "build_plan",
    "build_request",
    "find_call",
    "make_channels_contiguous",
    "run_batched_attention",
    "run_request",
]
