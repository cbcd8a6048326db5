"""Collect the description of this machine that `diagnosis` analyses.

Each probe that loads the driver, torch or the extension runs in a subprocess, because a broken
installation may crash or hang as well as raise. The field names of the records below are the keys
of `pagedkv doctor --json`.
"""

from __future__ import annotations

import importlib
import os
import pickle
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar

from pagedkv.cuda_driver import Driver, query_driver
from pagedkv.versions import parse_cuda_release, parse_release

TIMEOUT_SECONDS = 120

_CHILD_SCRIPT = """
import pickle, sys
sys.path[:] = sys.argv[3:]
if sys.argv[2] == "skip-init":
    import _pagedkv_launcher
    _pagedkv_launcher.skip_package_import()
from pagedkv.cli.doctor import environment
environment.run_probe(sys.argv[1])
"""

T = TypeVar("T")


class Failure(NamedTuple):
    """The error message of a probe that raised, crashed or timed out."""

    failure: str


class Torch(NamedTuple):
    """The installed torch build."""

    version: str
    cuda: tuple[int, int] | None  # None: a build without CUDA
    architectures: tuple[str, ...] = ()  # like "8.0" or "9.0+PTX"; empty if no GPU is visible


class Extension(NamedTuple):
    """The architectures and the CUDA toolkit that `pagedkv._C` was built with."""

    architectures: tuple[str, ...]
    toolkit: tuple[int, int]


class Toolkit(NamedTuple):
    """The CUDA toolkit that a build would use."""

    nvcc: str
    version: tuple[int, int]


class Compiler(NamedTuple):
    """The host compiler that a build would use."""

    path: str
    version: str
    has_cpp17: bool
    suits_nvcc: bool = True  # whether nvcc accepts it


class Machine(NamedTuple):
    """The results of all probes."""

    python: str
    system: str
    package: str  # the directory of pagedkv
    driver: Driver | Failure
    toolkit: Toolkit | None
    compiler: Compiler | None
    torch: Torch | Failure
    triton: str | None
    extension: Extension | Failure | None
    # For each GPU, why each backend does not support it; None for a backend that does.
    refusals: tuple[dict[str, str | None] | Failure, ...]
    library_path: str = ""  # LD_LIBRARY_PATH
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES
    # For each GPU, why a small attention call failed; None if it was correct or has no backend.
    attention_failures: tuple[Failure | None, ...] = ()


def run_probe(exchange_path: str) -> None:
    """In the subprocess, run the probe pickled in `exchange_path` and write its result there."""
    probe, arguments = pickle.loads(Path(exchange_path).read_bytes())
    try:
        result = probe(*arguments)
    except Exception as error:
        result = Failure(f"{type(error).__name__}: {error}".strip())
    Path(exchange_path).write_bytes(pickle.dumps(result))


def _run_in_subprocess(
    probe: Callable[..., T], *arguments: Any, import_package: bool = False
) -> T | Failure:
    """Return `probe(*arguments)`. Only `import_package` runs pagedkv's __init__, and so torch."""
    with tempfile.NamedTemporaryFile() as exchange:
        Path(exchange.name).write_bytes(pickle.dumps((probe, arguments)))
        mode = "run-init" if import_package else "skip-init"
        command = [sys.executable, "-c", _CHILD_SCRIPT, exchange.name, mode, *sys.path]
        try:
            child = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return Failure(f"it timed out after {TIMEOUT_SECONDS} s")
        if child.returncode < 0:
            return Failure(f"it crashed the process ({signal.strsignal(-child.returncode)})")
        if child.returncode:
            lines = child.stderr.decode(errors="replace").strip().splitlines()
            return Failure(lines[-1] if lines else f"it exited with status {child.returncode}")
        return pickle.loads(Path(exchange.name).read_bytes())


def _query_torch() -> Torch:
    import torch

    architectures = []
    for entry in torch.cuda.get_arch_list() if torch.version.cuda else []:
        kind, _, digits = entry.rstrip("af").partition("_")
        architectures.append(f"{digits[:-1]}.{digits[-1]}{'+PTX' if kind == 'compute' else ''}")
    cuda = parse_release(torch.version.cuda)[:2] if torch.version.cuda else None
    return Torch(str(torch.__version__), cuda, tuple(architectures))


def _query_extension() -> Extension | None:
    if util.find_spec("pagedkv._C") is None:
        return None
    module = importlib.import_module("pagedkv._C")
    return Extension(tuple(module.architectures.split(";")), tuple(module.toolkit))


def _query_unsupported_reasons(index: int) -> dict[str, str | None]:
    from pagedkv.backends import survey

    return survey(f"cuda:{index}")


def _check_attention(index: int) -> None:
    """Run decode attention on GPU `index` with the default backend. Raise if it is incorrect."""
    import torch

    from pagedkv.bench import Batch, Heads, Workload, make_attention_runner
    from pagedkv.cli.options import select_device

    workload = Workload("doctor", Heads(8, 2, 128), q_lens=(1, 1), kv_lens=(4000, 5))
    batch = Batch(workload, torch.float16, select_device(f"cuda:{index}"))
    runner = make_attention_runner(batch, backend=None)
    error = runner.compute_error(runner.call(*runner.layers[0]))
    if not error <= runner.tolerance:
        raise RuntimeError(f"the relative error is {error:.2g}, above {runner.tolerance}")


def _get_attention_failure(index: int, reasons: dict[str, str | None] | Failure) -> Failure | None:
    if isinstance(reasons, Failure) or (reasons["cuda"] and reasons["triton"]):
        return None
    return _run_in_subprocess(_check_attention, index, import_package=True)


def _capture_output(*command: str, source: str = "") -> str | None:
    """Return the output of `command` with `source` as its input, or None if it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command, input=source, stderr=subprocess.DEVNULL, text=True, timeout=TIMEOUT_SECONDS
        )
    return None


def _find_toolkit() -> Toolkit | None:
    """Return the nvcc that a build would use."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    directories = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(directories))
    if nvcc is None:
        return None
    version = parse_cuda_release(_capture_output(nvcc, "--version") or "")
    return Toolkit(nvcc, version) if version else None


def _find_compiler(toolkit: Toolkit | None) -> Compiler | None:
    """Return the host compiler that a build would use, and check it against `toolkit`."""
    compiler_command = shlex.split(os.environ.get("CUDAHOSTCXX") or os.environ.get("CXX") or "g++")
    name = next((token for token in compiler_command if not token.endswith("ccache")), "g++")
    path = shutil.which(name)
    if path is None:
        return None
    version = (_capture_output(path, "--version") or "unknown").partition("\n")[0]
    source = "#include <optional>\nint main() { if constexpr (true) return 0; }\n"
    has_cpp17 = (
        _capture_output(path, "-std=c++17", "-fsyntax-only", "-xc++", "-", source=source)
        is not None
    )
    suits_nvcc = (
        toolkit is None
        or _capture_output(toolkit.nvcc, "-ccbin", path, "-x", "cu", "-E", os.devnull) is not None
    )
    return Compiler(path, version, has_cpp17, suits_nvcc)


def _get_triton_version() -> str | None:
    for name in ("triton", "pytorch-triton"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def describe_machine() -> Machine:
    """Run all probes, and return their results."""
    driver = _run_in_subprocess(query_driver)
    torch = _run_in_subprocess(_query_torch)
    toolkit = _find_toolkit()
    gpus = driver.gpus if isinstance(driver, Driver) else ()
    # One process for each GPU, because a CUDA error is sticky and a context uses GPU memory.
    reasons = [
        _run_in_subprocess(_query_unsupported_reasons, index, import_package=True)
        for index in range(len(gpus))
    ]
    return Machine(
        python=platform.python_version(),
        system=platform.platform(),
        package=str(Path(__file__).resolve().parents[2]),
        driver=driver,
        toolkit=toolkit,
        compiler=_find_compiler(toolkit),
        torch=torch,
        triton=_get_triton_version(),
        extension=_run_in_subprocess(_query_extension),
        refusals=tuple(reasons),
        library_path=os.environ.get("LD_LIBRARY_PATH", ""),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        attention_failures=tuple(map(_get_attention_failure, range(len(gpus)), reasons)),
    )
