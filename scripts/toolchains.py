"""Install the compilers, Pythons and torch versions that the build matrix uses.

    python scripts/toolchains.py cuda-11.8 gcc-7.5 python-3.8 torch-2.1.2

Each is installed once, in a separate directory under $PAGEDKV_TOOLCHAINS (default
~/.cache/pagedkv). Needs Debian 12 on x86-64 and micromamba; it changes nothing else.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLCHAIN_DIRECTORY = Path(
    os.environ.get("PAGEDKV_TOOLCHAINS") or Path.home() / ".cache/pagedkv"
).absolute()

# The matrix installs pagedkv with --no-deps or not at all, so `packaging` is named here.
TEST_PACKAGES = ("packaging", "pytest", "cmake", "matplotlib")
DEBIAN_PACKAGES = "nvidia-cuda-toolkit nvidia-cuda-dev libcu++-dev libcub-dev libthrust-dev"
NVCC_PROFILE = """\
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64"
"""
# nvcc 11.8 labels its PTX 7.8. Relabelled, 11.7's ptxas accepts it unless it uses something newer.
PTXAS_11_7 = """\
#!/bin/sh
for argument; do
  case $argument in *.ptx) sed -i 's/^\\.version 7\\.8/.version 7.7/' "$argument" ;; esac
done
exec "$(dirname "$0")/ptxas-11.7" "$@"
"""


def run_command(
    *command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None
) -> None:
    """Run `command` in `cwd` with `env` added to the environment, and exit if it fails."""
    arguments = [str(argument) for argument in command]
    print("+", *arguments, flush=True)
    if subprocess.run(arguments, cwd=cwd, env={**os.environ, **(env or {})}).returncode:
        sys.exit(f"failed: {' '.join(arguments)}")


def create_conda_environment(directory: Path, *packages: str) -> None:
    """Install the conda-forge `packages` in `directory`."""
    run_command("micromamba", "create", "-qy", "-p", directory, "-c", "conda-forge", *packages)


def create_virtual_environment(directory: Path, python: str, *packages: str) -> None:
    """Create an environment of Python version `python` in `directory`, with `packages`."""
    run_command(install_toolchain(f"python-{python}") / "bin/python", "-m", "venv", directory)
    run_command(directory / "bin/python", "-m", "pip", "install", "-q", "--no-compile", *packages)


def install_cuda_11_8(directory: Path, temp_directory: Path) -> None:
    """Unpack Debian's packages in `temp_directory`, and create NVIDIA's layout in `directory`."""
    (temp_directory / "lists/partial").mkdir(parents=True)
    query = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)"]
    mirrors = subprocess.check_output([*query, "Release: bookworm"], text=True).split()
    if not mirrors:
        sys.exit("cuda-11.8 comes from Debian 12 (bookworm), which is not among apt's sources")
    (temp_directory / "sources.list").write_text(f"deb {mirrors[0]} bookworm main non-free\n")
    apt_options = [
        f"-oDir::Etc::SourceList={temp_directory}/sources.list",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={temp_directory}/lists",
        f"-oDir::Cache={temp_directory}",
    ]
    run_command("apt-get", "-qq", *apt_options, "update")
    run_command(
        "apt-get", "-qq", *apt_options, "download", *DEBIAN_PACKAGES.split(), cwd=temp_directory
    )
    for package in temp_directory.glob("*.deb"):
        run_command("dpkg", "-x", package, temp_directory)

    usr = temp_directory / "usr"
    tools = ["ptxas", "cudafe++", "fatbinary", "nvlink", "cuobjdump", "nvdisasm", "bin2c"]
    libraries = ["libcudart_static.a", "libcudadevrt.a", "libculibos.a"]
    layout = {
        "bin/nvcc": "lib/nvidia-cuda-toolkit/bin/nvcc",
        "bin/crt": "lib/nvidia-cuda-toolkit/bin/crt",
        "nvvm/bin/cicc": "lib/nvidia-cuda-toolkit/bin/cicc",
        "nvvm/libdevice": "lib/nvidia-cuda-toolkit/libdevice",
        "include": "include",
        **{f"bin/{name}": f"bin/{name}" for name in tools},
        **{f"lib64/{name}": f"lib/x86_64-linux-gnu/{name}" for name in libraries},
    }
    for target, source in layout.items():
        (directory / target).parent.mkdir(parents=True, exist_ok=True)
        (usr / source).resolve().rename(directory / target)
    (directory / "bin/nvcc.profile").write_text(NVCC_PROFILE)


def install_cuda_11_7(directory: Path, temp_directory: Path) -> None:
    """Combine the nvcc of 11.8 with the headers and ptxas of 11.7 in `directory`.

    No package registry has a complete CUDA 11.7. Its wheels are unpacked in `temp_directory`.
    """
    wheels = ["nvidia-cuda-runtime-cu11==11.7.99", "nvidia-cuda-nvcc-cu11==11.7.99"]
    pip_install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps"]
    run_command(*pip_install, "--target", temp_directory, *wheels)
    cuda_11_8 = install_toolchain("cuda-11.8")
    for component in ("bin", "nvvm", "lib64"):
        shutil.copytree(cuda_11_8 / component, directory / component)
    for component in ("cuda_runtime", "cuda_nvcc"):
        shutil.copytree(
            temp_directory / "nvidia" / component / "include",
            directory / "include",
            dirs_exist_ok=True,
        )
    shutil.copy(temp_directory / "nvidia/cuda_nvcc/bin/ptxas", directory / "bin/ptxas-11.7")
    (directory / "bin/ptxas-11.7").chmod(0o755)
    (directory / "bin/ptxas").write_text(PTXAS_11_7)


def _create_toolchain(name: str, directory: Path, temp_directory: Path) -> None:
    kind, _, version = name.partition("-")
    if name == "cuda-11.8":
        install_cuda_11_8(directory, temp_directory)
    elif name == "cuda-11.7":
        install_cuda_11_7(directory, temp_directory)
    elif kind == "cuda":
        components = ["nvcc-impl", "cudart-dev", "cudart-static", "cuobjdump", "nvdisasm"]
        create_conda_environment(
            directory, f"cuda-version={version}", *(f"cuda-{component}" for component in components)
        )
    elif kind == "gcc":
        create_conda_environment(directory, f"gxx_impl_linux-64={version}", "sysroot_linux-64=2.17")
    elif kind == "python":
        create_conda_environment(directory, f"python={version}", "pip")
    elif name == "auditwheel":
        create_virtual_environment(directory, "3.11", "auditwheel", "patchelf", "wheel")
    elif name == "torch-newest":
        create_virtual_environment(directory, "3.11", "torch", "numpy<2.4", *TEST_PACKAGES)
    else:
        create_virtual_environment(directory, "3.8", f"torch=={version}", "numpy<2", *TEST_PACKAGES)


def install_toolchain(name: str) -> Path:
    """Return the directory of the toolchain `name`, installing it first if it is missing."""
    if not re.fullmatch(r"(cuda|gcc|python|torch)-\d[\d.]*|torch-newest|auditwheel", name):
        sys.exit(f"unknown toolchain {name!r}: expected a name like cuda-12.4 or torch-2.1.2")
    directory = TOOLCHAIN_DIRECTORY / name
    TOOLCHAIN_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(TOOLCHAIN_DIRECTORY / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / ".complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=TOOLCHAIN_DIRECTORY) as temp_directory:
                _create_toolchain(name, directory, Path(temp_directory))
            (directory / ".complete").touch()
    return directory


def get_host_compiler(name: str) -> Path:
    """Return the g++ of the toolchain `name`, such as "gcc-7.5"."""
    return install_toolchain(name) / "bin/x86_64-conda-linux-gnu-g++"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", metavar="NAME")
    for toolchain in parser.parse_args().names:
        print(install_toolchain(toolchain))
