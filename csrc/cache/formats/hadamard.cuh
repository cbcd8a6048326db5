// The Hadamard transform of int4 keys and their queries.
#pragma once

#include "arch/warp.cuh"
#include "cache/formats/traits.h"

namespace pagedkv {

// An unnormalised Hadamard transform over `Count` elements with stride `Step`.
template <int Count, int Step = 1, int N>
PAGEDKV_DEVICE void apply_butterflies(float (&x)[N]) {
#pragma unroll
  for (int distance = Step; distance < Count * Step; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      const float a = x[i];
      const float b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// The orthonormal transform of the 64 channels that eight lanes hold. It is its own inverse.
PAGEDKV_DEVICE void apply_hadamard(float (&x)[kChunk]) {
  apply_butterflies<kChunk>(x);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    const float sign = lane_index() & distance ? -1 : 1;
#pragma unroll
    for (float& element : x)
      element = fmaf(sign, element, __shfl_xor_sync(kAllLanes, element, distance));
  }
#pragma unroll
  for (float& element : x) element = __fmul_rn(element, 0.125f);
}

}  // namespace pagedkv
