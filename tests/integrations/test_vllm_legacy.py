"""Old vLLM's ops, called as its releases call them."""

import pytest
import torch

import pagedkv
from pagedkv.core import errors
from pagedkv.formats import fp8
from pagedkv.integrations import vllm_legacy
from tests.support import reference
from tests.support.batch import Batch
from tests.support.cache_bytes import apply_layout
from tests.support.cases import Case

NO_BLOCK_SPARSITY = (3, 0, 0, 64, 0)  # tp_rank, then no block-sparsity

# version, what follows `alibi_slopes`, and the format and scales that this means
TRAILING_ARGUMENTS = [
    ("0.2.1.post1", (), None, 1, 1),
    ("0.4.0.post1", ("auto",), None, 1, 1),
    ("0.4.0.post1", ("fp8_e5m2",), "e5m2", 1, 1),
    ("0.4.2", ("fp8", 1.0), "e5m2", 1, 1),
    ("0.4.3", ("auto", 0.5, *NO_BLOCK_SPARSITY), None, 1, 1),
    ("0.4.3+cu118", ("fp8", 0.5, *NO_BLOCK_SPARSITY), "e4m3", 0.5, 0.5),
    ("0.5.2", ("fp8_e5m2", 0.5, *NO_BLOCK_SPARSITY), "e5m2", 0.5, 0.5),
    ("0.5.3", ("fp8_e4m3", 0.5, 0.25, *NO_BLOCK_SPARSITY), "e4m3", 0.5, 0.25),
    ("0.6.6.post1", ("auto", 1.0, 1.0, *NO_BLOCK_SPARSITY), None, 1, 1),
]


def create_packed_caches(ops, blocks, dtype=torch.float16):
    return apply_layout(
        *torch.zeros(2, blocks, 16, 2, 64, dtype=dtype, device=ops.device), "packed"
    )


def round_to_format(rows, kv_format, scale):
    if kv_format is None:
        return rows
    return fp8.decode(fp8.encode(rows.float() / scale, kv_format), kv_format) * scale


@pytest.mark.parametrize("version, trailing_args, kv_format, k_scale, v_scale", TRAILING_ARGUMENTS)
def test_write_then_decode(legacy, version, trailing_args, kv_format, k_scale, v_scale):
    ops, vllm = legacy, vllm_legacy.ops_for(version)
    q, k, v = ops.randn(40, 12, 64).split([8, 2, 2], 1)
    q, caches = q[:2], create_packed_caches(ops, 5, torch.uint8 if kv_format else torch.float16)
    slots = ops.tensor([*range(64, 80), *range(16, 32), 0, *range(32, 38), -1])
    vllm.reshape_and_cache(
        k,
        v,
        *caches,
        slots,
        *trailing_args[: -len(NO_BLOCK_SPARSITY) if len(trailing_args) > 3 else None],
    )

    heads = ops.tensor([0, 0, 0, 0, 1, 1, 1, 1]) if version < "0.3" else 2
    slopes = ops.tensor([0.5**n for n in range(8)], torch.float32)
    batch = ops.tensor([[4, 1, 0], [2, 0, 0]]), ops.tensor([33, 6]), 16, 33, slopes
    first, second = torch.empty(2, *q.shape, dtype=q.dtype, device=q.device)
    vllm.paged_attention_v1(first, q, *caches, heads, 0.2, *batch, *trailing_args)
    vllm.paged_attention_v2(
        second, *ops.randn(3, 1), q, *caches, heads, 0.2, *batch, *trailing_args
    )

    k, v = round_to_format(k, kv_format, k_scale), round_to_format(v, kv_format, v_scale)
    expected = reference.compute_attention(q, k, v, [1, 1], [33, 6], scale=0.2, alibi_slopes=slopes)
    assert reference.find_mismatches(first, None, expected, [1, 1], [33, 6]) is None
    reference.assert_same_bits(second, first)


def test_decode_warns_of_a_length_beyond_its_table_and_continues(legacy):
    batch = Batch(legacy, Case([8192, 77], layout="packed", width=512))
    arguments, out = batch.arguments, torch.empty_like(batch.q)
    caches, seq_lens = (arguments["k_cache"], arguments["v_cache"]), legacy.tensor([8193, 77])
    metadata = (arguments["block_table"], seq_lens, 16, 8193)
    with pytest.warns(RuntimeWarning, match="beyond its block table"):
        vllm_legacy.paged_attention_v1(out, batch.q, *caches, 2, 128**-0.5, *metadata)
    batch.assert_close_to_reference(out)
    assert seq_lens.tolist() == [8193, 77]


@pytest.mark.backends("cuda", "triton")
def test_decode_replays_in_a_graph(legacy):
    batch = Batch(legacy, Case([2000, 1, 77], layout="packed"))
    inputs = batch.arguments
    out, lengths = torch.empty_like(batch.q), torch.zeros_like(inputs["seq_lens"])
    arguments = (out, batch.q, inputs["k_cache"], inputs["v_cache"], 2, 128**-0.5)
    arguments += (inputs["block_table"], lengths, 16, 1, None, "auto", 1.0, *NO_BLOCK_SPARSITY)
    decode = vllm_legacy.ops_for("0.4.3").paged_attention_v1
    decode(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decode(*arguments)
    lengths.copy_(inputs["seq_lens"])
    graph.replay()
    batch.assert_close_to_reference(out)


@pytest.mark.parametrize("version", ["0.3.3", "0.4.3", "0.6.6"])
@pytest.mark.parametrize("window, alibi", [(None, None), (None, "heads"), (12, None)])
def test_prefix_prefill_reads_new_tokens_from_k_and_v(legacy, version, window, alibi):
    ops = legacy
    cached, counts = [32, 0, 21], [20, 7, 1]
    kv_format = "e4m3" if version == "0.6.6" else None
    history = Batch(ops, Case(cached, layout="packed", alibi=alibi, kv_format=kv_format))
    inputs = history.arguments
    slopes = inputs.get("alibi_slopes")
    starts = [0, 20, 40] if version == "0.3.3" else [0, 20, 27]  # 0.3 pads each sequence
    q, k, v = ops.randn(starts[-1] + (20 if version == "0.3.3" else 1), 12, 128).split([8, 2, 2], 1)
    out = torch.empty_like(q)
    lengths = [old + new for old, new in zip(cached, counts)]
    caches = (inputs["k_cache"], inputs["v_cache"], inputs["block_table"])
    batch = (ops.tensor(starts, torch.int64), ops.tensor(lengths), ops.tensor(cached), 20)
    if kv_format:
        arguments = ("fp8", *caches, *batch, inputs["k_scale"], inputs["v_scale"])
    else:
        arguments = (*caches, *batch)
    vllm_legacy.ops_for(version).context_attention_fwd(q, k, v, out, *arguments, slopes, window)

    rows = [ops.tensor(list(range(s, s + n)), torch.int64) for s, n in zip(starts, counts)]
    keys, values = (
        torch.cat([torch.cat([prefix.float(), new[r].float()]) for prefix, r in zip(old, rows)])
        for old, new in ((history.k.split(cached), k), (history.v.split(cached), v))
    )
    token_rows = torch.cat(rows)
    expected = reference.compute_attention(
        q[token_rows], keys, values, counts, lengths, window=window, alibi_slopes=slopes
    )
    assert reference.find_mismatches(out[token_rows], None, expected, counts, lengths) is None


def run_prefix_prefill(ops, out, rows, caches, *storage):
    """Five new tokens follow 20 cached ones. `storage` is `kv_cache_dtype` and the scales."""
    metadata = [ops.tensor(values) for values in ([[1, 0]], [0], [25], [20])]
    vllm_legacy.context_attention_fwd(*rows, out, storage[0], *caches, *metadata, 5, *storage[1:])


def test_prefix_prefill_accepts_fp8_keys_in_groups_of_8(legacy):
    rows = legacy.randn(5, 12, 128).split([8, 2, 2], 1)
    k_cache, v_cache = fp8.encode(legacy.randn(2, 2, 16, 2, 128).float(), "e4m3")
    packed_keys, packed_values = apply_layout(k_cache, v_cache, "packed")
    keys_by_8 = k_cache.view(2, 16, 2, 16, 8).permute(0, 2, 3, 1, 4).contiguous()
    expected, out = legacy.randn(2, 5, 8, 128)
    run_prefix_prefill(legacy, expected, rows, (packed_keys, packed_values), "fp8", 0.5, 0.5)
    run_prefix_prefill(legacy, out, rows, (keys_by_8, packed_values), "fp8", 0.5, 0.5)
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["prefill", "strided-prefill", "gather", "convert"])
def test_an_earlier_error_does_not_interrupt_an_op(legacy, name):
    rows = legacy.randn(5, 12, 128).split([8, 2, 2], 1)
    caches = apply_layout(*legacy.randn(2, 2, 16, 2, 128), "packed")
    slots = legacy.tensor([0, 3, 17, 4, 9])
    codes = torch.full((5, 8, 128), 0x38, dtype=torch.uint8, device=legacy.device)
    fill = {
        "prefill": lambda out: run_prefix_prefill(legacy, out[0], rows, caches, "auto"),
        "strided-prefill": lambda out: run_prefix_prefill(
            legacy, out.view(5, 16, 128)[:, :8], rows, caches, "auto"
        ),
        "gather": lambda out: vllm_legacy.gather_cached_kv(*out[:, :, :2], *caches, slots),
        "convert": lambda out: vllm_legacy.convert_fp8(out[0], codes),
    }[name]
    expected, out = torch.zeros(2, 2, 5, 8, 128, dtype=torch.float16, device=legacy.device)
    fill(expected)
    errors.defer_error("write_kv", legacy.device)
    with pytest.raises(pagedkv.MetadataError, match="earlier write_kv"):
        fill(out)
        pagedkv.check_errors()
    assert expected.any()
    reference.assert_same_bits(out, expected)


def test_flash_layout_and_gather(legacy):
    k, v = legacy.randn(2, 3, 2, 64)
    slots, flash = legacy.tensor([17, 3, 31]), legacy.randn(2, 2, 16, 2, 64)
    vllm_legacy.reshape_and_cache_flash(k, v, flash[:, 0], flash[:, 1], slots, "auto")
    reference.assert_same_bits(flash[1, 1, 15], v[2])
    gathered = legacy.randn(2, 3, 2, 64)
    vllm_legacy.gather_cached_kv(
        *gathered, *apply_layout(flash[:, 0], flash[:, 1], "packed"), slots
    )
    reference.assert_same_bits(gathered, torch.stack([k, v]))


def test_convert_fp8(legacy):
    values = legacy.tensor([224, 1000, -1, 0.5, 0, 2**-10, 3, -3], torch.float16).repeat(3, 1)
    stored = torch.zeros(8, 3, dtype=torch.uint8, device=legacy.device).t()
    vllm_legacy.convert_fp8(stored, values, 0.5, "fp8")
    assert stored.tolist() == [[0x7E, 0x7E, 0xC0, 0x38, 0, 1, 0x4C, 0xCC]] * 3
    back = torch.empty_like(values)
    vllm_legacy.convert_fp8(back, stored, 0.5, "fp8_e4m3")
    assert torch.equal(back.float(), values.float().clamp(max=224))

    vllm_legacy.ops_for("0.4.0").convert_fp8_e5m2(values, stored)
    assert stored[0, :4].tolist() == [0x5B, 0x64, 0xBC, 0x38]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "fp8_shape, float_shape",
    [
        ((1, 1, 4, 16, 16), (1, 1, 8, 16, 8)),
        ((3, 2, 80, 8), (3, 2, 80, 8)),
        ((5,), (5,)),
        ((0,), (0,)),
    ],
    ids=str,
)
def test_convert_fp8_matches_elements_in_order(legacy, dtype, fp8_shape, float_shape):
    legacy.require(dtype)
    values = torch.zeros(float_shape, dtype=dtype, device=legacy.device)
    codes = torch.full(fp8_shape, 0x38, dtype=torch.uint8, device=legacy.device)
    vllm_legacy.convert_fp8(values, codes)
    assert values.eq(1).all()

    # The slice is not aligned to 16 bytes.
    codes = torch.randint(0x7F, (1 + codes.numel(),), dtype=torch.uint8, device=legacy.device)
    codes = codes[1:].view(fp8_shape)
    vllm_legacy.convert_fp8(values, codes)
    assert torch.equal(values.flatten().float(), fp8.decode(codes.flatten(), "e4m3"))
    encoded = torch.zeros_like(codes)
    vllm_legacy.convert_fp8(encoded, values)
    assert torch.equal(encoded, codes)


def test_convert_fp8_rejects_another_element_count():
    with pytest.raises(ValueError, match="same number of elements"):
        vllm_legacy.convert_fp8(torch.zeros(16), torch.zeros(8, dtype=torch.uint8))


@pytest.mark.parametrize(
    "heads, block_size, trailing_args, message",
    [
        (4, 16, (), "num_kv_heads must be key_cache's 2"),
        (torch.tensor([0, 1, 0, 1]), 16, (), "head_mapping must"),
        (2, 32, (), "block_size=32"),
        (2, 16, ("int8",), "kv_cache_dtype must be one of"),
        (2, 16, ("auto", 1.0, *NO_BLOCK_SPARSITY), "ops_for"),
        (2, 16, ("auto", 1.0, 1.0, 0, 16, 8, 64, 1), "no block-sparse"),
    ],
)
def test_decode_rejects(heads, block_size, trailing_args, message):
    caches = apply_layout(*torch.zeros(2, 1, 16, 2, 64), "packed")
    out, q = torch.zeros(2, 1, 4, 64)
    batch = torch.tensor([[0]]), torch.tensor([1]), block_size, 1, None
    with pytest.raises((ValueError, TypeError), match=message):
        vllm_legacy.paged_attention_v1(out, q, *caches, heads, 1.0, *batch, *trailing_args)


@pytest.mark.parametrize("version", ["0.2.0", "0.7.0", "0.26.0", "dev"])
def test_unsupported_versions_are_rejected(version):
    with pytest.raises(ValueError, match=f"0.2.1 to 0.6.x, got '{version}'"):
        vllm_legacy.ops_for(version)
