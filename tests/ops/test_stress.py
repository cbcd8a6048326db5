"""Busy GPUs, threads, green contexts, many graphs, freed pinned memory and very long contexts."""

import contextlib
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pagedkv
from tests.support.batch import Batch
from tests.support.cases import MLA_FIELDS, Case, on_kernels
from tests.support.reference import assert_same_bits

pytestmark = on_kernels

STALL_CYCLES = 200_000_000
HEADS = {"q_heads": 32, "kv_heads": 8}
# Each case synchronises its CTAs differently.
CASES = {
    "small decode": Case([9000, 2048], append=True),
    "decode": Case([500 + 97 * index for index in range(45)], append=True, **HEADS),
    "grid-wide combine": Case([9000, 700], [40, 1], append=True, **HEADS),
    "shared prefix": Case(
        [2060] * 40, forks=dict.fromkeys(range(1, 40), (0, 128)), append=True, plan=True, **HEADS
    ),
    "mla": Case([900] * 40, append=True, **MLA_FIELDS),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def restore_caches_before_append(batch, unmodified_batch):
    for name in ("k_cache", "v_cache"):
        batch.arguments[name].copy_(unmodified_batch.arguments[name])


@each_case
@pytest.mark.parametrize("free_sm_count", [2, 20])
def test_other_stream_occupies_most_sms(ops, case, free_sm_count):
    pytest.importorskip("triton", minversion="2.1")
    from tests.support.sm_occupancy import occupy_sms

    batch = Batch(ops, case)
    expected = [tensor.clone() for tensor in batch.check()]
    batch.run()  # so that the allocator has blocks for the next call
    restore_caches_before_append(batch, Batch(ops, case))
    sm_count = torch.cuda.get_device_properties(ops.device).multi_processor_count
    with occupy_sms(max(sm_count - free_sm_count, 1)):
        results = batch.run()
        torch.cuda.current_stream().synchronize()
    batch.assert_caches_appended(batch.arguments)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    batch.check()


def test_eight_threads_on_separate_streams(ops):
    cases = list(CASES.values())
    batches = [Batch(ops, cases[index % len(cases)].replace(seed=index)) for index in range(8)]
    expected = [batch.check()[0] for batch in batches]
    torch.cuda.synchronize()

    def count_mismatches(batch, expected_out):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum((batch.run()[0] != expected_out).sum() for _ in range(200)))

    with ThreadPoolExecutor(len(batches)) as pool:
        assert list(pool.map(count_mismatches, batches, expected)) == [0] * len(batches)


@contextlib.contextmanager
def use_green_context(sm_count):
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    context = green_contexts.GreenContext.create(num_sms=sm_count, device_id=0)
    context.set_context()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        context.pop_context()


@each_case
def test_green_context_on_the_default_stream(ops, case):
    """The queries are written late on the default stream of a context that has few SMs."""
    batch = Batch(ops, case)
    late_q = torch.zeros_like(batch.q)
    with use_green_context(16):
        batch.check()
        torch.cuda._sleep(STALL_CYCLES)
        late_q.copy_(batch.q)
        batch.check(q=late_q)
    gc.collect()
    batch.check()


@pytest.mark.slow
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="measures the whole GPU's memory")
def test_destroyed_graphs_leave_no_memory(ops):
    batch = Batch(ops, CASES["small decode"])
    expected, _ = batch.check()
    out, stream = torch.empty_like(expected), torch.cuda.Stream()

    def capture_and_replay(pool=None):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=pool)
        ops.paged_attention(**batch.arguments, out=out)
        graph.capture_end()
        out.zero_()
        graph.replay()
        assert torch.equal(out, expected)
        return graph

    def get_free_bytes_after(graph_count):
        for _ in range(graph_count):
            capture_and_replay(pool_owner.pool())
        return torch.cuda.mem_get_info()[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        pool_owner = capture_and_replay()
        before = get_free_bytes_after(100)
        # The driver allocates 2 MiB at a time.
        assert get_free_bytes_after(2000) >= before - (2 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("query_count", [1, 24], ids=["decode", "prefill"])
@pytest.mark.parametrize("data", ["position", "peaked"])
def test_context_of_four_million_keys(ops, data, query_count):
    case = Case([1 << 22, 5], data=data, q_heads=2, kv_heads=1, head_dim=64, append=True)
    Batch(ops, case.with_queries(query_count)).check()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("direction", ["to the GPU", "to the host"])
def test_pinned_memory_freed_during_a_swap(ops, direction):
    gpu, pairs = ops.randn(4, 16, 2, 64), ops.tensor([[0, 0], [3, 3]])
    expected, host = gpu.cpu(), gpu.cpu().pin_memory()
    source_and_target = (host, gpu) if direction == "to the GPU" else (gpu, host)
    ops.swap_blocks(*source_and_target, pairs)
    torch.cuda.synchronize()
    torch.cuda._sleep(STALL_CYCLES)
    ops.swap_blocks(*source_and_target, pairs)
    del host, source_and_target
    reallocated = [torch.ones_like(expected).pin_memory() for _ in range(4)]
    torch.cuda.synchronize()
    assert_same_bits(gpu, expected)
    assert (torch.stack(reallocated) == 1).all()


def test_paged_cache_dropped_during_a_swap(ops):
    sizes = {"num_blocks": 4, "block_size": 16, "kv_heads": 2, "head_dim": 64, "host_blocks": 4}
    cache = pagedkv.PagedCache(1, **sizes, dtype=torch.half, device=ops.device, backend=ops.backend)
    cache.allocate("a")
    cache.append({"a": 64})
    cache.swap_out("a")
    cache.swap_in("a")
    torch.cuda._sleep(STALL_CYCLES)
    cache.swap_out("a")
    del cache
    gc.collect()
    reallocated = [torch.ones(4, 16, 2, 64, dtype=torch.half).pin_memory() for _ in range(4)]
    torch.cuda.synchronize()
    assert (torch.stack(reallocated) == 1).all()
