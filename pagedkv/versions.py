"""Parse the versions of torch, Triton, CUDA and the engines. This module does not import torch."""

from __future__ import annotations

import re

from packaging.version import InvalidVersion, Version


def parse_release(version: str) -> tuple[int, int, int]:
    """Return (2, 1, 2) for the `version` "2.1.2+cu118", and (0, 0, 0) for an invalid one.

    Pre-release and local parts are dropped, so a nightly build compares as its release does.
    """
    try:
        parsed = Version(str(version))
    except InvalidVersion:
        return (0, 0, 0)
    return (parsed.major, parsed.minor, parsed.micro)


def parse_cuda_release(text: str) -> tuple[int, int] | None:
    """Return the release in `text`, the `--version` output of nvcc or ptxas; None if absent."""
    match = re.search(r"release (\d+\.\d+)", text)
    if match is None:
        return None
    return parse_release(match[1])[:2]
