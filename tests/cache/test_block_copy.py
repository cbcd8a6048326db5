"""copy_blocks and swap_blocks."""

import pytest
import torch

import pagedkv
from pagedkv.core.specs import TensorSpec
from pagedkv.ops import block_copy
from tests.support.assertions import expect_metadata_error
from tests.support.batch import make_strided
from tests.support.cache_bytes import apply_layout
from tests.support.cases import LAYOUTS, on_all_backends, on_kernels
from tests.support.reference import assert_same_bits

sanitizer, interpreter = pytest.mark.sanitizer, pytest.mark.interpreter
on_gpu = pytest.mark.backends("reference-gpu", "cuda", "triton")

PAIRS = [(0, 5), (7, 1), (0, 2), (4, 4)]


def create_layer(ops, layout="contiguous", block_count=8):
    return apply_layout(
        ops.randn(block_count, 16, 2, 64), ops.randn(block_count, 16, 2, 64), layout
    )


def copy_to_host(tensor, pinned):
    host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=pinned)
    return host.copy_(tensor)


def get_expected_targets(sources, targets, pairs):
    """Return the expected `targets` after the block `pairs` are copied from `sources`."""
    read, written = torch.as_tensor(pairs).long().cpu().view(-1, 2).t()
    results = [target.clone() for target in targets]
    for source, result in zip(sources, results):
        result[written] = source[read].to(result.device)
    return results


def assert_all_same(tensors, expected):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    for index, pair in enumerate(zip(tensors, expected)):
        assert_same_bits(*pair, f"tensor {index}")


@sanitizer
@interpreter
@pytest.mark.parametrize("layout", [*LAYOUTS, "view"])
def test_copy_in_each_layout(ops, layout):
    layers = [create_layer(ops, layout) for _ in range(3)]
    tensors = [tensor for pair in layers for tensor in pair]
    expected = get_expected_targets(tensors, tensors, PAIRS)
    ops.copy_blocks(layers, ops.tensor(PAIRS))
    assert_all_same(tensors, expected)


@sanitizer
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.int64], ids=str)
def test_copy_of_differently_strided_tensors_preserves_their_gaps(ops, dtype):
    memory = torch.randint(100, (5, 8, 4, 6, 9), device=ops.device).to(dtype)
    expected = memory.clone()

    def get_views(buffer):
        return [
            buffer[0],
            buffer[1, :, 1:, ::2, 1:8],
            buffer[2, :, 0, 0, 3],
            buffer[3, :, ::2, :5, ::2],
            buffer[4, ..., :0],
        ]

    for view, result in zip(
        get_views(expected), get_expected_targets(get_views(memory), get_views(memory), PAIRS)
    ):
        view.copy_(result)
    ops.copy_blocks(get_views(memory), PAIRS)
    assert_same_bits(memory, expected)


@pytest.mark.parametrize("form", ["list", "dict", "host", "int64", "strided", "transposed"])
def test_forms_of_pairs(ops, form):
    pairs = {
        "list": PAIRS,
        "dict": {0: [5, 2], 7: 1, 4: 4},
        "host": torch.tensor(PAIRS, dtype=torch.int32),
        "int64": ops.tensor(PAIRS, torch.int64),
        "strided": make_strided(ops.tensor(PAIRS)),
        "transposed": ops.tensor(PAIRS).t().contiguous().t(),
    }[form]
    cache, _ = create_layer(ops)
    expected = get_expected_targets([cache], [cache], PAIRS)
    ops.copy_blocks(cache, pairs)
    assert_all_same([cache], expected)


def test_nothing_to_move(ops):
    caches, others = create_layer(ops), create_layer(ops)
    expected = [cache.clone() for cache in caches]
    for pairs in ([], {}, ops.tensor([]), ops.tensor([]).view(0, 2)):
        ops.copy_blocks(caches, pairs)
        ops.swap_blocks(others, caches, pairs)
    ops.copy_blocks([], PAIRS)
    assert_all_same(caches, expected)


@sanitizer
def test_copy_over_many_layers(ops):
    memory = ops.randn(700, 8, 4, 8)
    expected = get_expected_targets([memory.transpose(0, 1)], [memory.transpose(0, 1)], PAIRS)
    ops.copy_blocks(memory.unbind(), ops.tensor(PAIRS))
    assert_all_same([memory.transpose(0, 1)], expected)


@pytest.mark.parametrize(("pair_count", "block_elements"), [(70000, 8), (3, 300000)])
def test_many_pairs_or_large_blocks(ops, pair_count, block_elements):
    cache = ops.randn(2 * pair_count, block_elements)
    pairs = torch.randperm(2 * pair_count, device=ops.device).view(-1, 2)
    expected = get_expected_targets([cache], [cache], pairs)
    ops.copy_blocks(cache, pairs)
    assert_all_same([cache], expected)


@sanitizer
@on_all_backends
@pytest.mark.parametrize(
    ("pairs", "applied_pairs"),
    [
        ([(0, 1), (1, 2)], [(1, 2)]),
        ([(0, 2), (1, 2)], []),
        ([(0, 1), (1, 0)], []),
        ([(0, 8)], []),
        ([(-1, 0), (2**32, 1), (2, 2**32 + 3)], []),
    ],
    ids=str,
)
def test_invalid_pairs_are_skipped(ops, pairs, applied_pairs):
    caches = create_layer(ops)
    with pytest.raises(pagedkv.MetadataError, match=r"copy_blocks: pairs\[0\]"):
        ops.copy_blocks(caches, pairs)
    expected = get_expected_targets(caches, caches, [*applied_pairs, (6, 7)] if ops.on_gpu else [])
    if ops.on_gpu:
        with expect_metadata_error(ops, "copy_blocks"):
            ops.copy_blocks(caches, ops.tensor([*pairs, (6, 7)], torch.int64))
    assert_all_same(caches, expected)


@on_kernels
def test_one_conflict_among_many_pairs(ops):
    cache = ops.randn(10000, 8)
    pairs = torch.randperm(10000, device=ops.device).view(-1, 2)
    pairs[-1, 1] = pairs[0, 1]
    expected = get_expected_targets([cache], [cache], pairs[1:-1])
    with expect_metadata_error(ops, "copy_blocks"):
        ops.copy_blocks(cache, pairs)
    assert_all_same([cache], expected)


@sanitizer
@interpreter
def test_swap_between_layouts_on_one_device(ops):
    sources, targets = create_layer(ops, "head-major"), create_layer(ops, "halves", block_count=3)
    pairs = [(0, 1), (1, 0), (7, 2)]
    expected = get_expected_targets(sources, targets, pairs)
    ops.swap_blocks(sources, targets, ops.tensor(pairs))
    assert_all_same(targets, expected)
    with pytest.raises(pagedkv.MetadataError, match="another pair's source"):
        ops.swap_blocks(sources, sources, pairs)


@sanitizer
@on_gpu
@pytest.mark.parametrize("layout", ["contiguous", "interleaved", "packed"])
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
def test_swap_out_and_in(ops, pinned, layout):
    gpu = [*create_layer(ops, layout), *create_layer(ops, layout)]
    host = [copy_to_host(-tensor[:6], pinned) for tensor in gpu]
    swap_out_pairs, swap_in_pairs = [(7, 0), (0, 5), (5, 2)], [(5, 7), (0, 1), (1, 0)]
    expected_host = get_expected_targets(gpu, host, swap_out_pairs)
    expected_gpu = get_expected_targets(expected_host, gpu, swap_in_pairs)
    ops.swap_blocks(gpu, host, ops.tensor(swap_out_pairs))
    ops.swap_blocks(host, gpu, swap_in_pairs)
    assert_all_same(host + gpu, expected_host + expected_gpu)


@on_gpu
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
def test_invalid_swap_pairs_are_skipped(ops, pinned):
    gpu = create_layer(ops)
    host = [copy_to_host(-tensor[:4], pinned) for tensor in gpu]
    expected = get_expected_targets(gpu, host, [(7, 3)])
    with expect_metadata_error(ops, "swap_blocks"):
        ops.swap_blocks(gpu, host, ops.tensor([(0, 4), (8, 0), (1, 1), (2, 1), (7, 3)]))
    assert_all_same(host, expected)


@on_kernels
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
def test_host_pairs_may_be_overwritten_after_the_call(ops, pinned):
    gpu = create_layer(ops)
    host = [copy_to_host(-tensor, True) for tensor in gpu]
    pairs = torch.tensor(PAIRS, pin_memory=pinned)
    expected = get_expected_targets(gpu, host, PAIRS)
    ops.swap_blocks(gpu, host, pairs)  # warm up, so that no first-call work outlasts the stall
    torch.cuda.synchronize()
    for tensor, source in zip(host, gpu):
        tensor.copy_(-source)
    torch.cuda._sleep(20_000_000)
    ops.swap_blocks(gpu, host, pairs)
    pairs.fill_(3)
    assert_all_same(host, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_move_spec_covers_exactly_the_bytes_of_a_block(layout):
    """The reference indexes tensors, so without a GPU no other test reads a `MoveSpec`."""
    cache = torch.zeros(2, 8, 2, 16, dtype=torch.float16)
    source, target = (
        apply_layout(cache, cache, layout)[0],
        apply_layout(cache, cache, layout)[0].contiguous(),
    )
    specs = [TensorSpec(t.shape, t.stride(), t.dtype, t.device) for t in (source, target)]
    spec = block_copy._build_move_spec("swap_blocks", source.device, *specs, in_place=False)
    addresses = torch.arange(1 << 13)
    spec_offsets, actual = [], []
    for tensor, strides in ((source, spec.source_strides), (target, spec.target_strides)):
        byte_offsets = addresses.as_strided((2, *spec.counts, spec.segment_bytes), (*strides, 1))
        spec_offsets.append(byte_offsets.flatten().tolist())
        elements = addresses.as_strided((*tensor.shape, 2), (*(2 * s for s in tensor.stride()), 1))
        actual.append(elements.flatten().tolist())
    assert sorted(zip(*spec_offsets)) == sorted(zip(*actual))
    assert spec.segment_bytes == 512 or not source[0].is_contiguous()
