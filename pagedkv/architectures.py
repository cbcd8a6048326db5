"""The table of GPU architectures: which builds support which GPU, and the errors when none does.

The ops and `pagedkv doctor` share these messages. This module imports only the standard library:
the doctor must work without torch, and scripts/check_kernels.py loads this file by its path in a
Python that has no packages.
"""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

MIN_CAPABILITY = (7, 0)
MIN_TOOLKIT = (11, 7)
# Attention uses cuStreamGetCaptureInfo_v2 and graph user objects, which are new in this driver.
MIN_DRIVER = 465
MIN_DRIVER_CUDA = (11, 3)
INSTALL_PTXAS = "pip install nvidia-cuda-nvcc-cu11"

# (compute capability, the first toolkit that compiles for it), in descending order.
_MIN_TOOLKITS = (((10, 0), (12, 8)), ((8, 9), (11, 8)), (MIN_CAPABILITY, MIN_TOOLKIT))
# The maximum shared memory per CTA, which determines an architecture's tile sizes.
# A test compares this table with the one in csrc/arch/traits.h.
_SHARED_MEMORY_KIB = {(7, 0): 96, (7, 2): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227}
_DEFAULT_SHARED_MEMORY_KIB = 99


def get_tile_budget_bytes(capability: tuple[int, int]) -> int:
    """Return the shared memory that the CUDA kernels built for `capability` may use."""
    return 1024 * _SHARED_MEMORY_KIB.get(capability, _DEFAULT_SHARED_MEMORY_KIB)


def get_shared_memory_bytes(capability: tuple[int, int]) -> int:
    """Return the maximum shared memory per CTA on a GPU of `capability`."""
    # Data-centre Blackwell has Hopper's capacity, although its kernels use the default tile budget.
    if capability[0] in (10, 11):
        capability = (9, 0)
    return get_tile_budget_bytes(capability)


def format_version(version: Sequence[int]) -> str:
    """Return "11.8" for the `version` (11, 8)."""
    return ".".join(map(str, version))


def describe_old_driver(driver_cuda: tuple[int, int]) -> str:
    """Return the error message for a driver that supports CUDA only up to `driver_cuda`."""
    return (
        f"attention needs NVIDIA driver {MIN_DRIVER} (CUDA {format_version(MIN_DRIVER_CUDA)}) "
        f"or later, but this driver supports CUDA {format_version(driver_cuda)}"
    )


class Architecture(NamedTuple):
    """One entry of a build's architecture list, such as "8.0", "9.0a" or "8.6+PTX"."""

    capability: tuple[int, int]
    has_ptx: bool

    @classmethod
    def parse(cls, entry: str) -> Architecture:
        """Parse `entry`. Raise ValueError unless it starts with a compute capability."""
        match = re.match(r"(\d+)\.(\d+)", entry)
        if match is None:
            raise ValueError(f"expected an architecture like '8.0', got {entry!r}")
        return cls((int(match[1]), int(match[2])), entry.endswith("+PTX"))

    def has_machine_code_for(self, gpu_capability: tuple[int, int]) -> bool:
        """Return whether this entry's cubin is binary-compatible with `gpu_capability`."""
        return self.capability[0] == gpu_capability[0] and self.capability <= gpu_capability

    def runs_on(self, gpu_capability: tuple[int, int]) -> bool:
        """Return whether a GPU of `gpu_capability` can load this entry's cubin or PTX."""
        can_compile_ptx = self.has_ptx and self.capability <= gpu_capability
        return self.has_machine_code_for(gpu_capability) or can_compile_ptx

    def supports(self, gpu_capability: tuple[int, int]) -> bool:
        """Return whether this entry runs on `gpu_capability` and its tiles fit in shared memory.

        An A40 loads the cubin of an A100, for example, but has too little shared memory for it.
        """
        fits = get_tile_budget_bytes(self.capability) <= get_shared_memory_bytes(gpu_capability)
        return self.runs_on(gpu_capability) and fits


def get_install_command(entries: Sequence[str], variables: str = "") -> str:
    """Return the command that builds the architectures `entries`, prefixed with `variables`."""
    architecture_list = ";".join(dict.fromkeys(entries))
    return f'{variables} TORCH_CUDA_ARCH_LIST="{architecture_list}" pip install .'.lstrip()


def describe_required_toolkit(capability: tuple[int, int]) -> str:
    """Return the range of CUDA toolkits that compile for `capability`, as text."""
    if capability < (7, 5):
        return f"CUDA {format_version(MIN_TOOLKIT)} to 12.9 (CUDA 13 has dropped Volta)"
    min_toolkit = next(toolkit for threshold, toolkit in _MIN_TOOLKITS if capability >= threshold)
    return f"CUDA {format_version(min_toolkit)} or later"


def describe_missing_kernels(capability: tuple[int, int], built_entries: list[str]) -> str:
    """Return why a build of `built_entries` does not support `capability`, and how to fix it."""
    gpu_entry = format_version(capability)
    if capability < MIN_CAPABILITY:
        return (
            f"pagedkv has no kernels for compute capability {gpu_entry}: they need "
            f"{format_version(MIN_CAPABILITY)} (Volta) or later. "
            'Pass backend="reference" on this GPU.'
        )
    if built_entries:
        state = f"built for {', '.join(built_entries)}"
    else:
        state = "installed without its CUDA extension"
    return (
        f"pagedkv was {state} and has no kernels that fit this GPU ({gpu_entry}). "
        "Install a pagedkv wheel that contains them, or set CUDA_HOME to "
        f"{describe_required_toolkit(capability)} and run, in pagedkv's source directory: "
        f"{get_install_command([*built_entries, gpu_entry])}"
    )
