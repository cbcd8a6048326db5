"""The record that describes a timed implementation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from benchmarks.harness.results import PAGEDKV_ROLES
from benchmarks.workloads.cache_ops import MoveBatch, WriteBatch
from pagedkv.bench import Batch
from pagedkv.bench.timers import Runner

# For baselines that round queries and probabilities to fp8 too.
FP8_ARITHMETIC_TOLERANCE = 0.08


class NotApplicable(Exception):
    """The implementation has no kernel for this workload."""


def skip_unless(condition: object) -> None:
    """Raise `NotApplicable` unless `condition` is true."""
    if not condition:
        raise NotApplicable


@dataclass(frozen=True)
class Implementation:
    """A timed implementation.

    `attend`, `write` and `move` do the untimed setup, including planning, and return a runner.
    """

    name: str
    # "ours" for pagedkv, "paged" for a baseline, "unpaged" for a baseline on contiguous memory, or
    # "setup" for work that pagedkv does once for all layers. Ratios use only the first two.
    role: str
    package: str  # the implementation is skipped unless this is installed
    attend: Callable[[Batch], Runner] | None = None
    write: Callable[[WriteBatch], Runner] | None = None
    move: Callable[[MoveBatch], Runner] | None = None
    reads_packed: bool = False  # whether a baseline reads vLLM's packed layout

    def prepare(self, batch: Batch | WriteBatch | MoveBatch) -> Runner:
        """Return the runner for `batch`, or raise `NotApplicable`."""
        if isinstance(batch, Batch) and self.attend:
            if self.role not in PAGEDKV_ROLES:
                # Baselines disagree on sequences without keys, and some read out of bounds.
                skip_unless(min(batch.workload.kv_lens) > 0)
                skip_unless(self.reads_packed or batch.workload.layout != "packed")
            return self.attend(batch)
        if isinstance(batch, WriteBatch) and self.write:
            return self.write(batch)
        if isinstance(batch, MoveBatch) and self.move:
            return self.move(batch)
        raise NotApplicable
