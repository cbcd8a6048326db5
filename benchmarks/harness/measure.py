"""Check and time the implementations on one workload."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

import torch

import pagedkv
from benchmarks.harness.implementation import Implementation, NotApplicable
from benchmarks.harness.results import Cell, Row
from benchmarks.workloads.cache_ops import MoveBatch, MoveWorkload, WriteBatch, WriteWorkload
from benchmarks.workloads.suites import AnyWorkload
from pagedkv.bench import Batch, Workload
from pagedkv.bench.timers import TIMERS, EagerTimer, measure_median_times
from pagedkv.core.errors import Unsupported
from pagedkv.core.limits import MAX_TREE_QUERIES

BATCH_TYPES = {Workload: Batch, WriteWorkload: WriteBatch, MoveWorkload: MoveBatch}
# An implementation this many times slower than the fastest baseline gets a quarter of the samples.
SLOW_FACTOR = 2


class DeviceLost(RuntimeError):
    """A kernel caused a device fault, so the CUDA context of this process is unusable."""


def make_checked_timer(
    implementation: Implementation,
    batch: Batch | WriteBatch | MoveBatch,
    interface: str,
    device: torch.device,
) -> tuple[Cell, EagerTimer | None]:
    """Check `implementation` on `batch`, and return its cell and its timer for `interface`.

    Raises `NotApplicable`, or `DeviceLost` after a fault on `device`. Any other exception is
    recorded in the cell, and the timer is then None.
    """
    try:
        runner = implementation.prepare(batch)
        timer = TIMERS[interface](runner, device)
        error = timer.measure_error()
        pagedkv.check_errors()
    except NotApplicable:
        raise
    except Unsupported as rejection:
        return Cell(implementation.role, "unsupported", message=str(rejection)), None
    except Exception as failure:
        if type(failure).__name__ == "MissingJITCacheError":  # FlashInfer's, with its JIT off
            return Cell(implementation.role, "not built"), None
        message = f"{type(failure).__name__}: {failure}"
        if device.type == "cuda":
            try:
                torch.cuda.synchronize(device)
            except RuntimeError:
                location = f"{implementation.name} on {batch.workload.name}"
                raise DeviceLost(f"{location} faulted. {message}") from failure
        return Cell(implementation.role, "failed", message=message), None
    status = "ok" if error <= runner.tolerance else "wrong"
    return Cell(implementation.role, status, error=error if math.isfinite(error) else None), timer


def fill_row(
    row: Row,
    implementations: Sequence[Implementation],
    batch: Batch | WriteBatch | MoveBatch,
    device: torch.device,
    repeats: int,
) -> None:
    """Add to `row` a cell for each of `implementations` that supports `batch` on `device`.

    Each time is the median of up to `repeats` samples.
    """
    if row.interface == "compile":
        # Without a reset, Dynamo reaches its recompilation limit after a few shapes.
        torch.compiler.reset()
        implementations = [
            implementation for implementation in implementations if implementation.role == "ours"
        ]
    timers = {}
    for implementation in implementations:
        try:
            row.cells[implementation.name], timer = make_checked_timer(
                implementation, batch, row.interface, device
            )
        except NotApplicable:
            continue
        if timer:
            timers[implementation.name] = timer

    def sample_interleaved(names: Sequence[str], sample_count: int) -> None:
        for name, us in zip(
            names, measure_median_times([timers[name] for name in names], sample_count)
        ):
            row.cells[name].us = us

    sample_interleaved(list(timers), 1)
    limit = SLOW_FACTOR * min(row.get_times("paged").values(), default=math.inf)
    slow_names = [name for name in timers if row.cells[name].us > limit]
    sample_interleaved([name for name in timers if name not in slow_names], repeats)
    if repeats >= 4:
        sample_interleaved(slow_names, repeats // 4)


def get_traits(workload: Workload) -> list[str]:
    """Return the labels by which reports group `workload`: batch kind, cache format and layout."""
    is_short = [query_count <= MAX_TREE_QUERIES for query_count in workload.q_lens]
    if workload.is_decode:
        kind = "decode"
    elif all(is_short):
        kind = "verify"
    elif any(is_short):
        kind = "mixed"
    else:
        kind = "prefill"
    cache = "latent" if workload.latent_dim else workload.kv_format or "16-bit"
    return [kind, cache, workload.layout, *(["shared"] if workload.prefixes else [])]


def measure_workload(
    suite: str,
    workload: AnyWorkload,
    implementations: Sequence[Implementation],
    *,
    interfaces: Sequence[str],
    dtype: torch.dtype | None,
    device: torch.device,
    repeats: int,
    roofline: bool,
) -> Iterator[Row]:
    """Yield one row for each interface. All implementations use the same tensors.

    Args:
        suite: the suite name to record in the rows.
        workload: the shape to time.
        implementations: those that do not support the workload get no cell.
        interfaces: keys of `TIMERS`.
        dtype: overrides the workload's dtype. The default is bfloat16.
        device: where the tensors are allocated.
        repeats: the number of samples per median.
        roofline: whether to measure the roofline time, which needs Triton.
    """
    is_attention = isinstance(workload, Workload)
    if dtype is None and is_attention:
        dtype = workload.dtype
    if dtype is None:
        dtype = torch.bfloat16
    byte_count = workload.count_bytes_moved(dtype)
    flop_count = workload.count_flops() if is_attention else 0
    is_move = isinstance(workload, MoveWorkload)
    roofline_us = None
    if roofline and not is_move and set(interfaces) != {"host"}:
        from benchmarks.harness.roofline import measure_roofline_microseconds  # imports Triton

        roofline_us = measure_roofline_microseconds(byte_count, flop_count, dtype, device)
    batch = BATCH_TYPES[type(workload)](workload, dtype, device)
    if is_move and batch.is_swap:
        # Neither vLLM's swap nor a swap with its pairs on the host can be captured in a graph.
        interfaces = list(dict.fromkeys(i if i == "host" else "eager" for i in interfaces))
    for interface in interfaces:
        row = Row(workload.name, suite, interface, byte_count, flop_count)
        if is_attention:
            row.shape = workload.describe(dtype)
            row.traits = get_traits(workload)
        fill_row(row, implementations, batch, device, repeats)
        if interface != "host":
            row.floor_us = row.get_times("unpaged").get("contiguous") if is_move else roofline_us
        yield row
