"""A small continuous-batching engine on `pagedkv.PagedCache`.

It has chunked prefill, parallel samples that share their prompt, preemption by swapping, quantised
caches and CUDA graphs. The layers are those of transformers.

    python examples/generate.py "What is a paged KV cache?" "Name three rivers."
"""

from __future__ import annotations

import argparse
import time
from dataclasses import dataclass, field
from typing import Any, Collection, Sequence

import torch
import transformers
from torch import Tensor

import pagedkv
from pagedkv.cli.options import parse_positive_int

# Models that pass every attention option (scale, window and softcap) to the attention function.
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "starcoder2", "gemma2")
ATTENTION_NAME = "pagedkv_example"
BLOCK_SIZE = 16


def compute_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Attend for one layer. States are `[1, heads, tokens, head_dim]`: the batch is one row."""
    cache, step, plans = kwargs["paged_cache"], kwargs["step"], kwargs["plans"]
    q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
    batch = (q, *cache.layers[module.layer_idx], step.block_table, step.seq_lens, step.cu_seqlens_q)
    window = kwargs.get("sliding_window")
    options = {"window": window, "softcap": kwargs.get("softcap"), "kv_format": cache.kv_format}
    if window not in plans:  # the plan finds the blocks that samples share
        plans[window] = pagedkv.plan(*batch, **options)
    out = pagedkv.paged_attention(
        *batch, k_new=k, v_new=v, scale=kwargs["scaling"], plan=plans[window], **options
    )
    return out[None], None


@dataclass(eq=False)
class Request:
    """One sequence to generate. The object itself is its id in the cache."""

    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    max_length: int
    stop_tokens: Collection[int] = ()
    samples: list[Request] = field(default_factory=list)  # to be forked once the prompt is cached

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]


@dataclass
class Graph:
    """A captured forward pass, which replays any batch that fits its tensors."""

    graph: torch.cuda.CUDAGraph
    step: pagedkv.Step
    token_ids: Tensor
    next_tokens: Tensor


class Engine:
    """Continuous batching with first-come, first-served scheduling.

    Args:
        model: A transformers causal language model of one of `MODEL_TYPES`.
        blocks: The number of cache blocks.
        host_blocks: The number of host blocks for preempted requests.
        step_tokens: The maximum number of tokens in a step. Longer prompts are chunked.
        step_seqs: The maximum number of sequences in a step.
        graphs: Whether to use CUDA graphs on a GPU.
        kv_format: "int8" or "int4", or None to store the model's dtype.
        temperature: The sampling temperature, or 0 for greedy decoding.
    """

    def __init__(
        self,
        model: Any,
        *,
        blocks: int,
        host_blocks: int,
        step_tokens: int = 512,
        step_seqs: int = 64,
        graphs: bool = True,
        kv_format: str | None = None,
        temperature: float = 0.0,
    ) -> None:
        config = model.config
        if config.model_type not in MODEL_TYPES:
            raise ValueError(
                f"the model type must be one of {MODEL_TYPES}, got {config.model_type}"
            )
        if not temperature >= 0:
            raise ValueError(f"the temperature must be 0 or more, got {temperature}")
        transformers.AttentionInterface.register(ATTENTION_NAME, compute_attention)
        model.set_attn_implementation(ATTENTION_NAME)
        self.model = model.eval()
        self.cache = pagedkv.PagedCache(
            config.num_hidden_layers,
            blocks,
            BLOCK_SIZE,
            config.num_key_value_heads,
            model.model.layers[0].self_attn.head_dim,
            dtype=kv_format or model.dtype,
            device=model.device,
            host_blocks=host_blocks,
        )
        self.max_length = min(blocks * BLOCK_SIZE, config.max_position_embeddings)
        self.step_tokens, self.step_seqs = step_tokens, step_seqs
        self.use_graphs = graphs and model.device.type == "cuda"
        self.graphs: dict[int, Graph] = {}
        self.graph_memory = torch.cuda.graph_pool_handle() if self.use_graphs else None
        self.temperature = temperature
        self.unfinished: list[Request] = []  # oldest first
        self.preemption_count = 0

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        stop_tokens: Collection[int] = (),
        samples: int = 1,
    ) -> list[list[int]]:
        """Return `samples` consecutive outputs for each of `prompts`.

        An output ends after `max_new_tokens` tokens, or with a token in `stop_tokens`.
        """
        groups = [
            self.create_requests(prompt, max_new_tokens, stop_tokens, samples) for prompt in prompts
        ]
        for group in groups:
            self.add_request(group[0])
        while self.unfinished:
            self.run_step()
        return [request.output_tokens for group in groups for request in group]

    def create_requests(
        self, prompt: Sequence[int], max_new_tokens: int, stop_tokens: Collection[int], samples: int
    ) -> list[Request]:
        """Return a request for each sample. Add only the first: it forks the others."""
        max_length = len(prompt) + max_new_tokens
        if not 0 < len(prompt) < max_length <= self.max_length:
            raise ValueError(
                f"a request needs a prompt and new tokens, at most {self.max_length} together "
                f"with this model and cache, got {len(prompt)} and {max_new_tokens}"
            )
        group = [
            Request(list(prompt), len(prompt), max_length, stop_tokens) for _ in range(samples)
        ]
        group[0].samples = group[1:]
        return group

    def add_request(self, request: Request) -> None:
        self.cache.allocate(request)
        self.unfinished.append(request)

    @torch.no_grad()
    def run_step(self) -> None:
        """Run one forward pass, and append a token to each request that is fully cached."""
        counts = self.schedule_batch()
        for request, token in zip(counts, self.run_batch(counts)):
            if self.cache.length(request) < len(request.tokens):
                continue  # a chunk from the middle of its prompt
            while request.samples:
                self.fork_sample(request, request.samples.pop())
            request.tokens.append(token)
            if token in request.stop_tokens or len(request.tokens) == request.max_length:
                self.cache.free(request)
                self.unfinished.remove(request)

    def fork_sample(self, parent: Request, sample: Request) -> None:
        """Fork `sample` without the prompt's last token, so that it samples its own first token."""
        self.cache.fork(parent, sample)
        self.cache.truncate(sample, sample.prompt_length - 1)
        self.unfinished.insert(self.unfinished.index(parent) + 1, sample)

    # Scheduling: first come, first served

    def schedule_batch(self) -> dict[Request, int]:
        """Return the number of tokens that the next step processes for each request."""
        counts: dict[Request, int] = {}
        token_budget = self.step_tokens
        reserved_blocks = 0  # the blocks that `counts` will take
        for index, request in enumerate(self.unfinished[: self.step_seqs]):
            count = min(len(request.tokens) - self.cache.length(request), token_budget)
            if not count:
                break
            if not self.preempt_until_fits({request: count}, reserved_blocks, index + 1):
                break
            self.cache.swap_in(request)
            counts[request] = count
            token_budget -= count
            reserved_blocks += self.cache.blocks_needed({request: count})
        return counts

    def preempt_until_fits(
        self, counts: dict[Request, int], reserved_blocks: int, protected_count: int
    ) -> bool:
        """Preempt the youngest requests until `counts` fits, and return whether it does.

        `reserved_blocks` free blocks must remain, and the `protected_count` oldest requests stay.
        """
        victims = self.unfinished[protected_count:]
        while reserved_blocks + self.cache.blocks_needed(counts) > self.cache.free_blocks:
            if not victims:
                return False
            victim = victims.pop()
            if self.cache.length(victim) and not self.cache.is_swapped(victim):
                self.preemption_count += 1
                try:
                    self.cache.swap_out(victim)
                except pagedkv.OutOfBlocks:
                    self.cache.truncate(victim, 0)  # the host is full too: recompute it later
        return True

    # Running a step

    def run_batch(self, counts: dict[Request, int]) -> list[int]:
        """Run the batch `counts`, and return each request's next token."""
        tokens: list[int] = []
        for request, count in counts.items():
            start = self.cache.length(request)
            tokens += request.tokens[start : start + count]
        token_ids = torch.tensor(tokens)
        if not self.use_graphs:
            return self.forward(token_ids.to(self.model.device), self.cache.append(counts)).tolist()

        token_capacity = min(1 << (len(tokens) - 1).bit_length(), self.step_tokens)
        if token_capacity not in self.graphs:
            self.graphs[token_capacity] = self.capture_graph(token_capacity)
        captured = self.graphs[token_capacity]
        self.cache.append(counts, out=captured.step)
        captured.token_ids[: len(tokens)] = token_ids
        captured.graph.replay()
        return captured.next_tokens[: len(counts)].tolist()

    def forward(self, token_ids: Tensor, step: pagedkv.Step) -> Tensor:
        last_rows = (step.cu_seqlens_q[1:] - 1).clamp_min(0)
        output = self.model(
            input_ids=token_ids[None],
            position_ids=step.positions[None],
            logits_to_keep=last_rows,
            use_cache=False,
            paged_cache=self.cache,
            step=step,
            plans={},
        )
        logits = output.logits[0]
        if self.temperature:  # with Gumbel noise, the largest logit is a sample
            noise = -torch.empty_like(logits, dtype=torch.float32).exponential_().log()
            logits = logits + self.temperature * noise
        return logits.argmax(-1)

    def capture_graph(self, token_count: int) -> Graph:
        """Capture a forward pass. An empty step is all padding, so the cache is unchanged."""
        sequence_count = min(token_count, self.step_seqs)
        step = self.cache.empty_step(
            max_tokens=token_count, max_seqs=sequence_count, max_length=self.max_length
        )
        token_ids = torch.zeros(token_count, dtype=torch.int64, device=self.model.device)
        self.forward(token_ids, step)  # lets libraries load and compile their kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.graph_memory):
            next_tokens = self.forward(token_ids, step)
        return Graph(graph, step, token_ids, next_tokens)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("prompts", nargs="*", default=["What is the capital of France?", "Name three rivers."])
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a directory")
    add("--revision", help="a branch, tag or commit, for the weights and the tokenizer")
    add("--cache-dir", help="the directory for downloads")
    add("--raw", action="store_true", help="do not apply the tokenizer's chat template")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float16", "bfloat16", "float32"], help="default: by the device")
    add("--max-new-tokens", type=parse_positive_int, default=48)
    add("--temperature", type=float, default=0.0, help="0 selects the most likely token")
    add("--samples", type=parse_positive_int, default=1, help="outputs for each prompt")
    add("--kv-format", choices=["int8", "int4"], help="default: the cache has the model's dtype")
    add(
        "--blocks",
        type=parse_positive_int,
        default=512,
        help=f"cache blocks of {BLOCK_SIZE} tokens",
    )
    add("--host-blocks", type=int, default=256, help="blocks for preempted requests")
    add(
        "--step-tokens",
        type=parse_positive_int,
        default=512,
        help="longer prompts are split into chunks",
    )
    add("--no-graphs", action="store_true")
    return parser.parse_args(argv)


def get_default_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def encode_prompt(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt)["input_ids"]
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    device = torch.device(args.device)
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)
    source = {"revision": args.revision, "cache_dir": args.cache_dir}
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, **source)
    dtype = args.dtype or get_default_dtype(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **source)
    engine = Engine(
        model.to(device),
        blocks=args.blocks,
        host_blocks=args.host_blocks,
        step_tokens=args.step_tokens,
        graphs=not args.no_graphs,
        kv_format=args.kv_format,
        temperature=args.temperature,
    )
    stop_tokens = model.generation_config.eos_token_id
    if not isinstance(stop_tokens, list):
        stop_tokens = [stop_tokens]
    prompts = [encode_prompt(tokenizer, prompt, args.raw) for prompt in args.prompts]

    start = time.perf_counter()
    outputs = engine.generate(prompts, args.max_new_tokens, stop_tokens, args.samples)
    seconds = time.perf_counter() - start
    for index, output in enumerate(outputs):
        text = tokenizer.decode(output, skip_special_tokens=True)
        print(f"> {args.prompts[index // args.samples]}\n{text}\n")
    token_count = sum(map(len, outputs))
    print(
        f"{token_count} tokens in {seconds:.2f} s: {token_count / seconds:.1f} tokens per second, "
        f"including {len(engine.graphs)} graph captures and {engine.preemption_count} preemptions"
    )


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        raise SystemExit(f"generate.py: {error}") from None
