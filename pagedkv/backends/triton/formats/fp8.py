# mypy: allow-untyped-defs
"""Scales of fp8 caches, and elementwise conversion from and to their bytes."""

from __future__ import annotations

import triton
import triton.language as tl

from pagedkv.backends.triton.runtime.compat import inline_asm_elementwise


@triton.jit
def read_scale(scales, scale, head, L: tl.constexpr):
    """Return the scale of `head`: from the tensor `scales` if `L` has one, or else `scale`."""
    if L.SCALE_TENSOR:
        scale = tl.load(scales + head * L.SCALE_STRIDE)
    return scale


@triton.jit
def _is_scale_invalid(scale):
    """Return whether `scale` is anything but a positive, finite and normal float32."""
    bits = scale.to(tl.int32, bitcast=True)
    return (bits < 0x00800000) | (bits >= 0x7F800000)


@triton.jit
def are_scales_invalid(k_scale, v_scale, must_be_equal):
    """Return whether `k_scale` or `v_scale` is invalid, or they differ and `must_be_equal`."""
    unequal = (k_scale != v_scale) & must_be_equal
    return _is_scale_invalid(k_scale) | _is_scale_invalid(v_scale) | unequal


@triton.jit
def upconvert(stored, L: tl.constexpr):
    """Convert `stored` fp8 bytes to float16, which is exact. Other formats are unchanged."""
    if not L.FP8:
        value = stored
    elif not L.E4M3:
        value = (stored.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif L.CONVERTS_E4M3:
        value = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = stored.to(tl.int32)
        magnitude = bits & 0x7F
        bits = tl.where(magnitude == 0x7F, 0x7E00, ((bits & 0x80) << 8) | (magnitude << 7))
        # The exponent's bias is 7 where float16 expects 15.
        value = bits.to(tl.uint16).to(tl.float16, bitcast=True) * tl.full(
            bits.shape, 256, tl.float16
        )
    return value


@triton.jit
def upconvert_pairs(pairs, L: tl.constexpr):
    """Return the low and the high fp8 byte of the 16-bit words `pairs`, as float16."""
    if L.E4M3 and L.CONVERTS_E4M3:
        # Without this PTX, the compiler unpacks and repacks the words byte by byte.
        low, high = inline_asm_elementwise(
            "{ .reg .b32 sorted; .reg .b16 low, high; prmt.b32 sorted, $2, 0, 0x3120; "
            "mov.b32 {low, high}, sorted; "
            "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }",
            "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2,
        )  # fmt: skip
    else:
        low, high = upconvert(pairs.to(tl.uint8), L), upconvert((pairs >> 8).to(tl.uint8), L)
    return low, high


@triton.jit
def _round_to_fp8(value, MANTISSA: tl.constexpr, BIAS: tl.constexpr, MAX_CODE: tl.constexpr):
    bits = value.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    last_bit = (magnitude >> (23 - MANTISSA)) & 1
    rebased = magnitude - ((127 - BIAS) << 23)
    normal = (rebased + ((1 << (22 - MANTISSA)) - 1) + last_bit) >> (23 - MANTISSA)
    # Adding a float whose ULP is the smallest fp8 subnormal makes the adder do the rounding.
    anchor = tl.full(bits.shape, (151 - BIAS - MANTISSA) << 23, tl.int32)
    shifted = magnitude.to(tl.float32, bitcast=True) + anchor.to(tl.float32, bitcast=True)
    subnormal = shifted.to(tl.int32, bitcast=True) - anchor
    code = tl.minimum(tl.where(rebased < (1 << 23), subnormal, normal), MAX_CODE)
    return tl.where(magnitude > 0x7F800000, 0x7F, code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def quantise_fp8(value, scale, L: tl.constexpr):
    """Return `value / scale` as fp8 bytes: rounded to even, saturated, the same on every GPU."""
    value, scale = tl.broadcast(value.to(tl.float32), scale)
    value = tl.math.div_rn(value, scale)
    return _round_to_fp8(value, 3, 7, 0x7E) if L.E4M3 else _round_to_fp8(value, 2, 15, 0x7B)
