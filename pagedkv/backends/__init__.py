"""Select a backend. Each is imported on first use."""

from __future__ import annotations

import functools
import importlib
from typing import Callable, TypeVar, cast

import torch

from pagedkv import architectures, cuda_driver
from pagedkv.backends.interface import Backend
from pagedkv.core.errors import Unsupported
from pagedkv.core.specs import CacheSpec, SlotSpec, TensorSpec

NAMES = ("cuda", "triton", "reference")

T = TypeVar("T")


def check_name(requested: str | None) -> None:
    if requested is not None and requested not in NAMES:
        raise ValueError(f"backend must be None or one of {NAMES}, got {requested!r}")


def select_backend(
    requested: str | None, device: torch.device, request: Callable[[Backend], T]
) -> tuple[str, T]:
    """Return the name of the first backend that accepts `request`, and the request's result."""
    check_name(requested)
    reasons = []
    for name in _get_candidates(requested, device):
        try:
            return name, request(_load_backend(name, device))
        except Unsupported as reason:
            reasons.append(f"the {name} backend: {reason}")
    if requested is None:
        reasons.append('backend="reference" supports every call, slowly')
    raise Unsupported(f"unsupported call on {device}:\n- " + "\n- ".join(reasons))


def default_backend(device: torch.device | str) -> str:
    """Return the name of the backend that a float16 call with `backend=None` uses.

    Args:
        device: the device of the call's tensors.

    Raises:
        ValueError: no backend supports `device`. The message has the reason for each.
    """
    device = _resolve_device(device)
    return select_backend(None, device, functools.partial(_probe_backend, device=device))[0]


def survey(device: torch.device | str) -> dict[str, str | None]:
    """Return, by backend name, why it does not support a float16 call, or None if it does.

    Args:
        device: the device of the call's tensors.
    """
    device = _resolve_device(device)
    reasons: dict[str, str | None] = dict.fromkeys(NAMES)
    for name in NAMES:
        try:
            _probe_backend(_load_backend(name, device), device)
        except Unsupported as reason:
            reasons[name] = str(reason)
    return reasons


def _get_candidates(requested: str | None, device: torch.device) -> tuple[str, ...]:
    if requested is not None:
        return (requested,)
    if device.type == "cpu":
        return ("reference",)
    return ("cuda", "triton")


def _resolve_device(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device


def _load_backend(name: str, device: torch.device) -> Backend:
    if name == "cuda" and device.type != "cuda":
        raise Unsupported(f"it needs tensors on a GPU, got {device}")
    module = _import_backend(name)
    if isinstance(module, str):
        raise Unsupported(module)
    return module


@functools.lru_cache(maxsize=None)
def _import_backend(name: str) -> Backend | str:
    try:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except ImportError as error:
        return f"it cannot be imported ({error}); `pagedkv doctor` says how to install it"


def _probe_backend(backend: Backend, device: torch.device) -> None:
    """Prepare a write, which is quick to compile, and check what attention needs beyond it."""
    rows = TensorSpec((1, 1, 64), (64, 64, 1), torch.float16, device)
    slots = TensorSpec((1,), (1,), torch.int64, device)
    cache = CacheSpec(1, 16, 1, 64, 1024, 64, 64, 64, 64, torch.float16, None, 1.0)
    backend.prepare_write(SlotSpec(rows, rows, cache, cache, slots))
    if device.type == "cuda" and backend is not _import_backend("reference"):
        driver_cuda = cuda_driver.get_driver_cuda()
        if driver_cuda < architectures.MIN_DRIVER_CUDA:
            raise Unsupported(architectures.describe_old_driver(driver_cuda))
