"""Small transformers models, with transformers' eager attention as the reference."""

import copy
import functools

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_PROMPTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return"]
SMOL_NEW_TOKENS = 5
VOCABULARY_SIZE = 96
WINDOW = 12

# The head shapes of the real models, with a window and a softcap that affect short prompts.
SHAPES = {
    "llama": {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128},
    "starcoder2": {
        **{"num_attention_heads": 12, "num_key_value_heads": 1, "head_dim": 128},
        "sliding_window": WINDOW,
    },
    "gemma2": {
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256},
        **{"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 144},
    },
    "gpt_oss": {
        **{"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64},
        **{"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
        "experts_implementation": "batched_mm",
    },
    # This model transforms the cached states before it calls attention.
    "deepseek_v3": {
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 32},
        **{"q_lora_rank": 32, "first_k_dense_replace": 2},
    },
}

needs_gpu = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def create_random_model(model_type, attention, device="cpu", layers=2):
    """float32 on the CPU and float16 on a GPU. Large weights make attention far from uniform."""
    config = transformers.AutoConfig.for_model(
        model_type,
        **{"vocab_size": VOCABULARY_SIZE, "hidden_size": 96, "intermediate_size": 96},
        **{"num_hidden_layers": layers, "initializer_range": 0.12, "tie_word_embeddings": False},
        **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
        **SHAPES[model_type],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2.0)
    return model.eval().to(device, torch.float32 if device == "cpu" else torch.float16)


def copy_with_eager_attention(model):
    model_copy = copy.deepcopy(model)
    model_copy.set_attn_implementation("eager")
    return model_copy


def create_random_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(1, VOCABULARY_SIZE, (n,), generator=generator).tolist() for n in lengths]


def pad_left(prompts, device="cpu"):
    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }


@torch.no_grad()
def compute_expected_logits(model, prompts, outputs):
    """Return the reference logits of the tokens in `outputs`, and a tolerance.

    The reference is uncached eager attention in float32. The tolerance is twice the maximum error
    of eager attention in the dtype of `model`.
    """

    def compute_logits(reference_model):
        rows = [
            reference_model(
                torch.tensor([prompt + output[:-1]], device=reference_model.device), use_cache=False
            )
            .logits[0, len(prompt) - 1 :]
            .float()
            for prompt, output in zip(prompts, outputs)
        ]
        return torch.stack(rows).cpu()

    reference_model = copy_with_eager_attention(model)
    rounded_logits = compute_logits(reference_model)
    reference_logits = compute_logits(reference_model.float())
    return reference_logits, max(2 * float((rounded_logits - reference_logits).abs().max()), 1e-4)


def assert_greedy(model, prompts, outputs):
    """Assert that each token has the maximum logit, to within rounding."""
    reference_logits, tolerance = compute_expected_logits(model, prompts, outputs)
    selected = reference_logits.gather(2, torch.tensor(outputs)[..., None])[..., 0]
    assert (reference_logits.amax(2) - selected).max() <= 2 * tolerance
    return reference_logits, tolerance


@functools.lru_cache(maxsize=None)
def load_smollm2():
    """Return SmolLM2, some prompts, and the greedy tokens of transformers' default attention."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {SMOL}")
    prompts = tokenizer(SMOL_PROMPTS)["input_ids"]
    out = model.generate(**pad_left(prompts), max_new_tokens=SMOL_NEW_TOKENS, do_sample=False)
    return model, prompts, out[:, -SMOL_NEW_TOKENS:].tolist()
