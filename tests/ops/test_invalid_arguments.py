"""Invalid arguments are rejected by name, before they reach a backend."""

import math

import pytest
import torch

import pagedkv
from pagedkv import backends


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


CACHE = half(4, 16, 2, 64)
CACHES = {"k_cache": CACHE, "v_cache": CACHE.clone()}
BYTES = {"k_cache": CACHE.byte(), "v_cache": CACHE.byte()}
FP8 = {**BYTES, "kv_format": "e4m3", "k_scale": 1.0, "v_scale": 1.0}
INT4 = dict(zip(CACHES, pagedkv.allocate_cache(4, 16, 2, 64, dtype="int4", device="cpu")))
INT4["kv_format"] = "int4"
HEAD_MAJOR_INT4 = INT4["k_cache"].transpose(1, 2).contiguous().transpose(1, 2)
TREE = {"tree_mask": torch.ones(3, dtype=torch.int64)}
Q, ROWS, OFFSETS = half(3, 8, 64), half(3, 2, 64), torch.tensor([0, 3])
VALID = {
    "paged_attention": {"q": Q, **CACHES, "block_table": ints(3, 2), "seq_lens": ints(3)},
    "varlen_attention": {
        "q": Q,
        "k": ROWS,
        "v": ROWS,
        "cu_seqlens_q": OFFSETS,
        "cu_seqlens_k": OFFSETS,
    },
    "merge_states": {"outs": [Q, Q], "lses": torch.zeros(2, 3, 8)},
    "write_kv": {"k": ROWS, "v": ROWS, **CACHES, "slots": torch.arange(3)},
    "gather_kv": {**CACHES, "slots": torch.arange(3)},
    "copy_blocks": {"caches": CACHE, "pairs": [(0, 1)]},
    "swap_blocks": {"sources": CACHE, "targets": CACHE.clone(), "pairs": [(0, 1)]},
    "allocate_cache": {
        "num_blocks": 1,
        "block_size": 1,
        "kv_heads": 1,
        "head_dim": 8,
        "dtype": torch.float16,
        "device": "cpu",
    },
}


def head_size(k, v):
    return {"q": half(3, 8, k), "k_cache": half(4, 16, 2, k), "v_cache": half(4, 16, 2, v)}


INVALID = {
    "paged_attention": [
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"q": Q.tolist()}, TypeError, "q must be a tensor, got list"),
        (
            {"q": Q[0]},
            ValueError,
            r"q must have shape \[tokens, q_heads, head_dim=64\], got \[8, 64",
        ),
        ({"q": half(3, 7, 64)}, ValueError, "q must have a multiple of the 2 KV heads, got 7"),
        ({"q": half(4, 8, 64)}, ValueError, "q must have one row for each of the 3 .* got 4"),
        ({"q": half(3, 8, 128)[..., ::2]}, ValueError, "q must have stride 1"),
        ({"q": Q.bfloat16()}, TypeError, "q must be torch.float16, got torch.bfloat16"),
        ({"q": Q.clone().requires_grad_()}, ValueError, "q requires grad"),
        ({"k_cache": CACHE.to("meta")}, ValueError, "k_cache must be on cpu, like q, got meta"),
        ({"k_cache": CACHE[0]}, ValueError, "k_cache must have shape"),
        ({"k_cache": half(4, 2, 4, 16, 16)}, ValueError, "k_cache, in the packed.*vector_width=8"),
        ({"k_cache": half(4, 2, 8, 16, 8)}, ValueError, "v_cache, in the packed layout"),
        ({"k_cache": CACHE.double()}, TypeError, "k_cache must be .* got torch.float64"),
        ({"v_cache": None}, TypeError, "v_cache must be a tensor"),
        ({"v_cache": CACHE[:3]}, ValueError, "v_cache must have shape .blocks=4"),
        ({"v_cache": CACHE.float()}, TypeError, "v_cache, like k_cache,"),
        (head_size(60, 60), ValueError, "multiple of 8, got 60"),
        (head_size(320, 320), ValueError, "at most 256, 512 or 576, got 320"),
        (head_size(64, 128), ValueError, "values' head size must be at most 64"),
        ({"block_table": ints(2, 2)}, ValueError, "block_table must have shape .seqs=3"),
        ({"block_table": ints(3, 2).float()}, TypeError, "block_table must be torch.int32 or"),
        ({"table_offsets": ints(4)}, ValueError, "block_table, with table_offsets,"),
        ({"seq_lens": None}, TypeError, "seq_lens must be a tensor"),
        ({"seq_lens": [1.5, 1, 1]}, TypeError, "seq_lens must be torch.int32"),
        ({"seq_lens": "abc"}, TypeError, "seq_lens must be a tensor or a list"),
        ({"cu_seqlens_q": ints(3)}, ValueError, r"cu_seqlens_q must have shape \[seqs \+ 1=4"),
        ({"q_offsets": ints(2)}, ValueError, "q_offsets must have shape"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": [1.0]}, TypeError, "scale must be a number"),
        ({"scale": torch.ones(2)}, TypeError, "scale must be a number"),
        ({"scale": torch.ones((), device="meta")}, TypeError, "scale must be .* a host tensor"),
        ({"softcap": 0.0}, ValueError, "softcap, which is None for no cap, must be positive"),
        ({"window": -1}, ValueError, "window, which is None for no limit, must be at least 1"),
        ({"causal": None}, TypeError, "causal must be True or False"),
        ({"window": 0}, ValueError, "window.* must be at least 1, got 0"),
        ({"window": 4.0}, TypeError, "window.* must be an integer"),
        ({"window": 4, "causal": False}, ValueError, r"window must be \(left, right\)"),
        ({"window": (-1, -1)}, ValueError, r"window\[0\], which is None for no limit"),
        ({"window": (4, 4)}, ValueError, "pass causal=False"),
        ({"sinks": torch.zeros(2)}, ValueError, "sinks must have shape .q_heads=8"),
        ({"sinks": ints(8)}, TypeError, "sinks must be torch.float32"),
        ({"sinks": torch.nn.Parameter(torch.zeros(8))}, ValueError, "sinks requires grad"),
        ({"alibi_slopes": torch.zeros(2, 8)}, ValueError, "alibi_slopes must have shape .seqs=3"),
        (BYTES, ValueError, "kv_format must be one of .* uint8"),
        ({"kv_format": "e4m3"}, ValueError, "kv_format must be None for a torch.float16"),
        ({**FP8, "kv_format": "fp8"}, ValueError, "kv_format must be None or one of"),
        ({**FP8, "v_scale": None}, ValueError, "v_scale must be a number or a tensor"),
        ({**FP8, "k_scale": -1.0}, ValueError, "k_scale must be positive"),
        ({**FP8, "k_scale": torch.ones(3)}, ValueError, "k_scale must have shape"),
        ({"k_scale": 1.0}, ValueError, "k_scale must be None unless the cache is fp8"),
        ({**INT4, "k_scale": 1.0}, ValueError, "k_scale must be None unless the cache is fp8"),
        ({**INT4, "kv_format": "int8"}, ValueError, "head_dim=32"),
        ({**INT4, "kv_format": None}, ValueError, "kv_format must be one of .*int4"),
        ({**INT4, **BYTES}, ValueError, "k_cache .* multiple of 64 up to 256 in int4, got 120"),
        ({**INT4, "k_cache": HEAD_MAJOR_INT4}, ValueError, "k_cache must be contiguous on its"),
        ({**INT4, "k_cache": half(4, 2, 4, 16, 16).byte()}, ValueError, "int4.*packed layout"),
        ({**INT4, "v_cache": INT4["k_cache"]}, ValueError, "v_cache must be a separate cache"),
        ({**INT4, "k_new": ROWS}, TypeError, "v_new must be a tensor, since int4"),
        ({"kv_format": "int8"}, ValueError, "kv_format must be None for a torch.float16"),
        ({"k_new": ROWS}, ValueError, "v_new may be None only if v_cache is k_cache"),
        ({"v_new": ROWS}, TypeError, "k_new must be a tensor, got None"),
        ({"k_new": ROWS[:2], "v_new": ROWS}, ValueError, "k_new must have shape .tokens=3"),
        ({"k_new": ROWS, "v_new": Q}, ValueError, "v_new must have shape .* kv_heads=2"),
        ({**FP8, "k_new": ROWS.float(), "v_new": ROWS}, TypeError, "k_new must be torch.float16"),
        (
            {"k_new": ROWS, "v_new": ROWS, "v_cache": CACHE[:1].expand(4, -1, -1, -1)},
            ValueError,
            "v_cache is written",
        ),
        (
            {**FP8, "v_cache": BYTES["k_cache"], "k_new": ROWS, "v_scale": 2.0},
            ValueError,
            "v_scale must be None or equal k_scale",
        ),
        ({"tree_mask": ints(3)}, TypeError, "tree_mask must be torch.int64, got torch.int32"),
        ({"tree_mask": ints(3, 3).long()}, ValueError, r"tree_mask must have shape \[tokens=3\]"),
        ({"tree_mask": [1, 1, 1 << 64]}, TypeError, "tree_mask must be a tensor or a list"),
        ({**TREE, "window": 8}, ValueError, "tree_mask must be None with a window"),
        ({**TREE, "causal": False}, ValueError, "tree_mask must be None with causal=False"),
        ({**TREE, "alibi_slopes": torch.ones(8)}, ValueError, "tree_mask must be None with alibi"),
        ({"batch_invariant": "yes"}, TypeError, "batch_invariant must be True or False"),
        ({"out": half(3, 8, 32)}, ValueError, "out must have shape"),
        ({"out": Q.float()}, TypeError, "out must be torch.float16"),
        ({"out": half(1, 8, 64).expand(3, -1, -1)}, ValueError, "out is written.*overlap"),
        ({"out": Q}, ValueError, "out must not overlap q"),
        ({"plan": ints(9)}, TypeError, "plan must come from pagedkv.plan"),
        ({"backend": "flash"}, ValueError, "backend must be None or one of"),
        ({"backend": "cuda"}, ValueError, "cuda backend: it needs tensors on a GPU, got cpu"),
    ],
    "varlen_attention": [
        ({"k": CACHE}, ValueError, r"k must have shape \[tokens,"),
        ({"v": ROWS[:2]}, ValueError, "v must have shape .tokens=3"),
        ({"cu_seqlens_k": [0, 1, 3]}, ValueError, "cu_seqlens_k must have shape"),
        ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q must have at least one entry"),
        ({"k": ROWS.byte(), "v": ROWS.byte(), "kv_format": "int8"}, ValueError, "got unpaged keys"),
    ],
    "merge_states": [
        ({"outs": []}, ValueError, "outs must have at least one part"),
        ({"outs": [Q]}, ValueError, "lses must have one part for each of 1 outs, got 2"),
        ({"outs": [Q, Q[:2]]}, ValueError, r"outs\[1\] must have shape"),
        ({"out": half(3, 8, 128)[..., :64]}, ValueError, "out must be a contiguous torch.float16"),
        ({"out": Q}, ValueError, r"out must not overlap outs\[0\]"),
        ({"lses": half(2, 3, 8)}, TypeError, r"lses\[0\] must be torch.float32"),
        ({"lses": torch.zeros(2, 8, 3)}, ValueError, r"lses\[0\] must have shape \[tokens=3"),
    ],
    "write_kv": [
        ({"k": ROWS.float()}, TypeError, "k must be torch.float16"),
        ({"k": ROWS.clone().requires_grad_()}, ValueError, "k requires grad"),
        ({"v": half(3, 1, 64)}, ValueError, "v must have shape"),
        ({"v_cache": None}, TypeError, "v_cache must be a tensor when v is given"),
        ({"k_cache": CACHE[:1].expand(4, -1, -1, -1)}, ValueError, "k_cache is written"),
        ({"slots": torch.arange(4)}, ValueError, "slots must have at most 3 entries.*got 4"),
        ({"slots": ints(3, 1)}, ValueError, "slots must have shape"),
        ({**FP8, "v": None, "v_cache": None, "v_scale": 2.0}, ValueError, "v_scale must be None"),
        ({"v": None}, ValueError, "v may be None only if v_cache is k_cache"),
        ({**INT4, "v": None, "v_cache": None}, TypeError, "v must be a tensor, since int4"),
    ],
    "gather_kv": [
        ({"dtype": torch.int32}, TypeError, "dtype must be"),
        ({"k_cache": CACHE[0]}, ValueError, "k_cache must have shape"),
        ({"slots": None}, TypeError, "slots must be a tensor"),
        ({**INT4, "k_cache": BYTES["k_cache"][..., :2].clone()}, ValueError, "in int4, got 0"),
    ],
    "copy_blocks": [
        ({"caches": [CACHE, 3]}, TypeError, "caches must hold tensors, got int"),
        ({"caches": [CACHE, CACHE[:2]]}, ValueError, "tensor 1 of caches must have as many blocks"),
        ({"pairs": [0, 1]}, ValueError, "pairs must have shape"),
        ({"pairs": [(0.0, 1.0)]}, TypeError, "pairs must be torch.int32"),
    ],
    "swap_blocks": [
        ({"targets": [CACHE, CACHE]}, ValueError, "targets must match the 1 sources, got 2"),
        ({"targets": CACHE.float()}, TypeError, "targets, like its source, must be torch.float16"),
        ({"targets": half(4, 8, 2, 64)}, ValueError, "targets must have blocks of shape"),
    ],
    "allocate_cache": [
        ({"block_size": 0}, ValueError, "block_size must be at least 1, got 0"),
        ({"num_blocks": 2.0}, TypeError, "num_blocks must be an integer"),
        ({"v_head_dim": 12}, ValueError, "v_head_dim .* multiple of 8, got 12"),
        ({"dtype": "int8"}, ValueError, "head_dim .* multiple of 16 up to 256 in int8, got 8"),
        ({"dtype": "int4", "head_dim": 96}, ValueError, "multiple of 64 up to 256 in int4, got 96"),
        ({"dtype": "int4", "head_dim": 512}, ValueError, "up to 256 in int4, got 512"),
        ({"dtype": torch.int8}, TypeError, "dtype must be .*'int8'.* got torch.int8"),
        ({"dtype": "fp8"}, TypeError, "dtype must be .*e4m3"),
        ({"device": "cuda", "pin_memory": True}, ValueError, "device must be the CPU"),
    ],
}


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        pytest.param(op, *row, id=f"{op}-{'-'.join(row[0])}")
        for op in INVALID
        for row in INVALID[op]
    ],
)
def test_invalid_argument(op, changes, error, message):
    getattr(pagedkv, op)(**VALID[op])
    with pytest.raises(error, match=message):
        getattr(pagedkv, op)(**{**VALID[op], **changes})


@pytest.mark.parametrize("name", ["scale", "softcap", "window"])
def test_true_is_not_taken_for_a_cached_one(name):
    pagedkv.paged_attention(**VALID["paged_attention"], **{name: 1})
    with pytest.raises(TypeError, match=name):
        pagedkv.paged_attention(**VALID["paged_attention"], **{name: True})


def test_parameters_are_welcome_without_grad_mode():
    sinks = torch.nn.Parameter(torch.ones(8))
    with torch.no_grad():
        _, lse = pagedkv.paged_attention(**VALID["paged_attention"], sinks=sinks, return_lse=True)
    assert (lse == 1).all() and not lse.requires_grad


def test_gpu_call_that_no_backend_supports_gives_both_reasons(monkeypatch):
    monkeypatch.setattr(backends, "_import_backend", lambda name: f"{name} is missing")
    with pytest.raises(ValueError, match="(?s)cuda is missing.*triton is missing.*reference"):
        backends.select_backend(None, torch.device("cuda", 0), lambda backend: None)


def test_cpu_tensors_get_the_reference():
    assert backends.default_backend("cpu") == "reference"
    assert "GPU" in backends.survey("cpu")["cuda"]


@pytest.mark.backends("cuda")
def test_gpu_tensors_get_cuda_and_float32_falls_to_triton(ops):
    assert backends.default_backend("cuda") == "cuda"
    valid = VALID["paged_attention"].items()
    arguments = {name: (t.float() if t.is_floating_point() else t).cuda() for name, t in valid}
    with pytest.raises(ValueError, match="cuda backend"):
        ops.paged_attention(**arguments)
    if backends.survey("cuda")["triton"] is None:
        assert pagedkv.plan(**arguments).backend == "triton"
