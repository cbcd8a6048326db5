"""The fp8 storage formats, by tables: torch 2.0 has no float8, and later casts do not saturate."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from pagedkv.core.kv_formats import KV_FORMATS

_NAN = 0x7F
_SIGN = 0x80


def decode(stored: Tensor, kv_format: str) -> Tensor:
    """Return the float32 values of uint8 codes."""
    return _get_value_table(kv_format, stored.device)[stored.long()]


def encode(values: Tensor, kv_format: str) -> Tensor:
    """Return the nearest uint8 codes. Ties go to even, overflow saturates and NaN stays NaN."""
    values = values.float().contiguous()
    finite_count = KV_FORMATS[kv_format].max_finite_code + 1
    finite = _get_value_table(kv_format, values.device)[:finite_count]
    midpoints = (finite[:-1] + finite[1:]) / 2
    tie_down = torch.bucketize(values.abs(), midpoints, out_int32=True)
    tie_up = torch.bucketize(values.abs(), midpoints, out_int32=True, right=True)
    codes = torch.where(tie_down % 2 == 0, tie_down, tie_up) + _SIGN * values.signbit()
    return codes.masked_fill(values.isnan(), _NAN).to(torch.uint8)


@functools.lru_cache(maxsize=None)
def _get_value_table(kv_format: str, device: torch.device) -> Tensor:
    magnitudes = [_get_magnitude(code, kv_format) for code in range(_SIGN)]
    return torch.tensor(magnitudes + [-m for m in magnitudes], dtype=torch.float32, device=device)


def _get_magnitude(code: int, kv_format: str) -> float:
    steps = 1 << KV_FORMATS[kv_format].mantissa_bits
    bias = 64 // steps - 1
    exponent, mantissa = divmod(code, steps)
    if code > KV_FORMATS[kv_format].max_finite_code:
        return math.inf if mantissa == 0 else math.nan
    if exponent == 0:
        return math.ldexp(mantissa / steps, 1 - bias)
    return math.ldexp(1 + mantissa / steps, exponent - bias)
