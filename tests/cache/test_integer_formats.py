"""int8 and int4 caches: their bytes, and attention on those bytes."""

import math

import pytest
import torch

import pagedkv
from tests.support.assertions import check_metadata_error, expect_metadata_error
from tests.support.batch import Batch, replace_entry
from tests.support.cache_bytes import assert_same_bytes
from tests.support.cases import (
    Case,
    create_sized_case,
    each_data,
    each_dtype,
    each_format,
    each_kind,
    each_mainloop,
    format_options,
    on_all_backends,
    without_triton,
)
from tests.support.reference import assert_same_bits

sanitizer, interpreter = pytest.mark.sanitizer, pytest.mark.interpreter

HADAMARD = torch.tensor([[(-1) ** bin(i & j).count("1") for j in range(64)] for i in range(64)]) / 8
UNWRITTEN_BYTE = 0xEE

# (values, codes, scale and offset), derived from the formulas in docs/quantised.md.
INT8_ROWS = [
    # Scale 1 and offset 1. Ties go to even.
    ([-126, 128, 1, 2, 0, 1.5, 2.5, -1.5] + [17] * 8,
     "81 7f 00 01 ff 00 02 fe" + " 10" * 8, "803f 803f"),
    # 0.5 / 127 rounds to 129 / 32768, so 0.25 is 63.504 steps from the offset.
    ([0, 1, 0.25, 0.75] + [0.5] * 12, "81 7f c0 40" + " 00" * 12, "813b 003f"),
    ([-0.0] * 16, "00" * 16, "0000 0000"),
    ([math.inf] + [1] * 15, "00" * 16, "c07f c07f"),
]  # fmt: skip
INT4_STEPS = torch.tensor([*range(16), *range(15, -1, -1), *[5] * 16, 0, 15, *[0] * 13, 3])
INT4_CODES = "20643175 a8ecb9fd df9bce8a 57134602 55555555 55555555 00000f00 00000030"
INT4_ROWS = [
    (INT4_STEPS, INT4_CODES, "803f 80c1"),  # -16 + 1 * (16 + code)
    (INT4_STEPS / 4 - 2, INT4_CODES, "803e c0c0"),  # -6 + 0.25 * (16 + code)
    ([3] * 64, "00" * 32, "0000 4040"),
    ([math.nan] + [1] * 63, "00" * 32, "c07f c07f"),
]


def allocate_filled_caches(ops, kv_format, *shape, **options):
    caches = pagedkv.allocate_cache(*shape, dtype=kv_format, device=ops.device, **options)
    return [cache.fill_(UNWRITTEN_BYTE) for cache in caches]


def create_documented_block(ops, kv_format):
    """Return `(k, v, block)`: two tokens of two heads, and the bytes that encode `k` or `v`."""
    rows = INT8_ROWS if kv_format == "int8" else INT4_ROWS
    text = ""
    for (_, codes0, factors0), (_, codes1, factors1) in (rows[:2], rows[2:]):
        text += codes0 + codes1 + factors0 + factors1 + f"{UNWRITTEN_BYTE:x}" * 8
    block = ops.tensor(list(bytes.fromhex(text)), torch.uint8).view(1, 2, 2, -1)
    v = torch.stack([torch.as_tensor(row[0]).float() for row in rows]).view(2, 2, -1)
    k = v @ HADAMARD if kv_format == "int4" else v
    return *(by_head.transpose(0, 1).half().to(ops.device) for by_head in (k, v)), block


@pytest.mark.parametrize(
    ("kv_format", "block_size", "widths"),
    [
        ("int8", 16, (132, 68)),
        ("int4", 16, (68, 36)),
        ("int4", 6, (72, 40)),
        ("int8", 3, (144, 80)),
    ],
)
def test_allocated_shapes(kv_format, block_size, widths):
    caches = pagedkv.allocate_cache(
        5, block_size, 2, 128, v_head_dim=64, dtype=kv_format, device="cpu"
    )
    for cache, width in zip(caches, widths):
        assert (cache.shape, cache.dtype) == ((5, block_size, 2, width), torch.uint8)
    k, v = pagedkv.gather_kv(*caches, [0, 7], kv_format=kv_format)
    assert_same_bits(k, torch.zeros(2, 2, 128).half())
    assert_same_bits(v, torch.zeros(2, 2, 64).half())


@interpreter
@on_all_backends
@each_format
def test_written_bytes_are_the_documented_ones(ops, kv_format):
    k, v, block = create_documented_block(ops, kv_format)
    caches = allocate_filled_caches(ops, kv_format, 1, 2, 2, k.shape[2])
    ops.write_kv(k, v, *caches, ops.tensor([0, 1]), kv_format=kv_format)
    assert_same_bytes(caches[1], block, "v_cache")
    assert_same_bytes(caches[0], block, "k_cache")


@interpreter
@on_all_backends
@each_format
def test_documented_bytes_are_read(ops, kv_format):
    *expected, block = create_documented_block(ops, kv_format)
    if kv_format == "int8":
        for rows in expected:
            rows[0, 0, 5:8] = rows.new_tensor([1, 3, -1])
            rows[1, 0, :4] = 0.5 + ops.tensor([-127, 127, -64, 64]) * 129 / 32768
    gathered = ops.gather_kv(block, block.clone(), ops.tensor([0, 1]), kv_format=kv_format)
    for actual, rows in zip(gathered, expected):
        rows[1, 1] = math.nan
        torch.testing.assert_close(actual, rows, rtol=0, atol=0, equal_nan=True)


def create_edge_case_rows(row_count, head_count, head_dim, dtype):
    """Return rows of every magnitude in `dtype`: some offset, constant, tied or not finite."""
    limits = torch.finfo(dtype)
    exponents = torch.empty(row_count, head_count, 1).uniform_(
        math.log2(limits.tiny) - 6, math.log2(limits.max) - 2
    )
    exponents[::2] = exponents[::2] % 4
    rows = torch.randn(row_count, head_count, head_dim) * 2**exponents
    rows[1::5] += 30 * 2 ** exponents[1::5]
    rows[2::9] = rows[2::9, :, :1]
    rows[4::9] = torch.randint(-254, 255, rows[4::9].shape) / 2
    rows[0, 0], rows[6, 0], rows[8, 0, 3], rows[10, 0, -1] = 0, -0.0, math.nan, -math.inf
    rows[12, 0, :2] = torch.tensor([limits.max, -limits.max])
    return rows.to(dtype)


def check_against_the_reference(
    ops, kv_format, dtype, dims=(128, 128), block_size=16, head_count=2
):
    ops.require(dtype)
    block_count = -(-400 // block_size)
    fused = torch.cat([create_edge_case_rows(300, head_count, dim, dtype) for dim in dims], 2)
    slots = torch.randperm(block_count * block_size)[:290]
    slots[13::17] = -1
    caches = allocate_filled_caches(
        ops, kv_format, block_count, block_size, head_count, dims[0], v_head_dim=dims[1]
    )
    expected = [cache.cpu().clone() for cache in caches]

    pagedkv.write_kv(*fused.split(dims, 2), *expected, slots, kv_format=kv_format)
    device_rows = fused.to(ops.device).split(dims, 2)
    ops.write_kv(*device_rows, *caches, slots.to(ops.device), kv_format=kv_format)
    for name, actual, expected_tensor in zip("vk", caches[::-1], expected[::-1]):
        assert_same_bytes(actual, expected_tensor, f"{name}_cache")

    options = {"kv_format": kv_format, "dtype": dtype}
    gathered = ops.gather_kv(*caches, slots.to(ops.device), **options)
    for actual, expected_tensor in zip(gathered, pagedkv.gather_kv(*expected, slots, **options)):
        torch.testing.assert_close(actual.cpu(), expected_tensor, rtol=0, atol=0, equal_nan=True)


@sanitizer
@interpreter
@pytest.mark.backends("reference-gpu", "cuda", "triton")
@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_backends_store_the_bytes_of_the_reference(ops, kv_format, dtype):
    check_against_the_reference(ops, kv_format, dtype)


# (kv_format, head_dim, v_head_dim, block_size)
SHAPES = [
    *(("int8", 64, 64, 32), ("int8", 256, 256, 16), ("int8", 80, 80, 16), ("int8", 16, 16, 16)),
    *(("int8", 128, 128, 1), ("int8", 192, 128, 3), ("int8", 64, 48, 6), ("int8", 128, 128, 128)),
    *(("int4", 64, 64, 16), ("int4", 256, 256, 32), ("int4", 192, 192, 16), ("int4", 128, 128, 32)),
    *(("int4", 64, 64, 1), ("int4", 128, 128, 3), ("int4", 192, 128, 24), ("int4", 128, 64, 272)),
]


def parametrize_shapes(*backends):
    """Parametrize over `SHAPES` on `backends`. Triton compiles each, so it runs only two."""
    marks = [pytest.mark.backends(*backends), pytest.mark.backends(*backends, "triton")]
    shapes = [pytest.param(*shape, marks=marks[shape[3] == 3]) for shape in SHAPES]
    return pytest.mark.parametrize(("kv_format", "head_dim", "v_head_dim", "block_size"), shapes)


@sanitizer
@parametrize_shapes("cuda")
def test_bytes_of_every_shape(ops, kv_format, head_dim, v_head_dim, block_size):
    check_against_the_reference(ops, kv_format, torch.half, (head_dim, v_head_dim), block_size, 3)


@each_format
@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_round_trip_is_within_a_step(kv_format, magnitude):
    torch.manual_seed(0)
    k, v = magnitude * (torch.randn(2, 64, 2, 128) + torch.randn(2, 64, 2, 1))
    caches = pagedkv.allocate_cache(4, 16, 2, 128, dtype=kv_format, device="cpu")
    pagedkv.write_kv(k, v, *caches, range(64), kv_format=kv_format)
    rows = [k, v, *pagedkv.gather_kv(*caches, range(64), kv_format=kv_format, dtype=torch.float32)]
    if kv_format == "int4":
        rows[::2] = [(keys.unflatten(2, (2, 64)) @ HADAMARD).flatten(2) for keys in rows[::2]]
    for original, stored in zip(rows, rows[2:]):
        step = (original.amax(2) - original.amin(2)) / (254 if kv_format == "int8" else 15)
        # Half a step, plus the error of rounding the scale and the offset to bfloat16.
        assert ((stored - original).abs().amax(2) <= 0.6 * step).all()


@each_format
def test_slot_past_the_end(ops, kv_format):
    caches = allocate_filled_caches(ops, kv_format, 2, 16, 2, 128)
    rows = ops.randn(1, 2, 128)
    with expect_metadata_error(ops, "write_kv"):
        ops.write_kv(rows, rows, *caches, ops.tensor([32]), kv_format=kv_format)
    assert all((cache == UNWRITTEN_BYTE).all() for cache in caches)
    with expect_metadata_error(ops, "gather_kv"):
        k, v = ops.gather_kv(*caches, ops.tensor([32]), kv_format=kv_format)
        assert k.isnan().all() and v.isnan().all()


@each_format
def test_copies_and_swaps_carry_the_scales(ops, kv_format):
    caches = allocate_filled_caches(ops, kv_format, 4, 16, 2, 128)
    host = pagedkv.allocate_cache(
        2, 16, 2, 128, dtype=kv_format, device="cpu", pin_memory=ops.on_gpu
    )
    k, v = ops.randn(2, 16, 2, 128) * ops.tensor(range(1, 17))[:, None, None]
    slots = ops.tensor(range(16))
    ops.write_kv(k, v, *caches, slots, kv_format=kv_format)
    ops.copy_blocks([caches], [(0, 2)])
    ops.swap_blocks([caches], [host], [(2, 1)])
    ops.swap_blocks([host], [caches], [(1, 3)])
    written = ops.gather_kv(*caches, slots, kv_format=kv_format)
    for pair in zip(ops.gather_kv(*caches, slots + 48, kv_format=kv_format), written):
        assert_same_bits(*pair)
    assert_same_bits(ops.gather_kv(caches[0], None, slots, kv_format=kv_format)[0], written[0])


@sanitizer
@each_data
@each_kind
@each_format
def test_attention(ops, kv_format, kind, data):
    """With uniform scores, only the values and the masks can cause an error."""
    Batch(ops, create_sized_case(ops, kind, kv_format=kv_format, data=data)).check()


@interpreter
@on_all_backends
@each_format
def test_attention_on_a_few_tokens(ops, kv_format):
    Batch(ops, Case([2, 17, 40], kv_format=kv_format)).check()
    Batch(ops, Case([2, 17, 40], [2, 1, 20], kv_format=kv_format)).check()


@parametrize_shapes("reference", "cuda")
def test_attention_on_every_shape(ops, kv_format, head_dim, v_head_dim, block_size):
    shape = {"head_dim": head_dim, "v_head_dim": v_head_dim, "block_size": block_size}
    for kind in ops.select_size(("small-decode", "large-decode", "mixed"), ("small-verify",)):
        for dtype in filter(ops.supports, [torch.float16, torch.bfloat16][: ops.select_size(2, 1)]):
            Batch(
                ops, create_sized_case(ops, kind, kv_format=kv_format, dtype=dtype, **shape)
            ).check()


OPTIONS = [
    {"dtype": torch.bfloat16},
    {"q_heads": 32, "kv_heads": 8, "layout": "interleaved", "plan": True},
    {"q_heads": 3, "kv_heads": 3, "table": "flat", "index_dtype": torch.int64},
    {"q_heads": 28, "kv_heads": 1},
    {"window": 37},
    {"causal": False, "window": (21, 5)},
    {"sinks": True, "softcap": 5.0, "alibi": "heads", "scale": 0.05},
]


@pytest.mark.backends("cuda")
@each_kind
@each_format
@pytest.mark.parametrize("options", OPTIONS, ids=format_options)
def test_each_option(ops, options, kv_format, kind):
    Batch(ops, create_sized_case(ops, kind, kv_format=kv_format, **options)).check()


@each_format
def test_options_together(ops, kv_format):
    options = {"window": 37, "sinks": True, "softcap": 5.0, "layout": "interleaved", "plan": True}
    case = create_sized_case(ops, "mixed", kv_format=kv_format, dtype=torch.bfloat16, **options)
    Batch(ops, case.replace(kv_starts=[5] * len(case.lengths))).check()


@without_triton
@each_mainloop
@each_format
@each_dtype
def test_keys_with_outliers_and_values_far_from_zero(ops, dtype, kv_format, query_count):
    def fill(q, k, v):
        k[..., 5] += 12
        k[..., 70] *= 6
        v += 20 * ops.randn(*v.shape[:2], 1)

    case = Case([ops.select_size(900, 50), 33], kv_format=kv_format, dtype=dtype, scale=0.03)
    Batch(ops, case.with_queries(query_count), fill).check()


@pytest.mark.parametrize("kind", ["small-decode", "large-verify", "prefill"])
@each_format
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float16, -13), (torch.float16, 11), (torch.bfloat16, -60), (torch.bfloat16, 60)],
    ids=str,
)
def test_tiny_and_huge_rows(ops, dtype, exponent, kv_format, kind):
    """A bfloat16 scale of a tiny row has no exact float16."""
    magnitude = 2.0**exponent

    def fill(q, k, v):
        k *= magnitude
        v *= magnitude

    case = create_sized_case(
        ops, kind, kv_format=kv_format, dtype=dtype, scale=128**-0.5 / magnitude
    )
    batch = Batch(ops, case, fill)
    out, lse = batch.run()
    batch.v /= magnitude  # so that no absolute tolerance hides an error
    batch.assert_close_to_reference(out / magnitude, lse)


@without_triton
@each_mainloop
@each_format
def test_rows_beyond_float16_are_correct_or_not_finite(ops, kv_format, query_count):
    def fill(q, k, v):
        v[7, 0, :2] = v.new_tensor([-65504, 60000])

    batch = Batch(ops, Case([40, 33], kv_format=kv_format).with_queries(query_count), fill)
    out, lse = batch.run()
    finite = out.isfinite().all(2).all(1)
    assert finite[query_count:].all()
    batch.assert_close_to_reference(out, lse, row_mask=finite)


@each_mainloop
@each_format
@pytest.mark.parametrize("tensor_index", [1, 2], ids=["key", "value"])
def test_row_that_is_not_finite_gives_nan(ops, tensor_index, kv_format, query_count):
    def fill(*tokens):
        tokens[tensor_index][7, 0, 3] = math.inf

    batch = Batch(ops, Case([40, 33], kv_format=kv_format).with_queries(query_count), fill)
    out, _ = batch.run()
    assert out[:query_count, :4].isnan().all()
    assert out[:query_count, 4:].isfinite().all() and out[query_count:].isfinite().all()


@sanitizer
@each_mainloop
@each_format
@pytest.mark.parametrize("other_sequence_count", [1, 44])
@pytest.mark.parametrize("block", [-1, 2**31 - 1])
def test_block_outside_the_cache(ops, block, other_sequence_count, kv_format, query_count):
    lengths = [ops.select_size(2500, 70), *[33] * ops.select_size(other_sequence_count, 1)]
    batch = Batch(ops, Case(lengths, kv_format=kv_format).with_queries(query_count))
    check_metadata_error(
        batch, slice(query_count), **replace_entry(batch, "block_table", (0, 3), block)
    )
