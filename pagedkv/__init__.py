"""Paged attention and KV-cache kernels for LLM inference engines."""

from pagedkv.core.errors import MetadataError, check_errors
from pagedkv.ops.attention.api import paged_attention, plan, varlen_attention
from pagedkv.ops.attention.plans import Plan
from pagedkv.ops.block_copy import copy_blocks, swap_blocks
from pagedkv.ops.kv_cache import allocate_cache, gather_kv, write_kv
from pagedkv.ops.merge import merge_states
from pagedkv.ops.warmup import warmup
from pagedkv.paged_cache import OutOfBlocks, PagedCache, Step

__version__ = "0.3.1"

__all__ = [
    "MetadataError",
    "OutOfBlocks",
    "PagedCache",
    "Plan",
    "Step",
    "allocate_cache",
    "check_errors",
    "copy_blocks",
    "gather_kv",
    "merge_states",
    "paged_attention",
    "plan",
    "swap_blocks",
    "varlen_attention",
    "warmup",
    "write_kv",
]
