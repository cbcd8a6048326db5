"""CUDA graphs, streams, several GPUs and workspace memory."""

import pytest
import torch

import pagedkv
from tests.support.batch import Batch
from tests.support.cases import Case, each_mainloop, on_kernels
from tests.support.graphs import capture_graph, check_replays
from tests.support.reference import assert_same_bits

pytestmark = on_kernels

STALL_CYCLES = 20_000_000


@pytest.mark.parametrize("plan", [False, True])
def test_decode_graph_replays_other_lengths(ops, plan):
    short = Case([1] * 4, data="position", period=16, width=512, blocks=600, plan=plan)
    long = short.replace(lengths=[8192, 0, 17, 513])
    out, _ = check_replays(ops, short, [long.replace(data="peaked"), short, long])
    assert out[:, 0, 0].tolist() == pytest.approx([7.5, 0, 7.0588, 7.4854], rel=1e-3)


@pytest.mark.parametrize("plan", [False, True])
def test_graph_for_a_token_budget_replays_any_mix(ops, plan):
    budget = Case([0] * 6, [0] * 6, rows=512, width=600, blocks=1500, plan=plan)
    mixes = [
        ([9000, 1, 17, 513, 0, 300], [1] * 6),
        ([512, 0, 0, 0, 0, 0], [512, 0, 0, 0, 0, 0]),
        ([4000, 700, 5000, 20, 9000, 64], [1, 400, 8, 20, 1, 64]),
        ([3000] * 6, [4] * 6),
        ([0] * 6, [0] * 6),
    ]
    check_replays(ops, budget, [budget.replace(lengths=n, queries=q) for n, q in mixes])


@pytest.mark.parametrize("kv_format", [None, "int4"])
def test_decode_graph_appends(ops, kv_format):
    short = Case([1] * 4, width=200, blocks=300, append=True, kv_format=kv_format)
    check_replays(ops, short, [short.replace(lengths=[3200, 0, 17, 512], seed=1), short])


@pytest.mark.parametrize("plan", [False, True])
def test_verification_graph_replays_other_trees(ops, plan):
    budget = Case([0] * 3, [0] * 3, rows=96, width=200, blocks=300, tree="draft", plan=plan)
    budget = budget.replace(append=True)
    steps = [([3000, 64, 9], [8, 64, 1]), ([20, 0, 1000], [20, 0, 33])]
    check_replays(ops, budget, [budget.replace(lengths=n, queries=q) for n, q in steps])


def test_whole_step_in_a_graph(ops):
    caches = pagedkv.allocate_cache(8, 16, 2, 128, dtype=torch.float16, device=ops.device)
    host = pagedkv.allocate_cache(8, 16, 2, 128, dtype=torch.half, device="cpu", pin_memory=True)
    rows, q = ops.randn(1, 2, 128), ops.randn(1, 8, 128)
    slots, pairs, table, lengths = map(ops.tensor, ([0], [[0, 1]], [[1]], [1]))

    def step():
        ops.write_kv(rows, rows, *caches, slots)
        ops.copy_blocks(caches, pairs)
        ops.swap_blocks(caches, host, pairs)
        partial = ops.paged_attention(q, *caches, table, lengths, return_lse=True)
        return ops.merge_states(*zip(partial, partial))[0], ops.gather_kv(*caches, slots)[0]

    graph, (out, gathered) = capture_graph(step)
    rows.normal_()
    slots.fill_(48)
    pairs.add_(3)
    table.fill_(4)
    graph.replay()
    assert_same_bits(out, rows.repeat_interleave(4, 1))
    assert_same_bits(gathered, rows)
    assert_same_bits(host[1][4, :1], rows)


def test_error_from_a_replay_is_deferred_during_a_capture(ops):
    batch = Batch(ops, Case([17, 5]))
    graph, _ = capture_graph(batch.run)
    batch.arguments["seq_lens"][0] = 33
    graph.replay()
    torch.cuda.synchronize()

    def run_if_capturing():
        if torch.cuda.is_current_stream_capturing():
            batch.run()

    capture_graph(run_if_capturing)
    with pytest.raises(pagedkv.MetadataError, match="paged_attention"):
        pagedkv.check_errors(wait=False)


def test_host_metadata_is_rejected_in_a_capture(ops):
    batch = Batch(ops, Case([17, 5]))
    with pytest.raises(ValueError, match="seq_lens must be a tensor on cuda.*captured"):
        capture_graph(lambda: batch.run(seq_lens=[17, 5]))


def test_ops_run_on_the_current_stream(ops):
    caches = pagedkv.allocate_cache(2, 16, 2, 128, dtype=torch.float16, device=ops.device)
    rows = ops.tensor(range(13), torch.float16)[:, None, None].repeat(1, 2, 128)
    late_rows, q = torch.zeros_like(rows), rows.new_zeros(1, 8, 128)
    slots, pairs, table, lengths = map(ops.tensor, (range(13), [[0, 1]], [[1]], [13]))

    def step():
        ops.write_kv(late_rows, late_rows, *caches, slots)
        ops.copy_blocks(caches, pairs)
        partial = ops.paged_attention(q, *caches, table, lengths, return_lse=True)
        return ops.merge_states(*zip(partial, partial))[0], ops.gather_kv(*caches, slots)[0]

    step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES)
        late_rows.copy_(rows)
        out, gathered = step()
        assert (out == 6).all() and torch.equal(gathered, rows)


@each_mainloop
@pytest.mark.parametrize("use_graphs", [False, True], ids=["eager", "graphs"])
def test_two_streams_share_no_workspace(ops, use_graphs, query_count):
    case = Case([6000, 300]).with_queries(query_count)
    batches = [Batch(ops, case.replace(seed=seed)) for seed in (1, 2)]
    expected_outs = [batch.check()[0] for batch in batches]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    steps = [lambda b=batch: [b.run()[0] for _ in range(6)] for batch in batches]
    if use_graphs:
        steps, results = zip(*[capture_graph(step, streams[0]) for step in steps])
    torch.cuda.synchronize()

    # Both streams wait for one stall, and then run at the same time.
    torch.cuda._sleep(STALL_CYCLES)
    eager_results = []
    for stream, step in zip(streams, steps):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            eager_results.append(step.replay() if use_graphs else step())
    torch.cuda.synchronize()
    for outs, expected in zip(results if use_graphs else eager_results, expected_outs):
        assert_same_bits(torch.stack(outs), expected.expand(6, -1, -1, -1))


@each_mainloop
@pytest.mark.backends("reference-gpu", "cuda", "triton")
def test_memory_does_not_grow_with_the_context(ops, query_count):
    caches = pagedkv.allocate_cache(1, 16, 2, 128, dtype=torch.float16, device=ops.device)
    q, offsets = ops.randn(query_count, 8, 128), ops.tensor([0, query_count])

    def measure_peak_bytes(length):
        table, lengths = offsets.new_zeros(1, length // 16), ops.tensor([length])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ops.paged_attention(q, *caches, table, lengths, offsets)
        return torch.cuda.max_memory_allocated() - before

    measure_peak_bytes(1 << 16)
    # The allocator may return blocks up to 1 MiB larger than requested.
    assert measure_peak_bytes(1 << 18) <= measure_peak_bytes(1 << 16) * 1.05 + (1 << 20)


@pytest.fixture
def second_gpu_ops(ops):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return type(ops)(ops.backend, "cuda:1")


@each_mainloop
def test_tensors_on_a_gpu_that_is_not_current(second_gpu_ops, query_count):
    Batch(second_gpu_ops, Case([3000, 5], plan=True).with_queries(query_count)).check()
    assert torch.cuda.current_device() == 0


def test_swap_between_gpus(ops, second_gpu_ops):
    source, target = ops.randn(4, 16, 2, 64), second_gpu_ops.randn(4, 16, 2, 64)
    ops.swap_blocks(source, target, ops.tensor([[3, 0], [1, 2]]))
    assert_same_bits(target[::2], source[[3, 1]])


def test_metadata_on_another_gpu_is_rejected(ops, second_gpu_ops):
    with pytest.raises(ValueError, match="seq_lens must be on cuda:0.*cuda:1"):
        Batch(ops, Case([5])).run(seq_lens=second_gpu_ops.tensor([5]))
