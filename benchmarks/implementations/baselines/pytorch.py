"""Unpaged baselines: PyTorch on the same data in contiguous memory."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness.implementation import Implementation, skip_unless
from benchmarks.workloads.cache_ops import MoveBatch
from pagedkv.bench import Batch
from pagedkv.bench.timers import Runner


def prepare_cudnn(batch: Batch) -> Runner:
    """Prepare cuDNN's attention on a contiguous copy of `batch`, a prefill of equal lengths."""
    workload = batch.workload
    length = workload.kv_lens[0]
    skip_unless({*workload.q_lens, *workload.kv_lens} == {length})
    skip_unless(not (workload.window or workload.softcap or workload.kv_format or workload.appends))
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def gather_blocks(cache: Tensor) -> Tensor:
        return cache[batch.block_table].flatten(1, 2)[:, :length].transpose(1, 2)

    q = batch.q.unflatten(0, (workload.sequence_count, length)).transpose(1, 2)

    def attend(k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return batch.make_runner(
        attend, [(gather_blocks(k), gather_blocks(v)) for k, v in batch.layers]
    )


def prepare_contiguous_copy(batch: MoveBatch) -> Runner:
    """Prepare one contiguous copy of as many bytes as `batch` moves: half of its tensors."""
    half = len(batch.source) // 2
    source_index, target_index = slice(half), slice(half, None)
    source, target = batch.source[source_index], batch.target[target_index]
    return batch.make_runner(
        lambda: target.copy_(source, non_blocking=True), (source_index, target_index)
    )


IMPLEMENTATIONS = [
    Implementation("cudnn-dense", "unpaged", "torch.nn.attention", prepare_cudnn),
    Implementation("contiguous", "unpaged", "torch", move=prepare_contiguous_copy),
]
