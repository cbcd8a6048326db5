"""PagedCache against a model that keeps each sequence as a plain list."""

import contextlib
import copy
import random
import threading

import pytest
import torch

import pagedkv
from pagedkv import OutOfBlocks, PagedCache

LAYER_COUNT, BLOCK_SIZE, KV_HEADS, HEAD_DIM = 2, 4, 1, 16


def create_cache(ops, blocks, host_blocks=0, **options):
    options = {"dtype": torch.float16, "device": ops.device, "backend": ops.backend, **options}
    return PagedCache(
        LAYER_COUNT, blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM, host_blocks=host_blocks, **options
    )


def write_values(ops, cache, step, values):
    """Layer `i` stores `value + i` in every channel of the values, and its negative as keys."""
    rows = ops.tensor(values, torch.float16).view(-1, 1, 1).repeat(1, KV_HEADS, HEAD_DIM)
    for index, layer in enumerate(cache.layers):
        ops.write_kv(-(rows + index), rows + index, *layer, step.slots)


def read_values(ops, cache, seq):
    blocks = cache.blocks(seq)
    slots = [
        blocks[t // BLOCK_SIZE] * BLOCK_SIZE + t % BLOCK_SIZE for t in range(cache.length(seq))
    ]
    layers = [ops.gather_kv(*layer, ops.tensor(slots)) for layer in cache.layers]
    for index, (k, v) in enumerate(layers):
        assert torch.equal(v, layers[0][1] + index) and torch.equal(k, -v)
    return layers[0][1][:, 0, 0].tolist()


def create_empty_step(cache, **limits):
    return cache.empty_step(**{"max_tokens": 8, "max_seqs": 3, "max_length": 16, **limits})


def get_state(cache, seqs):
    tables = {seq: (cache.length(seq), cache.blocks(seq), cache.is_swapped(seq)) for seq in seqs}
    return tables, cache.free_blocks, cache.free_host_blocks


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_keep_every_token_and_leak_no_block(ops, seed):
    rng = random.Random(seed)
    cache = create_cache(ops, 14, host_blocks=6)
    model = {}
    rejection_count = 0

    def append(seqs):
        new = {seq: [rng.randrange(1000) for _ in range(rng.randrange(7))] for seq in seqs}
        counts = {seq: len(values) for seq, values in new.items()}
        needed = cache.blocks_needed(counts)
        if needed <= cache.free_blocks or any(map(cache.is_swapped, seqs)):
            if needed > cache.free_blocks:
                return
            free = cache.free_blocks
            cache.swap_in(*seqs)
            step = cache.append(counts)
            assert cache.free_blocks == free - needed
        else:
            cache.append(counts)
            pytest.fail("append took more blocks than were free")
        write_values(ops, cache, step, sum(new.values(), []))
        for seq, values in new.items():
            model[seq] += values
        assert step.seq_lens.tolist() == [len(model[seq]) for seq in seqs]
        assert step.cu_seqlens_q.diff().tolist() == list(counts.values())
        for seq, row in zip(seqs, step.block_table.tolist()):
            assert row[: len(cache.blocks(seq))] == cache.blocks(seq)

    for new_id in range(200):
        seqs = rng.sample(sorted(model), min(len(model), rng.randint(1, 3)))
        action = rng.choice(
            ["append"] * 4 + ["allocate", "fork", "fork", "free", "truncate", "out", "in"]
        )
        before = get_state(cache, model)
        try:
            if not seqs or (action == "allocate" and len(model) < 6):
                cache.allocate(new_id)
                model[new_id] = []
            elif action == "fork" and len(model) < 6:
                cache.fork(seqs[0], new_id)
                model[new_id] = list(model[seqs[0]])
            elif action == "free":
                cache.free(seqs[0])
                del model[seqs[0]]
            elif action == "truncate":
                del model[seqs[0]][rng.randint(0, len(model[seqs[0]])) :]
                cache.truncate(seqs[0], len(model[seqs[0]]))
            elif action in ("out", "in"):
                getattr(cache, f"swap_{action}")(*seqs)
            else:
                append(seqs)
        except OutOfBlocks:
            rejection_count += 1
            assert get_state(cache, model) == before
        for seq in model:
            assert cache.is_swapped(seq) or read_values(ops, cache, seq) == model[seq]

    assert rejection_count
    for seq in model:
        cache.free(seq)
    assert (cache.free_blocks, cache.free_host_blocks) == (14, 6)


def test_forks_share_blocks_until_they_write_even_through_a_swap(ops):
    cache = create_cache(ops, 5, host_blocks=2)
    cache.allocate("a")
    write_values(ops, cache, cache.append({"a": 6}), list(range(6)))
    cache.fork("a", "b")
    cache.fork("a", "c")
    cache.swap_out("a", "b", "c")
    assert cache.free_blocks == 5
    cache.swap_in("a", "b", "c")
    assert cache.free_blocks == 3
    write_values(ops, cache, cache.append({"a": 1, "b": 1, "c": 1}), [10, 20, 30])
    assert cache.free_blocks == 1
    assert [read_values(ops, cache, seq)[4:] for seq in "abc"] == [
        [4, 5, 10],
        [4, 5, 20],
        [4, 5, 30],
    ]


def test_one_padded_step_fits_batches_of_any_shape(ops):
    cache = create_cache(ops, 8)
    step = cache.empty_step(max_tokens=8, max_seqs=3, max_length=12)
    q = torch.zeros(8, KV_HEADS, HEAD_DIM, dtype=torch.float16, device=ops.device)
    cache.allocate("a")
    cache.allocate("b")
    for counts, values, means in [
        ({}, [], []),
        ({"a": 3, "b": 2}, [2, 4, 6, 10, 20], [2, 3, 4, 10, 15]),
        ({"b": 1}, [30], [20]),
    ]:
        assert cache.append(counts, out=step) is step
        write_values(ops, cache, step, values + [999] * (8 - len(values)))
        metadata = (step.block_table, step.seq_lens, step.cu_seqlens_q)
        out = ops.paged_attention(q, *cache.layers[0], *metadata)
        assert out[:, 0, 0].tolist() == pytest.approx(means + [0] * (8 - len(means)), rel=1e-3)


def test_an_fp8_cache_with_a_smaller_value_head_swaps(ops):
    cache = create_cache(ops, 2, host_blocks=1, dtype="e4m3", v_head_dim=8)
    cache.allocate(0)
    cache.append({0: 4})
    cache.layers[1][1][cache.blocks(0)[0]] = 7
    cache.swap_out(0)
    cache.layers[1][1].zero_()
    cache.swap_in(0)
    assert cache.layers[1][1][cache.blocks(0)[0]].tolist() == [[[7] * 8]] * BLOCK_SIZE


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.append({"a": 1, "b": 20}), OutOfBlocks, "6 more cache blocks .* 3 of 4"),
        (lambda c: c.append({"a": 10**12}), OutOfBlocks, "250000000001 more cache blocks"),
        (lambda c: c.append({"a": torch.tensor(2**63 - 1)}), OutOfBlocks, "more cache blocks"),
        (lambda c: c.append({"a": torch.tensor([1, 2])}), TypeError, "must be an integer"),
        (lambda c: create_empty_step(c, max_tokens=10**12), ValueError, "max_tokens must be at"),
        (lambda c: create_empty_step(c, max_seqs=10**12), ValueError, "max_seqs must be at most"),
        (lambda c: create_empty_step(c, max_length=10**12), ValueError, "max_length must be at"),
        (
            lambda c: create_empty_step(c, max_seqs=10**6, max_length=10**6),
            ValueError,
            "max_seqs . max_length / block_size must be at most",
        ),
        (
            lambda c: c.append({"a": 1}, out=create_empty_step(copy.deepcopy(c))),
            ValueError,
            "got one of another cache",
        ),
        (lambda c: c.swap_out("a"), OutOfBlocks, "1 more host blocks .* 0 of 1"),
        (lambda c: c.append({"a": 1, "z": 1}), KeyError, "no sequence 'z'"),
        (lambda c: c.append({"a": 1, "swapped": 1}), ValueError, "'swapped' is swapped out"),
        (lambda c: c.append({"a": -1}), ValueError, r"counts\['a'\] must be at least 0"),
        (lambda c: c.append({"a": 1.5}), TypeError, "must be an integer"),
        (lambda c: c.append(["a"]), TypeError, "counts must map"),
        (lambda c: c.allocate("a"), ValueError, "unused id, got 'a'"),
        (lambda c: c.allocate(torch.tensor(1)), TypeError, "got a Tensor"),
        (lambda c: c.fork("a", "b"), ValueError, "unused id, got 'b'"),
        (lambda c: c.truncate("a", 4), ValueError, "length must be at most 3"),
        (
            lambda c: c.append({"a": 2}, out=c.empty_step(max_tokens=2, max_seqs=1, max_length=4)),
            ValueError,
            "max_length of at least 5, got 4",
        ),
    ],
)
def test_a_rejected_call_names_its_cause_and_changes_nothing(ops, call, error, message):
    cache = create_cache(ops, 4, host_blocks=1)
    cache.allocate("a")
    cache.allocate("swapped")
    cache.append({"a": 3, "swapped": 1})
    cache.fork("a", "b")
    cache.swap_out("swapped")
    before = get_state(cache, ["a", "b", "swapped"])
    with pytest.raises(error, match=message):
        call(cache)
    assert get_state(cache, ["a", "b", "swapped"]) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_blocks": 2**20, "block_size": 2**11}, r"num_blocks \* block_size must be at most"),
        ({"backend": "nope"}, "backend must be None or one of"),
        ({"backend": "cuda"}, "needs tensors on a GPU"),
        ({"host_blocks": 10**12}, "host_blocks must be at most"),
        ({"num_layers": 10**9, "num_blocks": 10**4}, "bytes, but the host has"),
        ({"latent": True, "v_head_dim": 128}, "v_head_dim must be at most head_dim=64"),
        ({"latent": True, "dtype": "int8"}, "int8 and int4 caches cannot be latent"),
        ({"latent": True, "dtype": "int4"}, "int8 and int4 caches cannot be latent"),
    ],
)
def test_invalid_construction_fails_before_any_allocation(options, message, monkeypatch):
    allocate_zeros = torch.zeros

    def allocate_only_empty(shape, **tensor_options):
        assert 0 in shape
        return allocate_zeros(shape, **tensor_options)

    monkeypatch.setattr(torch, "zeros", allocate_only_empty)
    sizes = {"num_layers": 1, "num_blocks": 4, "block_size": 4, "kv_heads": 1, "head_dim": 64}
    with pytest.raises(ValueError, match=message):
        PagedCache(**{**sizes, "dtype": torch.float16, "device": "cpu", **options})


def test_numpy_integers_do_not_overflow():
    numpy = pytest.importorskip("numpy")
    cache = PagedCache(1, numpy.int8(100), numpy.int8(4), 1, 8, dtype=torch.float16, device="cpu")
    cache.allocate("a")
    cache.append({"a": numpy.int8(100)})
    assert cache.append({"a": numpy.int8(100)}).seq_lens.tolist() == [200]


def test_positions_follow_each_sequence_and_padding_is_zero(ops):
    cache = create_cache(ops, 8)
    cache.allocate("a")
    cache.allocate("b")
    step = cache.append({"a": 5, "b": 2})
    assert step.positions.dtype == torch.int32
    assert step.positions.tolist() == [0, 1, 2, 3, 4, 0, 1]
    out = create_empty_step(cache)
    assert cache.append({"b": 3, "a": 2}, out=out).positions.tolist() == [2, 3, 4, 5, 6, 0, 0, 0]
    cache.truncate("a", 3)
    assert cache.append({"a": 1}, out=out).positions.tolist() == [3, 0, 0, 0, 0, 0, 0, 0]


def test_a_latent_cache_stores_and_moves_each_byte_once(ops, monkeypatch):
    moved_bytes = []

    def count_moved_bytes(op):
        def move(*arguments, **options):
            *sides, pairs = arguments
            moved_bytes.extend(len(pairs) * sum(2 * t[0].numel() for t in side) for side in sides)
            op(*arguments, **options)

        return move

    for op in (pagedkv.copy_blocks, pagedkv.swap_blocks):
        monkeypatch.setattr(f"pagedkv.paged_cache.manager.{op.__name__}", count_moved_bytes(op))
    cache = create_cache(ops, 3, host_blocks=1, latent=True, v_head_dim=8)
    rows = ops.randn(4, KV_HEADS, HEAD_DIM)
    cache.allocate("a")
    slots = cache.append({"a": 3}).slots
    for k_cache, v_cache in cache.layers:
        assert (v_cache.data_ptr(), v_cache.shape[-1]) == (k_cache.data_ptr(), 8)
        ops.write_kv(rows[:3], None, k_cache, v_cache, slots)
    cache.fork("a", "b")
    slots = cache.append({"b": 1}).slots
    ops.write_kv(rows[3:], None, *cache.layers[-1], slots)
    cache.swap_out("b")
    cache.layers[-1][0].zero_()
    cache.swap_in("b")

    slots = [cache.blocks("b")[0] * BLOCK_SIZE + offset for offset in range(4)]
    k, v = ops.gather_kv(*cache.layers[-1], slots)
    assert torch.equal(k, rows) and torch.equal(v, rows[..., :8])
    assert moved_bytes == [LAYER_COUNT * BLOCK_SIZE * KV_HEADS * HEAD_DIM * 2] * 5


def append_to_fork(cache):
    cache.fork("a", "b")
    cache.append({"b": 1})


def swap_into_freed_block(cache):
    cache.free("a")
    cache.swap_in("swapped")


@pytest.mark.parametrize("attribute", ["slots", "block_table"])
@pytest.mark.parametrize(
    "move_block", [append_to_fork, swap_into_freed_block, lambda cache: cache.swap_out("a")]
)
def test_a_step_whose_block_moved_before_its_write_raises(ops, move_block, attribute):
    cache = create_cache(ops, 2, host_blocks=2)
    cache.allocate("swapped")
    cache.append({"swapped": 1})
    cache.swap_out("swapped")
    cache.allocate("a")
    step = cache.append({"a": 3})
    move_block(cache)
    with pytest.raises(RuntimeError, match="this Step is used too late"):
        getattr(step, attribute)


def test_calls_that_move_no_block_of_a_step_may_precede_its_write(ops):
    cache = create_cache(ops, 6, host_blocks=1)
    for seq in ("a", "cancelled", "other"):
        cache.allocate(seq)
    cache.append({"other": 1})
    first = cache.append({"a": 3, "cancelled": 1})
    cache.free("cancelled")
    second = cache.append({"a": 3})
    cache.fork("a", "b")
    cache.swap_out("other")
    write_values(ops, cache, first, [1, 2, 3, 99])
    write_values(ops, cache, second, [4, 5, 6])
    assert read_values(ops, cache, "a") == read_values(ops, cache, "b") == [1, 2, 3, 4, 5, 6]


def test_an_earlier_ops_error_does_not_abort_a_copy_or_a_swap(ops):
    cache = create_cache(ops, 2, host_blocks=1)
    cache.allocate("a")
    write_values(ops, cache, cache.append({"a": 2}), [1, 2])
    pagedkv.core.errors.defer_error("paged_attention", ops.device)
    append_to_fork(cache)
    cache.swap_out("b")
    cache.swap_in("b")
    with pytest.raises(pagedkv.MetadataError, match="earlier paged_attention"):
        pagedkv.check_errors()
    cache.truncate("b", 2)
    assert read_values(ops, cache, "b") == [1, 2]


def test_calls_from_two_threads_do_not_interleave():
    cache = PagedCache(1, 4, BLOCK_SIZE, KV_HEADS, HEAD_DIM, dtype=torch.float16, device="cpu")
    cache.allocate("a")
    thread = threading.Thread(target=cache.free, args=["a"])

    class InterruptedCounts(dict):
        def items(self):
            thread.start()
            thread.join(timeout=0.05)
            return super().items()

    assert cache.append(InterruptedCounts(a=5)).seq_lens.tolist() == [5]
    thread.join()
    assert "a" not in cache and cache.free_blocks == 4


@contextlib.contextmanager
def forbid_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.backends("cuda", "triton")
def test_no_call_waits_for_the_gpu_or_makes_a_large_temporary(ops):
    cache = create_cache(ops, 6000, host_blocks=64)
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    with forbid_synchronisation():
        out = create_empty_step(cache, max_length=1024)
        for seq in ("a", "b", "long"):
            cache.allocate(seq)
        cache.append({"a": 63, "b": 4})
        cache.fork("a", "c")
        cache.append({"a": 2, "b": 1, "c": 1}, out=out)
        cache.append({"long": 20000})  # compacts the resident tables
        cache.swap_out("c")
        cache.swap_in("c")
        cache.append({"a": 4, "b": 1}, out=out)
        cache.append({"a": 1, "b": 4, "c": 1}, out=out)
    assert torch.cuda.max_memory_allocated() - allocated_bytes < 4 << 20
    for seq, row in zip("abc", out.block_table.tolist()):
        assert row[: len(cache.blocks(seq))] == cache.blocks(seq)


@pytest.mark.backends("cuda", "triton")
def test_calls_on_different_streams_are_ordered(ops):
    cache = create_cache(ops, 1, host_blocks=1)
    streams = [torch.cuda.Stream() for _ in range(3)]
    cache.allocate("a")
    # The second round loads no kernels, which would synchronise the streams.
    for value in (1, 2):
        cache.truncate("a", 0)
        rows = ops.tensor([[[value] * HEAD_DIM]], torch.float16)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            slots = cache.append({"a": 1}).slots
            torch.cuda._sleep(50_000_000)
            ops.write_kv(rows, rows, *cache.layers[0], slots)
        with torch.cuda.stream(streams[1]):
            cache.swap_out("a")
        with torch.cuda.stream(streams[2]):
            cache.swap_in("a")
            swapped = cache.layers[0][0][0, :1].clone()
        torch.cuda.synchronize()
        assert torch.equal(swapped, rows)
