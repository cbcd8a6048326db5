// Packed pairs of fp16 and bf16, fp8 upconversion, and fast approximate arithmetic.
#pragma once

#include <cuda_fp16.h>

#include "common/tensor_views.h"

namespace pagedkv {

struct Half {
  static constexpr ElementType kType = ElementType::Half;

  static PAGEDKV_DEVICE uint32_t pack(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
  static PAGEDKV_DEVICE float2 unpack(uint32_t pair) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
  static PAGEDKV_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  // Converts a pair of fp16 values that came from fp8, and so are exact in both 16-bit types.
  static PAGEDKV_DEVICE uint32_t from_exact_halves(uint32_t pair) { return pair; }
};

// cuda_bf16.h does not compile for every architecture with every toolkit.
struct BFloat16 {
  static constexpr ElementType kType = ElementType::BFloat16;

  static PAGEDKV_DEVICE uint32_t pack(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto rounded = [](float x) {
      const uint32_t bits = __float_as_uint(x);
      return isnan(x) ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
    };
    return __byte_perm(rounded(low), rounded(high), 0x7632);
#endif
  }
  static PAGEDKV_DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  // Requires sm80.
  static PAGEDKV_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  static PAGEDKV_DEVICE uint32_t from_exact_halves(uint32_t pair) {
    const float2 floats = Half::unpack(pair);
    return __byte_perm(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
  }
};

// (x & mask) ^ bits in each 16-bit half, as one LOP3. The compiler would use two instructions.
PAGEDKV_DEVICE uint32_t mask_and_flip(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask * 0x10001), "r"(bits * 0x10001));
  return x;
}

// Converts bytes 2 * pair and 2 * pair + 1 of `bytes` to fp16, exactly.
PAGEDKV_DEVICE uint32_t e5m2_to_halves(uint32_t bytes, int pair) {
  return __byte_perm(bytes, 0, pair ? 0x3424 : 0x1404);
}

PAGEDKV_DEVICE uint32_t e4m3_to_halves(uint32_t bytes, int pair) {
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ == 890 && CUDART_VERSION >= 12010)
  uint32_t halves;
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair ? high : low));
  return halves;
#else
  // Shifted into fp16's fields, a value is 256 times too small. Only NaN causes a carry in the
  // addition, and that carry completes its exponent.
  const uint32_t spread = e5m2_to_halves(bytes, pair);
  const uint32_t magnitude = spread & 0x7f007f00;
  const uint32_t nan = (magnitude + 0x01000100) & 0x80008000;
  const uint32_t scaled_down = (spread & 0x80008000) | (magnitude | nan) >> 1;
  const __half2 halves =
      __hmul2(reinterpret_cast<const __half2&>(scaled_down), __float2half2_rn(256));
  return reinterpret_cast<const uint32_t&>(halves);
#endif
}

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

PAGEDKV_DEVICE float infinity() { return __int_as_float(0x7f800000); }
PAGEDKV_DEVICE float not_a_number() { return __int_as_float(0x7fffffff); }

PAGEDKV_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

PAGEDKV_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// a / b. Exact for `a` below 2^20, and several times faster than an integer division.
PAGEDKV_DEVICE int small_quotient(int a, int b) { return int((a + 0.5f) * fast_reciprocal(b)); }

PAGEDKV_DEVICE int quotient(uint32_t a, uint32_t b) {
  return __builtin_expect(a < 1 << 20, true) ? small_quotient(a, b) : a / b;
}

// tanh.approx has 11 accurate bits, which a softcap of 50 amplifies to a 2% error in a probability.
PAGEDKV_DEVICE float fast_tanh(float x) {
  const float large_result = 1 - 2 * fast_reciprocal(1 + fast_exp2(2 * kLog2E * x));
  return fabsf(x) < 0.04f ? x - x * x * x * (1.f / 3) : large_result;
}

}  // namespace pagedkv
