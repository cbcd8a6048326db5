"""Results as text: progress lines and summaries."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterable, Sequence

from benchmarks.harness.results import Cell, Row

MAX_MESSAGE_LENGTH = 300


def format_time(us: float | None) -> str:
    """Return `us` with three significant figures, or as an integer from 100 on."""
    if us is None:
        return ""
    if us < 10:
        return f"{us:.2f}"
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def get_implementation_names(rows: Iterable[Row], *roles: str) -> list[str]:
    """Return the names of the implementations in `rows` that have one of `roles`."""
    cells = (entry for row in rows for entry in row.cells.items())
    return list(dict.fromkeys(name for name, cell in cells if cell.role in roles))


def group_rows(rows: Iterable[Row], by_interface: bool = True) -> dict[str, list[Row]]:
    """Return `rows` grouped by suite and, if `by_interface` is set, by interface."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        title = f"{row.suite}, {row.interface}" if by_interface else row.suite
        groups.setdefault(title, []).append(row)
    return groups


def format_cell(cell: Cell | None) -> str:
    """Return the time of `cell` if its result was correct, and otherwise its status."""
    if cell is None:
        return ""
    return format_time(cell.us) if cell.status == "ok" else cell.status


def format_progress(row: Row) -> str:
    """Return the line that a run prints after measuring `row`."""
    ratios = row.compute_ratios()
    fields = [row.workload if row.interface == "graph" else f"{row.workload} [{row.interface}]"]
    if row.floor_us:
        fields.append(f"roofline {format_time(row.floor_us)}")
    for name, cell in row.cells.items():
        if cell.status == "not built":
            continue
        text = f"{name} {cell.us:.2f}" if cell.status == "ok" else f"{name} {cell.status}"
        if name in ratios:
            text += f" {ratios[name]:.2f}x"
        if cell.status == "wrong":
            error = "not finite" if cell.error is None else f"error {cell.error:.2g}"
            text += f" ({error}, {format_time(cell.us)} us)"
        fields.append(text)
    return " | ".join([*fields, row.shape] if row.suite == "random" else fields)


def format_messages(row: Row) -> list[str]:
    """Return the error message of each cell of `row` that has one."""
    return [
        f"{name}: {' '.join(cell.message.split())[:MAX_MESSAGE_LENGTH]}"
        for name, cell in row.cells.items()
        if cell.message
    ]


def describe_largest_increase(rows: Sequence[Row], name: str) -> str:
    """Describe the largest increase in the time per byte of `name` between consecutive `rows`."""
    costs = [(row.get_times("ours")[name] / row.bytes, row.workload) for row in rows]
    increase, workload = max((b[0] / a[0], b[1]) for a, b in zip(costs, costs[1:]))
    return f"largest increase in time per byte {increase - 1:+.1%}, at {workload}"


def describe_ratios(ratios: Sequence[float]) -> str:
    """Return the geometric mean and the minimum of `ratios`."""
    mean = geometric_mean(ratios)
    return f"{mean:.2f} (geometric mean of {len(ratios)}), lowest {min(ratios):.2f}"


def summarise_rows(rows: Sequence[Row]) -> list[str]:
    """Return one line for each pagedkv implementation in `rows`."""
    lines = []
    for name in get_implementation_names(rows, "ours"):
        timed = [row for row in rows if row.get_time(name)]
        if not timed:
            continue
        errors = [error for row in timed if (error := row.cells[name].error) is not None]
        fields = [f"maximum error {max(errors):.2g}"] if errors else []
        if ratios := [row.compute_ratios()[name] for row in timed if name in row.compute_ratios()]:
            fields.append(f"ratio {describe_ratios(ratios)}")
        base = "vllm-triton" if name == "triton" else name.split("-")[0]
        # Shared prefixes would distort the cost of an option, since some options disable sharing.
        common_rows = [
            r for r in timed if r.get_time(base) and (name == "triton" or "shared" not in r.traits)
        ]
        if common_rows and base != name:
            speedups = [row.get_time(base) / row.get_time(name) for row in common_rows]
            fields.append(f"against {base} {describe_ratios(speedups)}")
        if len(timed) > 1 and timed[0].suite == "batches":
            fields.append(describe_largest_increase(timed, name))
        if fields:
            lines.append(f"{name}: {'; '.join(fields)}")
    return lines


def format_table(
    header: Sequence[str], body: Iterable[Sequence[str]], text_columns: Sequence[str] = ()
) -> str:
    """Return a Markdown table of `header` and the rows of `body`.

    The first column and those titled in `text_columns` are left-aligned, the rest right-aligned.
    """
    alignment = ["---", *("---" if title in text_columns else "--:" for title in header[1:])]
    head, *lines = (f"| {' | '.join(cells)} |" for cells in (header, *body))
    return "\n".join([head, f"|{'|'.join(alignment)}|", *lines])
