"""Small inputs of the kinds that break paged-attention kernels, on each mainloop."""

import math

import pytest
import torch

import pagedkv
from tests.support.assertions import assert_row_values, check_first_queries
from tests.support.batch import Batch, make_strided
from tests.support.cases import LAYOUTS, Case, each_data, each_mainloop, on_cuda
from tests.support.reference import assert_same_bits

sanitizer, interpreter = pytest.mark.sanitizer, pytest.mark.interpreter


@sanitizer
@each_mainloop
@each_data
@pytest.mark.parametrize(
    ("case", "values"),
    [
        pytest.param(Case([13]), [6], id="nan-beside-the-last-key"),
        pytest.param(Case([13], kv_format="e4m3"), [6.0], id="fp8-nan-beside-the-last-key"),
        pytest.param(Case([100], window=20), [89.5], id="freed-window-blocks"),
        pytest.param(Case([100], window=1), [99], id="window-of-one"),
        pytest.param(Case([100], window=(3, None)), [97.5], id="left-side-only"),
        pytest.param(Case([100, 9], kv_starts=[37, -4]), [68, 4], id="left-padding"),
        pytest.param(Case([17, 5]), [8, 2], id="exact-table"),
        pytest.param(Case([17, 5], width=16), [8, 2], id="invalid-unused-entries"),
        pytest.param(Case([17, 5], table="flat"), [8, 2], id="flat-table"),
        pytest.param(Case([17, 5], table="none"), [8, 2], id="unpaged"),
    ],
)
def test_mean_visible_position(ops, case, values, data, query_count):
    if case.kv_format is not None and data == "position":
        # A scale of 0.3 does not store integers exactly.
        Batch(ops, case.replace(data=data, period=16).with_queries(query_count)).check()
    else:
        check_first_queries(ops, case.replace(data=data), query_count, values)


@interpreter
@each_mainloop
def test_infinity_beside_the_last_key(ops, query_count):
    batch = Batch(ops, Case([13], data="position").with_queries(query_count))
    for name in ("k_cache", "v_cache"):
        batch.arguments[name].nan_to_num_(nan=math.inf)
    assert_row_values(batch.check()[0][:1], [6])


@sanitizer
@interpreter
@each_mainloop
def test_fully_masked_rows(ops, query_count):
    _, lse = check_first_queries(
        ops, Case([5, 0, 17, 0], data="position"), query_count, [2, 0, 8, 0]
    )
    assert_row_values(lse, [math.log(5), -math.inf, math.log(17), -math.inf])


@sanitizer
@each_mainloop
@pytest.mark.parametrize("sinks", [False, pytest.param(True, marks=interpreter)])
def test_rows_past_the_last_offset(ops, query_count, sinks):
    queries = [query_count, 0, 3 * query_count, 0]
    case = Case(
        [query_count + 4, 7, 3 * query_count, 0], queries, rows=8 * query_count, sinks=sinks
    )
    out, _ = Batch(ops, case).check()
    assert not out[4 * query_count :].any()


@each_mainloop
def test_rows_before_the_first_offset(ops, query_count):
    batch = Batch(ops, Case([300, 200], [query_count, query_count]))
    q = torch.cat([torch.full_like(batch.q[:1], math.nan)] * 3 + [batch.q])
    changes = {"q": q, "cu_seqlens_q": batch.arguments["cu_seqlens_q"] + 3}
    out, lse = ops.paged_attention(**{**batch.arguments, **changes}, return_lse=True)
    batch.assert_close_to_reference(out[3:], lse[3:])
    assert not out[:3].any() and lse[:3].isneginf().all()


@sanitizer
@pytest.mark.parametrize(
    "case",
    [
        Case([]),
        Case([], [], rows=8),
        Case([], [], rows=8, sinks=True, table="none"),
        Case([5, 9], [0, 0]),
        Case([5, 9], [0, 0], rows=200),
        Case([0, 0]),
        Case([0, 0], [200, 1], plan=True),
    ],
    ids=repr,
)
def test_nothing_to_attend(ops, case):
    out, _ = Batch(ops, case).check()
    assert not out.any()


@each_mainloop
def test_cache_of_no_blocks(ops, query_count):
    batch = Batch(ops, Case([0, 0], [query_count, query_count], width=2))
    batch.check(**{name: batch.arguments[name][:0] for name in ("k_cache", "v_cache")})


@interpreter
@pytest.mark.parametrize("table", ["dense", "none"])
def test_causal_mask_is_aligned_to_the_end(ops, table):
    out, _ = Batch(ops, Case([20], [4], data="position", table=table)).check()
    assert_row_values(out, [8, 8.5, 9, 9.5])
    batch = Batch(ops, Case([2], [4], data="position", table=table), lambda q, k, v: v.add_(1))
    assert_row_values(batch.check()[0], [0, 0, 1, 1.5])


@each_mainloop
@each_data
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"causal": False, "window": (70, 9), "q_offsets": [100, -20, 130]},
        {"causal": False, "window": (None, 0), "alibi": "sequences"},
        {"q_offsets": [1000, -3, 17], "kv_starts": [0, 70, 500]},
        {"q_offsets": [2**40, -(2**40), 0], "index_dtype": torch.int64},
        {"window": 2**40},
        {"window": 130, "alibi": "heads", "sinks": True, "softcap": 20.0},
        {"scale": -0.05},
        {"scale": 0.0},
    ],
    ids=str,
)
def test_masks_and_scores(ops, options, data, query_count):
    Batch(ops, Case([333, 64, 129], data=data, **options).with_queries(query_count)).check()


@sanitizer
@each_mainloop
@pytest.mark.parametrize("table", ["dense", "flat"])
def test_int64_and_strided_metadata(ops, table, query_count):
    options = {"q_offsets": [190, 3], "kv_starts": [20, 1], "alibi": "sequences", "sinks": True}
    batch = Batch(ops, Case([200, 5], table=table, **options).with_queries(query_count))
    expected, _ = batch.check()
    metadata = {
        key: value
        for key, value in batch.arguments.items()
        if torch.is_tensor(value) and value.dim() < 3
    }
    int64_metadata = {
        key: value.long() for key, value in metadata.items() if not value.is_floating_point()
    }
    for changes in (
        int64_metadata,
        {name: make_strided(tensor) for name, tensor in metadata.items()},
    ):
        assert_same_bits(batch.check(**changes)[0], expected)


@each_mainloop
def test_metadata_from_the_host(ops, query_count):
    batch = Batch(ops, Case([40, 5], alibi="heads", sinks=True).with_queries(query_count))
    for name in ("sinks", "alibi_slopes"):
        batch.arguments[name].copy_(batch.arguments[name].bfloat16())
    expected, _ = batch.check()
    metadata = {
        key: value
        for key, value in batch.arguments.items()
        if torch.is_tensor(value) and value.dim() < 3
    }
    lists = {name: tensor.tolist() for name, tensor in metadata.items()}
    lists["block_table"][1].pop()
    bf16_options = {name: metadata[name].bfloat16() for name in ("sinks", "alibi_slopes")}
    for changes in (lists, bf16_options, {name: tensor.cpu() for name, tensor in metadata.items()}):
        assert_same_bits(batch.check(**changes)[0], expected)


@sanitizer
@each_mainloop
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_cache_layouts(ops, layout, query_count):
    case = Case([150, 33]).with_queries(query_count)
    out, _ = Batch(ops, case.replace(layout=layout)).check()
    if layout != "packed":
        assert_same_bits(out, Batch(ops, case).run()[0])


@each_mainloop
def test_queries_keys_and_output_as_slices(ops, query_count):
    token_count = 5 * query_count
    batch = Batch(ops, Case([query_count] * 5, [query_count] * 5, table="none"))
    expected, _ = batch.check()
    fused = torch.cat([batch.q, batch.k, batch.v], 1).view(token_count, 1536)
    q, k, v = (chunk.unflatten(1, (-1, 128)) for chunk in fused.split([1024, 256, 256], 1))
    offsets = batch.arguments["cu_seqlens_q"]
    head_major = torch.zeros_like(q[:, :, :1]).expand(-1, -1, 256).transpose(0, 1).contiguous()
    out = head_major.transpose(0, 1)[..., :128]
    assert ops.varlen_attention(q, k, v, offsets, offsets, out=out) is out
    assert_same_bits(out, expected)
    assert not head_major[..., 128:].any()


@each_mainloop
def test_sequences_that_share_blocks(ops, query_count):
    batch = Batch(ops, Case([200]).with_queries(query_count))
    out = ops.paged_attention(
        batch.q.repeat(3, 1, 1),
        batch.arguments["k_cache"],
        batch.arguments["v_cache"],
        batch.arguments["block_table"].expand(3, -1),
        batch.arguments["seq_lens"].expand(3),
        ops.tensor([0, query_count, 2 * query_count, 3 * query_count]),
    )
    for chunk in out.split(query_count):
        batch.assert_close_to_reference(chunk)


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "out"])
def test_pointer_misaligned_by_one_element(ops, name):
    batch = Batch(ops, Case([40, 5]))
    arguments = {**batch.arguments, "out": torch.empty_like(batch.q)}
    ops.paged_attention(**arguments)
    aligned = arguments[name]
    arguments[name] = aligned.new_empty(aligned.numel() + 1)[1:].view(aligned.shape).copy_(aligned)
    try:
        batch.assert_close_to_reference(ops.paged_attention(**arguments))
    except ValueError as error:
        assert "align" in str(error)


@interpreter
@each_mainloop
def test_very_negative_scores_are_not_masked(ops, query_count):
    def fill(q, k, v):
        q[:], k[:] = 32, -32

    _, lse = check_first_queries(ops, Case([5], data="position"), query_count, [2], fill)
    assert (lse + 11583.6).abs().max() < 0.05


@each_mainloop
@pytest.mark.parametrize(("softcap", "value"), [(50.0, 2), (None, 1)])
def test_softcap_of_huge_scores(ops, softcap, value, query_count):
    def fill(q, k, v):
        q[:], k[0], k[1:], v[0], v[1:] = 32, 32, 16, 1, 3

    check_first_queries(
        ops, Case([2], data="position", softcap=softcap), query_count, [value], fill
    )


@each_mainloop
def test_accumulation_is_float32(ops, query_count):
    case = Case([4096], data="position")
    check_first_queries(ops, case, query_count, [1000], lambda q, k, v: v.fill_(1000))


@each_mainloop
def test_accumulation_over_an_fp8_cache_is_float32(ops, query_count):
    case = Case(
        [ops.select_size(131072, 4096)], data="position", kv_format="e4m3", q_heads=4, kv_heads=1
    )
    batch = Batch(ops, case.with_queries(query_count), lambda q, k, v: v.fill_(0.3))
    assert_row_values(batch.run(v_scale=1.0)[0], [1] * query_count)


@interpreter
@each_mainloop
@pytest.mark.parametrize("as_tensor", [False, True])
def test_fp8_scales_are_applied(ops, as_tensor, query_count):
    q = ops.tensor([1] + [0] * 127, torch.float16).repeat(query_count, 8, 1)
    k_cache, v_cache = pagedkv.allocate_cache(1, 16, 2, 128, dtype="e4m3", device=ops.device)
    k_cache[0, 1, :, 0], v_cache[0, 1] = 0x48, 0x50  # 4 and 8
    scales = {"k_scale": 0.25, "v_scale": 0.5}
    if as_tensor:
        scales = {name: ops.tensor(value, torch.float32) for name, value in scales.items()}
    pages = (ops.tensor([[0]]), ops.tensor([2]), ops.tensor([0, query_count]))
    out = ops.paged_attention(
        q, k_cache, v_cache, *pages, causal=False, scale=1, kv_format="e4m3", **scales
    )
    assert_row_values(out, [2.9242] * query_count)


@each_mainloop
@pytest.mark.parametrize(
    ("kv_format", "name"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")]
)
def test_float8_dtypes_imply_kv_format(ops, kv_format, name, query_count):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    batch = Batch(ops, Case([70, 5], kv_format=kv_format, scales="heads").with_queries(query_count))
    typed = {key: batch.arguments[key].view(getattr(torch, name)) for key in ("k_cache", "v_cache")}
    assert_same_bits(batch.check(kv_format=None, **typed)[0], batch.run()[0])


@each_mainloop
def test_sink_counts_once_however_the_keys_are_split(ops, query_count):
    case = Case([4096], data="position").with_queries(query_count)
    batch = Batch(ops, case, lambda q, k, v: v.fill_(1))
    out, lse = batch.run(sinks=ops.tensor([math.log(4096)] * 8, torch.float32))
    assert_row_values(out[:1], [0.5])
    assert_row_values(lse[:1], [math.log(8192)])


@each_mainloop
def test_sink_of_minus_infinity_is_no_sink(ops, query_count):
    batch = Batch(ops, Case([300, 0]).with_queries(query_count))
    batch.check(sinks=ops.tensor([-math.inf] * 8, torch.float32))


@each_mainloop
def test_repeated_calls_give_the_same_bits(ops, query_count):
    batch = Batch(ops, Case([ops.select_size(9000, 300), 40, 700]).with_queries(query_count))
    first = batch.check()
    for _ in range(5):
        for repeated, result in zip(batch.run(), first):
            assert_same_bits(repeated, result)


@pytest.mark.backends("reference", "triton")
@interpreter
@each_mainloop
def test_float32_is_exact_even_under_autocast(ops, query_count):
    batch = Batch(ops, Case([90, 5], dtype=torch.float32).with_queries(query_count))
    with torch.autocast(ops.device.type):
        result = batch.run()
    batch.assert_close_to_reference(*result)


@on_cuda
def test_bf16_error_before_ampere_suggests_fp16(ops):
    if ops.supports(torch.bfloat16):
        pytest.skip("this build has bf16")
    arguments = Batch(ops, Case([5])).arguments
    arguments.update({name: arguments[name].bfloat16() for name in ("q", "k_cache", "v_cache")})
    with pytest.raises(ValueError, match=r"\b(fp|float)16"):
        ops.paged_attention(**arguments)


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "case",
    [Case([5], kv_starts=[5]), Case([21], kv_starts=[21]), Case([10], q_offsets=[20], window=8)],
    ids=["start in the first block", "start in the second", "window beyond the keys"],
)
def test_fully_masked_row_needs_no_block(ops, case, head_dim):
    batch = Batch(ops, case.replace(head_dim=head_dim))
    out, _ = batch.check(block_table=torch.full_like(batch.arguments["block_table"], -1))
    assert not out.any()
