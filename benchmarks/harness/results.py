"""The results of a run, and their JSON file. The field names are the keys of the file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Collection

PAGEDKV_ROLES = ("ours", "setup")
# Only a file of rounded times has these keys. A measured run omits them.
OPTIONAL_KEYS = ("ratio", "speedup", "note", "ratio_statistics")


@dataclass
class Cell:
    """The result of one implementation on one workload."""

    role: str
    status: str  # "ok", "wrong", "unsupported", "not built" or "failed"
    us: float | None = None
    error: float | None = None  # also None if the output was not finite
    message: str = ""
    # Published figures that cannot be recomputed from the rounded times in the file.
    ratio: float | None = None  # relative to the fastest paged baseline
    speedup: float | None = None  # relative to the CUDA backend on a 16-bit cache


@dataclass
class Row:
    """The results of all implementations on one workload, through one interface."""

    workload: str
    suite: str
    interface: str
    bytes: int
    flops: int
    floor_us: float | None = None  # the roofline time
    cells: dict[str, Cell] = field(default_factory=dict)
    shape: str = ""
    traits: list[str] = field(default_factory=list)  # labels by which reports group rows

    def get_time(self, name: str) -> float | None:
        """Return the time of implementation `name`, or None unless its output was correct."""
        cell = self.cells.get(name)
        return cell.us if cell and cell.status == "ok" else None

    def get_times(self, role: str) -> dict[str, float]:
        """Return the times of the implementations with `role` whose output was correct."""
        names = (name for name, cell in self.cells.items() if cell.role == role)
        return {name: us for name in names if (us := self.get_time(name))}

    def find_fastest_baseline(self) -> str | None:
        """Return the name of the fastest correct paged baseline, if there is one."""
        times = self.get_times("paged")
        return min(times, key=times.__getitem__, default=None)

    def compute_ratios(self) -> dict[str, float]:
        """Return the fastest paged baseline's time divided by that of each pagedkv variant."""
        baseline_times = self.get_times("paged").values()
        ratios = {}
        for name, us in self.get_times("ours").items():
            if published := self.cells[name].ratio:
                ratios[name] = published
            elif baseline_times:
                ratios[name] = min(baseline_times) / us
        return ratios

    def retain_cells(self, names: Collection[str]) -> None:
        """Keep only the cells in `names`. Removing a published ratio's baseline invalidates it."""
        baseline = self.find_fastest_baseline()
        self.cells = {name: cell for name, cell in self.cells.items() if name in names}
        if self.find_fastest_baseline() != baseline:
            for cell in self.cells.values():
                cell.ratio = None


def _omit_unset_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value or key not in OPTIONAL_KEYS}


@dataclass
class Results:
    """The rows of a run, with the machine and the command line that produced them."""

    machine: dict[str, str]
    command: str
    rows: list[Row] = field(default_factory=list)
    note: str = ""  # the origin of a file that a run did not write
    # The CUDA backend's ratios on random workloads, by trait, if the file lacks their rows.
    ratio_statistics: dict[str, dict[str, float]] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Write JSON to `path` atomically, so that a killed run leaves a complete file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(path.name + ".tmp")
        fields = asdict(self, dict_factory=_omit_unset_keys)
        temporary_path.write_text(json.dumps(fields, indent=1) + "\n")
        temporary_path.replace(path)

    @staticmethod
    def load(path: Path) -> Results:
        """Read the JSON file at `path`."""
        saved = json.loads(path.read_text())
        rows = [
            Row(**{**row, "cells": {name: Cell(**cell) for name, cell in row["cells"].items()}})
            for row in saved["rows"]
        ]
        return Results(
            saved["machine"],
            saved["command"],
            rows,
            saved.get("note", ""),
            saved.get("ratio_statistics", {}),
        )
