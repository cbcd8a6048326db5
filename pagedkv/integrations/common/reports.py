"""Report an earlier op's `MetadataError` only after all the work of an integration's function."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

from torch import Tensor

from pagedkv.core.errors import get_error_flag, postpone_reports
from pagedkv.ops.registration import is_compiling, is_traced

T = TypeVar("T")


def run_as_one_op(name: str, q: Tensor, function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, or complete it and then raise an earlier op's error.

    The call counts as one op named `name` on the device of `q`. Postponing alone would hide the
    error from a program whose every call comes through here.
    """
    if is_traced(q):  # the device of a fake tensor may have no error flag
        return run_without_reports(function, *arguments)
    return get_error_flag(q.device).run_op(name, run_without_reports, function, *arguments)


def run_without_reports(function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, and leave an earlier op's error pending."""
    if is_compiling():  # a trace cannot hold thread-local state
        return function(*arguments)
    with postpone_reports():
        return function(*arguments)
