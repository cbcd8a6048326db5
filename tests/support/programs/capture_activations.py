"""Captures the queries, keys and values of a real model reading real text.

    python tests/support/programs/capture_activations.py activations.pt

With PAGEDKV_ACTIVATIONS naming that file, the tests need neither transformers nor a network.
"""

import argparse
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = topics["execmodel"]  # a chapter of the Python language reference
TOKEN_COUNT = 512
LAYER_INDICES = (0, 10, 20, 29)


def capture_layer_activations():
    """Return fp16 `[q, k, v]` after RoPE, each `[tokens, heads, dim]`, for `LAYER_INDICES`."""
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    layers = []

    def record_activations(module, q, k, v, *arguments, **options):
        if module.layer_idx in LAYER_INDICES:
            layers.append([rows[0].transpose(0, 1).half().contiguous() for rows in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *arguments, **options)

    transformers.AttentionInterface.register("record", record_activations)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="record").float()
    with torch.no_grad():
        model(tokens[:, :TOKEN_COUNT], use_cache=False)
    return layers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the file to write")
    path = parser.parse_args().path
    torch.save(capture_layer_activations(), path)
