"""Which kernel the CUDA backend selects for a call."""

import functools

import torch

from pagedkv.core.specs import TensorSpec
from pagedkv.ops.attention.validation import build_attention_spec


@functools.lru_cache(maxsize=None)
def describe_cuda_kernel(sequence_count=1, head_dim=128, block_size=16, v_head_dim=None):
    """Describe the kernel for fp16 decode of `sequence_count` sequences.

    `head_dim`, `block_size` and `v_head_dim` give the shape of the cache. "arch" in the result is
    the architecture that the kernel was compiled for, which with PTX may differ from the GPU's.
    """
    from pagedkv.backends.cuda import describe_kernel

    def create_spec(*shape, dtype=torch.float16):
        return TensorSpec(shape, torch.empty(shape).stride(), dtype, torch.device("cuda:0"))

    k_cache_spec = create_spec(1, block_size, 2, head_dim)
    specs = {
        "q": create_spec(sequence_count, 8, head_dim),
        "k_cache": k_cache_spec,
        "v_cache": k_cache_spec._replace(shape=(1, block_size, 2, v_head_dim or head_dim)),
        "block_table": create_spec(sequence_count, 1, dtype=torch.int32),
        "seq_lens": create_spec(sequence_count, dtype=torch.int32),
    }
    return describe_kernel(build_attention_spec(specs, True, None, None, 0, None, None, None, None))
