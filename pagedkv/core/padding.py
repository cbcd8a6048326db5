"""The result of attention for rows that attend to no key."""

from __future__ import annotations

import math

from torch import Tensor


def fill_padding(out: Tensor, lse: Tensor | None, sinks: Tensor | None) -> None:
    out.zero_()
    if lse is not None:
        lse[:] = -math.inf if sinks is None else sinks
