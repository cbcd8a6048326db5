"""The generated tables of the manual, by the name of their marked region."""

from __future__ import annotations

from typing import Iterable, Sequence

from benchmarks.harness.results import Results, Row
from benchmarks.reports import tables
from benchmarks.reports.console import format_table, format_time
from benchmarks.workloads.suites import SUITES

SHORT_CALL_MICROSECONDS = 60
LOWEST_RATIO_COUNT = 5
# (cache format, workload, implementation). The first is the reference of the speedups.
FORMAT_CELLS = [
    ("16-bit", "decode-64x4k", "cuda"),
    ("int8", "decode-64x4k", "cuda-int8"),
    ("e4m3", "fp8-64x4k", "cuda"),
    ("int4", "decode-64x4k", "cuda-int4"),
]
HOST_IMPLEMENTATIONS = ["flashinfer-fa2", "cuda-noplan", "cuda", "triton"]
# (integration's call, its implementation, equivalent direct calls, their implementation)
INTEGRATION_CALLS = [
    (
        "old vLLM's `paged_attention_v1`",
        "via-vllm-legacy",
        "`paged_attention` with `out=`",
        "cuda-noplan",
    ),
    (
        "current vLLM's attention, with the step's plan",
        "via-vllm",
        "the same, with no plan",
        "cuda-noplan",
    ),
    ("`flash_attn_with_kvcache`", "via-flash-attn", "`paged_attention`", "via-ops"),
    ("`generate`'s attention", "via-transformers", "the same", "via-ops"),
    (
        "`flash_attn_varlen_func` with a table",
        "via-flash-attn-varlen",
        "`paged_attention` with `cu_seqlens_q`",
        "via-ops-ragged",
    ),
    (
        "`flash_attn_with_kvcache` with `k` and `v`",
        "via-flash-attn-append",
        "`paged_attention` with `k_new`",
        "via-ops-append",
    ),
    (
        "`generate_batch`'s attention, which appends",
        "via-transformers-batch",
        "the same",
        "via-ops-append",
    ),
    (
        "`generate`'s cache update and attention together",
        "via-transformers-append",
        "`write_kv`, `paged_attention`",
        "via-ops-write",
    ),
    (
        "`context_attention_fwd`",
        "via-vllm-legacy-prefix",
        "both attentions and `merge_states`",
        "via-ops-prefix",
    ),
]


class MissingResult(Exception):
    """The results lack a measurement that a table of the manual needs."""


def _select_rows(results: Results, suites: Sequence[str], interfaces: Sequence[str]) -> list[Row]:
    rows = [row for row in results.rows if row.suite in suites and row.interface in interfaces]
    if not rows:
        raise MissingResult(f"no rows of suite {suites[0]!r} with interface {interfaces[0]!r}")
    return rows


def _find_row(rows: Sequence[Row], workload: str) -> Row:
    for row in rows:
        if row.workload == workload:
            return row
    raise MissingResult(f"no row of workload {workload!r} with interface {rows[0].interface!r}")


def _get_time(row: Row, name: str) -> float:
    us = row.get_time(name)
    if us is None:
        raise MissingResult(f"no time of {name!r} on {row.workload} ({row.interface})")
    return us


def _get_ratio(row: Row, name: str = "cuda") -> float:
    ratios = row.compute_ratios()
    if name not in ratios:
        raise MissingResult(f"no ratio of {name!r} on {row.workload} ({row.interface})")
    return ratios[name]


def _format_range(figures: Iterable[float], format_spec: str = ".2f") -> str:
    ordered = sorted(figures)
    if not ordered:
        raise MissingResult("no workloads for a row of the README's table")
    return f"{ordered[0]:{format_spec}} to {ordered[-1]:{format_spec}}"


def _compute_packed_speedups(main: Sequence[Row]) -> list[float]:
    """Return the speedups over vLLM's v1 and v2 on the rows of `main` with a GQA model."""
    gqa_names = {entry.name for entry in SUITES["main"] if entry.heads.query > entry.heads.kv}
    speedups = []
    for row in main:
        baseline_times = [us for name in tables.PACKED_BASELINES if (us := row.get_time(name))]
        if baseline_times and row.workload in gqa_names:
            speedups.append(min(baseline_times) / _get_time(row, "cuda-packed"))
    return speedups


def _format_summary(
    main: Sequence[Row],
    features: Sequence[Row],
    cache: Sequence[Row],
    random_statistics: dict[str, float],
) -> str:
    """Return the README's table."""

    def format_ratios(rows: Iterable[Row], format_spec: str = ".2f") -> str:
        return _format_range(map(_get_ratio, rows), format_spec)

    attention = [*main, *features]
    plain = [row for row in main if not {"shared", "latent"} & set(row.traits)]
    decode = [row for row in plain if {"decode", "verify"} & set(row.traits)]
    short_rows = [row for row in decode if _get_time(row, "cuda") <= SHORT_CALL_MICROSECONDS]
    long_rows = [row for row in decode if row not in short_rows]
    if not all(row.floor_us for row in long_rows):
        raise MissingResult("no roofline times in suite 'main': run it without --no-floors")
    short, long = format_ratios(short_rows), format_ratios(long_rows)
    bandwidth_fractions = (row.floor_us / _get_time(row, "cuda") for row in long_rows)
    bandwidth = _format_range(bandwidth_fractions, ".0%")
    large_decode = _find_row(main, "decode-64x4k")
    int8, int4 = (_get_ratio(large_decode, name) for name in ("cuda-int8", "cuda-int4"))
    append = _get_ratio(_find_row(features, "append-1x1k"))
    shared = format_ratios(row for row in attention if "shared" in row.traits)
    latent = format_ratios(row for row in attention if "latent" in row.traits)
    prefill = format_ratios(row for row in plain if row not in decode)
    packed = _format_range(_compute_packed_speedups(main), ".1f")
    random_count = random_statistics["workloads"]
    mean, lowest = random_statistics["geometric mean"], random_statistics["lowest"]
    writes = format_ratios((row for row in cache if row.workload.startswith("write")), ".2g")
    swaps = format_ratios((row for row in cache if row.workload.startswith("swap")), ".2g")
    body = [
        (f"Decode and verification, up to {SHORT_CALL_MICROSECONDS} µs per call", short),
        (f"Longer decode and verification, at {bandwidth} of the memory read bandwidth", long),
        ("Decode of 64 x 4k keys from int8 or int4, against 16 bits", f"{int8:.2f}, {int4:.2f}"),
        ("Fused append and attention, 1k keys", f"{append:.2f}"),
        ("Shared prefixes, which pagedkv detects and the baseline is given", shared),
        ("Latent attention (MLA)", latent),
        ("Prefill and mixed batches, in 16 bits", prefill),
        ("GQA decode from old vLLM's packed cache, against vLLM's kernels", packed),
        (f"{random_count} random workloads: geometric mean, minimum", f"{mean:.2f}, {lowest:.2f}"),
        ("Cache writes", writes),
        ("Swaps to and from the host", swaps),
    ]
    return format_table(["Workload", "Ratio"], body)


def _format_speedups(main: Sequence[Row]) -> str:
    _, reference_workload, reference_name = FORMAT_CELLS[0]
    reference_us = _get_time(_find_row(main, reference_workload), reference_name)
    speedups = []
    for _, workload, name in FORMAT_CELLS:
        row = _find_row(main, workload)
        speedup = reference_us / _get_time(row, name)
        speedups.append(f"{row.cells[name].speedup or speedup:.2f}")
    header = ["cache format", *(kv_format for kv_format, _, _ in FORMAT_CELLS)]
    return format_table(header, [["decode speedup", *speedups]])


def _format_host_times(row: Row) -> str:
    times = (format_time(_get_time(row, name)) for name in HOST_IMPLEMENTATIONS)
    return format_table(["workload", *HOST_IMPLEMENTATIONS], [[row.workload, *times]])


def _format_integration_overheads(row: Row) -> str:
    body = []
    for call, name, direct_calls, direct_name in INTEGRATION_CALLS:
        us = _get_time(row, name)
        direct_us = _get_time(row, direct_name)
        overhead = f"{us - direct_us:.1f}"
        body.append([call, format_time(us), direct_calls, format_time(direct_us), overhead])
    return format_table(["call", "µs", "direct calls", "µs", "overhead"], body, ["direct calls"])


def format_doc_tables(results: Results) -> dict[str, str]:
    """Return each table of the manual for `results`, or raise `MissingResult`."""
    main = _select_rows(results, ["main"], ["graph"])
    features = _select_rows(results, ["features"], ["graph"])
    cache = _select_rows(results, ["cache"], ["graph", "eager"])
    # "random-lowest" is an excerpt of a run whose distribution is in `ratio_statistics`.
    random_rows = _select_rows(results, ["random", "random-lowest"], ["graph"])
    interface_rows = _select_rows(results, ["main"], ["spaced", "eager", "compile"])
    host_row = _find_row(_select_rows(results, ["main"], ["host"]), "decode-1x1k")
    statistics = results.ratio_statistics or tables.compute_ratio_statistics(random_rows, "cuda")
    if not statistics:
        raise MissingResult("no ratio of 'cuda' on a random workload")
    doc_tables = {
        "summary": _format_summary(main, features, cache, statistics["all"]),
        "attention": tables.format_comparison(main, tables.HEADLINE),
        "quantised": tables.format_comparison(
            main, tables.QUANTISED, [tables.BASELINE, tables.CUDA]
        ),
        "format-speedups": _format_speedups(main),
        "options": tables.format_comparison(main, tables.OPTIONS, [tables.CUDA]),
        "features": tables.format_comparison(features, tables.HEADLINE),
        "feature-options": tables.format_comparison(features, tables.OPTIONS, [tables.CUDA]),
        "random-statistics": tables.format_ratio_statistics(statistics, "ratios"),
        "random-lowest": tables.format_lowest_ratios(
            random_rows, "cuda", "CUDA", LOWEST_RATIO_COUNT
        ),
        "cache": tables.format_comparison(cache, tables.HEADLINE),
        "interfaces": tables.format_interfaces(interface_rows, "cuda-noplan"),
        "host": _format_host_times(host_row),
        "integrations": _format_integration_overheads(host_row),
    }
    if empty := [name for name, table in doc_tables.items() if not table]:
        raise MissingResult(f"no times for the tables {', '.join(empty)}")
    return doc_tables
