"""The names and parameters that the manual promises. Any other module path is private."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import pagedkv

ROOT = Path(__file__).parents[2]

_MASKS = "scale causal window q_offsets kv_starts tree_mask softcap alibi_slopes sinks"
_STORAGE = "kv_format k_scale v_scale"
_PAGED = f"q k_cache v_cache block_table seq_lens cu_seqlens_q * table_offsets {_MASKS} {_STORAGE}"
_CACHE_SHAPE = "num_blocks block_size kv_heads head_dim * dtype device v_head_dim"

# Parameters before "*" keep their order. Those after it are keywords, and more may be added.
PARAMETERS = {
    "allocate_cache": f"{_CACHE_SHAPE} pin_memory",
    "write_kv": f"k v k_cache v_cache slots * {_STORAGE} backend",
    "gather_kv": f"k_cache v_cache slots * dtype {_STORAGE} backend",
    "paged_attention": f"{_PAGED} k_new v_new plan batch_invariant out return_lse backend",
    "varlen_attention": f"q k v cu_seqlens_q cu_seqlens_k * {_MASKS} {_STORAGE} batch_invariant "
    "out return_lse backend",
    "plan": f"{_PAGED} k_new v_new batch_invariant out backend",
    "merge_states": "outs lses * out backend",
    "copy_blocks": "caches pairs * backend",
    "swap_blocks": "sources targets pairs * backend",
    "check_errors": "wait",
    "warmup": "q_heads k_cache v_cache * dtype index_dtype varlen backend",
    "PagedCache": f"num_layers {_CACHE_SHAPE} host_blocks backend",
    "PagedCache.allocate": "self seq",
    "PagedCache.append": "self counts * out",
    "PagedCache.fork": "self parent child",
    "PagedCache.truncate": "self seq length",
    "PagedCache.free": "self seq",
    "PagedCache.swap_out": "self",
    "PagedCache.swap_in": "self",
    "PagedCache.blocks_needed": "self counts",
    "PagedCache.empty_step": "self * max_tokens max_seqs max_length",
    "PagedCache.length": "self seq",
    "PagedCache.blocks": "self seq",
    "PagedCache.is_swapped": "self seq",
    "backends.default_backend": "device",
    "backends.survey": "device",
}
INTEGRATIONS = {
    "flash_attn": "flash_attn_with_kvcache flash_attn_varlen_func flash_attn_func "
    "flash_attn_qkvpacked_func flash_attn_kvpacked_func flash_attn_varlen_qkvpacked_func "
    "flash_attn_varlen_kvpacked_func",
    "transformers": "register paged_cache",
    "vllm": "register",
    "vllm_legacy": "patch ops_for paged_attention_v1 paged_attention_v2 context_attention_fwd "
    "reshape_and_cache reshape_and_cache_flash gather_cached_kv copy_blocks swap_blocks "
    "convert_fp8",
}


def get_public_object(name):
    found = pagedkv
    for part in name.split("."):
        found = getattr(found, part)
    return found


def test_top_level_names():
    functions = {name for name in PARAMETERS if "." not in name}
    assert set(pagedkv.__all__) == functions | {"Step", "Plan", "MetadataError", "OutOfBlocks"}
    assert issubclass(pagedkv.MetadataError, ValueError)


def test_version_is_that_of_the_newest_changelog_entry():
    released = re.search(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert pagedkv.__version__ == released[1]


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    positional, _, keywords = PARAMETERS[name].partition("*")
    parameters = inspect.signature(get_public_object(name)).parameters
    actual = [p.name for p in parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert actual == positional.split()
    assert set(keywords.split()) <= set(parameters)


@pytest.mark.parametrize("name", PARAMETERS)
def test_docstring_covers_every_parameter(name):
    function = get_public_object(name)
    words = set(re.findall(r"\w+", inspect.getdoc(function) or ""))
    assert set(inspect.signature(function).parameters) - {"self"} <= words


def test_paged_cache_attributes():
    cache = pagedkv.PagedCache(1, 4, 16, 1, 8, dtype=torch.float16, device="cpu")
    cache.allocate("a")
    assert "a" in cache
    for name in ("layers", "num_blocks", "free_blocks", "free_host_blocks", "kv_format", "device"):
        assert hasattr(cache, name)
    step = cache.append({"a": 1})
    for name in ("block_table", "seq_lens", "cu_seqlens_q", "slots", "positions"):
        assert getattr(step, name).dtype == torch.int32


@pytest.mark.parametrize("integration", INTEGRATIONS)
def test_integration_names(integration):
    module = importlib.import_module(f"pagedkv.integrations.{integration}")
    assert all(callable(getattr(module, name)) for name in INTEGRATIONS[integration].split())


def test_torch_ops():
    attention = ("paged_attention", "append_and_attend", "varlen_attention", "plan", "merge_states")
    for name in (*attention, "write_kv", "gather_kv", "copy_blocks", "swap_blocks"):
        assert hasattr(torch.ops.pagedkv, name)
