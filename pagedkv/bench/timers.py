"""Timers for one call of a kernel: eager, compiled, on the host only, or in a CUDA graph."""

from __future__ import annotations

import gc
import math
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch

# Eight times the L2 cache of an H100.
COLD_BYTES = 400 << 20
MAX_LAYERS = 100
# A sample has this many calls, or lasts this long, which amortises its start and end.
TARGET_SAMPLE_CALLS = 8
TARGET_SAMPLE_SECONDS = 2e-3
HOST_SAMPLE_COUNT = 15


def count_cold_buffers(byte_count: int, max_count: int = MAX_LAYERS) -> int:
    """Return how many buffers of `byte_count` bytes, up to `max_count`, keep the L2 cache cold."""
    return min(max_count, -(-COLD_BYTES // byte_count))


@dataclass(frozen=True)
class Runner:
    """A call that is ready to be timed, and the check of its result on the first layer."""

    call: Callable[..., Any]
    layers: Sequence[tuple[Any, ...]]  # the arguments of each call of a cycle
    poison: Callable[[Any], object] = lambda result: None  # invalidates what `call` must write
    compute_error: Callable[[Any], float] = lambda result: 0.0
    tolerance: float = 0.0
    before_capture: Callable[[], object] = lambda: None
    before_timing: Callable[[], object] = lambda: None
    eager_only: bool = False  # cannot be captured in a graph; timed one eager call at a time


class EagerTimer:
    """Wall time of back-to-back calls of `runner` on `device`.

    This is the host's or the device's time, whichever is longer.
    """

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self.runner = runner
        self.device = device
        self.call = self.wrap_call(runner.call)
        runner.before_capture()
        self.result = self.call(*runner.layers[0])
        cycle_count = 1
        if (
            device.type == "cuda"
            and len(runner.layers) < TARGET_SAMPLE_CALLS
            and not runner.eager_only
        ):
            call_count = min(
                TARGET_SAMPLE_CALLS, TARGET_SAMPLE_SECONDS / self.measure_seconds(runner.layers[:1])
            )
            cycle_count = math.ceil(call_count / len(runner.layers))
        # Reversed, so that `self.result` ends as the result of the first layer.
        self.schedule = list(reversed(runner.layers)) * cycle_count
        self.capture()
        runner.before_timing()

    def wrap_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function to time in place of `call`."""
        return call

    def capture(self) -> None:
        """Record `schedule` for replay. An eager timer records nothing."""

    def call_each(self, schedule: Sequence[tuple[Any, ...]]) -> None:
        """Make one call for each tuple of arguments in `schedule`."""
        for arguments in schedule:
            self.result = self.call(*arguments)

    def run(self) -> None:
        """Make the calls of one sample."""
        self.call_each(self.schedule)

    def synchronize(self) -> None:
        """Wait until the device is idle."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def measure_seconds(self, schedule: Sequence[tuple[Any, ...]]) -> float:
        """Return the wall time of the calls in `schedule`."""
        self.synchronize()
        start = time.perf_counter()
        self.call_each(schedule)
        self.synchronize()
        return time.perf_counter() - start

    def measure_error(self) -> float:
        """Poison the output, run exactly the calls that are timed, and return their error."""
        self.synchronize()
        self.runner.poison(self.result)
        self.run()
        self.synchronize()
        return self.runner.compute_error(self.result)

    def sample(self) -> float:
        """Return one measurement, in microseconds per call."""
        return self.measure_seconds(self.schedule) * 1e6 / len(self.schedule)


class CompiledTimer(EagerTimer):
    """Wall time of back-to-back calls, each through `torch.compile`."""

    def wrap_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(call, fullgraph=True, dynamic=False)


class HostTimer(EagerTimer):
    """Host time of one eager call on an idle device."""

    def sample(self) -> float:
        arguments = self.schedule[0]
        seconds = []
        for _ in range(HOST_SAMPLE_COUNT):
            self.synchronize()
            start = time.perf_counter()
            self.call(*arguments)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) * 1e6


class GraphTimer(EagerTimer):
    """Device time of back-to-back calls in a CUDA graph."""

    def capture(self) -> None:
        self.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        # Freeing an old graph would invalidate the capture, so garbage collection is disabled.
        # `torch.cuda.graph` collects garbage first, which takes longer than the measurement.
        with torch.cuda.stream(torch.cuda.Stream(self.device)):
            self.graph.capture_begin()
            gc.disable()
            try:
                super().run()
            finally:
                gc.enable()
                self.graph.capture_end()

    def run(self) -> None:
        self.graph.replay()

    def sample(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The untimed replay keeps the device busy while the host launches the timed one.
        self.graph.replay()
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(self.schedule)


class SpacedGraphTimer(GraphTimer):
    """Device time in a graph with a small kernel before each call, minus that kernel's time.

    As in a model, programmatic dependent launch then cannot overlap consecutive calls.
    """

    def wrap_call(self, call: Callable[..., Any]) -> Callable[..., Any]:
        activations = torch.zeros(4096, device=self.device)

        def spaced_call(*arguments: Any) -> Any:
            activations.add_(1)
            return call(*arguments)

        self.spacers = GraphTimer(Runner(activations.add_, [(1,)] * MAX_LAYERS), self.device)
        return spaced_call

    def sample(self) -> float:
        return super().sample() - self.spacers.sample()


TIMERS: dict[str, type[EagerTimer]] = {
    "graph": GraphTimer,
    "spaced": SpacedGraphTimer,
    "eager": EagerTimer,
    "compile": CompiledTimer,
    "host": HostTimer,
}


def measure_median_times(timers: Sequence[EagerTimer], repeats: int) -> list[float]:
    """Return the median of `repeats` samples of each of `timers`, in microseconds.

    The samples are interleaved, so that clock drift affects all timers equally. Their order is
    shuffled, because on a power-limited GPU a time depends on the preceding kernel.
    """
    samples: list[list[float]] = [[] for _ in timers]
    rng = random.Random(0)
    for _ in range(repeats):
        for index in rng.sample(range(len(timers)), len(timers)):
            samples[index].append(timers[index].sample())
    return [statistics.median(times) for times in samples]
