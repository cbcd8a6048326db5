"""The backend inside a real vLLM's attention layer, against float64 and vLLM's Triton backend.

scripts/check_vllm.py installs vLLM 0.26 and the newest release for these tests.
"""

import contextlib
import dataclasses
import importlib.util
import json
import types

import pytest
import torch

from pagedkv.core import errors
from pagedkv.integrations import vllm as plugin
from pagedkv.integrations.common.vllm_versions import get_installed_version
from pagedkv.versions import parse_release
from tests.support import reference
from tests.support.batch import Batch
from tests.support.cases import Case

if (
    not importlib.util.find_spec("vllm")
    or parse_release(get_installed_version()) < plugin.FIRST_RELEASE
):
    pytest.skip("needs vLLM 0.26 or later: run scripts/check_vllm.py", allow_module_level=True)

import vllm.platforms

if not torch.cuda.is_available():
    # With no GPU, vLLM knows no platform. This one has only its defaults.
    vllm.platforms.current_platform.device_type = "cpu"

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from pagedkv.integrations.vllm import backend

MAX_MODEL_LEN = 1024
# Decode, verification, a chunk, a whole prompt, and the padding of a graph.
MIXED = Case([300, 41, 150, 19, 0, 0], [1, 4, 70, 19, 0, 0], rows=104, width=64, blocks=48)
CASES = {
    "mixed": MIXED,
    "decode": MIXED.replace(queries=[1, 1, 1, 1, 0, 0], rows=6),
    "bfloat16": MIXED.replace(dtype=torch.bfloat16, q_heads=6, head_dim=64),
    "window-softcap": MIXED.replace(window=24, softcap=5.0),
    "alibi": MIXED.replace(alibi="heads"),
    "sinks": MIXED.replace(sinks=True, window=24, head_dim=64),
    "non-causal": MIXED.replace(causal=False),
    "non-causal-window": MIXED.replace(causal=False, window=(9, 9)),
    "e4m3": MIXED.replace(kv_format="e4m3", scales="tensor"),
    "e5m2": MIXED.replace(kv_format="e5m2", scales="tensor"),
    "scale-for-each-head": MIXED.replace(kv_format="e4m3", scales="heads"),
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
    llama = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes}
    (directory / "config.json").write_text(json.dumps(llama))
    plugin.register()
    return EngineArgs(
        model=str(directory), skip_tokenizer_init=True, dtype="float16",
        max_model_len=MAX_MODEL_LEN, enforce_eager=True, attention_backend="CUSTOM", block_size=16,
    ).create_engine_config()  # fmt: skip


@pytest.fixture
def engine(ops, monkeypatch):
    """`ops`, which the integration now uses too."""
    monkeypatch.setattr(backend, "pagedkv", ops)
    return ops


class Layer:
    """vLLM's attention layer and its cache, which holds all of a batch but the new tokens."""

    def __init__(self, config: VllmConfig, batch, name="CUSTOM", order=(0, 2, 1, 3), **options):
        self.config = config
        self.batch = batch
        case = batch.case
        inputs = batch.arguments
        backend_class = AttentionBackendEnum[name].get_class()
        device = batch.ops.device
        config.compilation_config.static_forward_context.clear()
        config.model_config.dtype = case.dtype
        config.cache_config.cache_dtype = f"fp8_{case.kv_format}" if case.kv_format else "auto"
        window = case.window[0] + 1 if isinstance(case.window, tuple) else case.window
        if case.sinks:
            options["sinks"] = torch.nn.Parameter(batch.q.new_zeros(case.q_heads), False)
        with set_current_vllm_config(config), set_default_torch_dtype(case.dtype), device:
            self.attention = Attention(
                case.q_heads, case.head_dim, case.head_dim**-0.5, case.kv_heads,
                alibi_slopes=inputs["alibi_slopes"].tolist() if case.alibi else None,
                per_layer_sliding_window=window,
                logits_soft_cap=case.softcap, cache_config=config.cache_config, prefix="layers.0",
                attn_backend=backend_class, **options,
            )  # fmt: skip
            if hasattr(self.attention, "get_kv_cache_spec"):  # 0.26
                spec = self.attention.get_kv_cache_spec(config)
            else:
                spec = self.attention.get_kv_cache_config(config).spec
            self.builder = backend_class.get_builder_cls()(spec, ["layers.0"], config, device)
        # Weights are loaded once the layers exist.
        if case.sinks:
            options["sinks"].copy_(inputs["sinks"].copy_(inputs["sinks"].to(case.dtype)))
        if case.kv_format:
            self.attention._k_scale, self.attention._v_scale = inputs["k_scale"], inputs["v_scale"]
            self.attention.query_quant = None  # the Triton backend would round the queries too
        self._create_inputs_and_cache(order)

    def _create_inputs_and_cache(self, order):
        batch = self.batch
        case = batch.case
        inputs = batch.arguments
        table = inputs["block_table"]
        table.masked_fill_((table < 0) | (table >= len(inputs["k_cache"])), 0)  # the null block
        new_tokens = [
            (index, position, sum(case.lengths[:index]) + position)
            for index, (count, length) in enumerate(zip(batch.queries, case.lengths))
            for position in range(length - count, length)
        ]
        indices, positions, tokens = batch.ops.tensor(new_tokens, torch.int64).unbind(1)
        blocks, offsets = table[indices, positions // 16].long(), positions % 16
        padding = len(batch.q) - len(new_tokens)
        slots = torch.nn.functional.pad(blocks * 16 + offsets, (0, padding), value=-1)
        self.inputs = [batch.q.flatten(1)] + [
            torch.nn.functional.pad(rows[tokens].flatten(1), (0, 0, 0, padding)).to(case.dtype)
            for rows in (batch.k, batch.v)
        ]
        self.common = CommonAttentionMetadata(
            query_start_loc=inputs["cu_seqlens_q"],
            query_start_loc_cpu=inputs["cu_seqlens_q"].cpu(),
            seq_lens=inputs["seq_lens"], num_reqs=len(table), num_actual_tokens=len(batch.q),
            max_query_len=max(batch.queries), max_seq_len=max(case.lengths),
            block_table_tensor=table, slot_mapping=slots, causal=case.causal,
        )  # fmt: skip

        cache = torch.cat([inputs["k_cache"], inputs["v_cache"]], 3)
        # vLLM starts with a zeroed cache, and its kernels may rely on finite values.
        cache.masked_fill_(cache == 0x7F if case.kv_format else cache.isnan(), 0)
        self.expected_cache = cache.transpose(1, 2).clone()
        cache[blocks, offsets] = 0
        stored = cache.transpose(1, 2).permute(order).contiguous()
        self.attention.kv_cache = stored.permute([order.index(axis) for axis in range(4)])

    def run(self, metadata=None):
        self.config.compilation_config.static_forward_context["layers.0"] = self.attention
        metadata = {"layers.0": metadata or self.builder.build(0, self.common)}
        slots = {"layers.0": self.common.slot_mapping}
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return self.attention(*self.inputs).view(self.batch.q.shape)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 2, 3), (1, 0, 2, 3)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_layer_writes_and_attends(engine, config, name, order):
    layer = Layer(config, Batch(engine, CASES[name]), order=order)
    layer.batch.assert_close_to_reference(layer.run())
    reference.assert_same_bits(layer.attention.kv_cache, layer.expected_cache, "the cache")


# With a two-sided window, vLLM 0.26's kernel zeroes the values beyond the window of a tile's first
# query, and so differs from float64.
NOT_IN_TRITON = ("e5m2", "scale-for-each-head", "non-causal-window")


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_IN_TRITON])
def test_agrees_with_the_triton_backend(engine, config, name):
    batch = Batch(engine, CASES[name])
    layer, triton_layer = Layer(config, batch), Layer(config, batch, "TRITON_ATTN")
    token_rows = slice(sum(batch.queries))
    expected = triton_layer.run()[token_rows].float()
    error = (layer.run()[token_rows] - expected).norm(dim=2) / expected.norm(dim=2)
    assert error.max() < 5 * torch.finfo(batch.case.dtype).eps
    reference.assert_same_bits(
        layer.attention.kv_cache, triton_layer.attention.kv_cache, "the cache"
    )


@pytest.mark.backends("cuda", "triton")
def test_a_graph_captured_on_decode_replays_a_mixed_batch(engine, config):
    layer = Layer(config, Batch(engine, MIXED))
    buffers = layer.common.query_start_loc, layer.common.seq_lens, layer.common.slot_mapping
    mixed = [buffer.clone() for buffer in buffers]
    for buffer, warm_up in zip(buffers, (torch.arange(7), torch.tensor(5000), torch.tensor(-1))):
        buffer.copy_(warm_up)
    metadata = layer.builder.build_for_cudagraph_capture(layer.common.replace(max_query_len=1))
    layer.run(metadata)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer.run(metadata)
    for buffer, values in zip(buffers, mixed):
        buffer.copy_(values)
    graph.replay()
    layer.batch.assert_close_to_reference(out)


def test_layers_share_a_plan_that_each_pass_rebuilds(engine, config, monkeypatch):
    first, second = (Layer(config, Batch(engine, MIXED)) for _ in range(2))
    windowed = Layer(config, Batch(engine, MIXED.replace(window=24)))
    plans = []
    create_plan = engine.plan

    def record_plan(*args, **kwargs):
        plans.append(None)
        return create_plan(*args, **kwargs)

    monkeypatch.setattr(engine, "plan", record_plan)
    metadata = first.builder.build(0, first.common)
    lengths = first.common.seq_lens.clone()
    first.common.seq_lens.copy_(first.common.query_start_loc.diff())
    for layer in (first, second):
        layer.run(metadata)
    assert len(plans) == 1

    first.common.seq_lens.copy_(lengths)  # as between a graph's warm-up and its capture
    for layer in (first, second):
        layer.batch.assert_close_to_reference(layer.run(metadata))
    assert len(plans) == 2
    windowed.run(metadata)
    assert len(plans) == 3

    first.builder.update_draft_decode_metadata(metadata)
    second.run(metadata)
    assert len(plans) == 4
    monkeypatch.setattr(config.cache_config, "enable_prefix_caching", False)
    first.batch.assert_close_to_reference(first.run())
    assert len(plans) == 4


@pytest.mark.backends("cuda")
def test_each_replay_finds_the_shared_prefixes_of_each_group(engine, config):
    """Two KV cache groups, whose tables get different shared prefixes after the capture."""
    case = Case([4200] * 48, queries=[1] * 48, width=264)
    trees = [{n: (n % groups, 250) for n in range(groups, 48)} for groups in (1, 3)]
    layers = [Layer(config, Batch(engine, case.replace(forks=forks))) for forks in trees]
    tables = [layer.common.block_table_tensor for layer in layers]
    shared = [table.clone() for table in tables]
    for table in tables:
        table.zero_()
    metadata = [layer.builder.build(0, layer.common) for layer in layers]
    graph = torch.cuda.CUDAGraph()
    for context in (contextlib.nullcontext(), torch.cuda.graph(graph)):
        with context:
            outs = [layer.run(layer_metadata) for layer, layer_metadata in zip(layers, metadata)]
    for table, values in zip(tables, shared):
        table.copy_(values)
    graph.replay()
    for layer, out in zip(layers, outs):
        layer.batch.assert_close_to_reference(out)


@pytest.mark.parametrize("capturing", [False, True])
def test_a_warm_up_longer_than_the_model_is_no_error(engine, config, capturing):
    layer = Layer(config, Batch(engine, CASES["decode"]))
    layer.common.seq_lens.fill_(5000)
    if capturing:
        metadata = layer.builder.build_for_cudagraph_capture(layer.common)
    else:
        metadata = layer.builder.build(0, layer.common.replace(max_seq_len=5000))
    assert layer.run(metadata).isfinite().all()


def test_draft_tokens_beyond_the_model_length_are_no_error(engine, config):
    """DFlash and DSpark limit `max_seq_len` to the model's length, but not `seq_lens`."""
    case = Case([MAX_MODEL_LEN, 41], [5, 5], causal=False, width=MAX_MODEL_LEN // 16)
    layer = Layer(config, Batch(engine, case))
    layer.common.seq_lens[0] += 5
    metadata = layer.builder.build(0, layer.common)
    assert layer.common.max_seq_len == MAX_MODEL_LEN
    assert layer.common.seq_lens.tolist() == [MAX_MODEL_LEN, 41]  # the buffer that a graph reads
    layer.batch.assert_close_to_reference(layer.run(metadata))


def test_an_earlier_error_is_raised_after_planning_and_attention(engine, config):
    layer = Layer(config, Batch(engine, MIXED))
    metadata, attention = layer.builder.build(0, layer.common), layer.attention
    layer.run(metadata)
    q, out = layer.batch.q, torch.zeros_like(layer.batch.q)
    errors.defer_error("write_kv", engine.device)
    with pytest.raises(errors.MetadataError, match="earlier write_kv"):
        attention.impl.forward(attention, q, None, None, attention.kv_cache, metadata, out)
    layer.batch.assert_close_to_reference(out)


@pytest.mark.parametrize("window", [None, (5, 5)])
def test_encoder(engine, window):
    batch = Batch(
        engine, Case([30, 7], [30, 7], table="none", causal=False, window=window, rows=40)
    )
    impl = backend.PagedKVImpl(8, 128, 128**-0.5, 2, None, window and 6, attn_type="encoder_only")
    metadata = types.SimpleNamespace(query_start_loc=batch.arguments["cu_seqlens_q"], causal=False)
    out = torch.empty_like(batch.q)
    batch.assert_close_to_reference(
        impl.forward(None, batch.q, batch.k, batch.v, torch.tensor([]), metadata, out)
    )


def test_the_profiling_run_gives_zeros():
    out = torch.ones(2, 8, 64)
    backend.PagedKVImpl(8, 64, 1.0).forward(None, out, out, out, torch.tensor([]), None, out)
    assert not out.any()


def test_registration_is_repeatable_and_keeps_another_plugin(config, caplog):
    from vllm.v1.attention.backends.registry import register_backend

    custom = config.attention_config.backend
    register_backend(custom, "another.Backend")
    plugin.register()
    assert custom.get_path() == "another.Backend" and "another.Backend" in caplog.text
    custom.clear_override()
    plugin.register()
    plugin.register()
    assert custom.get_class() is backend.PagedKVBackend


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"has_sink": True, "has_sliding_window": True, "kv_cache_dtype": "fp8"}, None),
        ({"dtype": torch.float32}, "dtype"),
        ({"head_size": 100}, "head_size"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"attn_type": "encoder_decoder"}, "attention type"),
    ],
)
def test_vllm_rejects_unsupported_configurations(change, reason):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    selection = AttentionSelectorConfig(128, torch.float16, "auto", 16)._replace(**change)._asdict()
    reasons = backend.PagedKVBackend.validate_configuration(
        device_capability=DeviceCapability(9, 0), **selection
    )
    assert [reason in actual for actual in reasons] == [True] * (reason is not None)


@pytest.mark.backends("reference")
def test_options_that_vllm_does_not_validate_are_rejected(engine, config):
    with pytest.raises(ValueError, match="dual_chunk_attention_config"):
        backend.PagedKVImpl(8, 64, 1.0, dual_chunk_attention_config={})
    layer = Layer(config, Batch(engine, MIXED))
    with pytest.raises(ValueError, match="causal must be one bool"):
        layer.builder.build(0, dataclasses.replace(layer.common, causal=torch.ones(6).bool()))
    with pytest.raises(ValueError, match="output_scale"):
        layer.attention.impl.forward(*[None] * 7, output_scale=torch.ones(1))
