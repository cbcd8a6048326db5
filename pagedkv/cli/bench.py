"""Check and time paged attention on one shape."""

from __future__ import annotations

import argparse

import torch

from pagedkv import backends
from pagedkv.bench import Batch, Heads, Prefix, Workload, make_attention_runner
from pagedkv.bench.timers import TIMERS, measure_median_times
from pagedkv.cli.options import add_device_option, parse_positive_int, select_device
from pagedkv.core.kv_formats import INTEGER_FORMATS, KV_FORMATS
from pagedkv.core.limits import MAX_TREE_QUERIES

GRAPH_INTERFACES = ("graph", "spaced")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `pagedkv bench` to `parser`."""

    def add_count(option: str, default: int, description: str) -> None:
        help_text = f"{description} (default: {default})"
        parser.add_argument(
            option, type=parse_positive_int, default=default, metavar="N", help=help_text
        )

    add_count("--batch", 8, "sequences")
    add_count("--context", 2048, "keys per sequence, including its query tokens")
    add_count("--queries", 1, "query tokens per sequence")
    add_count("--q-heads", 32, "query heads")
    add_count("--kv-heads", 8, "key and value heads")
    add_count("--head-dim", 128, "head size")
    add_count("--block-size", 16, "tokens in a cache block")
    add_count("--repeats", 7, "timing samples, whose median is reported")
    add = parser.add_argument
    add(
        "--window",
        type=parse_positive_int,
        metavar="N",
        help="sliding window size, including the query token",
    )
    add("--softcap", type=float, metavar="CAP", help="limit scores to CAP * tanh(score / CAP)")
    add("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    add("--kv-format", choices=KV_FORMATS, help="store the cache in 8 or 4 bits")
    add("--packed", action="store_true", help="use vLLM's packed cache layout")
    add("--plan", action="store_true", help="make a plan outside the timed call")
    add(
        "--shared",
        type=parse_positive_int,
        metavar="N",
        help="length of a shared prefix; implies --plan",
    )
    add("--append", action="store_true", help="write the queries' keys and values in the call")
    add("--tree", action="store_true", help="mask the queries with a random tree")
    add("--batch-invariant", action="store_true", help="pass batch_invariant=True")
    add_device_option(parser)
    add("--backend", choices=backends.NAMES, help="default: the ops' default for the device")
    add("--interface", choices=list(TIMERS), help="default: graph if capturable, else eager")


def _make_workload(args: argparse.Namespace) -> Workload:
    if args.queries > args.context:
        raise ValueError(f"--queries must be at most --context, {args.context}, got {args.queries}")
    history = args.context - args.queries
    if args.shared and (args.shared > history or args.shared % args.block_size):
        raise ValueError(
            f"--shared must be a multiple of --block-size up to {history}, got {args.shared}"
        )
    if args.tree and args.queries > MAX_TREE_QUERIES:
        raise ValueError(f"--tree takes up to {MAX_TREE_QUERIES} --queries, got {args.queries}")
    if args.packed and args.kv_format in INTEGER_FORMATS:
        raise ValueError(f"--packed needs a 16-bit or fp8 cache, got {args.kv_format}")
    return Workload(
        "bench",
        Heads(args.q_heads, args.kv_heads, args.head_dim),
        q_lens=(args.queries,) * args.batch,
        kv_lens=(args.context,) * args.batch,
        block_size=args.block_size,
        kv_format=args.kv_format,
        layout="packed" if args.packed else "dense",
        window=args.window,
        softcap=args.softcap,
        prefixes=(Prefix(1, args.shared),) if args.shared else (),
        appends=args.append,
    )


def run(args: argparse.Namespace) -> int:
    """Check and time the workload that `args` describes, and return the exit status."""
    workload = _make_workload(args)
    device = select_device(args.device)
    dtype = getattr(torch, args.dtype)
    capturable = device.type == "cuda" and args.backend != "reference"
    interface = args.interface or ("graph" if capturable else "eager")
    if interface in GRAPH_INTERFACES and not capturable:
        raise ValueError(f"--interface {interface} needs a GPU and the cuda or triton backend")
    batch = Batch(workload, dtype, device)
    runner = make_attention_runner(
        batch,
        args.backend,
        planned=args.plan or bool(args.shared),
        tree=args.tree,
        batch_invariant=args.batch_invariant,
    )
    timer = TIMERS[interface](runner, device)
    error = timer.measure_error()
    print(f"shape   {workload.describe(dtype)}")
    print(f"device  {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}")
    print(f"error   {error:.2g} relative to float32 attention")
    if error > runner.tolerance:
        raise RuntimeError(
            f"incorrect result: error {error:.2g} exceeds tolerance {runner.tolerance}"
        )
    (us,) = measure_median_times([timer], args.repeats)
    print(f"time    {us:.1f} us a call ({interface})")
    if interface != "host":
        gigabytes_per_second = workload.count_bytes_moved(dtype) / us / 1e3
        teraflops = workload.count_flops() / us / 1e6
        print(f"rate    {gigabytes_per_second:.4g} GB/s, {teraflops:.3g} TFLOP/s")
    return 0
