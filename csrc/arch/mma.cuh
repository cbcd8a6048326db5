// The warp-level QK and PV GEMMs on tiles in shared memory, for sm70 and later.
//
// A lane holds its fragments of a 16-row matrix (an M tile) as `float [columns / 8][4]`. Element
// [j][2 * h + e] is in row `Fragment::row(h)`, and in column `Fragment::key(j) + e` of the scores
// or `Fragment::channel(j) + e` of the output.
#pragma once

#include "arch/copy.cuh"
#include "arch/numeric.cuh"
#include "arch/warp.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 750
#include "arch/mma_sm70.cuh"
#else
#include "arch/mma_sm75.cuh"
#endif

namespace pagedkv {

// Calls `visit(element, m_tile, h)` for each of the lane's elements, except those in the last
// `Skipped` fragments of each M tile.
template <int Skipped = 0, int MTiles, int N, class Visit>
PAGEDKV_DEVICE void for_each_element(float (&x)[MTiles][N][4], Visit visit) {
#pragma unroll
  for (int i = 0; i < MTiles * N * 4; ++i) {
    if (i / 4 % N < N - Skipped) visit(x[i / (4 * N)][i / 4 % N][i % 4], i / (4 * N), i % 4 / 2);
  }
}

// Reduces `x` over the four lanes that hold one row.
template <class Combine>
PAGEDKV_DEVICE float reduce_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(kAllLanes, x, Fragment::kNearPeer));
  return combine(x, __shfl_xor_sync(kAllLanes, x, Fragment::kFarPeer));
}

}  // namespace pagedkv
