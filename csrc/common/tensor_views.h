// Kernel-side views of tensors, each a pointer and strides in bytes, and basic helpers.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PAGEDKV_DEVICE __device__ __forceinline__
#define PAGEDKV_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define PAGEDKV_HOST_DEVICE inline
#endif

namespace pagedkv {

enum class ElementType { Half, BFloat16 };

template <class T>
PAGEDKV_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Divides numbers below 2^31 with one multiplication.
struct FastDivmod {
  int value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  FastDivmod() = default;
  explicit FastDivmod(int divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < uint64_t(divisor)) ++shift;
    multiplier = uint32_t((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }
  PAGEDKV_HOST_DEVICE int divide(int n) const {
#ifdef __CUDA_ARCH__
    return (__umulhi(n, multiplier) + uint32_t(n)) >> shift;
#else
    return n / value;
#endif
  }
};

// An optional vector of int32 or int64.
struct IndexView {
  const char* data = nullptr;
  uint32_t stride = 0;
  int is_int64 = 0;

  PAGEDKV_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  PAGEDKV_HOST_DEVICE const char* at(uint32_t i) const { return data + uint64_t{i} * stride; }
};

// [tokens, heads, channels] with contiguous channels.
struct RowsView {
  char* data = nullptr;
  uint64_t token_stride = 0;
  uint64_t head_stride = 0;

  PAGEDKV_HOST_DEVICE char* row(uint32_t token, uint32_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// An optional [tokens or sequences, heads] tensor of float32.
struct FloatsView {
  const char* data = nullptr;
  uint64_t outer_stride = 0;
  uint64_t head_stride = 0;

  PAGEDKV_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  PAGEDKV_HOST_DEVICE float at(uint32_t outer, uint32_t head) const {
    return *reinterpret_cast<const float*>(data + outer * outer_stride + head * head_stride);
  }
};

// Where a kernel reports invalid metadata: a word of host memory, and the code of the op.
struct ErrorFlag {
  volatile int* word = nullptr;
  int code = 0;

  PAGEDKV_HOST_DEVICE void report() const { *word = code; }
};

}  // namespace pagedkv
