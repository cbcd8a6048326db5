"""Select a ptxas whose cubins the driver loads: one of its CUDA major version, or of an older one.

Triton derives the PTX version and the key of its disk cache from the ptxas that it uses.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys

import triton

from pagedkv import architectures
from pagedkv.backends.triton.runtime.binaries import RELEASE, get_compiler_backend
from pagedkv.versions import parse_cuda_release, parse_release

# Relative to an entry of `sys.path`: the ptxas of nvidia-cuda-nvcc-cu11, and Triton's CUDA 12 one,
# which Triton 3.9 replaces with CUDA 13's from sm90.
_PTXAS_PATHS = ("nvidia/cuda_nvcc/bin/ptxas", "triton/backends/nvidia/bin/ptxas")
_PTXAS_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


@functools.lru_cache(maxsize=None)
def select_ptxas(arch: int, driver_cuda: tuple[int, int]) -> None:
    """Select an installed older ptxas if Triton's for `arch` is too new for `driver_cuda`.

    The setting is for the whole process, since the driver rejects every other Triton kernel too. A
    variable that the user has set is not changed.
    """
    if get_ptxas_release(arch)[0] <= driver_cuda[0]:
        return
    path = _find_ptxas(driver_cuda[0])
    if path is None:
        return
    for variable in _PTXAS_VARIABLES:
        if not os.environ.get(variable):
            os.environ[variable] = path
    _clear_memoised_ptxas(arch)


@functools.lru_cache(maxsize=None)
def get_ptxas_hint(arch: int, driver_cuda: tuple[int, int]) -> str | None:
    """Return the cause and the fix if Triton's ptxas for `arch` is too new for `driver_cuda`."""
    release = get_ptxas_release(arch)
    if release[0] <= driver_cuda[0]:
        return None
    cause = (
        f"its ptxas is from CUDA {architectures.format_version(release)}, but the driver supports "
        f"CUDA {architectures.format_version(driver_cuda)} and loads no cubin of a later major "
        "version"
    )
    path = _find_ptxas(driver_cuda[0])
    if path is None:
        cause += f"; run `{architectures.INSTALL_PTXAS}`, whose ptxas pagedkv then uses"
    for variable in _PTXAS_VARIABLES:
        if os.environ.get(variable) and os.environ[variable] != path:
            cause += f"; unset {variable}, which is {os.environ[variable]}"
    return cause


def get_ptxas_release(arch: int) -> tuple[int, int]:
    """Return the CUDA release of the ptxas that Triton uses for `arch`."""
    if RELEASE < (3, 0):
        _, version = triton.common.backend.path_to_ptxas()
        return parse_release(version)[:2]
    # In every Triton 3, the backend's hash is the output of `ptxas --version` and the architecture.
    return parse_cuda_release(get_compiler_backend(arch).hash()) or (0, 0)


def _find_ptxas(max_major: int) -> str | None:
    for relative_path in _PTXAS_PATHS:
        for directory in sys.path:
            path = shutil.which(os.path.abspath(os.path.join(directory, relative_path)))
            if path is None:
                continue
            # nvidia-cuda-nvcc-cu12 installs its ptxas at the same path as nvidia-cuda-nvcc-cu11.
            release = parse_cuda_release(subprocess.check_output([path, "--version"], text=True))
            if release is not None and release[0] <= max_major:
                return path
    return None


def _clear_memoised_ptxas(arch: int) -> None:
    """Make Triton read the variables again, for its PTX version and cache key as for the path."""
    if RELEASE < (3, 0):
        namespaces = [vars(triton.common.backend), vars(triton.runtime.jit)]
    else:
        # Some releases load the backend's module without an entry in `sys.modules`.
        namespaces = [get_compiler_backend(arch).parse_options.__globals__]
    for namespace in namespaces:
        for value in namespace.values():
            # `type`, because reading an attribute of Triton's lazy driver would initialise it.
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
    if (2, 2) <= RELEASE < (3, 0):
        triton.common.backend._cached_cuda_version_key = None
