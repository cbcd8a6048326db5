"""Run pagedkv with only its declared dependencies, taken from the Python that runs this script.

    python scripts/check_bare.py [--wheels dist/cuda-11.8]

It links those packages into a new virtual environment, so pytest, numpy, setuptools and a C
compiler are all absent. Exits with 1 if a command fails there.
"""

from __future__ import annotations

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path
from typing import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
# Some torch builds depend on these, and others of the same version do not.
BUILD_TOOLS = ("setuptools", "wheel")
INTEGRATIONS = ("flash_attn", "transformers", "vllm", "vllm_legacy")
LAUNCHER = ("-c", "import sys, _pagedkv_launcher; sys.exit(_pagedkv_launcher.main())")


def read_dependencies() -> list[str]:
    """Return the requirements that pyproject.toml declares."""
    # Python 3.8 has no TOML parser, and this array is also a Python list.
    match = re.search(
        r"^dependencies = (\[.*?\])$", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    return ast.literal_eval(match[1])


def find_distributions(requirements: Iterable[str]) -> dict[str, metadata.Distribution]:
    """Return the installed distributions that `requirements` need, directly or not, by name."""
    distributions: dict[str, metadata.Distribution] = {}
    visited = set()
    pending = [Requirement(text) for text in requirements]
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        distribution = next(iter(metadata.distributions(name=requirement.name)), None)
        if distribution is None or str(requirement) in visited:
            continue
        visited.add(str(requirement))
        distributions[name] = distribution
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        for dependency in map(Requirement, distribution.requires or ()):
            if dependency.marker is None or any(map(dependency.marker.evaluate, extras)):
                pending.append(dependency)
    return distributions


def list_top_level_paths(distribution: metadata.Distribution) -> set[Path]:
    """Return the files and directories that `distribution` installs in site-packages."""
    names = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    return {Path(distribution.locate_file(name)) for name in names}


class BareEnvironment:
    """A virtual environment with pagedkv, its dependencies, and Triton if that is installed."""

    def __init__(self, directory: Path, wheel_directory: Path | None = None) -> None:
        """Link the checkout, or install pagedkv from `wheel_directory` without an index."""
        venv.create(directory, symlinks=True)
        self.directory = directory
        self.python = directory / "bin/python"
        self._site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": directory}))
        if wheel_directory is None:
            distributions = self._link_distributions([*read_dependencies(), "triton"])
            self._link_paths([ROOT / "pagedkv", ROOT / "_pagedkv_launcher.py"])
        else:
            distributions = self._link_distributions(["torch", "triton"])
            pip = [sys.executable, "-m", "pip", "--python", self.python]
            offline = ["--no-index", "--find-links", wheel_directory]
            subprocess.run([*pip, "install", *offline, "pagedkv"], check=True)
        for name in distributions.keys() & BUILD_TOOLS:
            for path in list_top_level_paths(distributions[name]):
                (self._site / path.name).unlink()

    def _link_distributions(self, requirements: list[str]) -> dict[str, metadata.Distribution]:
        distributions = find_distributions(requirements)
        for distribution in distributions.values():
            self._link_paths(list_top_level_paths(distribution))
        return distributions

    def _link_paths(self, paths: Iterable[Path]) -> None:
        for path in paths:
            link = self._site / path.name
            if not link.is_symlink():  # NVIDIA's packages share one directory
                link.symlink_to(path)

    def run_python(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Run this environment's Python with `arguments`, with no compiler on PATH."""
        excluded = ("PYTHONPATH", "TRITON_INTERPRET", "CC", "CXX")
        variables = {name: value for name, value in os.environ.items() if name not in excluded}
        variables["PATH"] = str(self.python.parent)
        variables["TRITON_CACHE_DIR"] = str(self.directory / "triton-cache")
        command = [self.python, *arguments]
        return subprocess.run(
            command, cwd=self.directory, env=variables, capture_output=True, text=True
        )

    def check_python(self, *arguments: str | Path) -> str:
        """Return the standard output of Python with `arguments`. Raise if it fails."""
        result = self.run_python(*arguments)
        if result.returncode:
            raise RuntimeError(f"{result.args} failed:\n{result.stdout}{result.stderr}")
        return result.stdout


def check_imports(environment: BareEnvironment) -> None:
    """Import pagedkv and its integrations in `environment`."""
    modules = ["pagedkv", *(f"pagedkv.integrations.{name}" for name in INTEGRATIONS)]
    environment.check_python("-c", f"import {', '.join(modules)}")


def check_demo(environment: BareEnvironment) -> None:
    """Run `pagedkv demo` in `environment`."""
    environment.check_python(*LAUNCHER, "demo")


def check_bench(environment: BareEnvironment) -> None:
    """Run `pagedkv bench` in `environment`."""
    environment.check_python(*LAUNCHER, "bench", "--help")
    environment.check_python(*LAUNCHER, "bench", "--batch=2", "--context=40", "--repeats=1")


def check_doctor(environment: BareEnvironment) -> None:
    """Run `pagedkv doctor` in `environment`."""
    # Its exit status is 1 without a GPU, so only the report shows whether it works.
    result = environment.run_python(*LAUNCHER, "doctor", "--json")
    if not result.stdout or "failure" in json.loads(result.stdout)["torch"]:
        raise RuntimeError(f"pagedkv doctor failed:\n{result.stdout}{result.stderr}")


def check_triton(environment: BareEnvironment) -> None:
    """Compile Triton kernels in `environment`."""
    environment.check_python(ROOT / "scripts/check_triton.py", "moves", "--arch=86")


CHECKS = (check_imports, check_demo, check_bench, check_doctor, check_triton)


def main() -> None:
    """Run every check in a temporary environment."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--wheels", type=Path, help="install from here; default: link the checkout")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        environment = BareEnvironment(Path(directory), options.wheels)
        for check in CHECKS:
            check(environment)
            print(f"{check.__name__}: ok", flush=True)


if __name__ == "__main__":
    main()
