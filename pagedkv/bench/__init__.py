"""Attention workloads for benchmarks: their shape and cost, random inputs, and checked calls."""

from pagedkv.bench.inputs import TOLERANCE, Batch, pack_cache
from pagedkv.bench.runners import make_attention_runner, make_plan_runner
from pagedkv.bench.workload import Heads, Prefix, Workload, get_format_options

__all__ = [
    "TOLERANCE",
    "Batch",
    "Heads",
    "Prefix",
    "Workload",
    "make_attention_runner",
    "get_format_options",
    "make_plan_runner",
    "pack_cache",
]
