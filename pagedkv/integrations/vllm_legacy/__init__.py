"""The attention and cache ops of vLLM 0.2.1 to 0.6. `patch()` replaces vLLM's ops with them.

The functions here have the signatures of vLLM 0.6. `ops_for(version)` has those of any release.
"""

from pagedkv.integrations.vllm_legacy.install import patch
from pagedkv.integrations.vllm_legacy.ops import (
    context_attention_fwd,
    convert_fp8,
    copy_blocks,
    gather_cached_kv,
    paged_attention_v1,
    paged_attention_v2,
    reshape_and_cache,
    reshape_and_cache_flash,
    swap_blocks,
)
from pagedkv.integrations.vllm_legacy.signatures import ops_for

__all__ = [
    "context_attention_fwd",
    "convert_fp8",
    "copy_blocks",
    "gather_cached_kv",
    "ops_for",
    "paged_attention_v1",
    "paged_attention_v2",
    "patch",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]
