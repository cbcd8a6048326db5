"""Other libraries' kernels. A library is imported when its first implementation is prepared."""

from benchmarks.implementations.baselines import flashinfer, pytorch, vllm

IMPLEMENTATIONS = [
    *map(vllm.add_cache_write, (*vllm.IMPLEMENTATIONS, *flashinfer.IMPLEMENTATIONS)),
    *pytorch.IMPLEMENTATIONS,
]
