"""Seeded random workloads, which no kernel was tuned on."""

from __future__ import annotations

import random
from dataclasses import replace

import torch

from benchmarks.workloads import suites
from benchmarks.workloads.suites import K, make_workload
from pagedkv.bench import Heads, Workload

MAX_SEQUENCES = 1024
MAX_KEYS = 500_000
# Lengths that exceed one of these limits are resampled, so that a call takes at most milliseconds.
MAX_BYTES = 2 << 30
MAX_FLOPS = 1e12
MAX_TABLE_TOKENS = 1 << 26  # batch size x maximum length, which sizes some baselines' workspaces

MODELS = [
    *(suites.LLAMA, suites.LLAMA_TP8, suites.MINICPM, suites.STARCODER2),
    *(suites.YI, suites.QWEN2, suites.GEMMA2),
    *(Heads(28, 4, 128), Heads(64, 8, 64), Heads(32, 32, 128), Heads(32, 32, 96)),
]
KINDS = {"decode": 5, "verify": 1, "prefill": 2, "mixed": 2}
BLOCK_SIZES = {16: 9, 32: 2, 64: 3, 128: 1, 256: 2, 8: 1, 1: 1, 48: 1}
LAYOUTS = {"dense": 5, "interleaved": 2, "head-major": 2}


class WorkloadSampler(random.Random):
    """A random number generator that samples the fields of a workload."""

    def sample_weighted(self, weights: dict) -> object:
        """Return a key of `weights`, with a probability proportional to its value."""
        return self.choices(list(weights), list(weights.values()))[0]

    def sample_log_uniform(self, low: int, high: int) -> int:
        """Return a log-uniform integer from `low` to `high`. Each bound has probability 1/20."""
        return round(low * (high / low) ** min(max(self.uniform(-1 / 18, 19 / 18), 0), 1))

    def sample_heads(self) -> Heads:
        """Return the heads of a real model or, with probability 0.3, a random combination."""
        if self.random() < 0.7:
            return self.choice(MODELS)
        kv, group = self.choice([1, 2, 4, 8]), self.choice([1, 2, 3, 4, 5, 6, 8, 12, 16])
        return Heads(kv * group, kv, self.choice([64, 80, 96, 112, 128, 128, 192, 256]))

    def sample_decodes(self, query_count: int, sequence_count: int) -> list[tuple[int, int, int]]:
        """Return `sequence_count` groups for `make_workload`, with `query_count` queries each.

        The lengths are equal, ragged, of every magnitude, or one long among short ones.
        """
        max_length = self.sample_log_uniform(64, MAX_KEYS)
        low, high = self.choice(
            [
                (max_length, max_length),
                (max_length // 8, max_length),
                (1, max_length),
                (1, min(max_length, 2 * K)),
            ]
        )
        lengths = [
            max_length,
            *(self.sample_log_uniform(low, high) for _ in range(sequence_count - 1)),
        ]
        return [(1, query_count, length + query_count - 1) for length in lengths]

    def sample_prefills(self) -> list[tuple[int, int, int]]:
        """Return 1 to 8 prefill groups for `make_workload`, some with a cached prefix."""
        prompts = [self.sample_log_uniform(65, 8 * K) for _ in range(self.sample_log_uniform(1, 8))]
        return [
            (1, new, new + self.choice([0, self.sample_log_uniform(64, 128 * K)]))
            for new in prompts
        ]

    def sample_template(self, kind: str) -> Workload:
        """Return a workload of `kind` with every field set except its name and lengths."""
        workload = make_workload(
            "", (1, 1, 1), heads=self.sample_heads(), block_size=self.sample_weighted(BLOCK_SIZES)
        )
        workload = replace(
            workload, dtype=self.sample_weighted({torch.bfloat16: 2, torch.float16: 1})
        )
        variant = self.random()
        if kind == "decode" and variant < 0.2:  # the packed baselines only decode these block sizes
            return replace(workload, layout="packed", block_size=self.choice([8, 16, 16, 32]))
        if kind in ("decode", "verify") and variant > 0.92:
            heads = Heads(self.choice([16, 32, 64, 128]), 1, 576)
            return replace(workload, heads=heads, latent_dim=512)
        if kind in ("decode", "verify") and variant > 0.8:  # the fp8 baselines return bfloat16
            workload = replace(workload, kv_format="e4m3", dtype=torch.bfloat16)
        window = self.sample_weighted({None: 10, K: 1, 4 * K: 1})
        return replace(workload, layout=self.sample_weighted(LAYOUTS), window=window)


def make_random_workload(seed: int, index: int) -> Workload:
    """Return the workload at `index` of the series that `seed` defines."""
    sampler = WorkloadSampler(f"{seed} {index}")
    kind = sampler.sample_weighted(KINDS)
    template = sampler.sample_template(kind)
    sequence_count = sampler.sample_log_uniform(1, MAX_SEQUENCES)
    query_count = sampler.sample_log_uniform(2, 16) if kind == "verify" else 1
    while True:
        groups = [] if kind == "prefill" else sampler.sample_decodes(query_count, sequence_count)
        groups += sampler.sample_prefills() if kind in ("prefill", "mixed") else []
        sampler.shuffle(groups)
        _, q_lens, kv_lens = zip(*groups[:MAX_SEQUENCES])
        workload = replace(template, name=f"random-{index}", q_lens=q_lens, kv_lens=kv_lens)
        if (
            replace(workload, window=None).count_bytes_moved(workload.dtype) <= MAX_BYTES
            and workload.count_flops() <= MAX_FLOPS
            and workload.sequence_count * max(kv_lens) <= MAX_TABLE_TOKENS
        ):
            return workload


def make_random_workloads(count: int, seed: int) -> list[Workload]:
    """Return the first `count` workloads of the series that `seed` defines."""
    return [make_random_workload(seed, index) for index in range(count)]
