"""Perplexity of a language model with each cache format.

Every layer writes its keys and values to a paged cache and attends over what was stored. The rest
of the model stays in float32. The default text is the Python language reference, as the standard
library ships it.
"""

from __future__ import annotations

import argparse
import math
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Sequence

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import pagedkv
from benchmarks.reports.console import format_table
from pagedkv.bench import get_format_options
from pagedkv.cli.options import add_device_option, parse_positive_int, select_device

BLOCK_SIZE = 16
FORMATS = {"16-bit": None, "int8": "int8", "e4m3": "e4m3", "int4": "int4"}


def attend_through_cache(
    kv_format: str | None, backend: str, module: Any, *tensors: Tensor, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Attend over one whole sequence through a cache of `kv_format` on `backend`.

    The other parameters are those of a transformers attention function: `module` is unused,
    `tensors` starts with q, k and v, and `scaling` is the softmax scale.
    """
    q, k, v = (heads[0].transpose(0, 1).half().contiguous() for heads in tensors[:3])
    token_count = len(q)
    block_count = -(-token_count // BLOCK_SIZE)
    caches = pagedkv.allocate_cache(
        block_count, BLOCK_SIZE, *k.shape[1:], dtype=kv_format or q.dtype, device=q.device
    )
    options = {**get_format_options(kv_format), "backend": backend}
    pagedkv.write_kv(k, v, *caches, range(token_count), **options)
    metadata = ([list(range(block_count))], [token_count], [0, token_count])
    out = pagedkv.paged_attention(q, *caches, *metadata, scale=scaling, **options)
    return out[None].float(), None


@torch.no_grad()
def compute_losses(model: Any, passages: Tensor, kv_format: str | None, backend: str) -> Tensor:
    """Return the mean loss of `model` on each of `passages`, with `kv_format` on `backend`."""
    AttentionInterface.register("through_cache", partial(attend_through_cache, kv_format, backend))
    model.set_attn_implementation("through_cache")
    return torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in passages[:, None]])


def select_passages(ids: Tensor, count: int, length: int) -> Tensor:
    """Return `count` evenly spaced passages of `length` tokens from `ids`."""
    if len(ids) < count * length:
        raise ValueError(f"the text must have {count} x {length} tokens, got {len(ids)}")
    return ids[: len(ids) // count * count].view(count, -1)[:, :length]


def main(argv: Sequence[str]) -> None:
    """Run the command line `argv` and print the table."""
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a model name or directory")
    add("--text", type=Path, metavar="FILE")
    add(
        "--passages",
        type=parse_positive_int,
        default=16,
        help="evenly spread over the text (default: 16)",
    )
    add(
        "--length",
        type=parse_positive_int,
        default=1024,
        help="tokens of each passage (default: 1024)",
    )
    add("--backend", choices=pagedkv.backends.NAMES, default="reference")
    add_device_option(parser)
    args = parser.parse_args(argv)

    device = select_device(args.device)
    text = args.text.read_text() if args.text else " ".join(topics[name] for name in sorted(topics))
    # Hard line breaks and indentation would be most of what the model predicts.
    ids = AutoTokenizer.from_pretrained(args.model)(" ".join(text.split()), verbose=False).input_ids
    passages = select_passages(torch.tensor(ids, device=device), args.passages, args.length)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)

    results = {
        name: compute_losses(model, passages, f, args.backend) for name, f in FORMATS.items()
    }
    rows = []
    for name, loss in results.items():
        change = loss - results["16-bit"]
        rows.append(
            [
                name,
                f"{math.exp(loss.mean()):.3f}",
                f"{math.expm1(change.mean()):+.2%}",
                f"{math.expm1(change.max()):+.2%}",
            ]
        )
    print(format_table(["format", "perplexity", "change", "in the worst passage"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
