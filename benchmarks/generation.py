"""Tokens per second of whole generations, against transformers' built-in attention.

The model has the layers of Llama-3.2-1B and random weights, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, List, Sequence

import torch
import transformers
from transformers.generation.continuous_batching.utils import WorkloadHints

import pagedkv
from benchmarks.harness.selection import UsageError, matches_any, require_matches
from benchmarks.reports.console import format_table
from examples.generate import BLOCK_SIZE, Engine, get_default_dtype
from pagedkv.cli.options import add_device_option, parse_positive_int, select_device
from pagedkv.integrations.transformers import register

Tokens = List[List[int]]
Generate = Callable[[], Tokens]

STEP_TOKENS = 4096
TRANSFORMERS_BLOCK_SIZE = 256  # its default


def make_random_llama(layer_count: int, device: torch.device) -> Any:
    """Return a Llama with `layer_count` layers and random weights on `device`."""
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layer_count,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        pad_token_id=0,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=get_default_dtype(device)
        )
    return model.eval()


def count_blocks(prompts: Tokens, new_token_count: int, block_size: int) -> int:
    """Return twice the blocks of `block_size` that `prompts` need with `new_token_count` more.

    transformers admits no request to a nearly full cache.
    """
    return 2 * sum((len(prompt) + new_token_count) // block_size + 2 for prompt in prompts)


@contextmanager
def prepare_padded(
    attention: str, model: Any, prompts: Tokens, args: argparse.Namespace
) -> Iterator[Generate]:
    """Yield a function that runs `model.generate` on the left-padded `prompts`.

    `attention` names the attention implementation, and `args` is the command line.
    """
    model.set_attn_implementation(attention)
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
    options = {"max_new_tokens": args.new_tokens, "num_beams": args.beams, "do_sample": False}
    yield lambda: model.generate(ids, attention_mask=ids != 0, **options)[:, width:].tolist()


@contextmanager
def prepare_batched(
    attention: str, graphs: bool, model: Any, prompts: Tokens, args: argparse.Namespace
) -> Iterator[Generate]:
    """Yield a function that runs `prompts` through the continuous batching manager of `model`.

    Unlike `generate_batch`, it excludes the manager's start and shutdown. `attention` names the
    attention implementation, `graphs` enables CUDA graphs for decode, and `args` is the command
    line.
    """
    model.set_attn_implementation(attention)
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        block_size=TRANSFORMERS_BLOCK_SIZE,
        num_blocks=count_blocks(prompts, args.new_tokens, TRANSFORMERS_BLOCK_SIZE),
        max_batch_tokens=STEP_TOKENS,
        use_cuda_graph=(False, graphs),  # for prefill, and for decode
        allow_block_sharing=False,  # or the timed run would find its prompts cached
    )
    hints = WorkloadHints(args.prompt, args.new_tokens, len(prompts))

    def generate() -> Tokens:
        names = manager.add_requests(prompts, max_new_tokens=args.new_tokens)
        outputs = {}
        while len(outputs) < len(names):
            result = manager.get_result(timeout=1)
            if result is not None and result.is_finished():
                outputs[result.request_id] = result.generated_tokens
            elif result is None and not manager.is_running():
                raise RuntimeError("the batching thread has stopped; see its log for the cause")
        return [outputs[name] for name in names]

    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=batching, workload_hints=hints
    ) as manager:
        yield generate


@contextmanager
def prepare_example_engine(
    model: Any, prompts: Tokens, args: argparse.Namespace
) -> Iterator[Generate]:
    """Yield a function that runs `prompts` on `model` with the example engine, as `args` sets."""
    block_count = count_blocks(prompts, args.new_tokens, BLOCK_SIZE)
    engine = Engine(model, blocks=block_count, host_blocks=0, step_tokens=STEP_TOKENS)
    yield lambda: engine.generate(prompts, args.new_tokens)


IMPLEMENTATIONS = {
    "generate-sdpa": partial(prepare_padded, "sdpa"),
    "generate-pagedkv": partial(prepare_padded, "pagedkv"),
    "batch-sdpa": partial(prepare_batched, "paged|sdpa", False),
    "batch-pagedkv": partial(prepare_batched, "pagedkv", False),
    "batch-pagedkv-graphs": partial(prepare_batched, "pagedkv", True),
    "example-engine": prepare_example_engine,
}


def time_generation(generate: Generate) -> tuple[Tokens, float]:
    """Call `generate` twice, and return the tokens and seconds of the second call.

    Each call ends by reading its tokens, which synchronises with the device.
    """
    generate()
    start = time.perf_counter()
    outputs = generate()
    return outputs, time.perf_counter() - start


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse and validate the command line `argv`."""
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add(
        "-c",
        "--contenders",
        nargs="+",
        default=[".*"],
        metavar="PATTERN",
        help=", ".join(IMPLEMENTATIONS),
    )
    add("--requests", type=parse_positive_int, default=16)
    add(
        "--prompt",
        type=parse_positive_int,
        default=2048,
        help="maximum length; the minimum is half of it",
    )
    add("--new-tokens", type=parse_positive_int, default=32)
    add(
        "--beams",
        type=parse_positive_int,
        default=1,
        help="more than 1 runs only the generate-* implementations",
    )
    add("--layers", type=parse_positive_int, default=16)
    add("-o", "--output", type=Path, metavar="JSON")
    add_device_option(parser)
    args = parser.parse_args(argv)
    try:
        require_matches("--contenders", args.contenders, list(IMPLEMENTATIONS))
        args.device = select_device(args.device)
    except (UsageError, ValueError) as error:
        parser.error(str(error))
    return args


def main(argv: Sequence[str]) -> int:
    """Run the command line `argv`. Return 1 if an implementation failed."""
    args = parse_arguments(argv)
    register()
    model = make_random_llama(args.layers, args.device)
    rng = random.Random(0)
    lengths = [rng.randint(args.prompt // 2 + 1, args.prompt) for _ in range(args.requests)]
    prompts = [rng.choices(range(1, model.config.vocab_size), k=length) for length in lengths]
    device = torch.cuda.get_device_name() if args.device.type == "cuda" else "CPU"
    shape = f"{len(prompts)} requests, {sum(lengths)} prompt tokens, {args.new_tokens} new for each"
    print(f"{device}, {model.dtype}, {shape}\n")
    print(
        format_table(["implementation", "seconds", "new tokens per second", "same first token"], [])
    )

    results: dict[str, Any] = {"device": device, "arguments": list(argv), "contenders": {}}
    first_outputs = None
    failed = False
    for name, prepare in IMPLEMENTATIONS.items():
        if not matches_any(args.contenders, name) or (args.beams > 1 and "generate" not in name):
            continue
        try:
            with prepare(model, prompts, args) as generate:
                outputs, seconds = time_generation(generate)
            pagedkv.check_errors()
            if list(map(len, outputs)) != [args.new_tokens] * len(prompts):
                raise RuntimeError("some requests did not generate --new-tokens tokens")
        except Exception as error:
            print(f"| {name} | failed: {error!r:.300} | | |", flush=True)
            failed = True
            continue
        # Random weights give nearly tied logits, after which the outputs diverge.
        first_outputs = first_outputs or outputs
        match_count = sum(a[0] == b[0] for a, b in zip(outputs, first_outputs))
        rate = len(prompts) * args.new_tokens / seconds
        print(
            f"| {name} | {seconds:.3f} | {rate:.0f} | {match_count} of {len(prompts)} |", flush=True
        )
        results["contenders"][name] = {
            "seconds": seconds,
            "tokens_per_second": rate,
            "same": match_count,
        }
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
