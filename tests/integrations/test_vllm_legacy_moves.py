"""Old vLLM's copies and swaps, with the pairs that it sends and on the streams that it uses."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import pagedkv
from pagedkv.core import errors
from pagedkv.integrations import vllm_legacy
from tests.support import reference
from tests.support.cache_bytes import apply_layout
from tests.support.cases import on_kernels
from tests.support.graphs import capture_graph

BLOCK_COUNT = 8
DELAY_CYCLES = 10**9  # about half a second


def create_caches(ops):
    return apply_layout(*ops.randn(2, BLOCK_COUNT, 16, 2, 64), "packed")


def create_host_cache(ops, cache):
    host_cache = torch.randn(cache.shape).to(cache.dtype)
    return host_cache.pin_memory() if ops.on_gpu else host_cache


def move_one_by_one(source, target, pairs):
    for source_block, target_block in pairs:
        target[target_block] = source[source_block]


@pytest.mark.parametrize("as_dict", [True, False])
def test_copy_and_swap(legacy, as_dict):
    layers = [apply_layout(*legacy.randn(2, 4, 16, 2, 64), "packed") for _ in range(2)]
    keys, values = map(list, zip(*layers))
    expected = [cache[[0, 0, 2, 0]] for cache in keys + values]
    copies = {0: [1, 3]} if as_dict else legacy.tensor([[0, 1], [0, 3]], torch.int64)
    vllm_legacy.copy_blocks(keys, values, copies)
    for cache, copied in zip(keys + values, expected):
        reference.assert_same_bits(cache, copied)

    host = torch.zeros(keys[0].shape, dtype=torch.float16, pin_memory=legacy.on_gpu)
    vllm_legacy.swap_blocks(keys[0], host, {2: 1} if as_dict else torch.tensor([[2, 1]]))
    vllm_legacy.swap_blocks(host, keys[1], {1: 3} if as_dict else torch.tensor([[1, 3]]))
    reference.assert_same_bits(keys[1][3], keys[0][2])


RANDOM_BLOCKS = random.Random(0).choices(range(BLOCK_COUNT), k=40)
PAIRS = {
    "repeated-pair": [(0, 1), (0, 1)],
    "repeated-target": [(0, 1), (2, 1), (4, 5)],
    "source-is-reused": [(0, 1), (2, 0), (3, 2)],
    "target-is-read": [(0, 1), (1, 2)],
    "same-block": [(0, 0), (0, 1)],
    "random": list(zip(RANDOM_BLOCKS[::2], RANDOM_BLOCKS[1::2])),
    "none": [],
}


@pytest.mark.parametrize("name", PAIRS)
def test_copies_apply_one_by_one(legacy, name):
    keys, values = create_caches(legacy)
    expected = [keys.clone(), values.clone()]
    vllm_legacy.copy_blocks([keys], [values], legacy.tensor(PAIRS[name], torch.int64).view(-1, 2))
    for cache, expected_cache in zip((keys, values), expected):
        move_one_by_one(expected_cache, expected_cache, PAIRS[name])
        reference.assert_same_bits(cache, expected_cache)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_swaps_apply_one_by_one(legacy, name, in_place):
    target, _ = create_caches(legacy)
    source = target if in_place else create_host_cache(legacy, target)
    expected = target.clone()
    vllm_legacy.swap_blocks(source, target, torch.tensor(PAIRS[name]).long().view(-1, 2))
    move_one_by_one(expected if in_place else source, expected, PAIRS[name])
    reference.assert_same_bits(target, expected)


def test_an_earlier_error_does_not_interrupt_chained_copies(legacy):
    keys, values = create_caches(legacy)
    expected = keys[[2, 0, 2]]
    errors.defer_error("write_kv", legacy.device)
    with pytest.raises(pagedkv.MetadataError, match="earlier write_kv"):
        vllm_legacy.copy_blocks([keys], [values], {0: [1], 2: [0]})
    reference.assert_same_bits(keys[:3], expected)


def test_a_pair_outside_the_cache_is_rejected(legacy):
    keys, values = create_caches(legacy)
    with pytest.raises(pagedkv.MetadataError, match="target must be 0 to 7"):
        vllm_legacy.copy_blocks([keys], [values], {0: [BLOCK_COUNT]})


def test_a_move_waits_for_an_event_only_when_the_stream_changes(monkeypatch):
    stream_order = vllm_legacy.stream_order
    cuda = mock.Mock()
    monkeypatch.setattr(stream_order, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(stream_order, "is_capturing", lambda device: False)
    monkeypatch.setattr(stream_order, "_last_moves", {})
    cuda.Event, cuda.current_stream = lambda: cuda.event, lambda device: stream
    cache = SimpleNamespace(is_cuda=True, device=torch.device("cuda:0"))
    for stream in (cuda.cache_stream, cuda.cache_stream, cuda.default_stream):
        with stream_order.order_after_earlier_moves(cache, cache):
            stream.launch()
    swap = [mock.call.cache_stream.launch(), mock.call.event.record(cuda.cache_stream)]
    copy = [mock.call.default_stream.launch(), mock.call.event.record(cuda.default_stream)]
    assert cuda.mock_calls == [*swap, *swap, mock.call.default_stream.wait_event(cuda.event), *copy]


@on_kernels
@pytest.mark.parametrize("order", ["swap-in-then-copy", "swap-out-then-copy", "copy-then-swap-out"])
def test_moves_on_two_streams_run_in_the_order_of_their_calls(legacy, order):
    vllm = vllm_legacy.ops_for("0.3.3")
    keys, values = create_caches(legacy)
    host_keys = create_host_cache(legacy, keys)
    default_stream, cache_stream = torch.cuda.current_stream(), torch.cuda.Stream()
    # The stream, source, target and pair of each move. The second depends on the first.
    moves = {
        "swap-in-then-copy": [(cache_stream, 1, 0, (5, 2)), (default_stream, 0, 0, (2, 3))],
        "swap-out-then-copy": [(cache_stream, 0, 1, (3, 5)), (default_stream, 0, 0, (2, 3))],
        "copy-then-swap-out": [(default_stream, 0, 0, (2, 3)), (cache_stream, 0, 1, (3, 5))],
    }[order]
    caches, first_stream = (keys, host_keys), moves[0][0]

    def issue_moves():
        for stream, source, target, (source_block, target_block) in moves:
            with torch.cuda.stream(stream):
                if source == target:
                    vllm.copy_blocks([keys], [values], {source_block: [target_block]})
                else:
                    vllm.swap_blocks(caches[source], caches[target], {source_block: target_block})

    # Loading a kernel or pinning memory can wait for the GPU, so both happen here first.
    issue_moves()
    torch.cuda.synchronize()
    with torch.cuda.stream(first_stream):
        torch.cuda._sleep(DELAY_CYCLES // 10)
    for _ in range(4):
        issue_moves()
    torch.cuda.synchronize()
    expected = [cache.normal_().clone() for cache in caches]
    for _, source, target, pair in moves:
        move_one_by_one(expected[source], expected[target], [pair])
    torch.cuda.synchronize()

    with torch.cuda.stream(first_stream):
        torch.cuda._sleep(DELAY_CYCLES)
    issue_moves()
    host_waited = first_stream.query()
    torch.cuda.synchronize()
    for cache, expected_cache in zip(caches, expected):
        reference.assert_same_bits(cache, expected_cache)
    assert not host_waited


@on_kernels
def test_a_copy_with_pairs_on_the_gpu_replays_in_a_graph(legacy):
    keys, values = create_caches(legacy)
    pairs = legacy.tensor([[0, 1]], torch.int64)
    graph, _ = capture_graph(lambda: vllm_legacy.copy_blocks([keys], [values], pairs))
    pairs += 2
    graph.replay()
    vllm_legacy.copy_blocks([keys], [values], {3: [4]})
    reference.assert_same_bits(keys[4], keys[2])
