"""FlashAttention-2's functions, for inference, with any block size. See docs/flash-attention.md.

Arguments, their order and their meaning are FlashAttention's. `out=` is that of vLLM's fork.
`max_seqlen_q`, `max_seqlen_k`, `num_splits` and `deterministic` only tune FlashAttention's
kernels, and are ignored.
"""

from pagedkv.integrations.flash_attn.attention import flash_attn_func, flash_attn_varlen_func
from pagedkv.integrations.flash_attn.kvcache import flash_attn_with_kvcache
from pagedkv.integrations.flash_attn.packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
