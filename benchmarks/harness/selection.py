"""Selection by name on the command line."""

from __future__ import annotations

import re
from typing import Sequence


class UsageError(Exception):
    """The command line is invalid, or cannot run on this machine."""


def matches_any(patterns: Sequence[str], *names: str) -> bool:
    """Return whether one of `patterns` equals or fully matches one of `names`.

    The test for equality lets a name with a plus sign select itself.
    """
    try:
        return any(p == name or re.fullmatch(p, name) for p in patterns for name in names)
    except re.error as error:
        raise UsageError(f"{error.pattern!r} is not a regular expression: {error}") from None


def require_matches(option: str, patterns: Sequence[str], names: Sequence[str]) -> None:
    """Raise `UsageError`, naming `option`, if one of `patterns` matches none of `names`."""
    for pattern in patterns:
        if not matches_any([pattern], *names):
            raise UsageError(f"{option}: nothing matches the whole of {pattern!r}")
