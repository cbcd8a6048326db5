"""attn_implementation="pagedkv" against transformers' eager attention."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch

import pagedkv
from pagedkv.core.errors import defer_error
from pagedkv.integrations.transformers import batching, paged_cache, register, releases
from pagedkv.integrations.transformers import cache as paged
from pagedkv.ops.attention import batched
from tests.support.language_models import (
    SHAPES,
    SMOL_NEW_TOKENS,
    WINDOW,
    assert_greedy,
    compute_expected_logits,
    copy_with_eager_attention,
    create_random_model,
    create_random_prompts,
    load_smollm2,
    needs_gpu,
    on_each_device,
    pad_left,
    transformers,
)

PROMPTS = create_random_prompts(37, 3, 16)
NEW_TOKENS = 20
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def registered_and_without_gradients():
    register()
    with torch.no_grad():
        yield


@pytest.fixture
def minimal_headroom(monkeypatch):
    """Make a short generation outgrow its pool, and a sliding layer drop blocks."""
    monkeypatch.setattr(paged, "_MIN_HEADROOM_TOKENS", 1)


@pytest.fixture
def no_gathering(monkeypatch):
    def fail(*_, **__):
        raise AssertionError("the history was copied")

    monkeypatch.setattr(paged.Pages, "as_tensor", fail)
    continuous_batching = transformers.generation.continuous_batching
    if releases.HAS_ALLOCATORS:
        monkeypatch.setattr(continuous_batching.cache.FullAttentionCacheAllocator, "update", fail)
        monkeypatch.setattr(
            continuous_batching.cache.SlidingAttentionCacheAllocator, "update", fail
        )
    else:
        monkeypatch.setattr(continuous_batching.PagedAttentionCache, "update", fail)


@pytest.fixture
def op_calls(monkeypatch):
    """Count the integration's plans, and its writes that are separate from attention."""
    counts = Counter()

    def count_call(name, op, *arguments, **options):
        counts[name] += 1
        return op(*arguments, **options)

    monkeypatch.setattr(batched, "build_plan", partial(count_call, "plan", batched.build_plan))
    monkeypatch.setattr(pagedkv, "write_kv", partial(count_call, "write_kv", pagedkv.write_kv))
    return counts


def generate_batch(model, prompts, new_tokens, **options):
    options = {"block_size": 8, "num_blocks": 48, "max_batch_tokens": 16, **options}
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(return_logprobs=True, **options),
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return list(results.values())


def assert_logits_match(model, out):
    outputs = out.sequences[:, -NEW_TOKENS:].tolist()
    reference_logits, tolerance = compute_expected_logits(model, PROMPTS, outputs)
    assert (torch.stack(out.logits, dim=1).cpu() - reference_logits).abs().max() <= tolerance


@pytest.mark.parametrize("version", ["4.57.1", "5.16.1", "5.99.0.dev0", "6.0.0"])
def test_an_unsupported_release_is_rejected(version):
    with pytest.raises(
        ImportError, match=rf"supports transformers 5\.17 to .*, got {version}; run"
    ):
        releases.check_supported_release(version)


# generate


@on_each_device
@pytest.mark.parametrize("model_type", SHAPES)
def test_left_padded_generation_has_the_logits_of_eager_attention(
    model_type, device, minimal_headroom, request
):
    if model_type != "deepseek_v3":
        request.getfixturevalue("no_gathering")
    model = create_random_model(model_type, "pagedkv", device)
    out = model.generate(**pad_left(PROMPTS, device), **GREEDY, output_logits=True)
    assert {type(layer) for layer in out.past_key_values.layers} == {paged.PagedLayer}
    assert_logits_match(model, out)


@on_each_device
@pytest.mark.parametrize("variant", ["dynamic cache", "no cache", "chunked prefill"])
def test_generation_variants(variant, device):
    model = create_random_model("gemma2", "pagedkv", device)
    options = {
        "dynamic cache": {"past_key_values": transformers.DynamicCache(config=model.config)},
        "no cache": {"use_cache": False},
        "chunked prefill": {"prefill_chunk_size": 10},
    }[variant]
    out = model.generate(**pad_left(PROMPTS, device), **GREEDY, output_logits=True, **options)
    assert_logits_match(model, out)


@on_each_device
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_beam_search(model_type, device, minimal_headroom, no_gathering, op_calls):
    model = create_random_model(model_type, "pagedkv", device)
    beams = {
        "num_beams": 3,
        "num_return_sequences": 3,
        "output_logits": True,
        "output_scores": True,
    }
    out = model.generate(**pad_left(PROMPTS, device), **GREEDY, **beams)
    logits = torch.stack(out.logits, dim=1)[out.beam_indices.long(), torch.arange(NEW_TOKENS)]
    prompts = [prompt for prompt in PROMPTS for _ in range(3)]
    reference_logits, tolerance = compute_expected_logits(
        model, prompts, out.sequences[:, -NEW_TOKENS:].tolist()
    )
    assert (out.beam_indices.diff() != 0).any()
    mask_count = 2 if model_type == "gemma2" else 1
    assert op_calls == {"plan": mask_count * (NEW_TOKENS - 1)}
    assert (logits.cpu() - reference_logits).abs().max() <= tolerance


@pytest.mark.parametrize("drafter", ["assistant", "prompt lookup"])
def test_speculative_decoding_rolls_the_cache_back(drafter, minimal_headroom):
    model = create_random_model("gemma2", "pagedkv")
    options = {"prompt_lookup_num_tokens": 4}
    if drafter == "assistant":
        options = {"assistant_model": create_random_model("starcoder2", "pagedkv")}
    out = model.generate(**pad_left(PROMPTS[:1]), **GREEDY, **options)
    assert_greedy(model, PROMPTS[:1], out.sequences[:, -NEW_TOKENS:].tolist())


def test_a_cache_can_be_copied_repeated_and_continued():
    model = create_random_model("gemma2", "pagedkv")
    prefix, cache = PROMPTS[0][:30], paged_cache(model.config, block_size=3)
    model(torch.tensor([prefix]), past_key_values=cache)
    eager_cache = copy_with_eager_attention(model)(torch.tensor([prefix])).past_key_values
    for layer, eager_layer in zip(cache.layers, eager_cache.layers):
        torch.testing.assert_close(
            (layer.keys, layer.values), (eager_layer.keys, eager_layer.values)
        )
    prompts = [prefix + tail for tail in create_random_prompts(5, 5)]
    repeated = copy.deepcopy(cache)
    repeated.batch_repeat_interleave(2)
    out = model.generate(**pad_left(prompts), **GREEDY, past_key_values=repeated)
    assert_greedy(model, prompts, out.sequences[:, -NEW_TOKENS:].tolist())
    assert cache.get_seq_length() == len(prefix)


def test_an_update_outside_a_forward_pass_is_stored_at_once():
    model = create_random_model("llama", "pagedkv")
    cache = paged_cache(model.config)
    model(torch.tensor(PROMPTS[1:2]), past_key_values=cache)
    cache.crop(-1)
    buffer = torch.empty(1, 2, 1, 128)
    for value in range(3):
        cache.update(buffer.fill_(value), buffer, 0)
    buffer.fill_(torch.nan)
    assert cache.layers[0].values[0, 0, -3:, 0].tolist() == [0, 1, 2]


def test_an_earlier_error_does_not_interrupt_a_cache_update():
    cache = paged_cache(create_random_model("llama", "pagedkv").config)
    states = torch.randn(1, 2, 3, 128)
    defer_error("copy_blocks", states.device)
    cache.update(states, states, 0)
    assert torch.equal(cache.layers[0].values, states)
    with pytest.raises(pagedkv.MetadataError, match="earlier copy_blocks"):
        pagedkv.check_errors()


def test_tokens_before_right_padding_are_cached_at_their_positions():
    model = create_random_model("llama", "pagedkv")
    inputs = {name: tensor.flip(1) for name, tensor in pad_left(PROMPTS).items()}
    cache = model(**inputs, past_key_values=paged_cache(model.config)).past_key_values
    eager_cache = copy_with_eager_attention(model)(**inputs).past_key_values
    torch.testing.assert_close(cache.layers[1].keys, eager_cache.layers[1].keys, atol=1e-4, rtol=0)


@on_each_device
@pytest.mark.parametrize("kv_format", ["int8", "int4"])
def test_a_quantised_cache(kv_format, device, minimal_headroom):
    """With one layer, both implementations get the same states, and so store the same bytes."""
    model = create_random_model("llama", "pagedkv", device, layers=1)
    ids = torch.tensor(create_random_prompts(40, 40), device=device)

    def compute_logits(evaluated_model, kv_format):
        cache = paged_cache(evaluated_model.config, kv_format=kv_format)
        evaluated_model(ids[:, :5], past_key_values=cache)
        cache.reorder_cache(torch.tensor([1, 1]))
        steps = [
            evaluated_model(chunk, past_key_values=cache).logits
            for chunk in ids[:, 5:].split(17, 1)
        ]
        return torch.cat(steps, 1).float()

    expected = compute_logits(copy_with_eager_attention(model), kv_format)
    rounding = (
        (compute_logits(model, None) - compute_logits(copy_with_eager_attention(model), None))
        .abs()
        .max()
    )
    assert (compute_logits(model, kv_format) - expected).abs().max() <= max(2 * rounding, 1e-4)
    loss = (expected - compute_logits(model, None)).norm() / expected.norm()
    assert 0.001 < loss < {"int8": 0.03, "int4": 0.3}[kv_format]
    with pytest.raises(ValueError, match="kv_format must be None or one of"):
        paged_cache(model.config, kv_format="e4m3")


def test_a_sliding_layer_releases_old_blocks_and_rejects_a_crop_into_them(minimal_headroom):
    layer = paged.PagedLayer(paged.CacheSettings(4), WINDOW)
    states = torch.zeros(1, 1, 200, 8)
    layer.update(states, states)
    keys, _ = layer.update(states[:, :, :1], states[:, :, :1])
    assert keys.shape[2] == WINDOW and len(keys.history.blocks.k_pool) * 4 <= 2 * WINDOW
    with pytest.raises(RuntimeError, match="left the sliding window"):
        layer.crop(-50)


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "gemma2"])
def test_a_right_padded_forward_pass(model_type):
    if model_type == "gemma2":
        model = create_random_model(model_type, "pagedkv").model
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            model_type, **sizes, num_hidden_layers=2, initializer_range=0.2, local_attention=8
        )
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, attn_implementation="pagedkv").eval()
    inputs = {name: tensor.flip(1) for name, tensor in pad_left(PROMPTS).items()}
    is_token = inputs["attention_mask"].bool()
    actual, expected = (
        m(**inputs).last_hidden_state[is_token] for m in (model, copy_with_eager_attention(model))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


IDS = torch.tensor([[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m(IDS, attention_mask=torch.tensor([[1, 0, 1, 1]])),
            "zeros between ones in row 0",
        ),
        (lambda m: m(IDS, attention_mask=torch.zeros(1, 1, 4, 4)), "a prepared mask"),
        (lambda m: m(IDS, position_ids=IDS % 2, use_cache=False), "packed sequences"),
        (lambda m: m(IDS, output_attentions=True), "output_attentions must be off"),
        (
            lambda m: m.generate(IDS, max_new_tokens=2, cache_implementation="static"),
            "static cache",
        ),
        (lambda m: m.train()(IDS), "dropout must be off"),
    ],
)
def test_unsupported_inputs_are_rejected(call, message):
    model = create_random_model("llama", "pagedkv")
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match=message):
        call(model)


def test_a_model_that_computes_with_its_mask_is_rejected():
    config = transformers.BloomConfig(vocab_size=8, hidden_size=16, n_layer=1, n_head=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="pagedkv")
    with pytest.raises(ValueError, match="computes with its mask"):
        model(IDS)


def test_models_with_another_attention_keep_the_default_cache():
    out = create_random_model("llama", "sdpa").generate(
        IDS, max_new_tokens=1, return_dict_in_generate=True
    )
    assert {type(layer) for layer in out.past_key_values.layers} == {transformers.DynamicLayer}


# generate_batch


@pytest.mark.parametrize(
    ("device", "graphs"),
    [("cpu", False), *(pytest.param("cuda", graphs, marks=needs_gpu) for graphs in (False, True))],
)
@pytest.mark.parametrize("model_type", ["llama", "starcoder2", "gemma2", "gpt_oss", "deepseek_v3"])
def test_continuous_batching_has_the_logprobs_of_eager_attention(
    model_type, device, graphs, request
):
    if model_type != "deepseek_v3":
        request.getfixturevalue("no_gathering")
    elif releases.check_supported_release(transformers.__version__) < (5, 25):
        pytest.skip("transformers' paged cache holds latents from 5.25")
    model = create_random_model(model_type, "pagedkv", device)
    results = generate_batch(model, PROMPTS, NEW_TOKENS, use_cuda_graph=graphs)
    assert model.config._attn_implementation == "pagedkv"
    outputs = [result.generated_tokens for result in results]
    reference_logits, tolerance = assert_greedy(model, PROMPTS, outputs)
    expected = reference_logits.log_softmax(2).gather(2, torch.tensor(outputs)[..., None])[..., 0]
    assert (torch.tensor([r.logprobs for r in results]) - expected).abs().max() <= 2 * tolerance


@on_each_device
def test_continuous_batching_plans_once_a_step_and_appends_in_attention(device, op_calls):
    model, steps = create_random_model("llama", "pagedkv", device), []
    model.register_forward_hook(
        lambda *call: steps.append("write_index" in call[2]), with_kwargs=True
    )
    prompts = [PROMPTS[0][:32] + tail for tail in create_random_prompts(1, 4, 9)]
    results = generate_batch(model, prompts, 6, use_cuda_graph=False)
    # Only a step with no history has nothing to plan, and then writes each layer separately.
    assert op_calls["plan"] + op_calls["write_kv"] / 2 == sum(steps) > op_calls["write_kv"]
    assert_greedy(model, prompts, [result.generated_tokens for result in results])


@pytest.fixture
def graph_padding(monkeypatch):
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    monkeypatch.setattr(
        runner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False
    )


class DelayedStream:
    """A mock of a busy GPU: it reads a call's metadata only at a wait or the next launch."""

    def __init__(self, attend):
        self.attend = attend
        self.pending = None
        self.errors = []

    def launch(self, *arguments, **options):
        self.synchronize()
        self.pending = partial(self.attend, *arguments, **options)
        return self.pending()

    def synchronize(self):
        if self.pending:
            try:
                self.pending()
                self.errors.append(None)
            except pagedkv.MetadataError as error:
                self.errors.append(error)
        self.pending = None


def test_a_warm_up_batch_keeps_its_inputs_until_it_has_run(graph_padding, monkeypatch):
    stream = DelayedStream(batching.run_batched_attention)
    monkeypatch.setattr(batching, "run_batched_attention", stream.launch)
    config = transformers.ContinuousBatchingConfig(
        block_size=8, num_blocks=48, max_batch_tokens=16, max_requests_per_batch=4
    )
    manager = create_random_model("llama", "pagedkv").init_continuous_batching(
        transformers.GenerationConfig(eos_token_id=-1), continuous_batching_config=config
    )
    runner = transformers.generation.continuous_batching.model_runner.ModelRunner
    compute_batch = runner.compute_batch

    def compute_on_stream(self, *arguments):
        self.inputs_and_outputs.compute_stream = stream
        compute_batch(self, *arguments)

    monkeypatch.setattr(runner, "compute_batch", compute_on_stream)
    manager.warmup()
    assert set(stream.errors) == {None}


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_continuous_batching_with_graph_padding(model_type, graph_padding):
    model = create_random_model(model_type, "pagedkv")
    results = generate_batch(model, PROMPTS, 6, max_requests_per_batch=4, use_cuda_graph=False)
    assert_greedy(model, PROMPTS, [result.generated_tokens for result in results])


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_continuous_batching_writes_the_cache_before_it_reports_an_earlier_error(
    model_type, monkeypatch
):
    attend, reports = batching.attend, []

    def attend_after_error(module, query, *arguments, **options):
        defer_error("copy_blocks", query.device)
        with pytest.raises(pagedkv.MetadataError, match="earlier copy_blocks") as report:
            attend(module, query, *arguments, **options)
        reports.append(report.value)
        return report.value.result.view(1, query.shape[2], query.shape[1], -1), None

    monkeypatch.setattr(batching, "attend", attend_after_error)
    if releases.BATCHED_NAME != "pagedkv":
        registry = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(registry, releases.BATCHED_NAME, attend_after_error)
    model = create_random_model(model_type, "pagedkv")
    results = generate_batch(model, PROMPTS, 6, use_cuda_graph=False)
    assert reports
    assert_greedy(model, PROMPTS, [result.generated_tokens for result in results])


def test_continuous_batching_does_not_switch_to_flash_attention(monkeypatch):
    api = transformers.generation.continuous_batching.continuous_api
    monkeypatch.setattr(api, "is_flash_attn_3_available", lambda **_: True)
    model, names = create_random_model("llama", "pagedkv"), set()
    model.register_forward_hook(lambda *_: names.add(model.config._attn_implementation))
    generate_batch(model, PROMPTS[1:], 2, use_cuda_graph=False)
    assert names == {releases.BATCHED_NAME}


# Real weights


@pytest.mark.slow
def test_smollm2_gives_the_greedy_tokens_of_its_default_attention():
    model, prompts, expected = load_smollm2()
    model.set_attn_implementation("pagedkv")
    out = model.generate(**pad_left(prompts), max_new_tokens=SMOL_NEW_TOKENS, do_sample=False)
    assert out[:, -SMOL_NEW_TOKENS:].tolist() == expected
    results = generate_batch(
        model, prompts, SMOL_NEW_TOKENS, max_batch_tokens=8, use_cuda_graph=False
    )
    assert [result.generated_tokens for result in results] == expected
