"""Limits and rounding of sizes."""

from __future__ import annotations

from typing import Any

from pagedkv.core import checks

MAX_INT32 = 2**31 - 1


def check_size(name: str, value: Any, minimum: int, maximum: int) -> int:
    size = checks.check_integer(name, value, minimum)
    if size > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {size}")
    return size


def divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
