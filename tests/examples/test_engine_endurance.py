"""The example engine, for many steps of forks, preemption and swaps."""

import gc
import random
import sys
from collections import Counter

import pytest
import torch

import pagedkv
from examples import generate
from tests.support.language_models import (
    VOCABULARY_SIZE,
    assert_greedy,
    create_random_model,
    needs_gpu,
)

psutil = pytest.importorskip("psutil")

BLOCKS, HOST_BLOCKS = 9, 4
# Allowances for the measurement itself and the C allocator, independent of the step count.
MAX_GROWTH = {"Python allocations": 50, "resident bytes": 16 << 20}


def add_samples(engine, rng):
    """Each sample has a different last token, so that a write to a shared block is detected."""
    prompt = rng.choices(range(1, VOCABULARY_SIZE), k=rng.randint(1, 50))
    group = engine.create_requests(prompt, rng.randint(1, 20), (), rng.randint(1, 3))
    for sample in group[1:]:
        sample.tokens[-1] = rng.randrange(1, VOCABULARY_SIZE)
    engine.add_request(group[0])
    return group


def assert_no_block_leak(engine):
    cache = engine.cache
    held = {False: set(), True: set()}
    for request in engine.unfinished:
        held[cache.is_swapped(request)].update(cache.blocks(request))
    assert len(held[False]) + cache.free_blocks == BLOCKS
    assert len(held[True]) + cache.free_host_blocks == HOST_BLOCKS


def run_workload(engine, min_steps):
    """Run a seeded workload for at least `min_steps`. Return the last requests and event counts."""
    rng = random.Random(0)
    latest = []
    events = Counter()
    cache = engine.cache
    while events["steps"] < min_steps or engine.unfinished:
        while events["steps"] < min_steps and len(engine.unfinished) < 6:
            group = add_samples(engine, rng)
            latest = [*latest[-8:], *group]
            events["forks"] += len(group) - 1
        before = {r: (cache.is_swapped(r), cache.length(r)) for r in engine.unfinished}
        engine.run_step()
        assert_no_block_leak(engine)
        events["steps"] += 1
        for request in filter(before.__contains__, engine.unfinished):
            was_swapped, length = before[request]
            events["swaps out"] += cache.is_swapped(request) > was_swapped
            events["swaps in"] += cache.is_swapped(request) < was_swapped
            events["recomputations"] += cache.length(request) < length
    return latest, events


def measure_memory(device):
    pagedkv.check_errors()
    gc.collect()
    sys._clear_type_cache()  # it keeps a few thousand names alive, and which ones varies
    usage = {
        "Python allocations": sys.getallocatedblocks(),
        "resident bytes": psutil.Process().memory_info().rss,
    }
    if device == "cuda":
        usage["allocated GPU bytes"] = torch.cuda.memory_allocated()
        usage["reserved GPU bytes"] = torch.cuda.memory_reserved()
    return usage


@pytest.mark.parametrize(
    ("device", "steps"), [("cpu", 300), pytest.param("cuda", 10_000, marks=needs_gpu)]
)
def test_memory_does_not_grow_and_no_block_leaks(device, steps):
    model = create_random_model("llama", "eager", device)
    engine = generate.Engine(
        model, blocks=BLOCKS, host_blocks=HOST_BLOCKS, step_tokens=16, step_seqs=4
    )
    # The first half has every shape of the second, so it captures all graphs and fills all caches.
    latest, events = run_workload(engine, steps // 2)
    before = measure_memory(device)
    latest, events = run_workload(engine, steps // 2)
    growth = {name: now - before[name] for name, now in measure_memory(device).items()}
    print(f"in the second half: {dict(events)}; growth: {growth}")

    assert all(increase <= MAX_GROWTH.get(name, 0) for name, increase in growth.items()), growth
    assert len(events) == 5 and all(events.values()), events
    assert (engine.cache.free_blocks, engine.cache.free_host_blocks) == (BLOCKS, HOST_BLOCKS)
    assert bool(engine.graphs) == (device == "cuda")
    for request in latest:
        assert_greedy(model, [request.tokens[: request.prompt_length]], [request.output_tokens])
