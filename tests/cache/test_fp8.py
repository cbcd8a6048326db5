"""The fp8 tables, against the formats' definitions."""

import math

import pytest
import torch

from pagedkv.formats import fp8

ALL_CODES = torch.arange(256).to(torch.uint8)
ALL_FP16_VALUES = torch.arange(-32768, 32768).to(torch.int16).view(torch.float16)


def test_e5m2_is_the_upper_byte_of_fp16():
    expected = (ALL_CODES.to(torch.int16) << 8).view(torch.float16).float()
    decoded = fp8.decode(ALL_CODES, "e5m2")
    torch.testing.assert_close(decoded, expected, rtol=0, atol=0, equal_nan=True)


def test_e4m3_boundary_values():
    codes = torch.tensor([0x00, 0x01, 0x08, 0x38, 0x7E, 0xFE, 0x7F], dtype=torch.uint8)
    *finite, nan = fp8.decode(codes, "e4m3").tolist()
    assert finite == [0, 2**-9, 2**-6, 1, 448, -448] and math.isnan(nan)


@pytest.mark.parametrize(
    ("kv_format", "name"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")]
)
def test_encoding_is_torchs_cast_after_a_clamp(kv_format, name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    dtype = getattr(torch, name)
    max_value = torch.finfo(dtype).max
    expected = ALL_FP16_VALUES.float().clamp(-max_value, max_value).to(dtype).float()
    actual = fp8.decode(fp8.encode(ALL_FP16_VALUES, kv_format), kv_format)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
