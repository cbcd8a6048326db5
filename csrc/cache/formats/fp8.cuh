// Conversions between 16-bit values and fp8 storage.
#pragma once

#include "arch/numeric.cuh"
#include "cache/formats/traits.h"

namespace pagedkv {

// Rounds to nearest even and saturates; NaN stays NaN. It uses no conversion instruction, so that
// all architectures give the same bits.
template <int MantissaBits, int Bias, int Largest>
PAGEDKV_DEVICE uint32_t round_to_fp8(float x) {
  constexpr int kDropped = 23 - MantissaBits;
  constexpr float kSmallestNormal = 1.f / (1 << (Bias - 1));
  const float magnitude = fminf(fabsf(x), Largest);
  const uint32_t bits = __float_as_uint(magnitude);
  const uint32_t rounded = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const uint32_t code = magnitude < kSmallestNormal
                            ? __float2uint_rn(magnitude * ((1 << MantissaBits) / kSmallestNormal))
                            : rounded - ((127 - Bias) << MantissaBits);
  return isnan(x) ? 0x7f : code | (__float_as_uint(x) >> 24 & 0x80);
}

// Divides a chunk of 16-bit values by `scale` and rounds it to fp8.
template <class Element>
PAGEDKV_DEVICE uint2 encode_fp8(uint4 chunk, Format format, float scale) {
  const auto byte = [&](float x) {
    x = __fdiv_rn(x, scale);
    return format == Format::E4M3 ? round_to_fp8<3, 7, 448>(x) : round_to_fp8<2, 15, 57344>(x);
  };
  const auto bytes = [&](uint32_t pair) {
    const float2 x = Element::unpack(pair);
    return byte(x.x) | byte(x.y) << 8;
  };
  return {bytes(chunk.x) | bytes(chunk.y) << 16, bytes(chunk.z) | bytes(chunk.w) << 16};
}

// Converts a stored chunk to 16 bits, exactly. The caller applies the scale.
template <class Element, Format Stored>
PAGEDKV_DEVICE uint4 upconvert_fp8(uint2 chunk) {
  const auto pair = [](uint32_t bytes, int i) {
    return Element::from_exact_halves(Stored == Format::E4M3 ? e4m3_to_halves(bytes, i)
                                                             : e5m2_to_halves(bytes, i));
  };
  return {pair(chunk.x, 0), pair(chunk.x, 1), pair(chunk.y, 0), pair(chunk.y, 1)};
}

// Returns a stored chunk times `scale`, rounded once.
template <class Element>
PAGEDKV_DEVICE uint4 decode_fp8(uint2 chunk, Format format, float scale) {
  const uint4 halves = format == Format::E4M3 ? upconvert_fp8<Half, Format::E4M3>(chunk)
                                              : upconvert_fp8<Half, Format::E5M2>(chunk);
  const auto scaled = [&](uint32_t pair) {
    const float2 x = Half::unpack(pair);
    return Element::pack(x.x * scale, x.y * scale);
  };
  return {scaled(halves.x), scaled(halves.y), scaled(halves.z), scaled(halves.w)};
}

}  // namespace pagedkv
