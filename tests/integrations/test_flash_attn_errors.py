"""The errors of the FlashAttention functions name the caller's arguments, and lose no work."""

import re

import pytest
import torch

import pagedkv
from pagedkv.core.errors import defer_error
from pagedkv.integrations import flash_attn
from tests.support import reference

STATES, COS = torch.zeros(2, 1, 2, 64), torch.zeros(16, 8)
ODD_STATES, TWO_TOKENS = torch.zeros(2, 1, 2, 59), torch.zeros(2, 2, 2, 64)
APPEND = {"k": STATES, "v": STATES, "cache_seqlens": 0}
SEPARATE_APPEND = {"k": TWO_TOKENS, "v": TWO_TOKENS, "cache_seqlens": 0}
OFFSETS, TABLE, SLOPES = torch.tensor([0, 1, 2]), torch.tensor([[1], [0]]), torch.ones(2)
OP_ARGUMENT_NAMES = re.compile(r"\b(seq_lens|kv_starts|k_new|v_new|scale|window|k_scale)\b")


def assert_rejected(message, function, *arguments, **keywords):
    with pytest.raises((TypeError, ValueError), match=message) as report:
        function(*arguments, **keywords)
    assert not OP_ARGUMENT_NAMES.search(str(report.value))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"q": STATES[0]}, r"q must be \[batch"),
        ({"q": STATES.numpy()}, "q must be a tensor"),
        ({"q": STATES.half()}, "k_cache, like q, must be torch.float16"),
        ({"q": ODD_STATES}, "k_cache must have the head size of q, 59"),
        ({"q": torch.zeros(3, 1, 2, 64)}, "k_cache must hold the 3 sequences of q"),
        ({"k_cache": torch.ones(2, 2, 16, 16, 4)}, r"k_cache must be \[blocks"),
        ({"v_cache": None}, "v_cache must be a tensor"),
        ({"k": STATES, "v": STATES}, "cache_seqlens must say"),
        ({"k": STATES, "cache_seqlens": 0}, "k and v must be given together"),
        (dict(APPEND, v=STATES[:1]), r"k and v must both be \[2"),
        (dict(APPEND, k=STATES.half()), "k, like q, must be torch.float32"),
        (dict(APPEND, v=ODD_STATES), "v must have the heads and head size of v_cache"),
        (dict(APPEND, k=STATES.clone().requires_grad_()), "k requires grad"),
        (dict(APPEND, cache_seqlens=torch.tensor([1])), r"cache_seqlens must be \[2\]"),
        ({"cache_seqlens": torch.arange(3)}, r"cache_seqlens must be \[2\]"),
        ({"cache_seqlens": [1, 2, 3]}, r"cache_seqlens must be \[2\]"),
        ({"cache_seqlens": torch.ones(2)}, "cache_seqlens must be torch.int32"),
        ({"cache_seqlens": 1.5}, "cache_seqlens must be an integer"),
        ({"cache_seqlens": 17}, r"cache_seqlens\[0\] must be 0 to 16"),
        (dict(APPEND, cache_seqlens=16), r"\(cache_seqlens \+ k.shape\[1\]\)\[0\] must be 0 to 16"),
        (dict(SEPARATE_APPEND, cache_seqlens=15), r"cache_seqlens \+ k.shape\[1\]"),
        (dict(SEPARATE_APPEND, cache_seqlens=torch.tensor([0, -1])), "cache_seqlens selects"),
        (dict(APPEND, block_table=torch.tensor([[0], [1], [0]])), "for 2 sequences"),
        (dict(SEPARATE_APPEND, block_table=TABLE[:, :0]), "for 2 sequences"),
        ({"cache_batch_idx": torch.arange(2), "block_table": TABLE}, "None with a block_table"),
        ({"cache_batch_idx": torch.arange(3)}, r"^cache_batch_idx must be \[2\].*\[3\]"),
        (dict(APPEND, cache_batch_idx=torch.arange(1)), r"^cache_batch_idx must be \[2\]"),
        (dict(SEPARATE_APPEND, cache_batch_idx=TABLE), r"^cache_batch_idx must be \[2\]"),
        ({"cache_batch_idx": torch.ones(2)}, "cache_batch_idx must be torch.int32"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx must name blocks 0 to 1"),
        (dict(SEPARATE_APPEND, cache_batch_idx=torch.tensor([0, -1])), "cache_batch_idx must"),
        ({"cache_leftpad": torch.arange(3)}, r"cache_leftpad must be \[2\]"),
        (dict(SEPARATE_APPEND, cache_leftpad=torch.arange(3)), r"cache_leftpad must be \[2\]"),
        (dict(SEPARATE_APPEND, alibi_slopes=torch.ones(3)), "alibi_slopes must have shape"),
        ({"rotary_cos": COS, "rotary_sin": COS}, "need k and v"),
        (dict(APPEND, rotary_cos=COS), "must be given together"),
        (dict(APPEND, rotary_cos=COS[:8], rotary_sin=COS[:8]), "at least 16"),
        ({"softmax_scale": float("nan")}, "softmax_scale must be finite"),
        ({"softmax_scale": "1"}, "softmax_scale must be a number"),
        ({"softcap": "1"}, "softcap, which is 0.0 for no cap, must be a number"),
        ({"softcap": float("inf")}, "softcap.* must be positive and finite"),
        ({"window_size": 4}, r"window_size must be \(left, right\)"),
        ({"window_size": torch.tensor(4)}, r"window_size must be \(left, right\)"),
        ({"window_size": (1, 2, 3)}, r"window_size must be \(left, right\)"),
        ({"window_size": (None, 0)}, r"window_size\[0\], which is -1 for no limit,"),
        ({"window_size": (1, 2.5)}, r"window_size\[1\].* must be an integer"),
        ({"window_size": torch.zeros(2, device="meta").int()}, r"window_size .*\.tolist\(\)"),
        ({"q": torch.zeros(2, 3, 2, 64), "out": torch.zeros(3, 2, 2, 64)}, r"out must be \[2, 3"),
    ],
)
def test_kvcache_rejects_before_it_writes(arguments, message):
    k_cache, v_cache = caches = torch.ones(2, 2, 16, 2, 64)
    arguments = {"q": STATES, "k_cache": k_cache, "v_cache": v_cache, **arguments}
    assert_rejected(message, flash_attn.flash_attn_with_kvcache, **arguments)
    assert caches.all()


def test_the_targets_of_padded_results_are_checked():
    cache, new_tokens = torch.ones(2, 16, 2, 59), (ODD_STATES, ODD_STATES)
    assert_rejected(
        "v_cache must not overlap k_cache", flash_attn.flash_attn_with_kvcache,
        ODD_STATES, cache, cache, *new_tokens, cache_seqlens=0,
    )  # fmt: skip
    for out, message in [
        (ODD_STATES, "out must not overlap"),
        (ODD_STATES.half(), "out, like q, must be torch.float32"),
        (torch.zeros(1, 1, 2, 59).expand(2, -1, -1, -1), "out is written"),
        (STATES, r"out must be \[2, 1, 2, 59\]"),
    ]:
        assert_rejected(message, flash_attn.flash_attn_func, ODD_STATES, cache, cache, out=out)
    assert cache.all()


ROWS, QKV = STATES[:, 0], torch.zeros(2, 1, 3, 2, 64)
VARLEN = (ROWS, ROWS, ROWS, OFFSETS, OFFSETS, 1, 1)


@pytest.mark.parametrize(
    "function, arguments, message",
    [
        ("func", (STATES, STATES, STATES, 0.1), "dropout_p must be 0"),
        ("func", (STATES.clone().requires_grad_(), STATES, STATES), "no backward pass"),
        ("func", (ODD_STATES, STATES[..., :60], ODD_STATES), "k must have the head size of q, 59"),
        ("func", (STATES, ROWS, ROWS), r"k must be \[batch"),
        ("varlen_func", (STATES, *VARLEN[1:]), r"q must be \[tokens"),
        ("qkvpacked_func", (STATES,), r"qkv must be \[batch, tokens, 3, heads, head_dim\]"),
        ("qkvpacked_func", (QKV.int(),), r"qkv\[..., 0, :, :\] must be torch.float16"),
        ("kvpacked_func", (STATES, QKV), "kv must have size 2 on axis 2"),
        ("kvpacked_func", (STATES, QKV[:1, :, 1:]), r"kv\[..., 1, :, :\] must both be \[2"),
        ("varlen_qkvpacked_func", (QKV[:, 0], OFFSETS * 2, 2), "cu_seqlens must be non-"),
        ("varlen_kvpacked_func", (ROWS, QKV, *VARLEN[3:]), r"kv must be \[tokens, 2"),
    ],
)
def test_unpaged_functions_reject(function, arguments, message):
    assert_rejected(message, getattr(flash_attn, f"flash_attn_{function}"), *arguments)


@pytest.mark.parametrize(
    "k, cu_seqlens_k, message",
    [
        (STATES, OFFSETS * 2, r"cu_seqlens_k.diff\(\)\[0\] must be 0 to 1"),
        (STATES, OFFSETS.float(), "cu_seqlens_k must be torch.int32"),
        (STATES, None, "cu_seqlens_k must be a tensor"),
        (ROWS, OFFSETS, r"k must be \[blocks"),
        (torch.zeros(2, 1, 64, 2).transpose(2, 3), OFFSETS, "^k must have stride 1"),
    ],
)
def test_paged_varlen_rejects(k, cu_seqlens_k, message):
    arguments = (ROWS, k, STATES, OFFSETS, cu_seqlens_k, 1, 1)
    assert_rejected(message, flash_attn.flash_attn_varlen_func, *arguments, block_table=TABLE)


@pytest.mark.parametrize(
    "options, message",
    [
        ((True,), "return_attn_probs .* 2.2; pass the arguments after causal by keyword"),
        (((-1, -1), True), "return_attn_probs .* 2.3; pass the arguments after window_size"),
        (((-1, -1), SLOPES), r"softcap got a tensor \[2\], which looks like alibi_slopes"),
        (((-1, -1), SLOPES, False, True), "2.5; pass the arguments after window_size by keyword"),
        (((-1, -1), None, False, True), "alibi_slopes got False, which looks like deterministic"),
    ],
)
@pytest.mark.parametrize(
    "function, arguments",
    [("func", [STATES] * 3), ("varlen_func", VARLEN), ("qkvpacked_func", [QKV])],
)
def test_an_earlier_positional_order(function, arguments, options, message):
    function = getattr(flash_attn, f"flash_attn_{function}")
    assert_rejected(message, function, *arguments, 0.0, None, True, *options)


def test_the_slope_of_a_single_head_is_not_taken_for_softcap():
    arguments = (*[STATES[:, :, :1]] * 3, 0.0, None, True, (-1, -1), SLOPES[:1])
    assert_rejected("looks like alibi_slopes", flash_attn.flash_attn_func, *arguments)


@pytest.mark.parametrize(
    "options, message",
    [
        ((TABLE,), r"cache_leftpad got a tensor \[2, 1\], which looks like block_table"),
        ((TABLE, 0.5, True, (-1, -1), True, SLOPES, 0), "looks like block_table .* 2.5"),
        ((None, 0.5), "block_table got 0.5, which looks like softmax_scale"),
        ((None, None, True), "softmax_scale got True, which looks like causal"),
        ((None, None, False, (4, 0)), "pass the arguments after cache_batch_idx by keyword"),
        ((0.5,), "looks like softmax_scale .* 2.3"),
        ((None, True), "looks like causal .* 2.3"),
    ],
)
@pytest.mark.parametrize("new_tokens", [None, STATES, TWO_TOKENS], ids=["none", "one", "two"])
def test_an_earlier_positional_order_of_kvcache(new_tokens, options, message):
    caches = torch.ones(2, 2, 16, 2, 64)
    arguments = (STATES, *caches, new_tokens, new_tokens, None, None, 3, None, *options)
    assert_rejected(message, flash_attn.flash_attn_with_kvcache, *arguments)
    assert caches.all()


@pytest.mark.parametrize("head_dim, new_count", [(64, 1), (64, 4), (59, 1), (59, 4)])
def test_an_earlier_error_is_raised_after_all_steps(ops, head_dim, new_count):
    q, new_tokens = ops.randn(2, 1, 4, head_dim), ops.randn(2, 2, new_count, 2, head_dim)
    caches, out = ops.randn(2, 2, 48, 2, head_dim), torch.zeros_like(q)
    expected_caches = caches.clone()
    options = {"cache_seqlens": 9, "causal": True, "return_softmax_lse": True}
    expected = flash_attn.flash_attn_with_kvcache(
        q, *expected_caches, *new_tokens, backend=ops.backend, **options
    )
    defer_error("copy_blocks", ops.device)
    with pytest.raises(pagedkv.MetadataError, match="earlier copy_blocks") as report:
        flash_attn.flash_attn_with_kvcache(
            q, *caches, *new_tokens, out=out, backend=ops.backend, **options
        )
    reference.assert_same_bits(caches, expected_caches)
    assert report.value.result[0] is out
    torch.testing.assert_close(report.value.result, expected, atol=0, rtol=0)


def test_an_earlier_error_holds_all_three_results():
    expected = flash_attn.flash_attn_func(STATES, STATES, STATES, return_attn_probs=True)
    defer_error("paged_attention", STATES.device)
    with pytest.raises(pagedkv.MetadataError, match="an fp8 scale") as report:
        flash_attn.flash_attn_func(STATES, STATES, STATES, return_attn_probs=True)
    torch.testing.assert_close(report.value.result, expected)
