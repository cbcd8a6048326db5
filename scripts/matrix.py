"""Build and check pagedkv with the toolchains of its users. No GPU is needed.

    python scripts/matrix.py [STEP ...]

Without a step it runs them all. It installs what it needs (see scripts/toolchains.py) and keeps
its object files under build/, so a second run is incremental.
"""

from __future__ import annotations

import argparse
import functools
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

from check_kernels import find_module_violations
from toolchains import install_toolchain, run_command
from wheels import ROOT, Build, build_portable_wheels

BUILDS = {
    "cuda-11.7": Build("11.7", architectures="7.0 8.0 8.6"),
    "cuda-11.8": Build("11.8"),
    "cuda-12.4": Build("12.4"),
    "cuda-13.0": Build("13.0", gcc="12", architectures="7.5 8.0 8.6 8.9 9.0"),
}
# The Python version of each torch toolchain.
TORCH_PYTHON_VERSIONS = {
    "torch-2.0.1": "3.8",
    "torch-2.1.2": "3.8",
    "torch-2.3.0": "3.8",
    "torch-newest": "3.11",
}
TORCH_NAMES_WITH_TRITON = ("torch-2.1.2", "torch-2.3.0", "torch-newest")


def extract_extension(wheel: Path, directory: Path) -> Path:
    """Extract the extension of `wheel` into `directory`, and return its path."""
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if name.endswith(".so")]
        return Path(archive.extract(name, directory))


@contextmanager
def copy_source_tree() -> Iterator[Path]:
    """Yield a copy of the working tree without ignored files, such as a stale extension."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    with tempfile.TemporaryDirectory() as temp_directory:
        for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                Path(temp_directory, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(ROOT / name, Path(temp_directory, name))
        yield Path(temp_directory)


class Matrix:
    """The steps of the build matrix. Each raises SystemExit if it fails."""

    def __init__(self, overrides: dict[str, str]) -> None:
        """Replace the `Build` fields in `overrides` in every build."""
        self.builds = {name: build._replace(**overrides) for name, build in BUILDS.items()}
        self.build_wheel = functools.lru_cache(maxsize=None)(Build.build_wheel)

    def get_steps(self) -> dict[str, Callable[[], None]]:
        """Return the steps by their command-line names."""
        return {
            **{name: functools.partial(self.check_kernels, name) for name in BUILDS},
            **{name: functools.partial(self.run_tests, name) for name in TORCH_PYTHON_VERSIONS},
            "triton": functools.partial(
                self.run_script, "check_triton.py", *TORCH_NAMES_WITH_TRITON
            ),
            "bare": functools.partial(self.run_script, "check_bare.py", *TORCH_PYTHON_VERSIONS),
            "vllm": functools.partial(self.run_script, "check_vllm.py", *TORCH_PYTHON_VERSIONS),
            "installs": self.check_installs,
            "wheels": self.check_wheels,
        }

    def check_kernels(self, name: str) -> None:
        """Build with the toolkit `name`, load the extension, and check its machine code."""
        build = self.builds[name]
        python = install_toolchain("python-3.8") / "bin/python"
        with tempfile.TemporaryDirectory() as temp_directory:
            module = extract_extension(self.build_wheel(build, "3.8"), Path(temp_directory))
            violations = find_module_violations(
                module, install_toolchain(name), python, build.directory
            )
        if violations:
            sys.exit("\n".join(violations))

    def run_tests(self, torch: str) -> None:
        """Run the CPU tests under the toolchain `torch`, with the CUDA 11.8 extension."""
        python = install_toolchain(torch) / "bin/python"
        with copy_source_tree() as directory:
            extract_extension(
                self.build_wheel(self.builds["cuda-11.8"], TORCH_PYTHON_VERSIONS[torch]), directory
            )
            run_command(
                python, "-c", "import torch, pagedkv._C; print(torch.__version__)", cwd=directory
            )
            # The package is not installed, and some tests start scripts that import it.
            run_command(
                python, "-m", "pytest", "-q", cwd=directory, env={"PYTHONPATH": str(directory)}
            )

    def run_script(self, name: str, *torch_names: str) -> None:
        """Run the script `name` under each toolchain in `torch_names`."""
        for torch in torch_names:
            python = install_toolchain(torch) / "bin/python"
            run_command(python, ROOT / "scripts" / name, env={"PYTHONPATH": str(ROOT)})

    def check_installs(self) -> None:
        """Install from an sdist, a git URL and a wheel, and run outside the checkout."""
        build = Build("11.8", architectures="7.0", instances="Half/Plain/64/64")
        python = install_toolchain("torch-newest") / "bin/python"
        with copy_source_tree() as source, tempfile.TemporaryDirectory() as temp_directory:
            make_sdist = "import setuptools.build_meta as backend; backend.build_sdist('dist')"
            run_command(python, "-c", make_sdist, cwd=source)
            origins = {
                "sdist": next(source.glob("dist/*.tar.gz")),
                "git": f"git+{ROOT.as_uri()}",
                "wheel": self.build_wheel(
                    self.builds["cuda-11.8"], TORCH_PYTHON_VERSIONS["torch-newest"]
                ),
            }
            for kind, origin in origins.items():
                site = Path(temp_directory, kind)
                options = ["--no-deps", "--no-cache-dir", "--target", site]
                run_command(
                    python, "-m", "pip", "install", *options, origin, env=build.get_environment()
                )
                path = {"PYTHONPATH": str(site)}
                run_command(python, "-c", "import pagedkv._C", cwd=Path(temp_directory), env=path)
                run_command(
                    site / "bin/pagedkv", "demo", "--device=cpu", cwd=Path(temp_directory), env=path
                )

    def check_wheels(self) -> None:
        """Build the portable wheels, and install one offline where only torch is installed."""
        for name in ("cuda-11.8", "cuda-12.4"):
            wheel_directory = build_portable_wheels(self.builds[name])
            python = install_toolchain("torch-2.1.2") / "bin/python"
            run_command(python, ROOT / "scripts/check_bare.py", "--wheels", wheel_directory)


def main() -> int:
    """Run the selected steps. Return 1 if any failed, else 0."""
    names = list(Matrix({}).get_steps())
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(names))
    parser.add_argument("--architectures", help="build only these, like '7.0 8.0'")
    parser.add_argument("--instances", help="build only these kernels, like Half/Plain/128")
    options = vars(parser.parse_args())
    selected_names = options.pop("steps") or names
    if not set(selected_names) <= set(names):
        parser.error(f"the steps are {', '.join(names)}; got {', '.join(selected_names)}")
    steps = Matrix({name: value for name, value in options.items() if value}).get_steps()

    results = {}
    for name in selected_names:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        outcome = "ok"
        try:
            steps[name]()
        except SystemExit as error:
            print(error, flush=True)
            outcome = "FAILED"
        results[name] = (outcome, time.monotonic() - start)
    for name, (outcome, seconds) in results.items():
        print(f"{name:<14}{outcome:<8}{seconds:5.0f} s")
    return int(any(outcome != "ok" for outcome, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
