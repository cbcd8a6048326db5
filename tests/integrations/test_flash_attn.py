"""FlashAttention-2's signatures, against the float64 reference on unpaged tokens."""

import math
from functools import partial

import numpy
import pytest
import torch

import pagedkv
from pagedkv.integrations import flash_attn
from tests.support import reference
from tests.support.batch import Batch
from tests.support.cases import Case

# FlashAttention's options, and the reference's
MASKS = [
    ({}, {"causal": False}),
    ({"causal": True}, {}),
    ({"causal": True, "window_size": (4, 9)}, {"window": 5}),
    ({"causal": True, "window_size": [-1, 3]}, {}),
    ({"window_size": (0, 0)}, {"window": 1}),
    ({"window_size": (3, 2)}, {"causal": False, "window": (3, 2)}),
    ({"window_size": (-1, 1)}, {"causal": False, "window": (None, 1)}),
    ({"causal": True, "softcap": 2.0, "softmax_scale": 0.3}, {"softcap": 2.0, "scale": 0.3}),
]
each_mask = pytest.mark.parametrize(
    "flash_options, reference_options", MASKS, ids=[str(mask[0]) for mask in MASKS]
)


def assert_close_to_reference(out, lse, q, keys, values, **options):
    """`keys` and `values` are lists, with the tokens of each sequence."""
    batch_size, query_count, head_count, _ = q.shape
    assert out.shape == q.shape
    sizes = [query_count] * batch_size, [len(tokens) for tokens in keys]
    expected = reference.compute_attention(
        q.flatten(0, 1), torch.cat(keys), torch.cat(values), *sizes, **options
    )
    if lse is not None:
        assert lse.shape == (batch_size, head_count, query_count) and lse.is_contiguous()
        assert not lse.isneginf().any()
        lse = lse.masked_fill(lse.isposinf(), -math.inf).transpose(1, 2).flatten(0, 1)
    assert reference.find_mismatches(out.flatten(0, 1), lse, expected, *sizes) is None


def get_prefixes(cache, lengths):
    return [tokens[:length] for tokens, length in zip(cache, lengths)]


def shuffle_into_blocks(ops, cache, block_size):
    """Return the same tokens in shuffled blocks, and their table."""
    blocks = cache.flatten(0, 1).unflatten(0, (-1, block_size))
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(1)).to(ops.device)
    return blocks[order], order.argsort().view(len(cache), -1).int()


@each_mask
@pytest.mark.parametrize("query_count, key_count", [(19, 19), (5, 40), (7, 3), (1, 33)])
def test_func(ops, flash_options, reference_options, query_count, key_count):
    q = ops.randn(2, 4, query_count, 64).transpose(1, 2)  # as transformers holds it
    k, v = ops.randn(2, key_count, 2, 2, 64).unbind(2)
    out, lse, _ = flash_attn.flash_attn_func(
        q, k, v, return_attn_probs=True, backend=ops.backend, **flash_options
    )
    assert_close_to_reference(out, lse, q, list(k), list(v), **reference_options)


def test_func_takes_any_strides_and_fills_out(ops):
    q, k, v = (ops.randn(2, 6, 64, 2).transpose(2, 3) for _ in range(3))
    out = ops.randn(2, 6, 2, 64)
    assert flash_attn.flash_attn_func(q, k, v, causal=True, out=out, backend=ops.backend) is out
    assert_close_to_reference(out, None, q, list(k), list(v))


@each_mask
@pytest.mark.parametrize("table", ["none", "dense"])
def test_varlen(ops, flash_options, reference_options, table):
    case = Case([40, 3, 17], [9, 5, 1], head_dim=64, block_size=5, table=table, alibi="sequences")
    batch = Batch(ops, case.replace(**reference_options))
    arguments = batch.arguments
    k, v = (arguments.get(name, arguments.get(f"{name}_cache")) for name in "kv")
    cu_seqlens_k = arguments.get("cu_seqlens_k", ops.tensor([7, 47, 50, 67]))
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        batch.q, k, v, arguments["cu_seqlens_q"], cu_seqlens_k, 9, 40,
        alibi_slopes=arguments["alibi_slopes"], return_attn_probs=True,
        block_table=arguments.get("block_table"), backend=ops.backend, **flash_options,
    )  # fmt: skip
    assert lse.shape == (8, 15) and not lse.isneginf().any()
    batch.assert_close_to_reference(out, lse.masked_fill(lse.isposinf(), -math.inf).t())


@each_mask
@pytest.mark.parametrize("query_count", [1, 3])
@pytest.mark.parametrize("block_size", [None, 3, 16])
def test_kvcache_appends_then_attends(
    ops, flash_options, reference_options, query_count, block_size
):
    lengths = [0, 15, 48 - query_count]
    q, (k, v) = ops.randn(3, query_count, 4, 64), ops.randn(2, 3, query_count, 2, 64)
    caches, table = list(ops.randn(2, 3, 48, 2, 64)), None
    expected_caches = [cache.clone() for cache in caches]
    for cache, new in zip(expected_caches, (k, v)):
        for index, length in enumerate(lengths):
            cache[index, length : length + query_count] = new[index]
    if block_size:
        (caches[0], table), (caches[1], _) = (
            shuffle_into_blocks(ops, cache, block_size) for cache in caches
        )
    cache_seqlens = ops.tensor(lengths)

    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=cache_seqlens, block_table=table,
        return_softmax_lse=True, backend=ops.backend, **flash_options,
    )  # fmt: skip
    ends = [length + query_count for length in lengths]
    assert_close_to_reference(
        out, lse, q, *(get_prefixes(cache, ends) for cache in expected_caches), **reference_options
    )
    assert cache_seqlens.tolist() == lengths
    for cache, expected in zip(caches, expected_caches):
        reference.assert_same_bits(
            cache, shuffle_into_blocks(ops, expected, block_size)[0] if block_size else expected
        )


@pytest.mark.parametrize("query_count, new_count", [(1, 4), (3, 1), (2, 2), (1, 0)])
def test_kvcache_appends_any_number_of_tokens_at_one_length(ops, query_count, new_count):
    q, (k, v) = ops.randn(2, query_count, 4, 64), ops.randn(2, 2, new_count, 2, 64)
    caches = ops.randn(2, 2, 48, 2, 64)
    expected_caches = caches.clone()
    expected_caches[:, :, 9 : 9 + new_count] = torch.stack([k, v])
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=9, causal=True, backend=ops.backend
    )
    assert_close_to_reference(
        out, None, q, *(list(cache[:, : 9 + new_count]) for cache in expected_caches)
    )
    reference.assert_same_bits(caches, expected_caches)


@pytest.mark.parametrize("cache_seqlens, length", [(None, 20), (7, 7), (0, 0)])
def test_kvcache_with_one_length_for_all(ops, cache_seqlens, length):
    q, (k_cache, v_cache) = ops.randn(2, 1, 4, 64), ops.randn(2, 3, 20, 2, 64)
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, cache_seqlens=cache_seqlens, return_softmax_lse=True,
        backend=ops.backend,
    )  # fmt: skip
    assert_close_to_reference(
        out, lse, q, list(k_cache[:2, :length]), list(v_cache[:2, :length]), causal=False
    )


def test_kvcache_with_batch_index_and_left_padding(ops):
    q, (k, v) = ops.randn(2, 2, 4, 64), ops.randn(2, 2, 2, 2, 64)
    k_cache, v_cache = ops.randn(2, 4, 32, 2, 64)
    k_cache[3, :6] = v_cache[3, :6] = math.nan
    keys, values = (
        [torch.cat([cache[3, 6:20], new[0]]), torch.cat([cache[0, :9], new[1]])]
        for cache, new in ((k_cache, k), (v_cache, v))
    )
    slopes = ops.tensor([0.5, 0.25, 0.125, 0.0625], torch.float32)
    out = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=ops.tensor([20, 9]),
        cache_batch_idx=ops.tensor([3, 0]), cache_leftpad=ops.tensor([6, 0]), causal=True,
        alibi_slopes=slopes, backend=ops.backend,
    )  # fmt: skip
    assert_close_to_reference(out, None, q, keys, values, alibi_slopes=slopes)
    reference.assert_same_bits(k_cache[3, 20:22], k[0])


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("pair_count", [16, 32])
def test_kvcache_rotates(ops, interleaved, causal, pair_count):
    # Quarter turns are exact, so both sides round identically.
    turns = torch.randint(4, (24, pair_count), device=ops.device)
    factors = ops.tensor([1, 1j, -1, -1j], torch.complex64)[turns]

    def rotate_tokens(x, positions):
        channels = x[..., : 2 * pair_count].float()
        halves = (
            channels.unflatten(3, (pair_count, 2)).unbind(4)
            if interleaved
            else channels.chunk(2, 3)
        )
        turned = torch.complex(*halves) * factors[positions][:, :, None]
        channels = torch.stack([turned.real, turned.imag], 4 if interleaved else 3).flatten(3)
        return torch.cat([channels.half(), x[..., 2 * pair_count :]], 3)

    q, (k, v) = ops.randn(2, 3, 4, 64), ops.randn(2, 2, 3, 2, 64)
    k_cache, v_cache = ops.randn(2, 2, 24, 2, 64)
    positions = ops.tensor([[21, 22, 23], [4, 5, 6]], torch.int64)
    expected_q = rotate_tokens(q, positions if causal else positions[:, :1])
    expected_k = rotate_tokens(k, positions)
    out = flash_attn.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, factors.real.half(), factors.imag.half(), ops.tensor([21, 4]),
        causal=causal, rotary_interleaved=interleaved, backend=ops.backend,
    )  # fmt: skip
    assert torch.equal(torch.stack([k_cache[0, 21:], k_cache[1, 4:7]]), expected_k)
    stored = (get_prefixes(cache, [24, 7]) for cache in (k_cache, v_cache))
    assert_close_to_reference(out, None, expected_q, *stored, causal=causal)


def test_append_to_a_full_cache_is_reported_and_leaves_the_next_sequence_intact(ops):
    q, (k, v) = ops.randn(1, 1, 2, 64), ops.randn(2, 1, 1, 2, 64)
    caches = ops.randn(2, 2, 16, 2, 64)
    before = caches.clone()
    with pytest.raises(pagedkv.MetadataError, match="paged_attention"):
        flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=16, backend=ops.backend)
        pagedkv.check_errors()
    reference.assert_same_bits(caches, before)


@pytest.mark.backends("cuda", "triton")
def test_decode_with_append_replays_in_a_graph(ops):
    q, (k, v) = ops.randn(2, 1, 8, 128), ops.randn(2, 2, 1, 2, 128)
    caches, lengths = ops.randn(2, 2, 1000, 2, 128), ops.tensor([0, 0])

    def run_step():
        return flash_attn.flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=lengths, causal=True, backend=ops.backend
        )

    run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run_step()
    lengths.copy_(ops.tensor([999, 17]))
    graph.replay()
    reference.assert_same_bits(caches[0, 0, 999], k[0, 0])
    assert_close_to_reference(out, None, q, *(get_prefixes(cache, [1000, 18]) for cache in caches))


@pytest.mark.parametrize("function", ["flash_attn_func", "flash_attn_with_kvcache"])
def test_out_may_have_gaps_between_sequences(ops, function):
    q, (k, v) = ops.randn(2, 3, 4, 64), ops.randn(2, 2, 48, 2, 64)
    buffer = torch.ones_like(ops.randn(2, 5, 4, 64))
    out = buffer[:, :3]
    assert getattr(flash_attn, function)(q, k, v, causal=True, out=out, backend=ops.backend) is out
    assert_close_to_reference(out, None, q, list(k), list(v))
    assert (buffer[:, 3:] == 1).all()


# Scalars in other forms


def test_window_size_as_a_tensor(ops):
    q, k = torch.zeros_like(ops.randn(1, 1, 4, 64)), ops.randn(1, 8, 2, 64)
    v = ops.tensor(range(8), torch.float16).view(1, 8, 1, 1).expand_as(k)
    out = flash_attn.flash_attn_func(
        q, k, v, causal=True, window_size=torch.tensor([2, 0]), backend=ops.backend
    )
    assert (out == 6).all()


SCALAR_FORMS = {
    "0-d tensor": torch.tensor,
    "1-d tensor": lambda value: torch.tensor([value]),
    "numpy scalar": lambda value: numpy.array(value)[()],
    "0-d array": numpy.array,
}


@pytest.mark.parametrize("convert", SCALAR_FORMS.values(), ids=list(SCALAR_FORMS))
def test_scalars_in_any_form(convert):
    q, (k, v), caches = (torch.randn(*axes, 2, 16) for axes in ((1, 3), (2, 1, 3), (2, 1, 12)))
    cos, sin = torch.rand(2, 12, 8)
    offsets = torch.tensor([0, 3])

    def call_each_function(convert):
        options = {"softmax_scale": convert(0.25), "softcap": convert(2.0)}
        options.update(causal=convert(False), window_size=(convert(1), convert(-1)))
        lengths = (offsets, offsets, convert(3), convert(3))
        return [
            flash_attn.flash_attn_func(q, k, v, convert(0.0), **options),
            flash_attn.flash_attn_varlen_func(q[0], k[0], v[0], *lengths, **options),
            *flash_attn.flash_attn_with_kvcache(
                q, *caches.clone(), k, v, cos, sin, convert(5), rotary_interleaved=convert(False),
                num_splits=convert(1), return_softmax_lse=convert(True), **options,
            ),
        ]  # fmt: skip

    expected = call_each_function(lambda value: value)
    torch.testing.assert_close(call_each_function(convert), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    "arguments, equivalent",
    [
        ({"window_size": torch.tensor([2, 1], dtype=torch.int16)}, {"window_size": (2, 1)}),
        ({"window_size": numpy.array([2, 1], dtype=numpy.uint8)}, {"window_size": (2, 1)}),
        ({"window_size": torch.tensor([-1, -1])}, {}),
        ({"window_size": (2**40, -5)}, {}),
        ({"window_size": None, "softcap": None}, {}),
        ({"softcap": -1.0}, {}),
        ({"softcap": 2, "softmax_scale": 1}, {"softcap": 2.0, "softmax_scale": 1.0}),
        ({"causal": 1}, {"causal": True}),
        ({"cache_seqlens": [5, 7]}, {"cache_seqlens": torch.tensor([5, 7])}),
        ({"cache_seqlens": numpy.array([5, 7])}, {"cache_seqlens": torch.tensor([5, 7])}),
        ({"cache_batch_idx": [1, 0]}, {"cache_batch_idx": torch.tensor([1, 0])}),
        ({"block_table": [[1], [0]]}, {"cache_batch_idx": torch.tensor([1, 0])}),
    ],
    ids=str,
)
def test_equivalent_arguments(arguments, equivalent):
    q, caches = torch.randn(2, 3, 2, 16), torch.randn(2, 2, 12, 2, 16)
    expected = flash_attn.flash_attn_with_kvcache(q, *caches, **equivalent)
    assert torch.equal(flash_attn.flash_attn_with_kvcache(q, *caches, **arguments), expected)


def test_a_scalar_tensor_is_read_in_each_call():
    q, k, v = torch.randn(3, 1, 6, 2, 16)
    scale, window_size = torch.tensor(0.5), torch.tensor([4, 0])
    flash_attn.flash_attn_func(q, k, v, 0.0, scale, False, window_size)
    out = flash_attn.flash_attn_func(q, k, v, 0.0, scale.fill_(2), False, window_size.fill_(1))
    assert torch.equal(out, flash_attn.flash_attn_func(q, k, v, 0.0, 2.0, False, (1, 1)))


@pytest.mark.parametrize("form", ["0-d on the device", "on the host"])
def test_a_separate_append_takes_lengths_in_any_form(ops, form):
    q, (k, v) = ops.randn(2, 1, 4, 64), ops.randn(2, 2, 4, 2, 64)
    caches = ops.randn(2, 2, 48, 2, 64)
    expected = caches.clone()
    expected[:, :, 9:13] = torch.stack([k, v])
    lengths = torch.tensor([9, 9], dtype=torch.int32) if form == "on the host" else ops.tensor(9)
    cos = torch.ones_like(ops.randn(48, 16))
    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cos, cos * 0, lengths, causal=True, backend=ops.backend
    )
    assert torch.equal(caches, expected)
    assert_close_to_reference(out, None, q, *(list(cache[:, :13]) for cache in expected))


# Packed functions and padded head sizes

PACKED_FUNCTIONS = ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"]


def call_unpaged_function(variant, qkv, *options, **keywords):
    """Call `flash_attn_<variant>_func` on `qkv`, `[batch, tokens, 3, heads, head_dim]`."""
    batch_size, token_count = qkv.shape[:2]
    lengths = ()
    if variant.startswith("varlen"):
        offsets = torch.arange(batch_size + 1, dtype=torch.int32, device=qkv.device) * token_count
        lengths, qkv = (offsets, offsets, token_count, token_count), qkv.flatten(0, 1)
    if variant.endswith("qkvpacked"):
        arguments = (qkv, *lengths[1:3])
    elif variant.endswith("kvpacked"):
        arguments = (qkv[..., 0, :, :], qkv[..., 1:, :, :], *lengths)
    else:
        arguments = (*qkv.unbind(-3), *lengths)
    function = getattr(flash_attn, f"flash_attn_{variant}_func".replace("__", "_"))
    return function(*arguments, *options, **keywords)


@pytest.mark.parametrize("head_dim", [64, 59])
@pytest.mark.parametrize("variant", ["", "varlen", *PACKED_FUNCTIONS])
def test_each_unpaged_function_with_all_options_by_position(ops, variant, head_dim):
    qkv, slopes = ops.randn(2, 19, 3, 2, head_dim), ops.tensor([0.5, 0.25], torch.float32)
    q, k, v = qkv.unbind(2)
    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    out_argument = out.flatten(0, 1) if variant.startswith("varlen") else out
    options = (0.0, 0.3, True, (4, 0), 2.0, slopes, False, True)
    result, lse, _ = call_unpaged_function(
        variant, qkv, *options, out=out_argument, backend=ops.backend
    )
    assert result is out_argument
    if variant.startswith("varlen"):
        lse = lse.view(2, 2, 19).transpose(0, 1).contiguous()
    assert_close_to_reference(
        out, lse, q, list(k), list(v), scale=0.3, window=5, softcap=2.0, alibi_slopes=slopes
    )


@pytest.mark.parametrize("head_dim", [59, 111])
@pytest.mark.parametrize("variant", ["", "varlen"])
def test_the_default_scale_is_that_of_the_unpadded_head_size(ops, variant, head_dim):
    qkv = ops.randn(2, 19, 3, 2, head_dim)
    q, k, v = qkv.unbind(2)
    out = call_unpaged_function(variant, qkv, causal=True, backend=ops.backend)
    assert out.is_contiguous()
    assert_close_to_reference(out.view_as(q), None, q, list(k), list(v))


@pytest.mark.parametrize("query_count, new_count", [(1, 0), (1, 1), (3, 3), (3, 1)])
@pytest.mark.parametrize("block_size", [None, 16])
def test_kvcache_pads_the_head_size(ops, query_count, new_count, block_size):
    lengths = [2, 15, 45]
    q, new_tokens = ops.randn(3, query_count, 4, 59), ops.randn(2, 3, new_count, 2, 59)
    caches, table = list(ops.randn(2, 3, 48, 2, 59)), None
    expected = torch.stack(caches)
    for index, length in enumerate(lengths):
        expected[:, index, length : length + new_count] = new_tokens[:, index]
    if block_size:
        (caches[0], table), (caches[1], _) = (
            shuffle_into_blocks(ops, cache, block_size) for cache in caches
        )
    k, v = new_tokens if new_count else (None, None)
    out = torch.empty_like(q)
    result, lse = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=ops.tensor(lengths), block_table=table, causal=True,
        return_softmax_lse=True, out=out, backend=ops.backend,
    )  # fmt: skip
    assert result is out
    assert_close_to_reference(
        out, lse, q, *(get_prefixes(cache, [n + new_count for n in lengths]) for cache in expected)
    )
    for cache, tokens in zip(caches, expected):
        reference.assert_same_bits(
            cache, shuffle_into_blocks(ops, tokens, block_size)[0] if block_size else tokens
        )


def test_paged_varlen_pads_the_head_size(ops):
    q, (k, v) = ops.randn(2, 3, 4, 59), ops.randn(2, 2, 48, 2, 59)
    out = flash_attn.flash_attn_varlen_func(
        q.flatten(0, 1), k, v, ops.tensor([0, 3, 6]), ops.tensor([0, 48, 96]), 3, 48, causal=True,
        block_table=ops.tensor([[1], [0]]), backend=ops.backend,
    )  # fmt: skip
    assert_close_to_reference(out.view_as(q), None, q, list(k.flip(0)), list(v.flip(0)))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its caches are views, which need torch 2.6")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("head_dim", [16, 11])
def test_each_step_is_traceable(head_dim, dynamic):
    qkv, caches = torch.randn(2, 3, 3, 2, head_dim), torch.randn(2, 2, 12, 2, head_dim)
    cos, sin = torch.rand(2, 12, 4)

    def call_functions(qkv, k_cache, v_cache, lengths, offsets):
        q, k, v = qkv.unbind(2)
        append = partial(flash_attn.flash_attn_with_kvcache, q, k_cache, v_cache, causal=True)
        return [
            flash_attn.flash_attn_qkvpacked_func(qkv, window_size=[1, 1], softcap=2.0),
            flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 3),
            flash_attn.flash_attn_func(q, k, v, return_attn_probs=True)[1],
            append(k, v, cos, sin, lengths),
            *append(k[:, :1], v[:, :1], cache_seqlens=8, return_softmax_lse=True),
            k_cache,
            v_cache,
        ]

    metadata = (torch.tensor([4, 0]), torch.tensor([0, 3, 6]))
    traced = torch.compile(call_functions, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    actual = traced(qkv, *(cache.clone() for cache in caches), *metadata)
    torch._dynamo.reset()
    torch.testing.assert_close(actual, call_functions(qkv, *caches, *metadata))
