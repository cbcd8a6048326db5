"""The block tables of steps: their contents against plain lists, and the cost of filling them."""

import contextlib
import random
import sys
import tracemalloc
from collections import Counter, deque

import pytest
import torch

from pagedkv import OutOfBlocks, PagedCache, paged_cache

BLOCK_SIZE = 2


def create_cache(block_count, device="cpu", **options):
    return PagedCache(1, block_count, BLOCK_SIZE, 1, 8, dtype=torch.half, device=device, **options)


@pytest.fixture
def device_tables(monkeypatch):
    """Give caches on the CPU the resident tables of a GPU."""
    manager = paged_cache.manager
    monkeypatch.setattr(manager, "_create_tables", manager.DeviceTables)


@pytest.fixture(params=["default", "resident"])
def table_kind(request):
    if request.param == "resident":
        request.getfixturevalue("device_tables")


def assert_rows_match(cache, step, seqs):
    for seq, row in zip(seqs, step.block_table.tolist()):
        assert row[: len(cache.blocks(seq))] == cache.blocks(seq)


class ListModel:
    """Each sequence as a list of tokens, and each slot of the cache as the token last written."""

    def __init__(self, cache):
        self.cache = cache
        self.tokens = {}
        self.slot_tokens = cache.layers[0][0].view(-1, 8).view(torch.int32)[:, 0]
        self.token_count = 0

    def append(self, counts, out):
        needed = self.cache.blocks_needed(counts)
        expected_free = self.cache.free_blocks - needed
        if expected_free < 0:
            return None
        self.cache.swap_in(*counts)
        step = self.cache.append(counts, out=out)
        assert self.cache.free_blocks == expected_free
        new_tokens = []
        positions = []
        for seq, count in counts.items():
            tokens = range(self.token_count, self.token_count + count)
            positions += range(len(self.tokens[seq]), len(self.tokens[seq]) + count)
            self.tokens[seq] += tokens
            new_tokens += tokens
            self.token_count += count
        slots = step.slots[: len(new_tokens)].long()
        self.slot_tokens[slots] = step.slots.new_tensor(new_tokens)
        assert step.positions.tolist()[: len(positions)] == positions
        assert_rows_match(self.cache, step, counts)
        stored = self.slot_tokens.view(-1, BLOCK_SIZE)[step.block_table.long()].flatten(1)
        for seq, row, length in zip(counts, stored.tolist(), step.seq_lens.tolist()):
            assert row[:length] == self.tokens[seq]
        return step

    def count_held_blocks(self):
        held = {(self.cache.is_swapped(s), b) for s in self.tokens for b in self.cache.blocks(s)}
        return Counter(is_swapped for is_swapped, _ in held)


@pytest.mark.parametrize("seed", range(3))
def test_tables_match_plain_lists_and_earlier_steps_do_not_change(
    ops, table_kind, seed, monkeypatch
):
    monkeypatch.setattr("pagedkv.paged_cache.table_heap.MIN_FREE_CHUNKS", 1)
    rng = random.Random(seed)
    cache = create_cache(600, ops.device, host_blocks=200, backend=ops.backend)
    model = ListModel(cache)
    outs = [cache.empty_step(max_tokens=700, max_seqs=8, max_length=n) for n in (1201, 1300)]
    retained = deque(maxlen=2)
    batch = []
    for new_id in range(400):
        seqs = rng.sample(sorted(model.tokens), min(len(model.tokens), 3))
        action = rng.choice(
            ["append"] * 7 + ["allocate", "fork", "fork", "free", "truncate", "swap"]
        )
        if not seqs or (action == "allocate" and len(model.tokens) < 8):
            cache.allocate(new_id)
            model.tokens[new_id] = []
        elif action == "fork" and len(model.tokens) < 8:
            cache.fork(seqs[0], new_id)
            model.tokens[new_id] = list(model.tokens[seqs[0]])
        elif action == "free":
            cache.free(seqs[0])
            del model.tokens[seqs[0]]
        elif action == "truncate":
            length = max(len(model.tokens[seqs[0]]) - rng.choice([1, 3, 40, 200]), 0)
            cache.truncate(seqs[0], length)
            del model.tokens[seqs[0]][length:]
        elif action == "swap":
            with contextlib.suppress(OutOfBlocks):
                cache.swap_out(*seqs)
        else:
            batch = [seq for seq in dict.fromkeys(batch + seqs[:1]) if seq in model.tokens]
            if rng.random() < 0.2:
                batch = rng.sample(batch, rng.randint(0, len(batch)))
            counts = {seq: rng.choice([0, 1, 1, 1, 1, 2, 5, 80]) for seq in batch}
            out = rng.choice([None, None, *outs])
            step = model.append(counts, out)
            if step is not None and out is None:
                # Only a view is retained, which must protect the table as its step would.
                retained.append((step.block_table[:], step.block_table.clone()))
        assert all(torch.equal(table, snapshot) for table, snapshot in retained)
        held = model.count_held_blocks()
        assert (held[False] + cache.free_blocks, held[True] + cache.free_host_blocks) == (600, 200)


@pytest.mark.parametrize("uses_out", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_table_that_the_caller_overwrote_does_not_reach_later_steps(
    ops, table_kind, uses_out, mode
):
    with mode():
        cache = create_cache(32, ops.device)
        out = cache.empty_step(max_tokens=20, max_seqs=1, max_length=32) if uses_out else None
        cache.allocate("a")
        cache.append({"a": 20}, out=out).block_table[0].fill_(-1)
    assert_rows_match(cache, cache.append({"a": 1}, out=out), ["a"])


@pytest.mark.parametrize("failing", ["manager.copy_blocks", "device_tables.upload_arrays"])
def test_a_failed_device_call_changes_nothing(device_tables, failing, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("out of memory")

    cache = create_cache(16)
    out = cache.empty_step(max_tokens=8, max_seqs=2, max_length=16)
    cache.allocate("a")
    cache.append({"a": 3}, out=out)
    cache.fork("a", "b")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(f"pagedkv.paged_cache.{failing}", fail)
        cache.append({"a": 4, "b": 2}, out=out)
    assert (cache.blocks("a"), cache.blocks("b"), cache.free_blocks) == ([0, 1], [0, 1], 14)
    assert out.seq_lens.tolist() == [3, 0]
    assert_rows_match(cache, cache.append({"a": 0, "b": 1}, out=out), "ab")


def run_decode_steps(context, variant, measure):
    """Return `measure` of a decode step of 8 sequences, in the steady state."""
    cache = create_cache(8 * context, host_blocks=context)
    seqs = list(range(8))
    for seq in seqs:
        cache.allocate(seq)
        cache.append({seq: context})
    cache.fork(0, "swapped")
    cache.swap_out("swapped")
    out = None
    if variant == "out":
        out = cache.empty_step(max_tokens=16, max_seqs=8, max_length=2 * context)
    steps = deque(maxlen=1)

    def run_step():
        if variant == "reordered":
            seqs.append(seqs.pop(0))
        if variant == "forked":
            seqs.append(object())
            cache.fork(seqs[0], seqs[-1])
            cache.free(seqs.pop(0))
        counts = dict.fromkeys(seqs[: 7 if variant == "reordered" else 8], 2)
        cache.blocks_needed({**counts, "swapped": 1})
        steps.append(cache.append(counts, out=out))
        cache.truncate(seqs[0], cache.length(seqs[0]) - 1)

    for _ in range(4):
        run_step()
    return measure(run_step)


def count_executed_lines(function):
    events = Counter()

    def trace(frame, event, argument):
        events[event] += 1
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return events["line"]


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("variant", "measure"),
    [
        *[(variant, measure_peak_bytes) for variant in ("same", "out", "reordered")],
        *[(variant, count_executed_lines) for variant in ("same", "out", "reordered", "forked")],
    ],
)
def test_host_work_does_not_grow_with_the_context(table_kind, variant, measure):
    short_cost, long_cost = (run_decode_steps(n, variant, measure) for n in (600, 19200))
    assert long_cost < 1.5 * short_cost


@pytest.mark.parametrize("variant", ["same", "out", "reordered", "forked"])
def test_the_upload_does_not_grow_with_the_context(device_tables, variant, monkeypatch):
    uploaded_bytes = []
    from_buffer = torch.frombuffer

    def record_upload(buffer, **options):
        uploaded_bytes.append(memoryview(buffer).nbytes)
        return from_buffer(buffer, **options)

    def measure_upload(function):
        monkeypatch.setattr(torch, "frombuffer", record_upload)
        function()
        return sum(uploaded_bytes)

    assert 0 < run_decode_steps(19200, variant, measure_upload) < 64 * 8


def test_cpu_steps_reuse_the_tables_of_dropped_steps():
    cache = create_cache(64)
    for seq in "ab":
        cache.allocate(seq)
        cache.append({seq: 20})
    addresses = [cache.append({seq: 1}).block_table.data_ptr() for seq in "abab"]
    assert addresses[0] != addresses[1] and addresses[:2] == addresses[2:]


def test_unchanged_rows_of_out_are_not_gathered(device_tables):
    cache = create_cache(64)
    out = cache.empty_step(max_tokens=40, max_seqs=2, max_length=64)
    for seq in "ab":
        cache.allocate(seq)
    cache.append({"a": 20, "b": 20}, out=out)
    gather_counts = []
    for seqs in ("ab", "ba"):
        with torch.autograd.profiler.profile() as profile:
            cache.append(dict.fromkeys(seqs, 2), out=out)
        names = [event.name for event in profile.function_events]
        gather_counts.append(names.count("aten::index_select"))
    assert gather_counts == [0, 1]


def test_resident_tables_take_memory_in_proportion_to_their_blocks(device_tables):
    def get_heap_bytes():
        return 4 * cache._tables._heap.entries.numel()

    cache = create_cache(60000)
    cache.allocate("long")
    cache.append({"long": 100000})
    for seq in range(2000):
        cache.allocate(seq)
    cache.append(dict.fromkeys(range(2000), 1))
    assert get_heap_bytes() <= 32 * (50000 + 16 * 2000)
    cache.truncate("long", 1)
    for seq in range(1, 2000):
        cache.free(seq)
    cache.append({0: 1, "long": 1})
    assert get_heap_bytes() <= 32 * 2 * 16 + 32768
    cache.free(0)
    cache.free("long")
    assert get_heap_bytes() == 0
