// int8 and int4 rows, each with a bfloat16 scale and offset. docs/quantised.md defines the bytes.
//
// A lane holds one chunk of a row. No multiplication is fused, so that all backends store the same
// bytes.
#pragma once

#include <type_traits>

#include "arch/numeric.cuh"
#include "arch/warp.cuh"
#include "cache/formats/traits.h"

namespace pagedkv {

template <Format Stored>
using Codes = std::conditional_t<Stored == Format::Int8, uint2, uint32_t>;

// An int4 code c represents 16 + c, the float whose top four mantissa bits are c.
constexpr int kInt4Base = 16;

constexpr int nibble_shift(int channel) { return channel / 2 * 4 + channel % 2 * 16; }

template <class Element>
PAGEDKV_DEVICE void unpack_chunk(float (&x)[kChunk], uint4 chunk) {
  const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    const float2 pair = Element::unpack(pairs[i / 2]);
    x[i] = pair.x;
    x[i + 1] = pair.y;
  }
}

template <class Element>
PAGEDKV_DEVICE uint4 pack_chunk(const float* x) {
  return {Element::pack(x[0], x[1]), Element::pack(x[2], x[3]), Element::pack(x[4], x[5]),
          Element::pack(x[6], x[7])};
}

template <Format Stored>
struct QuantisedChunk {
  Codes<Stored> codes;
  uint32_t scale_and_offset;

  // `lane_count` lanes, a power of two, hold one row. `in_bounds` is false in lanes past its end.
  static PAGEDKV_DEVICE QuantisedChunk quantise(const float (&x)[kChunk], bool in_bounds,
                                                int lane_count) {
    constexpr bool kInt8 = Stored == Format::Int8;
    float low = infinity();
    float high = -infinity();
    float finite = 0;
#pragma unroll
    for (float element : x) {
      low = fminf(low, element);
      high = fmaxf(high, element);
      finite += element * 0;
    }
    if (finite != 0) high = infinity();
    if (!in_bounds) {
      low = infinity();
      high = -infinity();
    }
    for (int distance = 1; distance < lane_count; distance *= 2) {
      low = fminf(low, __shfl_xor_sync(kAllLanes, low, distance));
      high = fmaxf(high, __shfl_xor_sync(kAllLanes, high, distance));
    }
    const auto rounded = [](float y) { return BFloat16::unpack(BFloat16::pack(y, 0)).x; };
    const float offset = __fadd_rn(0, rounded(kInt8 ? __fmul_rn(0.5f, low) + __fmul_rn(0.5f, high)
                                                    : low - __fmul_rn(high - low, 16.f / 15)));
    float scale = rounded(kInt8 ? __fmul_rn(fmaxf(high - offset, offset - low), 1.f / 127)
                                : __fmul_rn(high - offset, 1.f / 31));
    const bool is_constant = fabsf(scale) < 0x1p-120f;
    const float inverse = is_constant ? 0 : __frcp_rn(scale);
    if (is_constant) scale = 0;

    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int step = __float2int_rn(__fmul_rn(x[i] - offset, inverse));
      words[kInt8 ? i / 4 : 0] |= kInt8 ? uint32_t(min(max(step, -127), 127) & 0xff) << i % 4 * 8
                                        : uint32_t(min(max(step, kInt4Base), kInt4Base + 15) & 15)
                                              << nibble_shift(i);
    }
    if (!isfinite(scale) || !isfinite(offset)) return {{}, 0x7fc07fc0};
    QuantisedChunk chunk{{}, BFloat16::pack(scale, offset)};
    memcpy(&chunk.codes, words, sizeof(chunk.codes));
    return chunk;
  }

  PAGEDKV_DEVICE void dequantise(float (&x)[kChunk]) const {
    const float2 parameters = BFloat16::unpack(scale_and_offset);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if constexpr (Stored == Format::Int8) {
        x[i] = fmaf(int8_t((i < 4 ? codes.x : codes.y) >> i % 4 * 8), parameters.x, parameters.y);
      } else {
        x[i] = fmaf(kInt4Base + (codes >> nibble_shift(i) & 15), parameters.x, parameters.y);
      }
    }
  }
};

// Dequantises two codes at a time to 16 bits, rounded once. Each half has the scale of its own row.
template <class Element, Format Stored>
class Dequantiser {
 public:
  PAGEDKV_DEVICE Dequantiser(uint32_t low_row, uint32_t high_row) {
    if constexpr (kHalf) {
      // The scale alone may underflow fp16, so a power of two is moved to it from the codes.
      constexpr float kGain = Stored == Format::Int8 ? 64 : 4;
      const float2 low = BFloat16::unpack(low_row);
      const float2 high = BFloat16::unpack(high_row);
      scales_ = Half::pack(low.x * kGain, high.x * kGain);
      offsets_ = Half::pack(low.y, high.y);
      // A row that could overflow fp16 becomes NaN, because a score of -inf would drop its key
      // silently. int8 codes reach 127 / 64 on both sides of the offset, and int4 codes 31 / 4
      // above it.
      const uint32_t extreme = Stored == Format::Int8
                                   ? Half::multiply_add(scales_, 0x3ff03ff0, offsets_ & 0x7fff7fff)
                                   : Half::multiply_add(scales_, 0x47c047c0, offsets_);
      offsets_ = Half::multiply_add(extreme, 0, offsets_);
    } else {
      scales_ = __byte_perm(low_row, high_row, 0x5410);
      offsets_ = __byte_perm(low_row, high_row, 0x7632);
    }
  }

  // The codes are the low byte of each half.
  PAGEDKV_DEVICE uint32_t bytes(uint32_t x) const {
    // bfloat16 has only seven mantissa bits, so the sign bit goes into the exponent of the
    // subtrahend.
    return scaled(kHalf ? Half::multiply_add(mask_and_flip(x, 0xff, 0x4c80), 0x3c003c00, 0xcc80cc80)
                        : Element::multiply_add(mask_and_flip(x, 0x7f, 0x4300), 0x3f803f80,
                                                mask_and_flip(x, 0x80, 0xc300)));
  }

  // The codes are nibble `i` of each half.
  PAGEDKV_DEVICE uint32_t nibbles(uint32_t x, int i) const {
    constexpr int kBitPosition = kHalf ? 6 : 3;
    x = 4 * i < kBitPosition ? x << (kBitPosition - 4 * i) : x >> (4 * i - kBitPosition);
    return scaled(mask_and_flip(x, 15 << kBitPosition, kHalf ? 0x4400 : 0x4180));
  }

 private:
  static constexpr bool kHalf = Element::kType == ElementType::Half;

  PAGEDKV_DEVICE uint32_t scaled(uint32_t codes) const {
    return Element::multiply_add(codes, scales_, offsets_);
  }

  uint32_t scales_, offsets_;
};

}  // namespace pagedkv
