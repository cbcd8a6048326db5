"""allocate_cache, write_kv and gather_kv."""

import math

import pytest
import torch

import pagedkv
from pagedkv.formats import fp8
from tests.support.assertions import expect_metadata_error
from tests.support.batch import make_strided
from tests.support.cache_bytes import apply_layout
from tests.support.cases import LAYOUTS, on_all_backends, on_kernels
from tests.support.reference import assert_same_bits

sanitizer, interpreter = pytest.mark.sanitizer, pytest.mark.interpreter


def check_round_trip(
    ops, slots, *, row_count=None, block_count=4, block_size=16, head_count=2, dims=(128, 128),
    dtype=torch.float16, layout="contiguous", kv_format=None, scales=(None, None),
):  # fmt: skip
    """Write and gather, and compare every byte of the caches with plain indexing."""
    ops.require(dtype)
    fused = ops.randn(row_count or len(slots), head_count * sum(dims), dtype=dtype)
    k, v = (
        chunk.unflatten(1, (head_count, -1))
        for chunk in fused.split([head_count * dim for dim in dims], 1)
    )
    before, after, gathered = [], [], []
    for new, scale in zip((k, v), scales):
        new, old = (
            new[: len(slots)],
            ops.randn(block_count, block_size, *new.shape[1:], dtype=dtype),
        )
        read = new
        if kv_format is not None:
            scale = torch.as_tensor(scale, device=ops.device).reshape(-1, 1)
            old, new = fp8.encode(old, kv_format), fp8.encode(new / scale, kv_format)
            read = (fp8.decode(new, kv_format) * scale).to(dtype)
        before.append(old.clone())
        old.flatten(0, 1)[slots[slots >= 0].long()] = new[slots >= 0]
        after.append(old)
        gathered.append(read.masked_fill((slots < 0)[:, None, None], 0))

    caches = apply_layout(*before, layout)
    options = {"kv_format": kv_format, "k_scale": scales[0], "v_scale": scales[1]}
    ops.write_kv(k, v, *caches, slots, **options)
    for name, cache, expected in zip("kv", caches, apply_layout(*after, layout)):
        assert_same_bits(cache, expected, f"{name}_cache")
    results = ops.gather_kv(*caches, slots, dtype=dtype, **options)
    for name, result, expected in zip("kv", results, gathered):
        assert_same_bits(result, expected, f"gathered {name}")


def draw_slots(ops, slot_count, capacity):
    """Return `slot_count` distinct slots below `capacity`, with every seventh replaced by -1."""
    slots = torch.randperm(capacity, device=ops.device)[:slot_count]
    slots[::7] = -1
    return slots


@sanitizer
@interpreter
@on_all_backends
def test_negative_slots_and_extra_rows_are_skipped(ops):
    check_round_trip(ops, ops.tensor([3, -1, 63, -1, 16]), row_count=8)


def test_int64_and_strided_slots(ops):
    check_round_trip(ops, make_strided(ops.tensor([3, -(2**32) + 5, 63, 0], torch.int64)))


@sanitizer
@interpreter
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kv_format", [None, "e4m3"])
def test_layouts(ops, kv_format, layout):
    scales = (0.01, 0.3) if kv_format else (None, None)
    check_round_trip(
        ops, draw_slots(ops, 37, 64), layout=layout, kv_format=kv_format, scales=scales
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kv_format", [None, "e4m3", "e5m2"])
@pytest.mark.parametrize("layout", ["contiguous", "packed"])
def test_dtypes_and_scale_tensors(ops, layout, kv_format, dtype):
    scales = (None, None)
    if kv_format is not None:
        scales = (ops.tensor([0.004, 0.7], torch.float32), ops.tensor(0.11, torch.float32))
    storage = {"layout": layout, "kv_format": kv_format, "scales": scales}
    check_round_trip(ops, draw_slots(ops, 37, 64), dtype=dtype, **storage)


@sanitizer
@pytest.mark.parametrize("kv_format", [None, "e5m2"])
@pytest.mark.parametrize(
    ("block_size", "head_count", "dims"),
    [(1, 1, (8, 8)), (3, 5, (120, 120)), (48, 128, (192, 128)), (1072, 1, (576, 512))],
)
def test_shapes(ops, block_size, head_count, dims, kv_format):
    shape = {"block_count": 9, "block_size": block_size, "head_count": head_count, "dims": dims}
    scales = (1.0, 2.0) if kv_format else (None, None)
    slots = draw_slots(ops, 50, 9 * block_size)
    check_round_trip(ops, slots, kv_format=kv_format, scales=scales, **shape)


@on_kernels
@pytest.mark.parametrize("layout", ["contiguous", "packed"])
def test_more_tokens_than_a_grid_axis(ops, layout):
    check_round_trip(ops, draw_slots(ops, 70000, 80000), block_count=5000, layout=layout)


@sanitizer
@interpreter
@on_all_backends
@pytest.mark.parametrize("slot", [64, 2**32 + 1])
def test_slot_past_the_end(ops, slot):
    memory = torch.zeros(2, 6, 16, 2, 128, dtype=torch.float16, device=ops.device)
    caches, rows = memory[:, 1:5], ops.randn(3, 2, 128)
    slots = ops.tensor([3, slot, 63], torch.int64)
    expected = memory.clone()
    with expect_metadata_error(ops, "write_kv"):
        ops.write_kv(rows, rows, *caches, slots)
    if ops.defers_errors:
        expected[:, 1, 3], expected[:, 4, 15] = rows[0], rows[2]
    assert_same_bits(memory, expected)

    with expect_metadata_error(ops, "gather_kv"):
        gathered = ops.gather_kv(*caches, slots)
    if ops.defers_errors:
        for result in gathered:
            assert result[1].isnan().all() and torch.equal(result[::2], rows[::2])


def test_slots_from_the_host(ops):
    caches = pagedkv.allocate_cache(4, 16, 2, 128, dtype=torch.float16, device=ops.device)
    rows = ops.randn(2, 2, 128)
    with pytest.raises(pagedkv.MetadataError, match="slots must be below 64.*got 64"):
        ops.write_kv(rows, rows, *caches, [0, 64])
    ops.write_kv(rows, rows, *caches, [])
    assert not caches[0].any()
    assert ops.gather_kv(*caches, [])[1].shape == (0, 2, 128)
    ops.write_kv(rows, rows, *caches, range(5, 7))
    assert_same_bits(ops.gather_kv(*caches, [5, 6], dtype=torch.float32)[1], rows.float())


@sanitizer
@interpreter
def test_values_as_a_view_of_the_keys(ops):
    k_cache, separate = pagedkv.allocate_cache(4, 16, 1, 576, dtype=torch.half, device=ops.device)
    k, slots = ops.randn(4, 1, 576), ops.tensor([9, 40, 1, 63])
    ops.write_kv(k[:2], None, k_cache, k_cache[..., :512], slots[:2])
    ops.write_kv(k[2:], None, k_cache, None, slots[2:])
    assert_same_bits(ops.gather_kv(k_cache, k_cache[..., :512], slots)[1], k[..., :512])
    keys, values = ops.gather_kv(k_cache, None, slots)
    assert torch.equal(keys, k) and values is None
    with pytest.raises(ValueError, match="v may be None only"):
        ops.write_kv(k, None, k_cache, separate, slots)


def write_and_gather(ops, values, kv_format):
    """Return the bytes that `write_kv` stores for `values`, and the result of gathering them."""
    rows = values.view(-1, 2, 128)
    caches = pagedkv.allocate_cache(len(rows), 1, 2, 128, dtype=kv_format, device=ops.device)
    slots = torch.arange(len(rows), device=ops.device)
    options = {"kv_format": kv_format, "k_scale": 1.0, "v_scale": 1.0}
    ops.write_kv(rows, rows, *caches, slots, **options)
    return caches[1].flatten(), ops.gather_kv(*caches, slots, **options)[1].flatten()


@interpreter
def test_fp8_saturates_and_rounds_to_even(ops):
    values = [448, 465, 1000, -1000, 2**-9, 2**-10, math.inf, -math.inf]
    codes, _ = write_and_gather(ops, ops.tensor(values * 32, torch.float16), "e4m3")
    assert bytes(codes[:8].tolist()).hex(" ") == "7e 7e 7e fe 01 00 7e fe"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kv_format", ["e4m3", "e5m2"])
def test_every_16_bit_value_to_fp8_and_back(ops, kv_format, dtype):
    ops.require(dtype)
    values = torch.arange(-32768, 32768, device=ops.device).to(torch.int16).view(dtype)
    codes, gathered = write_and_gather(ops, values, kv_format)
    expected, nan = fp8.encode(values, kv_format), values.isnan()
    assert_same_bits(codes.masked_fill(nan, 0), expected.masked_fill(nan, 0))
    assert_same_bits(gathered[~nan], fp8.decode(expected, kv_format).half()[~nan])
    assert fp8.decode(codes[nan], kv_format).isnan().all() and gathered[nan].isnan().all()


@on_kernels
@pytest.mark.slow
@pytest.mark.parametrize("interleaved", [False, True])
def test_offsets_beyond_32_bits(ops, interleaved):
    if torch.cuda.mem_get_info(ops.device)[0] < 10 << 30:
        pytest.skip("needs 10 GiB of free GPU memory")
    block = 65536 if interleaved else 131072
    shape = (block + 2, 2) if interleaved else (2, block + 2)
    memory = torch.zeros(*shape, 16, 8, 128, dtype=torch.float16, device=ops.device)
    caches = memory.unbind(int(interleaved))
    rows = ops.tensor(range(16), torch.float16)[:, None, None].repeat(1, 8, 128)
    slots = ops.tensor(range(16 * block, 16 * block + 16))

    def get_used_blocks():
        return [torch.nonzero(cache.amax((1, 2, 3))).flatten().tolist() for cache in caches]

    ops.write_kv(rows, rows, *caches, slots)
    assert get_used_blocks() == [[block]] * 2
    assert_same_bits(ops.gather_kv(*caches, slots)[1], rows)
    for query_count in (1, 4, 150):
        q = rows.new_zeros(query_count, 32, 128)
        pages = (ops.tensor([[block]]), ops.tensor([16]), ops.tensor([0, query_count]))
        assert (ops.paged_attention(q, *caches, *pages, causal=False) == 7.5).all()

    host = pagedkv.allocate_cache(1, 16, 8, 128, dtype=torch.half, device="cpu", pin_memory=True)
    ops.copy_blocks(caches, ops.tensor([[block, block + 1]]))
    ops.swap_blocks(caches, host, [(block + 1, 0)])
    ops.swap_blocks(host, caches, [(0, block - 1)])
    assert get_used_blocks() == [[block - 1, block, block + 1]] * 2
    assert_same_bits(caches[1][block - 1], rows)


def test_allocate_cache():
    k, v = pagedkv.allocate_cache(3, 16, 2, 192, v_head_dim=128, dtype=torch.half, device="cpu")
    assert (k.shape, v.shape, v.dtype) == ((3, 16, 2, 192), (3, 16, 2, 128), torch.float16)
    assert not k.any() and not v.any()
    assert pagedkv.allocate_cache(3, 16, 2, 64, dtype="e5m2", device="cpu")[0].dtype == torch.uint8
