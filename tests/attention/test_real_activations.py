"""A real model's activations: each row's error is at most twice that of plain 16-bit torch."""

import math
import os

import pytest
import torch

import pagedkv
from tests.support import reference
from tests.support.programs import capture_activations

BLOCK_SIZE = 16


@pytest.fixture(scope="module")
def layers():
    if "PAGEDKV_ACTIVATIONS" in os.environ:
        return torch.load(os.environ["PAGEDKV_ACTIVATIONS"], weights_only=True)
    pytest.importorskip("transformers", reason="needs transformers, or PAGEDKV_ACTIVATIONS")
    try:
        return capture_activations.capture_layer_activations()
    except OSError as error:
        pytest.skip(f"needs {capture_activations.MODEL}, or PAGEDKV_ACTIVATIONS: {error}")


def compute_plain_attention(q, k, v):
    """Causal attention with every step in the dtype of the inputs."""
    k, v = (rows.repeat_interleave(q.shape[1] // k.shape[1], 1) for rows in (k, v))
    scores = q.transpose(0, 1) @ k.permute(1, 2, 0) * q.shape[2] ** -0.5
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ v.transpose(0, 1)).transpose(0, 1)


def compute_paged_attention(ops, q, k, v, query_count):
    """Return every token's output, from sequences of `query_count` queries with shared blocks."""
    tokens = torch.arange(len(q), device=ops.device)
    blocks = torch.randperm(len(q) // BLOCK_SIZE, device=ops.device)
    caches = pagedkv.allocate_cache(
        len(blocks), BLOCK_SIZE, *k.shape[1:], dtype=k.dtype, device=ops.device
    )
    ops.write_kv(k, v, *caches, blocks[tokens // BLOCK_SIZE] * BLOCK_SIZE + tokens % BLOCK_SIZE)
    offsets = torch.arange(0, len(q) + 1, query_count, device=ops.device)
    table = blocks.expand(len(offsets) - 1, -1)
    return ops.paged_attention(
        q, *caches, table, offsets[1:], None if query_count == 1 else offsets
    )


@pytest.mark.parametrize("query_count", [1, 4, 512], ids=["decode", "verify", "prefill"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_error_is_within_twice_plain_torch(ops, layers, dtype, query_count):
    ops.require(dtype)
    if dtype == torch.float16 and not ops.on_gpu and torch.__version__ < "2.2":
        pytest.skip("this torch has no fp16 matmul on the CPU")
    for layer_index, layer in zip(capture_activations.LAYER_INDICES, layers):
        q, k, v = (rows.to(ops.device, dtype) for rows in layer)
        expected = reference.compute_attention(q, k, v, [len(q)], [len(q)]).out
        error = (compute_paged_attention(ops, q, k, v, query_count) - expected).norm(dim=-1)
        plain_error = (compute_plain_attention(q, k, v) - expected).norm(dim=-1)
        excess_count = int((error > 2 * plain_error).sum())
        print(f"layer {layer_index}: {excess_count} rows exceed twice torch's error")
        assert error.sum() <= plain_error.sum(), f"layer {layer_index}"

        # In a few rows torch's rounding errors cancel by chance, which no 16-bit kernel can
        # guarantee. Its error is therefore taken as at least the one rounding of the output.
        plain_error = plain_error.maximum(expected.norm(dim=-1) * torch.finfo(dtype).eps / 2)
        mismatches = ~(error <= 2 * plain_error)
        assert not mismatches.any(), (
            f"layer {layer_index}: {int(mismatches.sum())} of {mismatches.numel()} rows, up to "
            f"{float((error / plain_error)[mismatches].max()):.3g} times torch's error, at (token, "
            f"head) {torch.nonzero(mismatches)[:8].tolist()}"
        )
