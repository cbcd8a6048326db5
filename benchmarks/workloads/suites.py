"""The workloads, in named suites."""

from __future__ import annotations

import random
from typing import Any, Union

from benchmarks.workloads.cache_ops import MoveWorkload, WriteWorkload
from pagedkv.bench import Heads, Prefix, Workload

AnyWorkload = Union[Workload, WriteWorkload, MoveWorkload]

K = 1024
LLAMA = Heads(32, 8, 128)  # Llama-3-8B
LLAMA_TP8 = Heads(8, 1, 128)  # an eighth of Llama-3-70B
MINICPM = Heads(36, 36, 64)  # MiniCPM-2B
STARCODER2 = Heads(48, 4, 128)  # StarCoder2-15B
YI = Heads(56, 8, 128)  # Yi-34B
QWEN2 = Heads(12, 2, 128)  # Qwen2-1.5B
GEMMA2 = Heads(8, 4, 256)  # Gemma-2-2B


def make_workload(
    name: str, *groups: tuple[int, int, int], heads: Heads = LLAMA, **options: Any
) -> Workload:
    """Return the workload `name` with `heads`. `options` are further fields of `Workload`.

    Each of `groups` is (sequence count, queries per sequence, keys per sequence).
    """
    q_lens, kv_lens = zip(*(group[1:] for group in groups for _ in range(group[0])))
    return Workload(name, heads, q_lens, kv_lens, **options)


def sample_chats(rng: random.Random, count: int) -> list[tuple[int, int, int]]:
    """Return `count` decode groups with log-normal lengths from `rng`, with a median near 900."""
    return [(1, 1, min(16 + int(rng.lognormvariate(6.8, 1.1)), 32 * K)) for _ in range(count)]


def make_mla_workload(
    name: str, query_heads: int, *groups: tuple[int, int, int], block_size: int = 64
) -> Workload:
    """Return a workload of DeepSeek's latent attention (MLA), with the projections absorbed.

    It has `query_heads` heads on one KV head. `name`, `groups` and `block_size` are as for
    `make_workload`.
    """
    heads = Heads(query_heads, 1, 576)
    return make_workload(name, *groups, heads=heads, block_size=block_size, latent_dim=512)


CHAT_48 = sample_chats(random.Random(0), 48)

SUITES: dict[str, list[AnyWorkload]] = {
    "main": [
        make_workload("decode-1x1k", (1, 1, K)),
        make_workload("decode-1x8k", (1, 1, 8 * K)),
        make_workload("decode-8x2k", (8, 1, 2 * K)),
        make_workload("decode-256x128", (256, 1, 128)),
        make_workload("decode-64x4k", (64, 1, 4 * K)),
        make_workload("decode-64x4k-page1", (64, 1, 4 * K), block_size=1),
        make_workload("decode-chat-48", *CHAT_48),
        make_workload("decode-skewed", (1, 1, 64 * K), (63, 1, 300)),
        make_workload("decode-tp8-16x4k", (16, 1, 4 * K), heads=LLAMA_TP8),
        make_workload("minicpm-2x600", (2, 1, 600), heads=MINICPM),
        make_workload("minicpm-32x2k", (32, 1, 2 * K), heads=MINICPM),
        make_workload("starcoder2-16x12k", (16, 1, 12 * K), heads=STARCODER2, window=4 * K),
        make_workload("yi-1x200k", (1, 1, 200_000), heads=YI),
        make_workload("qwen2-4x4k", (4, 1, 4 * K), heads=QWEN2),
        make_workload("gemma2-16x4k", (16, 1, 4 * K), heads=GEMMA2, softcap=50.0),
        make_workload("fp8-8x2k", (8, 1, 2 * K), kv_format="e4m3"),
        make_workload("fp8-64x4k", (64, 1, 4 * K), kv_format="e4m3"),
        make_workload("verify-4x16k-q8", (4, 8, 16 * K)),
        make_workload("verify-32x2k-q4", (32, 4, 2 * K)),
        make_workload("shared-64x8k", (64, 1, 8 * K + 256), prefixes=(Prefix(1, 8 * K),)),
        make_workload("shared-16x32k", (16, 1, 32 * K + 512), prefixes=(Prefix(1, 32 * K),)),
        make_workload("prefill-1x8k", (1, 8 * K, 8 * K)),
        make_workload("prefill-16x512", (16, 512, 512)),
        make_workload("prefill-512-on-32k", (1, 512, 32 * K)),
        make_workload("prefill-minicpm-4x2k", (4, 2 * K, 2 * K), heads=MINICPM),
        make_workload("mixed-2k+63x4k", (63, 1, 4 * K), (1, 2 * K, 8 * K)),
        make_workload("mixed-512+chat", *CHAT_48, (1, 512, 2 * K)),
        make_workload("mixed-256+1x128k", (1, 1, 128 * K), (1, 256, 256)),
        make_mla_workload("mla-16h-64x4k", 16, (64, 1, 4 * K)),
        make_mla_workload("mla-128h-64x4k", 128, (64, 1, 4 * K)),
    ],
    "features": [
        make_workload("append-1x1k", (1, 1, K), appends=True),
        make_workload("append-32x1k", (32, 1, K), appends=True),
        make_workload("verify-4x8k-q64", (4, 64, 8 * K)),
        make_workload("fp8-prefill-4x2k", (4, 2 * K, 2 * K), kv_format="e4m3"),
        make_workload("decode-256x2k", (256, 1, 2 * K)),
        make_workload("shared-256x2k", (256, 1, 2 * K), prefixes=(Prefix(8, 2 * K - 128),)),
        make_workload("shared-beams-16x4x4k", (64, 1, 4 * K + 64), prefixes=(Prefix(16, 4 * K),)),
        make_workload(
            "shared-tree-64x6k", (64, 1, 6 * K + 128), prefixes=(Prefix(1, 4 * K), Prefix(8, 2 * K))
        ),
        make_mla_workload("mla-32h-64x4k", 32, (64, 1, 4 * K)),
        make_mla_workload("mla-64h-64x4k", 64, (64, 1, 4 * K)),
        make_mla_workload("mla-16h-64x4k-page16", 16, (64, 1, 4 * K), block_size=16),
        make_mla_workload("mla-128h-64x4k-page16", 128, (64, 1, 4 * K), block_size=16),
        make_mla_workload("mla-16h-1x8k", 16, (1, 1, 8 * K)),
        make_mla_workload("mla-128h-1x8k", 128, (1, 1, 8 * K)),
        make_mla_workload("mla-16h-64x4k-q2", 16, (64, 2, 4 * K)),
        make_mla_workload("mla-128h-64x4k-q2", 128, (64, 2, 4 * K)),
    ],
    "cache": [
        WriteWorkload("write-64", token_count=64),
        WriteWorkload("write-8192", token_count=8192),
        MoveWorkload("swap-out-4k", "out", block_bytes=4 * K),
        MoveWorkload("swap-in-4k", "in", block_bytes=4 * K),
        MoveWorkload("swap-out-32k", "out", block_bytes=32 * K),
        MoveWorkload("swap-in-32k", "in", block_bytes=32 * K),
        MoveWorkload("copy-4k", "copy", block_bytes=4 * K),
        MoveWorkload("copy-32k", "copy", block_bytes=32 * K),
    ],
    "cliffs": [
        make_workload("cliff-both", (1, 1, 128 * K), (1, 512, 512)),
        make_workload("cliff-decode-128k", (1, 1, 128 * K)),
        make_workload("cliff-prefill-512", (1, 512, 512)),
        *(
            make_workload(f"queries-{count}-on-64k", (1, count, 64 * K))
            for count in (1, 2, 4, 8, 16)
        ),
        make_workload(
            "replay", *((1, 1, keys) for keys in (8 * K, 0, 17, 513)), heads=Heads(8, 2, 128)
        ),
    ],
    "batches": [
        make_workload(f"batch-{sequence_count}x2k", (sequence_count, 1, 2 * K))
        for sequence_count in range(1, 65)
    ],
    "blocks": [
        make_workload(f"block-{size}-prefill-4k", (1, 4 * K, 4 * K), block_size=size)
        for size in (1, 3, 8, 16, 48, 256)
    ],
}
