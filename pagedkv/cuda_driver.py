"""The binding of libcuda. `query_driver` needs no torch and creates no context.

The build runs this file by its path to list the visible compute capabilities, so it imports
nothing from the package.
"""

from __future__ import annotations

import ctypes
import functools
import re
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, NamedTuple

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class Gpu(NamedTuple):
    """A visible GPU, as the driver reports it."""

    name: str
    capability: tuple[int, int]
    memory_mib: int


class Driver(NamedTuple):
    """The result of `query_driver`. The field names are keys of `pagedkv doctor --json`."""

    version: str | None = None  # of the kernel module
    library: str | None = None  # the file that libcuda.so.1 resolves to; None if it is missing
    cuda: tuple[int, int] | None = None  # the newest CUDA release that the library supports
    error: int = 0  # the CUresult of cuInit or cuDeviceGetCount
    gpus: tuple[Gpu, ...] = ()


@functools.lru_cache(maxsize=None)
def load_library() -> ctypes.CDLL:
    """Return libcuda. Raise OSError if the driver is not installed."""
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: Any) -> None:
    """Call the driver function `name` with `arguments`. Raise RuntimeError if it fails."""
    status = getattr(load_library(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with CUDA driver error {status}")


def get_current_context() -> int:
    """Return this thread's context handle, which is 0 until torch uses CUDA on the thread."""
    context = ctypes.c_void_p()
    call_driver("cuCtxGetCurrent", ctypes.byref(context))
    return context.value or 0


@functools.lru_cache(maxsize=None)
def get_primary_context(index: int) -> ctypes.c_void_p:
    """Return the primary context of GPU `index`, retained for the lifetime of the process."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call_driver("cuDeviceGet", ctypes.byref(device), index)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextmanager
def use_primary_context(index: int) -> Iterator[None]:
    """Make the primary context of GPU `index` current.

    Memory and modules are created in it, because they must outlive a current green context.
    """
    call_driver("cuCtxPushCurrent_v2", get_primary_context(index))
    try:
        yield
    finally:
        call_driver("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@contextmanager
def relax_capture_mode() -> Iterator[None]:
    """Allow this thread to allocate during a graph capture, whose default mode forbids that."""
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        call_driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def get_driver_cuda() -> tuple[int, int]:
    """Return the newest CUDA release that the driver supports, such as (11, 4) for driver 470."""
    version = ctypes.c_int()
    load_library().cuDriverGetVersion(ctypes.byref(version))
    return divmod(version.value // 10, 100)  # 11040 is CUDA 11.4


def _search_file(path: str, pattern: str) -> str | None:
    with suppress(OSError):
        match = re.search(pattern, Path(path).read_text(errors="replace"))
        if match:
            return match[0]
    return None


def _describe_gpu(cuda: ctypes.CDLL, ordinal: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    memory_bytes = ctypes.c_size_t()
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
    for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES):
        cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    capability = (major.value, minor.value)
    return Gpu(name.value.decode(errors="replace"), capability, memory_bytes.value >> 20)


def query_driver() -> Driver:
    """Return the driver's versions and GPUs. A missing or failing driver does not raise."""
    module_version = _search_file("/proc/driver/nvidia/version", r"\b\d{3,}\.\d+(\.\d+)?")
    try:
        cuda = load_library()
    except OSError:
        return Driver(module_version)
    library = _search_file("/proc/self/maps", r"/.*/libcuda\.so\S*") or "libcuda.so.1"
    gpu_count = ctypes.c_int()
    error = cuda.cuInit(0)
    if not error:
        error = cuda.cuDeviceGetCount(ctypes.byref(gpu_count))
    driver_cuda = get_driver_cuda()
    gpus = tuple(_describe_gpu(cuda, ordinal) for ordinal in range(gpu_count.value))
    return Driver(module_version, library, driver_cuda if any(driver_cuda) else None, error, gpus)


if __name__ == "__main__":
    for gpu in query_driver().gpus:
        print(*gpu.capability, sep=".")
