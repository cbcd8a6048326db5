"""Run seeded random calls against float64, between guard bytes, in several processes.

    python tests/fuzz.py cuda=0:9000 triton=0:1000 --corrupt cuda=0:2000 --workers 12
    python tests/fuzz.py cuda=1234    # one seed again

Each job is BACKEND=FIRST:END. A seed always gives the same call on the same backend.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

# When this file is run by its path, the `tests` package is not on `sys.path`.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.fuzzing import SEEDS_PER_TRITON_KERNEL, check_seed
from tests.fuzzing.guards import catch_metadata_error
from tests.support.setups import SETUPS, Ops

MAX_DETAILED_FAILURES = 20
PROGRESS_INTERVAL_SECONDS = 5
SEED_TIMEOUT_SECONDS = 120  # for one seed, which may compile several Triton kernels
PASSED, FAILED, IDLE = 0, 1, -1


class Job(NamedTuple):
    """A range of seeds to run on one of `SETUPS`."""

    setup: str
    seeds: range
    corrupt: bool = False

    def __str__(self):
        kind = "corrupt" if self.corrupt else "valid"
        return f"{self.setup}={self.seeds.start}:{self.seeds.stop} ({kind})"


def parse_job(text):
    """Parse `text` of the form BACKEND=FIRST:END or BACKEND=SEED."""
    match = re.fullmatch(rf"({'|'.join(SETUPS)})=(\d+)(?::(\d+))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(
            f"expected BACKEND=FIRST:END with one of {', '.join(SETUPS)}, got {text!r}"
        )
    return Job(match[1], range(int(match[2]), int(match[3] or int(match[2]) + 1)))


class Runner:
    """Runs `jobs` in `worker_count` forked processes, which share the counters.

    `use_guards` places guard bytes around every tensor.
    """

    def __init__(self, jobs, worker_count, use_guards):
        self.jobs, self.use_guards = jobs, use_guards
        # Interleave the jobs, so that a run that is stopped early has sampled each.
        chunks = []
        for job_index, job in enumerate(jobs):
            chunk_size = SEEDS_PER_TRITON_KERNEL if SETUPS[job.setup].backend == "triton" else 10
            for start in range(0, len(job.seeds), chunk_size):
                seeds = job.seeds[start : start + chunk_size]
                chunks.append((start / len(job.seeds), job_index, seeds))
        self.chunks = [chunk[1:] for chunk in sorted(chunks, key=lambda chunk: chunk[:2])]
        self.context = multiprocessing.get_context("fork")
        self.lock = self.context.Lock()
        self.next_chunk_index = self.context.RawValue("q", 0)
        self.counts = [self.context.RawArray("q", 2) for _ in jobs]
        # Each worker's job index, current seed, and the time at which that seed started.
        self.worker_states = [self.context.RawArray("q", [IDLE, 0, 0]) for _ in range(worker_count)]

    def claim_seeds(self):
        """Claim chunks until none is left, and yield their `(job_index, seed)` pairs."""
        while True:
            with self.lock:
                index = self.next_chunk_index.value
                self.next_chunk_index.value += 1
            if index >= len(self.chunks):
                return
            job_index, seeds = self.chunks[index]
            yield from ((job_index, seed) for seed in seeds)

    def record_result(self, job_index, failure=None):
        """Count one seed of job `job_index`, and print its `failure` message if it has one."""
        with self.lock:
            self.counts[job_index][PASSED if failure is None else FAILED] += 1
        if failure is not None:
            failure_count = sum(counts[FAILED] for counts in self.counts)
            if failure_count <= MAX_DETAILED_FAILURES:
                print(f"FAILED {failure}\n", flush=True)
            else:
                print(failure.split("\n")[0], flush=True)

    def run_worker(self, worker_index):
        """The main function of worker `worker_index`."""
        torch.set_num_threads(1)
        for job_index, seed in self.claim_seeds():
            job = self.jobs[job_index]
            self.worker_states[worker_index][1:] = seed, int(time.monotonic())
            self.worker_states[worker_index][0] = job_index
            setup = SETUPS[job.setup]
            try:
                check_seed(Ops(setup.backend, setup.device), seed, job.corrupt, self.use_guards)
                self.record_result(job_index)
            except AssertionError as failure:
                self.record_result(job_index, str(failure))
            self.worker_states[worker_index][0] = IDLE
            # Clears a pending error, and ends this worker if its CUDA context is lost.
            catch_metadata_error(lambda: None)

    def start_worker(self, worker_index):
        """Start worker `worker_index` and return its process."""
        process = self.context.Process(target=self.run_worker, args=(worker_index,), daemon=True)
        process.start()
        return process

    def get_worker_status(self, worker_index):
        """Return `(job_index, description, elapsed_seconds)` for worker `worker_index`."""
        job_index, seed, start_time = self.worker_states[worker_index]
        elapsed_seconds = 0 if job_index == IDLE else time.monotonic() - start_time
        return job_index, f"seed {seed} of {self.jobs[job_index]}", elapsed_seconds

    def supervise_workers(self, processes):
        """Restart each of `processes` that crashed or timed out. Its chunk is abandoned."""
        multiprocessing.connection.wait([process.sentinel for process in processes.values()], 0.5)
        for worker_index, process in list(processes.items()):
            job_index, description, elapsed_seconds = self.get_worker_status(worker_index)
            if elapsed_seconds > SEED_TIMEOUT_SECONDS:
                process.kill()
            elif process.exitcode == 0:
                del processes[worker_index]
            if process.exitcode:
                if job_index != IDLE:
                    status = f"exit code {process.exitcode} after {elapsed_seconds:.0f} s"
                    self.record_result(job_index, f"{description}: {status}")
                self.worker_states[worker_index][0] = IDLE
                processes[worker_index] = self.start_worker(worker_index)

    def format_totals(self):
        """Return one line of counts for each job."""
        return "\n".join(
            f"{job}: {passed} passed, {failed} failed, {len(job.seeds) - passed - failed} not run"
            for job, (passed, failed) in zip(self.jobs, self.counts)
        )

    def run_jobs(self, timeout_seconds):
        """Run the jobs for at most `timeout_seconds`, and print the totals."""
        start_time = last_report_time = time.monotonic()
        processes = {
            worker_index: self.start_worker(worker_index)
            for worker_index in range(len(self.worker_states))
        }
        while processes and time.monotonic() < start_time + timeout_seconds:
            self.supervise_workers(processes)
            if time.monotonic() > last_report_time + PROGRESS_INTERVAL_SECONDS:
                last_report_time = time.monotonic()
                passed = [counts[PASSED] for counts in self.counts]
                print(f"after {last_report_time - start_time:.0f} s, passed: {passed}", flush=True)
        for worker_index, process in processes.items():
            _, description, busy_seconds = self.get_worker_status(worker_index)
            process.kill()
            if busy_seconds > PROGRESS_INTERVAL_SECONDS:
                print(f"{description} was stopped after {busy_seconds:.0f} s")
        print(
            self.format_totals(), f"in {time.monotonic() - start_time:.0f} s", sep="\n", flush=True
        )


def main(argv):
    """Run the command line `argv`. Return 1 if any seed failed."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "valid", nargs="*", type=parse_job, metavar="JOB", help=f"backends: {', '.join(SETUPS)}"
    )
    parser.add_argument(
        "--corrupt",
        nargs="+",
        type=parse_job,
        default=[],
        metavar="JOB",
        help="with invalid metadata",
    )
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="stop after this many seconds"
    )
    parser.add_argument(
        "--sanitizer",
        action="store_true",
        help="no guard bytes, so that compute-sanitizer detects out-of-bounds reads",
    )
    args = parser.parse_args(argv)
    jobs = [*args.valid, *(job._replace(corrupt=True) for job in args.corrupt)]
    if not jobs or args.workers < 1:
        parser.error("expected at least one job and one worker")

    runner = Runner(jobs, args.workers, use_guards=not args.sanitizer)
    runner.run_jobs(args.seconds)
    return int(any(counts[FAILED] for counts in runner.counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
