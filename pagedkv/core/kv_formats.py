"""One record for each `kv_format`. `pagedkv.formats` has their encoders and decoders."""

from __future__ import annotations

from typing import NamedTuple

import torch


class KVFormat(NamedTuple):
    bits: int  # of one element
    head_dim_step: int
    max_head_dim: int
    # fp8, whose scales are arguments of each call:
    mantissa_bits: int = 0
    max_finite_code: int = 0
    dtype_name: str | None = None  # in torch 2.1 and later
    # Integer formats, whose scales are stored with each row:
    hadamard_size: int = 0  # keys and queries are transformed in groups of this size


KV_FORMATS = {
    "e4m3": KVFormat(8, 8, 576, mantissa_bits=3, max_finite_code=0x7E, dtype_name="float8_e4m3fn"),
    "e5m2": KVFormat(8, 8, 576, mantissa_bits=2, max_finite_code=0x7B, dtype_name="float8_e5m2"),
    "int8": KVFormat(8, 16, 256),
    "int4": KVFormat(4, 64, 256, hadamard_size=64),
}

FP8_FORMATS = tuple(name for name, record in KV_FORMATS.items() if record.mantissa_bits)
INTEGER_FORMATS = tuple(name for name in KV_FORMATS if name not in FP8_FORMATS)
FORMAT_OF_DTYPE = {
    getattr(torch, record.dtype_name): name
    for name, record in KV_FORMATS.items()
    if record.dtype_name is not None and hasattr(torch, record.dtype_name)
}
