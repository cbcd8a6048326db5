"""The example engine against transformers' eager attention, and the split context."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pagedkv
from examples import generate
from pagedkv.integrations.transformers import paged_cache
from tests.support.language_models import (
    SMOL_NEW_TOKENS,
    assert_greedy,
    create_random_model,
    create_random_prompts,
    load_smollm2,
    on_each_device,
    transformers,
)


@on_each_device
@pytest.mark.parametrize(
    ("model_type", "host_blocks"), [("llama", 8), ("starcoder2", 0), ("gemma2", 2)]
)
def test_the_engine_is_greedy_through_chunks_preemption_and_graphs(model_type, host_blocks, device):
    model, prompts = (
        create_random_model(model_type, "eager", device),
        create_random_prompts(30, 3, 45, 14, 1),
    )
    engine = generate.Engine(model, blocks=7, host_blocks=host_blocks, step_tokens=12, step_seqs=4)
    outputs = engine.generate(prompts, max_new_tokens=20)
    assert engine.preemption_count and bool(engine.graphs) == (device == "cuda")
    assert (engine.cache.free_blocks, engine.cache.free_host_blocks) == (7, host_blocks)
    assert_greedy(model, prompts, outputs)


def test_the_engine_stops_at_a_stop_token_and_rejects_an_oversized_request():
    engine = generate.Engine(create_random_model("llama", "eager"), blocks=2, host_blocks=0)
    (output,) = engine.generate([[5, 6]], 6)
    assert engine.generate([[5, 6]], 6, stop_tokens=[output[2]]) == [
        output[: output.index(output[2]) + 1]
    ]
    with pytest.raises(ValueError, match="at most 32 together"):
        engine.generate([[5, 6]], 31)


@on_each_device
def test_samples_share_their_prompt_and_follow_the_model(device):
    model, (prompt,) = create_random_model("llama", "eager", device), create_random_prompts(35)
    with torch.no_grad():
        logits = model(torch.tensor([prompt], device=device)).logits[0, -1].float().cpu()
    # Unshared, the prompts would need 1,200 blocks.
    engine = generate.Engine(model, blocks=402, host_blocks=0, temperature=0.5)
    first_tokens = torch.tensor(engine.generate([prompt], 1, samples=400))[:, 0]
    assert not engine.preemption_count
    frequencies, expected = (
        first_tokens.bincount(minlength=len(logits)) / 400,
        (logits / 0.5).softmax(0),
    )
    assert ((frequencies - expected).abs() < 4 * (expected / 400).sqrt() + 2 / 400).all()


@pytest.mark.parametrize("kv_format", ["int8", "int4"])
def test_the_engine_agrees_with_eager_attention_on_a_quantised_cache(kv_format):
    model, (prompt,) = create_random_model("llama", "eager", layers=1), create_random_prompts(29)
    cache = paged_cache(model.config, kv_format=kv_format)
    expected = model.generate(torch.tensor([prompt]), past_key_values=cache, max_new_tokens=12)
    engine = generate.Engine(model, blocks=3, host_blocks=2, kv_format=kv_format)
    assert engine.generate([prompt], 12, samples=2) == expected[:, -12:].tolist() * 2
    assert engine.preemption_count and engine.cache.layers[0][0].dtype == torch.uint8


def test_the_revision_reaches_the_tokenizer_and_the_weights(monkeypatch, capsys):
    class Tokenizer:
        chat_template = None

        def __call__(self, text):
            return {"input_ids": [len(word) for word in text.split()]}

        def decode(self, tokens, skip_special_tokens):
            return f"<{len(tokens)} tokens>"

    sources = []

    def create_loader(loaded):
        def load(name, revision, **_):
            sources.append((name, revision))
            return loaded

        return load

    model = create_random_model("llama", "eager")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", create_loader(Tokenizer()))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", create_loader(model))
    generate.main(["hi you", "--model=m", "--revision=r", "--device=cpu", "--max-new-tokens=3"])
    assert sources == [("m", "r")] * 2
    printed = capsys.readouterr().out
    assert "> hi you\n<3 tokens>" in printed and "tokens per second" in printed


@pytest.mark.slow
def test_the_engine_gives_the_greedy_tokens_of_smollm2():
    model, prompts, expected = load_smollm2()
    engine = generate.Engine(model, blocks=4, host_blocks=2, step_tokens=8)
    assert engine.generate(prompts, SMOL_NEW_TOKENS) == expected


@pytest.mark.slow
def test_a_context_split_over_two_ranks():
    """The second rank's keys start among the queries, so some attend to none of its keys."""
    script = Path(generate.__file__).with_name("split_context.py")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--device=cpu", "--context=101", "--queries=60"]
    path = os.pathsep.join([str(Path(pagedkv.__file__).parents[1]), *sys.path])
    process = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", script, *options],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert "101 keys on 2 ranks" in process.stdout
