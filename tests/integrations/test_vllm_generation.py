"""vLLM generates with pagedkv, found through the entry point, and with its Triton backend.

The tests share no file or port, so they can run in parallel.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pagedkv.integrations.common.vllm_versions import get_installed_version
from pagedkv.integrations.vllm import FIRST_RELEASE
from pagedkv.versions import parse_release

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
if not importlib.util.find_spec("vllm") or parse_release(get_installed_version()) < FIRST_RELEASE:
    pytest.skip("needs vLLM 0.26 or later", allow_module_level=True)
if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

VOCABULARY_SIZE, NEW_TOKENS = 1024, 24
# A bug in attention changes a log-probability of this model by about 1.
TOLERANCE = 0.05
# Prompts are split into chunks, which share their steps with decoding.
OPTIONS = {
    "dtype": "float16",
    "skip_tokenizer_init": True,
    "max_model_len": 1024,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.1,
    "hf_overrides": {"architectures": ["LlamaForCausalLM"]},
}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A Llama with a sliding and a full layer, and so two KV cache groups.

    Its weights are random: vLLM's dummy weights are too small for attention to matter.
    """
    import transformers

    torch.manual_seed(0)
    config = transformers.MinistralConfig(
        vocab_size=VOCABULARY_SIZE, hidden_size=512, intermediate_size=512, num_hidden_layers=2,
        num_attention_heads=8, num_key_value_heads=2, head_dim=128, initializer_range=0.06,
        layer_types=["sliding_attention", "full_attention"], sliding_window=200,
    )  # fmt: skip
    model = transformers.MinistralForCausalLM(config).eval()
    model.directory = str(tmp_path_factory.mktemp("model"))
    model.save_pretrained(model.directory)
    return model


def run_engines(directory, prompts, engines, environment):
    """Run the engines concurrently. `engines` maps each attention backend to its options."""
    script = Path(__file__).parents[1] / "support/programs/vllm_generate.py"
    processes = {}
    try:
        for name, options in engines.items():
            options = {**options, "attention_backend": name}
            job = {"options": options, "prompts": prompts, "tokens": NEW_TOKENS}
            (directory / f"{name}.job").write_text(json.dumps(job))
            command = [
                sys.executable,
                script,
                directory / f"{name}.job",
                directory / f"{name}.result",
            ]
            engine_environment = {**environment, "VLLM_CACHE_ROOT": str(directory / name)}
            with open(directory / f"{name}.log", "w") as log:
                processes[name] = subprocess.Popen(
                    command, env=engine_environment, stdout=log, stderr=log
                )
        for name, process in processes.items():
            assert process.wait() == 0, (
                f"{name}:\n" + (directory / f"{name}.log").read_text()[-3000:]
            )
    finally:
        for process in processes.values():
            process.kill()
    return [json.loads((directory / f"{name}.result").read_text()) for name in engines]


@pytest.mark.parametrize(
    "graphs, compiled, runner",
    [("NONE", False, 2), ("FULL", False, 2), ("FULL", False, 1), ("FULL_AND_PIECEWISE", True, 2)],
    ids=["eager", "full-graphs", "full-graphs-first-runner", "compiled"],
)
def test_generation_agrees_with_the_triton_backend(model, tmp_path, graphs, compiled, runner):
    if runner == 1 and not importlib.util.find_spec("vllm.v1.worker.gpu_model_runner"):
        pytest.skip("this vLLM no longer has its first model runner")
    generator = torch.Generator().manual_seed(1)
    ids = [
        torch.randint(VOCABULARY_SIZE, (n,), generator=generator).tolist()
        for n in (5, 700, 33, 130)
    ]
    prompts = [*ids, ids[1][:100] + ids[0]]  # the last one finds a prefix in the cache
    compilation = {"mode": 3 * compiled, "cudagraph_mode": graphs}
    if graphs != "NONE":
        compilation["cudagraph_capture_sizes"] = [1, 4, 6, 128]
    options = {**OPTIONS, "model": model.directory}
    engines = {
        "CUSTOM": {**options, "compilation_config": compilation},
        "TRITON_ATTN": {**options, "compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}},
    }
    environment = {**os.environ, **ENVIRONMENT, "VLLM_USE_V2_MODEL_RUNNER": str(runner - 1)}
    result, triton_result = run_engines(tmp_path, prompts, engines, environment)
    assert (result["graphs"], result["mode"]) == (graphs, compilation["mode"])

    triton_differences, transformers_differences = [], []
    matching_count = 0
    for prompt, steps, other_steps in zip(prompts, result["steps"], triton_result["steps"]):
        tokens, logprobs = zip(*steps)
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *tokens]])).logits[0, -NEW_TOKENS - 1 : -1]
        expected = logits.log_softmax(1)[range(NEW_TOKENS), tokens]
        transformers_differences += (torch.tensor(logprobs) - expected).tolist()
        # Rounding can break a tie either way. The two then have different histories.
        for (token, logprob), (other_token, other_logprob) in zip(steps, other_steps):
            triton_differences.append(logprob - other_logprob)
            if token != other_token:
                break
            matching_count += 1
    errors = [
        torch.tensor(e).abs().max().item() for e in (triton_differences, transformers_differences)
    ]
    print(
        f"{graphs}, runner {runner}: {matching_count} of {len(prompts) * NEW_TOKENS} tokens "
        f"before any tie; log-probabilities within {errors[0]:.4f} of Triton's "
        f"and {errors[1]:.4f} of transformers'"
    )
    assert errors[0] < TOLERANCE and errors[1] < TOLERANCE
