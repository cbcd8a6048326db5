"""Results as Markdown tables."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Callable, NamedTuple, Sequence

from benchmarks.harness.results import PAGEDKV_ROLES, Results, Row
from benchmarks.reports.console import (
    format_cell,
    format_messages,
    format_table,
    format_time,
    get_implementation_names,
    group_rows,
    summarise_rows,
)

PERCENTILES = {"lowest": 0, "5%": 5, "25%": 25, "median": 50, "75%": 75, "95%": 95, "highest": 100}
LOWEST_RATIO_COUNT = 10
# "vllm-v1/v2" is the faster of the two, in a file that does not record which.
PACKED_BASELINES = ("vllm-v1", "vllm-v2", "vllm-v1/v2")
TEXT_COLUMNS = ("fastest baseline", "shape")


class Column(NamedTuple):
    """A table column: its title, and a function from a row to the text of its cell."""

    title: str
    cell: Callable[[Row], str]


def make_time_column(title: str, *names: str) -> Column:
    """Return a column titled `title` with the time of the fastest implementation in `names`."""

    def format_fastest(row: Row) -> str:
        return format_cell(
            row.cells.get(min(names, key=lambda name: row.get_time(name) or float("inf")))
        )

    return Column(title, format_fastest)


def make_ratio_column(name: str) -> Column:
    """Return a column with the ratio of implementation `name`."""
    return Column(
        "ratio", lambda row: f"**{r:.2f}**" if (r := row.compute_ratios().get(name)) else ""
    )


ROOFLINE = Column("roofline", lambda row: format_time(row.floor_us))
BASELINE = Column(
    "fastest baseline",
    lambda row: (
        f"{format_cell(row.cells[baseline])} {baseline}"
        if (baseline := row.find_fastest_baseline())
        else ""
    ),
)
CUDA = make_time_column("CUDA", "cuda")
HEADLINE = [
    *(ROOFLINE, BASELINE, CUDA, make_ratio_column("cuda")),
    *(make_time_column("Triton", "triton"), make_time_column("vLLM Triton", "vllm-triton")),
    make_time_column("CUDA, packed cache", "cuda-packed"),
    make_time_column("vLLM v1/v2", *PACKED_BASELINES, "vllm-cache-packed"),
]
QUANTISED = [
    *(make_time_column("int8", "cuda-int8"), make_ratio_column("cuda-int8")),
    *(make_time_column("int4", "cuda-int4"), make_ratio_column("cuda-int4")),
    *(
        make_time_column("Triton, int8", "triton-int8"),
        make_time_column("Triton, int4", "triton-int4"),
    ),
]
OPTIONS = [
    make_time_column("no plan", "cuda-noplan"),
    make_time_column("`batch_invariant`", "cuda-invariant"),
    make_time_column("`tree_mask`", "cuda-tree"),
    make_time_column("`write_kv` first", "cuda-unfused"),
    make_time_column("`plan` itself", "cuda-plan"),
]


def format_comparison(
    rows: Sequence[Row], columns: Sequence[Column], leading_columns: Sequence[Column] = ()
) -> str:
    """Return a table of `leading_columns` and `columns`, without the empty columns.

    It has those of `rows` that have a value in `columns`.
    """
    rows = [row for row in rows if any(column.cell(row) for column in columns)]
    columns = [column for column in (*leading_columns, *columns) if any(map(column.cell, rows))]
    body = ([row.workload, *(column.cell(row) for column in columns)] for row in rows)
    return (
        format_table(["workload", *(column.title for column in columns)], body, TEXT_COLUMNS)
        if rows
        else ""
    )


def compute_ratio_statistics(rows: Sequence[Row], name: str) -> dict[str, dict[str, float]]:
    """Return statistics of the ratio of `name`, over all `rows` and over those with each trait."""
    rows = [row for row in rows if name in row.compute_ratios()]
    if not rows:
        return {}
    indexed_traits = sorted({entry for row in rows for entry in enumerate(row.traits)})
    statistics = {}
    for trait in ("all", *(trait for _, trait in indexed_traits)):
        ratios = sorted(row.compute_ratios()[name] for row in rows if trait in ("all", *row.traits))
        percentiles = {
            title: ratios[round(percent / 100 * (len(ratios) - 1))]
            for title, percent in PERCENTILES.items()
        }
        statistics[trait] = {
            "workloads": len(ratios),
            "geometric mean": geometric_mean(ratios),
            **percentiles,
            "under 1": sum(ratio < 1 for ratio in ratios),
        }
    return statistics


def format_ratio_statistics(statistics: dict[str, dict[str, float]], title: str) -> str:
    """Return a table of `statistics`, whose column of traits is titled `title`."""
    if not statistics:
        return ""
    ratio_keys = ["geometric mean", *PERCENTILES]
    body = []
    for trait, figures in statistics.items():
        ratios = (f"{figures[key]:.2f}" for key in ratio_keys)
        body.append([trait, str(figures["workloads"]), *ratios, str(figures["under 1"])])
    return format_table([title, "workloads", *ratio_keys, "under 1"], body)


def format_lowest_ratios(
    rows: Sequence[Row], name: str, title: str, row_count: int = LOWEST_RATIO_COUNT
) -> str:
    """Return a table of the `row_count` of `rows` in which `name` has the lowest ratios.

    The column of its times is titled `title`.
    """
    rows = sorted(
        (row for row in rows if name in row.compute_ratios()),
        key=lambda row: row.compute_ratios()[name],
    )
    shape = Column("shape", lambda row: row.shape)
    columns = [shape, BASELINE, make_time_column(title, name), make_ratio_column(name)]
    return format_comparison(rows[:row_count], columns)


def format_interfaces(rows: Sequence[Row], name: str) -> str:
    """Return a table of the time and ratio of `name` in `rows`, with a column per interface."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        if row.get_time(name):
            ratio = f" ({row.compute_ratios()[name]:.2f})" if name in row.compute_ratios() else ""
            cells.setdefault(row.workload, {})[row.interface] = (
                format_time(row.get_time(name)) + ratio
            )
    interfaces = list(dict.fromkeys(interface for line in cells.values() for interface in line))
    body = (
        [workload, *(line.get(interface, "") for interface in interfaces)]
        for workload, line in cells.items()
    )
    return (
        format_table([name, *interfaces], body)
        if any(len(line) > 1 for line in cells.values())
        else ""
    )


def format_section(rows: Sequence[Row]) -> list[str]:
    """Return the Markdown blocks that report `rows`, which belong to one suite."""
    if rows[0].suite == "random":
        blocks = []
        for name in get_implementation_names(rows, "ours"):
            blocks.append(format_ratio_statistics(compute_ratio_statistics(rows, name), name))
            blocks.append(format_lowest_ratios(rows, name, name))
    else:
        blocks = [
            format_comparison(rows, HEADLINE),
            format_comparison(rows, QUANTISED, [BASELINE, CUDA]),
            format_comparison(rows, OPTIONS, [CUDA]),
        ]
    all_names = get_implementation_names(rows, *PAGEDKV_ROLES, "paged", "unpaged")
    return [
        *blocks,
        "\n".join(f"- {line}" for line in summarise_rows(rows)),
        format_comparison(rows, [make_time_column(name, name) for name in all_names]),
        "\n".join(
            f"- {row.workload}, {message}" for row in rows for message in format_messages(row)
        ),
    ]


def format_report(results: Results) -> str:
    """Return the complete Markdown report of `results`."""
    machine = ", ".join(f"{name} {value}" for name, value in results.machine.items())
    blocks = [
        f"`{results.command}`",
        f"{machine}.",
        results.note,
        "Times are microseconds per call. A ratio is the fastest paged baseline's time divided by "
        "pagedkv's.",
        *(
            format_interfaces(results.rows, name)
            for name in get_implementation_names(results.rows, "ours")
        ),
    ]
    # A suite is one table, although its swaps are timed eagerly and its other rows in graphs.
    by_suite = len({row.workload for row in results.rows}) == len(results.rows)
    for title, rows in group_rows(results.rows, by_interface=not by_suite).items():
        blocks += [f"## {title}", *format_section(rows)]
    return "\n\n".join(filter(None, blocks)) + "\n"
