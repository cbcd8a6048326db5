"""Regenerate the benchmark tables of the manual from docs/benchmark-results.json.

Results files that are given as arguments are merged, and replace that file.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Sequence

from benchmarks.harness.results import Results
from benchmarks.reports.doc_tables import MissingResult, format_doc_tables

ROOT = Path(__file__).parents[1]
# Not benchmarks.json: `--redraw` writes STEM.md, which would overwrite the page.
RESULTS_FILE = "docs/benchmark-results.json"
PAGES = ("README.md", "docs/benchmarks.md")
REGION = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end table -->)", re.DOTALL)


def merge_results(runs: Sequence[Results]) -> Results:
    """Return the rows of all `runs`. A later row replaces one of the same workload and interface.

    Raises `ValueError` if the runs are from different machines.
    """
    first = runs[0]
    if len(runs) == 1:
        return first
    for run in runs:
        if run.machine != first.machine:
            raise ValueError(
                f"the runs must have one machine, got {first.machine} and {run.machine}"
            )
        if run.note:
            raise ValueError("a file of transcribed times cannot be merged with another file")
    rows = {(row.workload, row.interface): row for run in runs for row in run.rows}
    return Results(first.machine, "; ".join(run.command for run in runs), list(rows.values()))


def replace_tables(text: str, doc_tables: dict[str, str]) -> str:
    """Return `text` with each marked region replaced by the entry of `doc_tables` that it names."""

    def replace_region(match: re.Match[str]) -> str:
        start_marker, name, end_marker = match.groups()
        if name not in doc_tables:
            raise ValueError(f"a table marker must name one of {list(doc_tables)}, got {name!r}")
        return f"{start_marker}\n{doc_tables[name]}\n\n{end_marker}"

    return REGION.sub(replace_region, text)


def main(argv: Sequence[str], root: Path = ROOT) -> None:
    """Run the command line `argv` on the checkout at `root`. Invalid input changes no file."""
    parser = argparse.ArgumentParser("python -m benchmarks.update_docs", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="JSON", help="results to publish")
    args = parser.parse_args(argv)

    runs = []
    for path in args.files or [root / RESULTS_FILE]:
        try:
            runs.append(Results.load(path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} contains no results ({error!r})")
    try:
        results = merge_results(runs)
        doc_tables = format_doc_tables(results)
        texts = {
            page: replace_tables((root / page).read_text(encoding="utf-8"), doc_tables)
            for page in PAGES
        }
    except (MissingResult, ValueError) as error:
        parser.error(str(error))

    if args.files:
        results.save(root / RESULTS_FILE)
    for page, text in texts.items():
        (root / page).write_text(text, encoding="utf-8")
    print(f"wrote the tables of {' and '.join(PAGES)}")


if __name__ == "__main__":
    main(sys.argv[1:])
