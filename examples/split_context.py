"""One long context, split over the ranks of `torch.distributed`.

Each rank caches one shard of the keys and attends only to that shard. The ranks exchange their
outputs and log-sum-exps, which `merge_states` combines into attention over the whole context.

    torchrun --standalone --nproc-per-node 2 examples/split_context.py --device cpu
"""

from __future__ import annotations

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import pagedkv

Q_HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 8, 2, 128, 16
TOLERANCE = 0.005


def attend_to_shard(q: Tensor, k: Tensor, v: Tensor, first_query: int) -> tuple[Tensor, Tensor]:
    """Return the output and LSE of `q` over the shard `k`, `v`.

    `first_query` is the position of `q[0]` relative to `k[0]`, and may be outside the shard.
    """
    block_count = len(k) // BLOCK_SIZE + 1
    cache = pagedkv.PagedCache(
        1, block_count, BLOCK_SIZE, KV_HEADS, HEAD_DIM, dtype=k.dtype, device=k.device
    )
    cache.allocate("context")
    step = cache.append({"context": len(k)})
    k_cache, v_cache = cache.layers[0]
    pagedkv.write_kv(k, v, k_cache, v_cache, step.slots)
    pages = (k_cache, v_cache, step.block_table, step.seq_lens)
    return pagedkv.paged_attention(q, *pages, [0, len(q)], q_offsets=[first_query], return_lse=True)


def gather_from_all_ranks(tensor: Tensor) -> list[Tensor]:
    tensors = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(tensors, tensor)
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, default=32768, help="keys, the queries included")
    parser.add_argument("--queries", type=int, default=4)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --standalone --nproc-per-node N")
    if not 0 < args.queries <= args.context:
        parser.error(f"--queries must be from 1 to --context, got {args.queries}")
    if args.device == "cuda":
        gpu_index = int(os.environ["LOCAL_RANK"])
        gpu_count = torch.cuda.device_count()
        if gpu_index >= gpu_count:
            parser.error(f"each rank needs a GPU, got {gpu_count} GPUs; try --device cpu")
        torch.cuda.set_device(gpu_index)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    rank, rank_count = dist.get_rank(), dist.get_world_size()

    # Instead of running a model, every rank generates the same random tensors.
    torch.manual_seed(0)
    q = torch.randn(args.queries, Q_HEADS, HEAD_DIM).half().to(args.device)
    k, v = torch.randn(2, args.context, KV_HEADS, HEAD_DIM).half()

    start, end = (args.context * index // rank_count for index in (rank, rank + 1))
    shard = (k[start:end].to(args.device), v[start:end].to(args.device))
    out, lse = attend_to_shard(q, *shard, first_query=args.context - args.queries - start)
    merged, _ = pagedkv.merge_states(gather_from_all_ranks(out), gather_from_all_ranks(lse))
    dist.destroy_process_group()

    if rank == 0:
        offsets = ([0, args.queries], [0, args.context])
        expected = pagedkv.varlen_attention(q.cpu().float(), k.float(), v.float(), *offsets)
        error = float((merged.cpu() - expected).norm() / expected.norm())
        print(
            f"{args.context} keys on {rank_count} ranks: "
            f"relative error {error:.1e} against unsplit attention"
        )
        raise SystemExit(0 if error < TOLERANCE else 1)


if __name__ == "__main__":
    main()
