"""Describe this machine, and report each problem that prevents GPU use with its fix.

The exit status is 1 if there is a problem.
"""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any, Iterator

from pagedkv.architectures import format_version
from pagedkv.cli.doctor.diagnosis import Finding, diagnose, get_default_backend
from pagedkv.cli.doctor.environment import Extension, Failure, Machine, Torch, describe_machine
from pagedkv.cuda_driver import Driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's options to `parser`."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _convert_to_json(value: Any) -> Any:
    """Return `value` with its named tuples converted to dicts, recursively."""
    if hasattr(value, "_asdict"):
        return {name: _convert_to_json(field) for name, field in value._asdict().items()}
    return (
        [_convert_to_json(element) for element in value]
        if isinstance(value, (tuple, list))
        else value
    )


def format_json(machine: Machine, findings: list[Finding]) -> str:
    """Return `machine`, each GPU's default backend and `findings` as one JSON object."""
    report = {
        **_convert_to_json(machine),
        "backends": [get_default_backend(machine, index) for index in range(len(machine.refusals))],
        "findings": _convert_to_json(findings),
    }
    return json.dumps(report, indent=2)


def _format_driver_rows(machine: Machine) -> Iterator[tuple[str, str]]:
    driver = machine.driver
    if not isinstance(driver, Driver) or driver.library is None:
        yield "driver", "failed" if isinstance(driver, Failure) else "none"
        yield "GPUs", "none"
        return
    max_cuda = f", up to CUDA {format_version(driver.cuda)}" if driver.cuda else ""
    yield "driver", f"{driver.version or 'unknown version'}{max_cuda}"
    if not driver.gpus:
        yield "GPUs", "none"
    for index, (gpu, reasons) in enumerate(zip(driver.gpus, machine.refusals)):
        backend = get_default_backend(machine, index)
        description = (
            f"{gpu.name}, compute capability {format_version(gpu.capability)}, {gpu.memory_mib} MiB"
        )
        yield f"GPU {index}", f"{description}; backend: {backend or 'none'}"
        if backend is None and not isinstance(reasons, Failure):
            yield "", f"not Triton: {reasons['triton']}"


def _format_rows(machine: Machine) -> Iterator[tuple[str, str]]:
    torch = machine.torch
    extension = machine.extension
    toolkit = machine.toolkit
    yield "pagedkv", machine.package
    if isinstance(extension, Extension):
        built = ", ".join(extension.architectures)
        yield "built for", f"{built}, with CUDA {format_version(extension.toolkit)}"
    else:
        yield "built for", "failed to load" if extension else "no GPU (no CUDA extension)"
    yield "system", f"{machine.system}, Python {machine.python}"
    if isinstance(torch, Torch):
        torch_cuda = f"CUDA {format_version(torch.cuda)}" if torch.cuda else "no CUDA"
        yield "torch", f"{torch.version}, {torch_cuda}"
    else:
        yield "torch", "failed to load"
    yield "Triton", machine.triton or "none"
    if toolkit:
        yield "toolkit", f"CUDA {format_version(toolkit.version)} ({toolkit.nvcc})"
    else:
        yield "toolkit", "none"
    yield "compiler", machine.compiler.version if machine.compiler else "none"
    yield from _format_driver_rows(machine)


def format_text(machine: Machine, findings: list[Finding]) -> str:
    """Return a table that describes `machine`, followed by `findings`."""
    lines = [f"{label:<10} {value}" for label, value in _format_rows(machine)]
    for finding in findings:
        cause = f"{'Problem' if finding.problem else 'Note'}: {finding.cause}"
        wrapped = textwrap.wrap(cause, 100, break_long_words=False, break_on_hyphens=False)
        lines += ["", *wrapped, f"  $ {finding.command}"]
    if any("pip install ." in finding.command for finding in findings):
        lines += ["", "Run `pip install .` in pagedkv's source directory."]
    if not any(finding.problem for finding in findings):
        lines += ["", "No problem found."]
    return "\n".join(lines)


def run(args: argparse.Namespace) -> int:
    """Print the report, as JSON if `args.json`. Return 1 if there is a problem, else 0."""
    machine = describe_machine()
    findings = diagnose(machine)
    format_report = format_json if args.json else format_text
    print(format_report(machine, findings))
    return int(any(finding.problem for finding in findings))
