"""Build the extension with CMake, which selects the toolkit and the architectures."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DEFAULT_BUILD_DIR = ROOT / "build/cmake"


def run_cmake(*arguments: str | Path) -> None:
    """Run cmake with `arguments`, and exit if it fails."""
    if subprocess.run(["cmake", *arguments]).returncode:
        sys.exit("pagedkv: the build failed; see the error above.")


def get_parallel_option() -> list[str]:
    """Return the `cmake --build` arguments that implement MAX_JOBS."""
    job_count = os.environ.get("MAX_JOBS", "").strip()
    if job_count and not (job_count.isdecimal() and int(job_count) > 0):
        sys.exit(f"pagedkv: MAX_JOBS must be a positive integer, got {job_count!r}.")
    return ["--parallel", job_count] if job_count else []


class CMakeBuild(build_ext):
    """The `build_ext` command, delegated to CMake."""

    def run(self) -> None:
        """Configure, build and install the extension."""
        parallel_option = get_parallel_option()
        module_path = Path(self.get_ext_fullpath("pagedkv._C")).resolve()
        build_directory = Path(os.environ.get("PAGEDKV_BUILD_DIR") or DEFAULT_BUILD_DIR).resolve()
        # Object files are reused between installs, but cached settings are not.
        (build_directory / "CMakeCache.txt").unlink(missing_ok=True)
        run_cmake(
            f"-S{ROOT}",
            f"-B{build_directory}",
            "-GNinja",
            f"-DPython_EXECUTABLE={sys.executable}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        )
        run_cmake("--build", build_directory, *parallel_option)
        # If CMake skipped the CUDA backend, the extension of an earlier build must not remain.
        module_path.unlink(missing_ok=True)
        run_cmake("--install", build_directory, "--prefix", module_path.parent)


setup(ext_modules=[Extension("pagedkv._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
