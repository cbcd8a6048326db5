"""Write a prompt to a cache, fork it with copy_blocks, and compute attention for both branches."""

from __future__ import annotations

import argparse

import torch
from torch import Tensor

import pagedkv
from pagedkv.backends import default_backend
from pagedkv.bench.timers import EagerTimer, GraphTimer, Runner, measure_median_times
from pagedkv.cli.options import add_device_option, select_device

PROMPT_TOKENS = 1000
BLOCK_SIZE = 16
Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
TOLERANCE = 2e-3  # relative to a row's maximum magnitude: four times fp16's rounding error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options to `parser`."""
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    """Run the demo on `args.device`. Raise RuntimeError if the error exceeds TOLERANCE."""
    device = select_device(args.device)
    backend = default_backend(device)
    generator = torch.Generator().manual_seed(0)

    def make_random(token_count: int, head_count: int) -> Tensor:
        values = torch.randn(token_count, head_count, HEAD_DIM, generator=generator)
        return values.to(device, torch.float16)

    def make_indices(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    # The last block of the prompt is only partly filled.
    full_block_count, tail_length = divmod(PROMPT_TOKENS, BLOCK_SIZE)
    tail_blocks = [full_block_count, full_block_count + 1]
    caches = pagedkv.allocate_cache(
        full_block_count + 2, BLOCK_SIZE, KV_HEADS, HEAD_DIM, dtype=torch.float16, device=device
    )
    prompt = [make_random(PROMPT_TOKENS, KV_HEADS) for _ in caches]
    pagedkv.write_kv(prompt[0], prompt[1], *caches, make_indices(list(range(PROMPT_TOKENS))))

    # The branches share the full blocks, and each appends a token to a private copy of the last.
    pagedkv.copy_blocks(caches, [(tail_blocks[0], tail_blocks[1])])
    appended = [make_random(2, KV_HEADS) for _ in caches]
    slots = make_indices([block * BLOCK_SIZE + tail_length for block in tail_blocks])
    pagedkv.write_kv(appended[0], appended[1], *caches, slots)

    q = make_random(2, Q_HEADS)
    length = PROMPT_TOKENS + 1
    block_table = make_indices([[*range(full_block_count), block] for block in tail_blocks])
    arguments = (q, *caches, block_table, make_indices([length, length]))
    out = pagedkv.paged_attention(*arguments)
    pagedkv.check_errors()

    # The reference reads the original rows, so an incorrect write or copy is detected too.
    k, v = (torch.cat([old, new[:1], old, new[1:]]).float() for old, new in zip(prompt, appended))
    offsets = make_indices([0, 1, 2])
    expected = pagedkv.varlen_attention(
        q.float(), k, v, offsets, offsets * length, backend="reference"
    )
    error = float(((out - expected).abs().amax(-1) / expected.abs().amax(-1)).max())

    on_gpu = device.type == "cuda"
    timer = GraphTimer if on_gpu else EagerTimer
    calls = [arguments] * (20 if on_gpu else 1)
    [time_us] = measure_median_times(
        [timer(Runner(pagedkv.paged_attention, calls), device)], repeats=7
    )

    print(f"Wrote {PROMPT_TOKENS} tokens, forked the sequence, and attended from both branches.")
    print(f"device   {torch.cuda.get_device_name(device) if on_gpu else 'CPU'}")
    print(f"backend  {backend}")
    print(f"error    {error:.1e} of a row's largest value, against the reference in float32")
    print(f"time     {time_us:.1f} us a call{', in a CUDA graph' if on_gpu else ''}")
    if not error <= TOLERANCE:
        raise RuntimeError(f"the error should be at most {TOLERANCE}, got {error:.1e}")
    return 0
