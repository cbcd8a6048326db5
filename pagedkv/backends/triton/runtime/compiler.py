"""Compile a kernel for explicit argument types, under any Triton from 2.1, and launch it.

Triton's own `kernel[grid](...)` specialises on the value of every integer, so it would recompile as
batch sizes change, and it spends tens of microseconds looking up the binary on each call.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagedkv import architectures, cuda_driver
from pagedkv.backends.triton.runtime import binaries, launcher, ptxas
from pagedkv.backends.triton.runtime.support import get_cache_hint, is_interpreting
from pagedkv.core.errors import Unsupported, get_flag_address

RELEASE = binaries.RELEASE
VECTOR_BYTES = binaries.VECTOR_BYTES

_ELEMENT_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


class Settings:
    """The base of frozen dataclasses that pass a kernel's constants as one argument."""


class _Constants:
    """`Settings` in the form that the compiler needs, with each field a `constexpr`."""

    def __init__(self, settings: Settings) -> None:
        self._cache_key = repr(settings) + binaries.get_cache_key_suffix()
        for name, value in vars(settings).items():
            nested = isinstance(value, Settings)
            setattr(self, name, tl.constexpr(_Constants(value) if nested else value))

    def __repr__(self) -> str:
        return self._cache_key  # part of the key of Triton's disk cache


def _get_constant_field(constant: Any, name: str) -> Any:
    fields = constant.__dict__.get("value")
    if not isinstance(fields, _Constants):
        raise AttributeError(name)
    return getattr(fields, name)


_constexpr_lock = threading.Lock()


@contextlib.contextmanager
def _expose_constant_fields() -> Iterator[None]:
    """Let the compiler read `C.FIELD` from a `constexpr`, which it does itself from Triton 3.4.

    A subclass cannot do this: the compiler wraps each argument of a `triton.jit` function in a new
    plain `tl.constexpr`. So the class is patched, but only during our compilations, and with no
    effect on other constants.
    """
    if RELEASE >= (3, 4):
        yield
        return
    with _constexpr_lock:
        tl.constexpr.__getattr__ = _get_constant_field
        try:
            yield
        finally:
            del tl.constexpr.__getattr__


class Target(NamedTuple):
    """What kernels are compiled for. On the meta device they are compiled but never loaded."""

    device: torch.device
    arch: int
    sm_count: int
    shared_bytes: int
    gpu: int | None = None  # the device index


@functools.lru_cache(maxsize=None)
def get_target(device: torch.device) -> Target:
    """Return the compilation target for `device`. The CPU stands for the interpreter."""
    if device.type == "cpu":
        return Target(device, arch=80, sm_count=4, shared_bytes=0)
    properties = torch.cuda.get_device_properties(device)
    arch = 10 * properties.major + properties.minor
    # Old torch does not report the limit per CTA.
    table_bytes = architectures.get_shared_memory_bytes((properties.major, properties.minor))
    shared_bytes = getattr(properties, "shared_memory_per_block_optin", table_bytes)
    return Target(device, arch, properties.multi_processor_count, shared_bytes, device.index)


def get_error_flag_address(target: Target) -> int:
    """Return the address of the error flag of `target`, or 0 on the meta device."""
    return 0 if target.device.type == "meta" else get_flag_address(target.device)


def supports_pdl(target: Target) -> bool:
    """Return whether `target` and this Triton support programmatic dependent launch (PDL)."""
    return target.arch >= 90 and RELEASE >= (3, 6)


@functools.lru_cache(maxsize=None)
def supports_e4m3_conversion(target: Target) -> bool:
    """Return whether kernels for `target` can use the `cvt` instruction for e4m3.

    It needs PTX 7.8 on sm90, but PTX 8.1, and so the ptxas of CUDA 12.1, on sm89.
    """
    if target.arch < 89 or RELEASE < (3, 3):
        return False
    if target.arch >= 90:
        return True
    try:
        _select_ptxas(target)
        return ptxas.get_ptxas_release(target.arch) >= (12, 1)
    except Exception:  # `build_kernel` reports a ptxas that does not run
        return False


def _select_ptxas(target: Target) -> str | None:
    """Select a ptxas for the driver of `target`. Return a hint if none is compatible."""
    if target.gpu is None:
        return None
    driver_cuda = cuda_driver.get_driver_cuda()
    ptxas.select_ptxas(target.arch, driver_cuda)
    return ptxas.get_ptxas_hint(target.arch, driver_cuda)


class SharedMemoryExceeded(Unsupported):
    """A kernel needs more shared memory than the GPU allows per CTA."""


def get_pointer_type(dtype: torch.dtype, aligned: bool = False) -> str:
    """Return Triton's type for a pointer to `dtype`, with a "!" if `aligned` to `VECTOR_BYTES`."""
    return "*" + _ELEMENT_TYPES[dtype] + "!" * aligned


def get_scalar_types(values: Sequence[float]) -> tuple[str, ...]:
    """Return the Triton type of each of `values`."""
    return tuple(map(_get_scalar_type, values))


def get_argument_types(function: Any, types: Mapping[str, str]) -> tuple[str, ...]:
    """Return the run-time argument types of kernel `function`: `types[name]`, or else "i64"."""
    return tuple(types.get(name, "i64") for name in function.arg_names[:-1])


def _get_scalar_type(value: float) -> str:
    if isinstance(value, float):
        return "fp32"
    return "i32" if value < 2**31 else "i64"


def reject_interpreted_bfloat16(dtype: torch.dtype) -> None:
    """Raise `Unsupported` if `dtype` is bfloat16 and Triton's interpreter is in use."""
    if dtype == torch.bfloat16 and is_interpreting():
        raise Unsupported(
            "Triton's interpreter computes bfloat16 incorrectly; use float16 or float32"
        )


def get_addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    """Return the address of each of `tensors`, with 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def get_address(tensor: Tensor | None) -> int:
    """Return the address of `tensor`, or 0 for None."""
    return 0 if tensor is None else tensor.data_ptr()


class Kernel(NamedTuple):
    """A compiled and loaded kernel."""

    launch: Callable[..., None]  # (program_count, stream, *arguments), with the GPU current
    binary: Any  # a `binaries.Binary`; None in the interpreter
    shared_bytes: int


@functools.lru_cache(maxsize=None)
def build_kernel(
    function: Any,
    types: tuple[str, ...],
    settings: Settings,
    target: Target,
    warp_count: int = 4,
    stage_count: int = 1,
    max_registers: int | None = None,
    pdl: bool = False,
) -> Kernel:
    """Compile `function` for `target` and load it, or raise `Unsupported`.

    `function` takes arguments of `types`, with pointers as integers, and then `settings`.
    `warp_count`, `stage_count` and `max_registers` are Triton's `num_warps`, `num_stages` and
    `maxnreg`. With `pdl`, it must call `gdc_wait` before it accesses memory.
    """
    if is_interpreting():
        return Kernel(functools.partial(_interpret, function, types, settings), None, 0)
    options = {"num_warps": warp_count, "num_stages": stage_count}
    if RELEASE >= (3, 0) and max_registers:
        options["maxnreg"] = max_registers
    uses_triton_launcher = launcher.uses_triton_launcher()
    if uses_triton_launcher and pdl:
        options["launch_pdl"] = True
    ptxas_hint = None
    try:
        ptxas_hint = _select_ptxas(target)
        with launcher.use_device(target.gpu):
            constants = _Constants(settings)
            with _expose_constant_fields():
                binary = binaries.compile_binary(function, types, constants, target.arch, options)
            name, shared_bytes = binary.metadata["name"], binary.metadata["shared"]
            if shared_bytes > target.shared_bytes:
                raise SharedMemoryExceeded(
                    f"the Triton kernel for this head size needs {shared_bytes} bytes of shared "
                    f"memory, but the GPU has {target.shared_bytes}; use 16-bit queries and caches"
                )
            launch: Callable[..., None]
            if target.gpu is None:
                launch = _reject_launch
            elif uses_triton_launcher:
                launch = launcher.load_with_triton(binary.compiled_kernel, constants, target.gpu)
            else:
                resources = (32 * warp_count, shared_bytes, pdl, target.gpu)
                launch = launcher.load_cubin(binary.asm["cubin"], name, types, *resources)
    except SharedMemoryExceeded:
        raise
    except Exception as error:  # Triton and the driver each raise their own types
        message = f"Triton {triton.__version__} cannot compile or load a kernel ({error!r})"
        cause = get_cache_hint(os.environ) or ptxas_hint
        if cause is not None:
            message += f": {cause}"
        raise Unsupported(message) from error
    return Kernel(launch, binary, shared_bytes)


def _reject_launch(*arguments: float) -> None:
    raise RuntimeError("a kernel for the meta device cannot be launched")


def _interpret(
    function: Any,
    types: tuple[str, ...],
    settings: Settings,
    program_count: int,
    stream: int,
    *arguments: float,
) -> None:
    import numpy
    from triton.runtime.interpreter import TensorHandle

    def create_tensor(name: str, value: float) -> Any:
        element = tl.dtype(name.strip("*!").replace("i", "int").replace("u", "uint"))
        kind = tl.pointer_type(element) if name[0] == "*" else element
        storage = {"i32": "int32", "i64": "int64", "fp32": "float32"}.get(name, "uint64")
        return tl.tensor(TensorHandle(numpy.array([value], storage), kind), kind)

    with numpy.errstate(all="ignore"):
        function[(program_count,)](*map(create_tensor, types, arguments), settings)
