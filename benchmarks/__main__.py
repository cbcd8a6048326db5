"""Time pagedkv against the baselines that are installed.

A pattern is a regular expression that must match a whole name. Workloads are also matched by the
name of their suite.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import shlex
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Iterator, Sequence

import torch

from benchmarks.harness.implementation import Implementation
from benchmarks.harness.measure import DeviceLost, measure_workload
from benchmarks.harness.results import PAGEDKV_ROLES, Results, Row
from benchmarks.harness.selection import UsageError, matches_any, require_matches
from benchmarks.implementations import baselines, integrations, pagedkv_ops
from benchmarks.reports import console, tables
from benchmarks.workloads.randomised import make_random_workloads
from benchmarks.workloads.suites import SUITES, AnyWorkload
from pagedkv.bench.timers import TIMERS
from pagedkv.cli.options import parse_positive_int

IMPLEMENTATIONS = [
    *pagedkv_ops.IMPLEMENTATIONS,
    *integrations.IMPLEMENTATIONS,
    *baselines.IMPLEMENTATIONS,
]
DISTRIBUTIONS = ("pagedkv", "triton", "vllm", "flashinfer-python")
# A Triton kernel would compile for seconds on each random shape.
RANDOM_IMPLEMENTATIONS = ["cuda", "fa3.*", "flashmla", "vllm-v[12]", "flashinfer.*"]
SECONDS_BETWEEN_SAVES = 2


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of `python -m benchmarks`."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    patterns = {"nargs": "+", "metavar": "PATTERN"}
    add("-w", "--workloads", **patterns, help=f"default: main; suites: {', '.join(SUITES)}")
    add(
        "-c",
        "--contenders",
        **patterns,
        help="implementations to time (default: all; with --random, cuda and its baselines)",
    )
    add("-i", "--interfaces", nargs="+", choices=list(TIMERS), default=["graph"])
    add("--random", type=parse_positive_int, metavar="N", help="time N random workloads")
    add("--seed", type=int, default=0, help="seed of the random workloads")
    add("--dtype", choices=["bfloat16", "float16"], help="default: bfloat16, or the random dtype")
    add("--repeats", type=parse_positive_int, default=7, help="samples per median (default: 7)")
    add("--no-floors", action="store_true", help="skip measuring the roofline times")
    add("--no-plot", action="store_true")
    add("-o", "--output", type=Path, metavar="STEM", help="write STEM.json, STEM.md and STEM.png")
    add("--redraw", type=Path, metavar="JSON", help="make the tables and plot of an earlier run")
    add("--list", action="store_true", help="list the workloads and implementations")
    return parser


def select_workloads(args: argparse.Namespace) -> list[tuple[str, AnyWorkload]]:
    """Return the (suite name, workload) pairs that `args` selects."""
    suites = {**SUITES, "random": make_random_workloads(args.random or 0, args.seed)}
    known = [(suite, workload) for suite in suites for workload in suites[suite]]
    patterns = args.workloads or ([] if args.random else ["main"])
    require_matches("--workloads", patterns, [*suites, *(workload.name for _, workload in known)])
    if not matches_any(patterns, *(workload.name for workload in suites["random"])):
        patterns = [*patterns, "random"]
    return [
        (suite, candidate)
        for suite, candidate in known
        if matches_any(patterns, suite, candidate.name)
    ]


def select_implementations(args: argparse.Namespace) -> list[Implementation]:
    """Return the installed implementations that `args` selects."""
    patterns = args.contenders or (RANDOM_IMPLEMENTATIONS if args.random else [".*"])
    require_matches("--contenders", patterns, [c.name for c in IMPLEMENTATIONS])
    selected = [c for c in IMPLEMENTATIONS if matches_any(patterns, c.name)]
    missing = sorted({c.package for c in selected if not importlib.util.find_spec(c.package)})
    if missing:
        print(f"skipped, because not installed: {', '.join(missing)}")
    return [implementation for implementation in selected if implementation.package not in missing]


def describe_machine() -> dict[str, str]:
    """Return the GPU's name and the versions of the installed packages."""
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    for name in DISTRIBUTIONS:
        for distribution in metadata.distributions(name=name):
            machine.setdefault(name, distribution.version)
    return machine


def release_memory_if_scarce(device: torch.device) -> None:
    """Empty torch's allocator cache if less than half of the memory of `device` is free.

    The pools of destroyed graphs stay cached, and an allocation during capture cannot free them.
    """
    free, total = torch.cuda.mem_get_info(device)
    if free < total // 2:
        torch.cuda.empty_cache()


def measure_rows(args: argparse.Namespace, results: Results) -> Iterator[Row]:
    """Yield the rows that `args` selects as they are measured, and set `results.machine`."""
    workloads = select_workloads(args)
    implementations = select_implementations(args)
    if not torch.cuda.is_available():
        raise UsageError("timing needs a CUDA GPU; `pagedkv bench` also runs on the CPU")
    if not args.no_floors and not importlib.util.find_spec("triton"):
        raise UsageError("measuring roofline times needs Triton: install it, or pass --no-floors")
    device = torch.device("cuda", torch.cuda.current_device())
    # Batched copies, which vLLM's swap uses, reject the default stream.
    torch.cuda.set_stream(torch.cuda.Stream(device))
    results.machine = describe_machine()
    for suite, workload in workloads:
        yield from measure_workload(
            suite,
            workload,
            implementations,
            interfaces=args.interfaces,
            dtype=args.dtype and getattr(torch, args.dtype),
            device=device,
            repeats=args.repeats,
            roofline=not args.no_floors,
        )
        release_memory_if_scarce(device)


def run_and_save(args: argparse.Namespace, results: Results, json_path: Path) -> None:
    """Measure what `args` selects into `results`, printing each row and saving to `json_path`."""
    reported: set[str] = set()
    saved_at = time.monotonic()
    try:
        for row in measure_rows(args, results):
            results.rows.append(row)
            new_messages = [
                message for message in console.format_messages(row) if message not in reported
            ]
            reported.update(new_messages)
            print(console.format_progress(row), *new_messages, sep="\n    ", flush=True)
            if time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
                results.save(json_path)
                saved_at = time.monotonic()
    finally:
        if results.rows:
            results.save(json_path)


def load_selection(args: argparse.Namespace) -> Results:
    """Load the file `args.redraw`, filtered by the workload and implementation patterns."""
    try:
        results = Results.load(args.redraw)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"--redraw: {args.redraw} contains no results ({error!r})") from error
    workload_patterns = args.workloads or [".*"]
    implementation_patterns = args.contenders or [".*"]
    results.rows = [
        row for row in results.rows if matches_any(workload_patterns, row.suite, row.workload)
    ]
    for row in results.rows:
        row.retain_cells([name for name in row.cells if matches_any(implementation_patterns, name)])
    return results


def write_reports(results: Results, stem: Path, plot: bool) -> None:
    """Print summaries of `results`, and write `stem`.md and, if `plot` is set, `stem`.png."""
    for title, rows in console.group_rows(results.rows).items():
        print(f"{title}:", *console.summarise_rows(rows), sep="\n    ")
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.md").write_text(tables.format_report(results))
    if plot:
        from benchmarks.reports.plot import draw_plot

        draw_plot(results, Path(f"{stem}.png"))
    print(f"wrote {stem}.*")


def main(argv: Sequence[str]) -> int:
    """Run the command line `argv`. Return 1 if pagedkv failed a check or any kernel faulted."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.list:
        for suite, workloads in SUITES.items():
            print(f"{suite}:", *(workload.name for workload in workloads))
        print("contenders:", *(implementation.name for implementation in IMPLEMENTATIONS))
        return 0
    if not args.no_plot and not importlib.util.find_spec("matplotlib"):
        parser.error("the plot needs matplotlib: install it, or pass --no-plot")
    default = args.redraw or Path("build", "benchmarks", time.strftime("%Y%m%d-%H%M%S"))
    stem = Path(re.sub(r"\.json$", "", str(args.output or default)))
    results = Results({}, f"{parser.prog} {shlex.join(argv)}".strip())
    faulted = False
    try:
        if args.redraw:
            results = load_selection(args)
        else:
            run_and_save(args, results, Path(f"{stem}.json"))
    except UsageError as error:
        parser.error(str(error))
    except DeviceLost as error:
        print(error, file=sys.stderr)
        faulted = True
    cells = [cell for row in results.rows for cell in row.cells.values()]
    if not cells:
        print("no implementation ran on any of these workloads", file=sys.stderr)
        return 1
    write_reports(results, stem, plot=not args.no_plot)
    return int(
        faulted or any(c.role in PAGEDKV_ROLES and c.status in ("wrong", "failed") for c in cells)
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
