"""Errors that a kernel finds after its op has returned.

Each device has one flag in pinned host memory. A kernel stores its op's code there, and the host
reads it without a copy or a wait.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from typing import Any, Callable, Iterator, TypeVar

import torch

from pagedkv.cuda_driver import relax_capture_mode

T = TypeVar("T")

OP_CODES = {
    "paged_attention": 1,
    "varlen_attention": 2,
    "write_kv": 3,
    "gather_kv": 4,
    "copy_blocks": 5,
    "swap_blocks": 6,
    "plan": 7,
}

_INVALID_SCALE = "an fp8 scale that is not positive and finite"
_UNEQUAL_SCALES = "a v_scale that differs from k_scale for values that are a view of the keys"

_FINDINGS = {
    "paged_attention": "a block outside the cache, a length that is negative or beyond its table, "
    "offsets that decrease or leave their tensor, a tree of over 64 queries, a stale plan (made "
    f"for other lengths or shared blocks), {_INVALID_SCALE}, or, in an append, {_UNEQUAL_SCALES}; "
    "the affected rows are NaN, or were not appended",
    "varlen_attention": "offsets that decrease or leave their tensor, a tree of over 64 queries, "
    f"or {_INVALID_SCALE}; the affected rows are NaN",
    "write_kv": "a slot past the end of the cache, whose row was not written, or "
    f"{_INVALID_SCALE} or {_UNEQUAL_SCALES}, whose head was stored as NaN",
    "gather_kv": f"a slot past the end of the cache or {_INVALID_SCALE}; the affected rows are NaN",
    "copy_blocks": "a block outside the cache, or a target that is repeated or is another pair's "
    "source; those pairs were skipped",
    "swap_blocks": "a block outside its cache, or a repeated target; those pairs were skipped",
    "plan": "a length that is negative or beyond its table, offsets that decrease or leave "
    "their tensor, or a tree of over 64 queries",
}


class MetadataError(ValueError):
    """Lengths, offsets, block numbers, slots, pairs or fp8 scales with invalid values.

    Attributes:
        result: what the op would have returned, if it raised this for an earlier op's error.
    """

    result: Any = None


class Unsupported(ValueError):
    """A valid call that a backend does not support. The message gives the cause and the fix."""


class _ThreadState(threading.local):
    postpones_reports = False


_thread_state = _ThreadState()


@contextlib.contextmanager
def postpone_reports() -> Iterator[None]:
    """Leave earlier ops' errors pending, for a function that has more work after an op."""
    previous = _thread_state.postpones_reports
    _thread_state.postpones_reports = True
    try:
        yield
    finally:
        _thread_state.postpones_reports = previous


class ErrorFlag:
    """Four words: the code, whether it has been reported, and two zeros that clear both."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            # Under the guard, so that pinning creates no context on another GPU.
            # The first op may come inside a capture.
            with torch.cuda.device(device), relax_capture_mode():
                self.tensor = torch.zeros(4, dtype=torch.int32, device="cpu", pin_memory=True)
        else:
            self.tensor = torch.zeros(4, dtype=torch.int32, device="cpu")
        self.code = ctypes.c_int32.from_address(self.tensor.data_ptr())
        self._reported = ctypes.c_int32.from_address(self.tensor.data_ptr() + 4)
        self._lock = threading.Lock()

    def run_op(self, op: str, work: Callable[..., T], *arguments: Any) -> T:
        """Return `work(*arguments)`, or complete it and then raise an earlier op's error."""
        if not self.code.value or _thread_state.postpones_reports:
            return work(*arguments)
        # Taken first, so that an error of this op stays pending for its own report.
        code = self.take_code(wait=True)
        try:
            result = work(*arguments)
        except BaseException:
            self.code.value = self.code.value or code
            raise
        if not code:
            return result
        error = MetadataError(
            f"{self.describe_error(code)}. The {op} call that reports this has done its own work; "
            "its return value is this error's `result`"
        )
        error.result = result
        raise error

    def take_code(self, wait: bool) -> int:
        """Return the code of an unreported error, or 0, and clear it. A capture is not aborted.

        The kernel that set the flag may still be running, and set it again. So the flag is cleared
        after a `wait` for the device, or else in the order of the current stream.
        """
        if is_capturing(self.device):
            return 0
        on_gpu = self.device.type == "cuda"
        if wait and on_gpu:
            torch.cuda.synchronize(self.device)
        with self._lock:
            if self._reported.value:
                return 0
            code = self.code.value
            if code and on_gpu and not wait:
                self._enqueue_clear()
            elif code:
                self.code.value = 0
        return code

    def describe_error(self, code: int) -> str:
        op = next(name for name in OP_CODES if OP_CODES[name] == code)
        return f"an earlier {op} on {self.device} found {_FINDINGS[op]}"

    def _enqueue_clear(self) -> None:
        self._reported.value = 1
        # A copy within host memory would not be ordered with the stream.
        with torch.inference_mode():
            zeros = self.tensor[2:].to(self.device, non_blocking=True)
            self.tensor[:2].copy_(zeros, non_blocking=True)


_flags: dict[torch.device, ErrorFlag] = {}


def get_error_flag(device: torch.device) -> ErrorFlag:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    # Kernels keep the address, so concurrent first calls must all get the same flag.
    return _flags.get(device) or _flags.setdefault(device, ErrorFlag(device))


def get_flag_address(device: torch.device) -> int:
    return get_error_flag(device).tensor.data_ptr()


def defer_error(op: str, device: torch.device) -> None:
    """Set the flag from the host, as a kernel of `op` would."""
    get_error_flag(device).code.value = OP_CODES[op]


def check_errors(wait: bool = True) -> None:
    """Raise `MetadataError` if a kernel has found invalid metadata since the last such error.

    Args:
        wait: first synchronise every GPU that pagedkv has used. If False, the call never blocks
            and reports only kernels that have already run. It then clears the error in the order
            of the current stream, so call it on the stream of the ops.
    """
    for flag in list(_flags.values()):
        if wait or flag.code.value:
            code = flag.take_code(wait)
            if code:
                raise MetadataError(flag.describe_error(code))


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
