"""Load and launch compiled kernels, through the CUDA driver or through Triton's launcher.

Triton's launchers differ between its releases, are built with the host's C compiler, and take
several microseconds more for each call, so `load_cubin` calls the driver directly. That relies on
Triton's private calling convention, so releases after `LAST_TESTED_RELEASE` use `load_with_triton`.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
import threading
from ctypes import byref, c_void_p
from typing import Any, Callable, Sequence

import torch

from pagedkv.backends.triton.runtime.binaries import RELEASE
from pagedkv.cuda_driver import (
    call_driver,
    get_current_context,
    get_driver_cuda,
    get_primary_context,
    load_library,
    use_primary_context,
)

# The last (major, minor) release of Triton whose kernels `load_cubin` has launched on a GPU.
LAST_TESTED_RELEASE = (3, 6)

_MAX_ARGUMENTS = 96
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_PREFER_SHARED = 1  # CUfunc_cache
_STATIC_SHARED_BYTES = 48 * 1024
# CUlaunchConfig: grid, block, shared bytes, stream, attributes, attribute count.
_CONFIG_FORMAT = "<7I4xQQI4x"
# A CUlaunchAttribute that allows programmatic stream serialisation, which is PDL.
_PDL_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("<I4xi60x", 6, 1))


class _Buffers(threading.local):
    """A launch's configuration, then eight bytes for each argument. The driver copies them."""

    def __init__(self) -> None:
        config_bytes = struct.calcsize(_CONFIG_FORMAT)
        memory = (ctypes.c_uint64 * (config_bytes // 8 + _MAX_ARGUMENTS))()
        start = ctypes.addressof(memory) + config_bytes
        slots = range(start, start + 8 * _MAX_ARGUMENTS, 8)
        self.memory_and_pointers = memory, (c_void_p * _MAX_ARGUMENTS)(*slots)


_buffers = _Buffers()


def uses_triton_launcher() -> bool:
    """Return whether kernels built from now on use `load_with_triton` instead of `load_cubin`."""
    return RELEASE[:2] > LAST_TESTED_RELEASE


def load_with_triton(compiled_kernel: Any, constant: Any, gpu: int) -> Callable[..., None]:
    """Load Triton's `compiled_kernel` and return `launch(program_count, stream, *arguments)`.

    `constant` is the kernel's last, `constexpr` argument. Load and launch with `gpu` current.
    """
    if get_driver_cuda() < (11, 8):
        raise RuntimeError("Triton's launcher needs cuLaunchKernelEx, from driver 520 (CUDA 11.8)")
    with use_primary_context(gpu):
        # Indexing builds the launcher and loads the cubin, so that no call has to.
        compiled_kernel[1, 1, 1]

    def launch(program_count: int, stream: int, *arguments: float) -> None:
        # In a thread with no context, Triton would select that of GPU 0.
        if gpu != 0 and not get_current_context():
            call_driver("cuCtxSetCurrent", get_primary_context(gpu))
        if program_count:
            compiled_kernel[program_count, 1, 1](*arguments, constant, stream=stream)

    return launch


def _get_struct_format(argument_type: str) -> str:
    if argument_type == "fp32":
        return "f4x"
    return "Q" if "*" in argument_type else "q"


def load_cubin(
    cubin: bytes,
    name: str,
    types: Sequence[str],
    thread_count: int,
    shared_bytes: int,
    pdl: bool,
    gpu: int,
) -> Callable[..., None]:
    """Load kernel `name` of `cubin` and return `launch(program_count, stream, *arguments)`.

    The arguments have `types`. Each program has `thread_count` threads and `shared_bytes` of
    dynamic shared memory. `pdl` enables programmatic dependent launch. Load and launch with `gpu`
    current.
    """
    module, function = c_void_p(), c_void_p()
    with use_primary_context(gpu):
        call_driver("cuModuleLoadData", byref(module), cubin)
        call_driver("cuModuleGetFunction", byref(function), module, name.encode())
        if shared_bytes > _STATIC_SHARED_BYTES:
            call_driver("cuFuncSetCacheConfig", function, _PREFER_SHARED)
            call_driver("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    fields = "".join(map(_get_struct_format, types))
    fields += "32x"  # newer compilers add pointers to scratch memory, which these kernels never use
    pack = struct.Struct(_CONFIG_FORMAT + fields).pack_into
    attributes = ctypes.addressof(_PDL_ATTRIBUTE)

    launch_extended = load_library().cuLaunchKernelEx if pdl else None  # new in CUDA 11.8
    launch_basic = load_library().cuLaunchKernel

    def launch(program_count: int, stream: int, *arguments: float) -> None:
        if not program_count:
            return
        memory, pointers = _buffers.memory_and_pointers
        shape = (program_count, 1, 1, thread_count, 1, 1, shared_bytes)
        pack(memory, 0, *shape, stream, attributes, 1, *arguments)
        if launch_extended:
            status = launch_extended(memory, function, pointers, None)
        else:
            status = launch_basic(function, *shape, c_void_p(stream), pointers, None)
        if status:
            if get_current_context():
                raise RuntimeError(f"launching {name} failed with CUDA driver error {status}")
            # This thread has not used the GPU yet.
            call_driver("cuCtxSetCurrent", get_primary_context(gpu))
            launch(program_count, stream, *arguments)

    return launch


_ALREADY_CURRENT = contextlib.nullcontext()


def use_device(gpu: int | None) -> Any:
    """Return a context in which `gpu`, if any, is current. It is nearly free if it already is."""
    if gpu is None or torch._C._cuda_getDevice() == gpu:
        return _ALREADY_CURRENT
    return torch.cuda.device(gpu)


def get_current_stream(gpu: int | None) -> int:
    """Return the handle of torch's current stream on `gpu`, or 0 for the interpreter."""
    return 0 if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)
