// Reductions and scans over the lanes of a warp.
#pragma once

#include "common/tensor_views.h"

namespace pagedkv {

constexpr uint32_t kAllLanes = 0xffffffff;

PAGEDKV_DEVICE int lane_index() { return threadIdx.x % 32; }

// Like `lane_index`, but the compiler cannot reuse earlier results, so values derived from it are
// recomputed here and do not stay in registers.
PAGEDKV_DEVICE int reread_lane_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 32;
}

// These two also tell the compiler that the result is warp-uniform. Otherwise it guards every
// shuffle and MMA against divergence, and uses no uniform registers. Many callers pass a value that
// is already the same in all lanes, for that effect alone.
PAGEDKV_DEVICE int warp_uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
PAGEDKV_DEVICE bool warp_any(bool condition) { return __any_sync(kAllLanes, condition); }

PAGEDKV_DEVICE int warp_index() { return warp_uniform(threadIdx.x / 32); }

// Returns -1 if `condition` is false in all lanes.
PAGEDKV_DEVICE int find_first_lane(bool condition) {
  return __ffs(__ballot_sync(kAllLanes, condition)) - 1;
}

// Reduces over each aligned group of `Lanes` lanes.
template <int Lanes = 32, class T, class Combine>
PAGEDKV_DEVICE T warp_reduce(T x, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance; distance /= 2) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

PAGEDKV_DEVICE float warp_sum(float x) {
  return warp_reduce(x, [](float a, float b) { return a + b; });
}

PAGEDKV_DEVICE int warp_sum(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, x);
#else
  return warp_reduce(x, [](int a, int b) { return a + b; });
#endif
}

PAGEDKV_DEVICE int warp_max(int x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
  return warp_reduce(x, [](int a, int b) { return max(a, b); });
#endif
}

// Returns the first lane with the minimum `cost`. Positive floats have the order of their bits.
PAGEDKV_DEVICE int find_min_cost_lane(float cost) {
  return find_first_lane(__float_as_int(cost) == -warp_max(-__float_as_int(cost)));
}

// The inclusive prefix sum of `x`, valid in the first `Lanes` lanes.
template <int Lanes = 32>
PAGEDKV_DEVICE int warp_inclusive_scan(int x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_index() >= distance) x += earlier;
  }
  return x;
}

PAGEDKV_DEVICE const char* shuffle_pointer(const char* pointer, int lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(pointer), lane));
}

}  // namespace pagedkv
