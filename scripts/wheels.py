"""Build manylinux2014 wheels that need no toolkit, compiler or new glibc.

    python scripts/wheels.py --cuda 11.8

It writes one wheel for each Python, and one of `packaging`, to dist/cuda-VERSION. The wheels and
scripts/matrix.py share a build directory, so the kernels are compiled once.
"""

from __future__ import annotations

import argparse
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple, Sequence

from toolchains import get_host_compiler, install_toolchain, run_command

ROOT = Path(__file__).resolve().parent.parent
PYTHON_VERSIONS = ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14")
# The PTX is Ada's, because Hopper's tiles do not fit the shared memory of every later GPU.
ALL_ARCHITECTURES = "7.0 7.5 8.0 8.6 8.9+PTX 9.0"
MAX_WHEEL_BYTES = 40_000_000


class Build(NamedTuple):
    """A build configuration: the toolchain versions, and which kernels to compile."""

    cuda: str
    gcc: str = "7.5"  # with the headers and libraries of glibc 2.17
    architectures: str = ALL_ARCHITECTURES
    instances: str = ""

    @property
    def directory(self) -> Path:
        """The CMake build directory."""
        return ROOT / "build" / f"cuda-{self.cuda}-gcc-{self.gcc}"

    def get_environment(self) -> dict[str, str]:
        """Install the toolchains, and return the variables that select this configuration."""
        compiler = str(get_host_compiler(f"gcc-{self.gcc}"))
        return {
            "CUDA_HOME": str(install_toolchain(f"cuda-{self.cuda}")),
            "CXX": compiler,
            "CUDAHOSTCXX": compiler,
            "LDFLAGS": "-static-libstdc++ -static-libgcc",
            "TORCH_CUDA_ARCH_LIST": self.architectures,
            "CMAKE_ARGS": shlex.quote(f"-DPAGEDKV_INSTANCES={self.instances}"),
            "PAGEDKV_CUDA": "1",
        }

    def build_wheel(self, python: str) -> Path:
        """Build with the pip of Python version `python`; return a wheel tagged for this machine."""
        output_directory = self.directory / f"wheel-{python}"
        shutil.rmtree(output_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory() as temp_directory:
            # setuptools would pack whatever an earlier build left in its build directory.
            settings = Path(temp_directory, "setup.cfg")
            settings.write_text(f"[build]\nbuild_base = {temp_directory}\n")
            path_variables = {
                "PAGEDKV_BUILD_DIR": str(self.directory),
                "DIST_EXTRA_CONFIG": str(settings),
            }
            pip = [install_toolchain(f"python-{python}") / "bin/python", "-m", "pip"]
            environment = {**self.get_environment(), **path_variables}
            run_command(*pip, "wheel", "--no-deps", "-w", output_directory, ROOT, env=environment)
        return next(output_directory.glob("*.whl"))


def download_dependencies(output_directory: Path) -> None:
    """Download the dependencies except torch to `output_directory`, for an offline install."""
    # A pure-Python wheel that the oldest Python accepts also installs on the others.
    pip = [install_toolchain(f"python-{PYTHON_VERSIONS[0]}") / "bin/python", "-m", "pip"]
    run_command(*pip, "download", "--only-binary=:all:", "--dest", output_directory, "packaging")


def build_portable_wheels(build: Build, python_versions: Sequence[str] = PYTHON_VERSIONS) -> Path:
    """Build a wheel of `build` for each of `python_versions`, and return their directory."""
    tools = install_toolchain("auditwheel") / "bin"
    output_directory = ROOT / "dist" / f"cuda-{build.cuda}"
    for python in python_versions:
        with tempfile.TemporaryDirectory() as temp_directory:
            run_command(tools / "wheel", "unpack", "-d", temp_directory, build.build_wheel(python))
            unpacked = next(Path(temp_directory).iterdir())
            # conda's gcc adds its library directory to the RPATH of everything that it links.
            run_command(tools / "patchelf", "--remove-rpath", *unpacked.glob("pagedkv/_C.*.so"))
            run_command(tools / "wheel", "pack", "-d", temp_directory, unpacked)
            # auditwheel rejects a wheel that needs symbols which the platform lacks.
            repair = ["repair", "--plat", "manylinux2014_x86_64", "--only-plat"]
            wheel = next(Path(temp_directory).glob("*.whl"))
            run_command(
                tools / "auditwheel",
                *repair,
                "-w",
                output_directory,
                wheel,
                env={"PATH": str(tools)},
            )
    download_dependencies(output_directory)
    for wheel in sorted(output_directory.glob("*.whl")):
        size_bytes = wheel.stat().st_size
        print(f"{size_bytes / 1e6:5.1f} MB  {wheel}")
        if size_bytes >= MAX_WHEEL_BYTES:
            sys.exit(f"{wheel.name} is over the limit of {MAX_WHEEL_BYTES / 1e6:.0f} MB")
    return output_directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cuda", default="11.8", help="11.8 (the default), or a 12.x like 12.4")
    parser.add_argument("--python", nargs="+", default=PYTHON_VERSIONS, help="default: 3.8 to 3.14")
    options = parser.parse_args()
    build_portable_wheels(Build(options.cuda), options.python)
