"""FlashInfer 0.7.8's kernels. It compiles each variant on first use, which can take minutes."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.implementation import FP8_ARITHMETIC_TOLERANCE, Implementation, skip_unless
from pagedkv.bench import TOLERANCE, Batch
from pagedkv.bench.timers import Runner

WORKSPACE_BYTES = 512 << 20
MAX_DECODE_QUERIES = 8


def allocate_workspace(batch: Batch) -> Tensor:
    """Return a zeroed workspace on the device of `batch`."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=batch.device)


def make_host_tensor(values: list[int]) -> Tensor:
    """Return `values` as an int32 CPU tensor."""
    return torch.tensor(values, dtype=torch.int32)


def make_csr_table(batch: Batch, first_block: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block table of `batch` from column `first_block` on, in CSR form.

    The result is the row offsets, the block ids, and the token count of each row's last block.
    """
    block_size = batch.workload.block_size
    lengths = batch.workload.kv_lens
    columns = torch.arange(first_block, batch.block_table.shape[1], device=batch.device)
    blocks = batch.block_table[:, first_block:][columns * block_size < batch.seq_lens[:, None]]
    offsets = make_host_tensor([0, *accumulate(-(-n // block_size) - first_block for n in lengths)])
    return offsets, blocks, make_host_tensor([(n - 1) % block_size + 1 for n in lengths])


def get_dtype_options(batch: Batch) -> dict[str, Any]:
    """Return the dtype arguments of `plan` for `batch`."""
    return {"q_data_type": batch.q.dtype, "kv_data_type": batch.layers[0][0].dtype}


def prepare_paged_wrapper(batch: Batch, backend: str) -> Runner:
    """Prepare the paged decode or prefill wrapper on `batch`. `backend` is "fa2" or "fa3"."""
    workload = batch.workload
    skip_unless(not workload.latent_dim and workload.heads.dim in (64, 128, 256))
    skip_unless(
        backend == "fa2"
        or (max(workload.q_lens) > MAX_DECODE_QUERIES and workload.heads.dim == 128)
    )
    import flashinfer

    shape = (*make_csr_table(batch), *workload.heads, workload.block_size)
    options = get_dtype_options(batch)
    options["window_left"] = workload.window - 1 if workload.window else -1
    options["logits_soft_cap"] = workload.softcap or 0.0
    if workload.is_decode:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            allocate_workspace(batch), backend=backend, use_tensor_cores=True
        )
        wrapper.plan(*shape, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            allocate_workspace(batch), backend=backend
        )
        wrapper.plan(make_host_tensor(batch.q_starts), *shape, causal=True, **options)
    return batch.make_runner(lambda *cache: wrapper.run(batch.q, cache, out=batch.out))


def prepare_persistent(batch: Batch) -> Runner:
    """Prepare the persistent kernel, `BatchAttention`, on `batch`."""
    workload = batch.workload
    skip_unless(
        workload.heads.dim == 128
        and not (workload.kv_format or workload.window or workload.softcap)
    )
    import flashinfer

    offsets, blocks, _ = make_csr_table(batch)
    wrapper = flashinfer.BatchAttention(kv_layout="NHD")
    metadata = (batch.cu_seqlens_q, offsets, blocks, batch.seq_lens)
    shape = (*workload.heads, workload.v_head_dim, workload.block_size)
    wrapper.plan(*metadata, *shape, causal=True, **get_dtype_options(batch))
    return batch.make_runner(lambda *cache: wrapper.run(batch.q, cache, out=batch.out)[0])


def prepare_cascade(batch: Batch) -> Runner:
    """Prepare cascade attention on `batch`. Only this baseline is given the shared prefixes."""
    workload = batch.workload
    skip_unless(workload.prefixes and workload.is_decode)
    import flashinfer

    levels = []
    start = 0
    for group_count, token_count in workload.prefixes:
        group_size = workload.sequence_count // group_count
        block_count = token_count // workload.block_size
        table = batch.block_table[::group_size, start : start + block_count].flatten().contiguous()
        group_offsets = make_host_tensor(list(range(group_count + 1)))
        levels.append(
            (
                group_offsets * group_size,
                group_offsets * block_count,
                table,
                make_host_tensor([workload.block_size] * group_count),
            )
        )
        start += block_count
    levels.append((make_host_tensor(batch.q_starts), *make_csr_table(batch, first_block=start)))
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
        len(levels), allocate_workspace(batch), "NHD"
    )
    wrapper.plan(
        *map(list, zip(*levels)),
        *workload.heads,
        workload.block_size,
        q_data_type=batch.q.dtype,
    )
    return batch.make_runner(lambda *cache: wrapper.run(batch.q, cache))


def prepare_xqa(batch: Batch) -> Runner:
    """Prepare TensorRT-LLM's decode kernel on `batch`."""
    workload = batch.workload
    query_count = workload.q_lens[0]
    skip_unless(set(workload.q_lens) == {query_count} and query_count <= MAX_DECODE_QUERIES)
    skip_unless(workload.block_size in (16, 32, 64, 128) and workload.heads.dim in (64, 128, 256))
    skip_unless(not workload.softcap)
    from flashinfer import decode

    options = {
        "workspace_buffer": allocate_workspace(batch),
        "block_tables": batch.block_table,
        "seq_lens": batch.seq_lens,
        "max_seq_len": max(workload.kv_lens),
        "bmm1_scale": workload.heads.dim**-0.5,
        "window_left": workload.window - 1 if workload.window else -1,
        "out": batch.out,
        "q_len_per_req": query_count,
    }
    if query_count > 1:
        options["mask"] = decode._make_xqa_mtp_causal_mask(
            workload.sequence_count, query_count, batch.device
        )
    return batch.make_runner(
        lambda *cache: decode.xqa_batch_decode_with_kv_cache(batch.q, cache, **options),
        tolerance=FP8_ARITHMETIC_TOLERANCE if workload.kv_format else TOLERANCE,
    )


IMPLEMENTATIONS = [
    Implementation(
        "flashinfer-fa2", "paged", "flashinfer", partial(prepare_paged_wrapper, backend="fa2")
    ),
    Implementation(
        "flashinfer-fa3", "paged", "flashinfer", partial(prepare_paged_wrapper, backend="fa3")
    ),
    Implementation("flashinfer-persistent", "paged", "flashinfer", prepare_persistent),
    Implementation("flashinfer-cascade", "paged", "flashinfer", prepare_cascade),
    Implementation("flashinfer-xqa", "paged", "flashinfer", prepare_xqa),
]
