"""Check that Triton supports a device, before its compiler can abort the process."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import tempfile
import threading
from types import ModuleType
from typing import Mapping

import torch

from pagedkv.core.errors import Unsupported
from pagedkv.versions import parse_release

_CUDA_HINT = "reinstall pagedkv with a CUDA toolkit, for its CUDA backend"
# Triton imports these without declaring them, and compiles without them: setuptools up to 3.2, for
# launchers, and numpy in 2.2 and 2.3, for the interpreter.
_UNDECLARED_IMPORTS = ("setuptools", "numpy")
_import_lock = threading.Lock()


def import_triton() -> ModuleType:
    """Import Triton, with an empty module in place of each undeclared import that is missing."""
    with _import_lock:
        missing = [name for name in _UNDECLARED_IMPORTS if importlib.util.find_spec(name) is None]
        sys.modules.update({name: ModuleType(name) for name in missing})
        try:
            return importlib.import_module("triton")
        finally:
            # Other code must still get an ImportError for these names.
            for name in missing:
                del sys.modules[name]


def is_interpreting() -> bool:
    """Return whether kernels run in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def get_unsupported_reason(version: str, capability: tuple[int, int] | None) -> str | None:
    """Return why Triton `version` cannot run the kernels, or None if it can.

    `capability` is that of the GPU, or None for the interpreter.
    """
    if capability is None:
        if parse_release(version) < (3, 0):
            return f"the interpreter of Triton {version} cannot run the kernels; 3.0 is needed"
    elif capability < (8, 0):
        arch = "sm{}{}".format(*capability)
        return f"the Triton kernels need sm80 or later, but the GPU is {arch}; {_CUDA_HINT}"
    elif parse_release(version) < (2, 1):
        return f"Triton 2.1 or later (torch 2.1) is needed, got {version}; {_CUDA_HINT}"
    return None


def get_cache_hint(environment: Mapping[str, str]) -> str | None:
    """Return a hint if the cache directory that `environment` selects is not writable."""
    home = environment.get("TRITON_HOME") or os.path.expanduser("~")
    directory = environment.get("TRITON_CACHE_DIR", "").strip() or os.path.join(
        home, ".triton/cache"
    )
    try:
        os.makedirs(directory, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        return (
            f"Triton cannot write its cache directory {directory} ({error.strerror}); "
            "set TRITON_CACHE_DIR to a writable directory"
        )
    return None


def check_support(device: torch.device) -> None:
    """Raise `Unsupported` unless it is safe to compile for `device`."""
    try:
        triton = import_triton()
    except Exception as error:  # Triton 2.1 also runs its ptxas while it is imported
        hint = "`pip install triton` in the version that your torch requires"
        raise Unsupported(f"Triton cannot be imported ({error}); {hint}") from error
    if is_interpreting() and device.type != "cpu":
        raise Unsupported(f"TRITON_INTERPRET=1 needs CPU tensors, got {device}; unset it")
    if is_interpreting() and importlib.util.find_spec("numpy") is None:
        raise Unsupported("TRITON_INTERPRET=1 needs numpy; run `pip install 'numpy<2.4'`")
    if not is_interpreting() and (device.type != "cuda" or torch.version.hip):
        raise Unsupported(
            f"the Triton backend needs tensors on an NVIDIA GPU, got {device}; "
            "TRITON_INTERPRET=1 runs it slowly on the CPU"
        )
    capability = None if is_interpreting() else torch.cuda.get_device_capability(device)
    reason = get_unsupported_reason(triton.__version__, capability)
    if reason:
        raise Unsupported(reason)
