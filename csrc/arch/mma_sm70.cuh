// mma.sync.m8n8k4 on sm70. The instruction computes four 8 x 8 MMAs, each on a quad pair: lanes 4n
// to 4n + 3 and the four lanes 16 above. They are arranged 2 x 2: lane bit 2 selects the rows, and
// bit 3 the columns.
#pragma once

#include "arch/copy.cuh"
#include "arch/numeric.cuh"
#include "arch/warp.cuh"

namespace pagedkv {

// Rows and channels are permuted so that every load is 16 bytes wide and free of bank conflicts.
struct Fragment {
  static constexpr int kNearPeer = 2;
  static constexpr int kFarPeer = 8;
  static constexpr int kPermutedChannels = kAtomChannels;

  static PAGEDKV_DEVICE int row(int h, int lane = lane_index()) {
    return (lane & 5) + lane / 16 * 8 + 2 * h;
  }
  static PAGEDKV_DEVICE int key(int j, int lane = lane_index()) {
    return (lane & 10) + j / 2 * 16 + j % 2 * 4;
  }
  static PAGEDKV_DEVICE int channel(int j) {
    return (lane_index() & 8) * 4 + (lane_index() & 2) + j / 8 * 64 + (j & 4) * 4 + (j & 2) * 2 +
           (j & 1) * 8;
  }
};

#define PAGEDKV_MMA(name, layout)                                                             \
  PAGEDKV_DEVICE void name(float (&c)[4], float (&d)[4], uint2 a, uint2 b) {                  \
    asm("mma.sync.aligned.m8n8k4.row." layout                                                 \
        ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"            \
        " {%0, %1, %2, %3, %4, %5, %6, %7};"                                                  \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), \
          "+f"(d[3])                                                                          \
        : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y));                                            \
  }
PAGEDKV_MMA(mma_by_columns, "col")
PAGEDKV_MMA(mma_by_rows, "row")
#undef PAGEDKV_MMA

// scores += q * transpose(k)
template <class Element, int Channels, int MTiles, int N, int Rows, int Keys>
PAGEDKV_DEVICE void accumulate_qk(float (&scores)[MTiles][N][4], Tile<Rows> q, Tile<Keys> k) {
  const int lane = lane_index();
  const int row = lane % 8 + lane / 16 * 8;
  const int key = (lane & 11) + lane / 16 * 4;
#pragma unroll
  for (int chunk = 0; chunk < Channels / 8; ++chunk) {
    uint4 a[MTiles];
#pragma unroll
    for (int m = 0; m < MTiles; ++m) a[m] = load_shared(q.at(row, 0, 16 * m, chunk));
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      const uint4 b = load_shared(k.at(key, 0, 8 * j, chunk));
#pragma unroll
      for (int m = 0; m < MTiles; ++m) {
        mma_by_columns(scores[m][j], scores[m][j + 1], {a[m].x, a[m].y}, {b.x, b.y});
        mma_by_columns(scores[m][j], scores[m][j + 1], {a[m].z, a[m].w}, {b.z, b.w});
      }
    }
  }
}

// An accumulator fragment holds two keys of two rows, but an A operand is four keys of one row.
PAGEDKV_DEVICE uint2 make_a_operand(const float (&probs)[4]) {
  const bool is_second_row = lane_index() & 2;
  const uint32_t upper = Half::pack(probs[0], probs[1]);
  const uint32_t lower = Half::pack(probs[2], probs[3]);
  const uint32_t other =
      __shfl_xor_sync(kAllLanes, is_second_row ? upper : lower, Fragment::kNearPeer);
  return is_second_row ? uint2{other, lower} : uint2{upper, other};
}

// out += probs * v. An MMA covers a whole swizzle atom, so `PadDim` saves no instructions.
template <class Element, int PadDim = 0, int MTiles, int Chunks, int N, int Keys>
PAGEDKV_DEVICE void accumulate_pv(float (&out)[MTiles][Chunks][4],
                                  const float (&probs)[MTiles][N][4], Tile<Keys> v) {
  const int lane = lane_index();
  const int lane_chunk = (lane & 8) / 2 + lane / 16;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    uint2 a[MTiles];
#pragma unroll
    for (int m = 0; m < MTiles; ++m) a[m] = make_a_operand(probs[m][j]);
    // First the keys whose probabilities this half of the warp holds, then those of the other half.
#pragma unroll
    for (int swapped = 0; swapped < 2; ++swapped) {
      // Without this, ptxas issues the loads of several steps at once and spills registers.
      if (!swapped || Chunks > 16) __syncwarp();
      const int key = (lane & 11) ^ 8 * swapped;
#pragma unroll
      for (int i = 0; i < Chunks; i += 4) {
        const uint4 b =
            load_shared(v.at(key, lane_chunk, j / 2 * 16 + j % 2 * 4, i / 8 * 8 + i % 8 / 2));
#pragma unroll
        for (int m = 0; m < MTiles; ++m) {
          mma_by_rows(out[m][i], out[m][i + 1], a[m], {b.x, b.y});
          mma_by_rows(out[m][i + 2], out[m][i + 3], a[m], {b.z, b.w});
        }
      }
#pragma unroll
      for (int m = 0; m < MTiles && !swapped; ++m) {
        a[m] = {__shfl_xor_sync(kAllLanes, a[m].x, Fragment::kFarPeer),
                __shfl_xor_sync(kAllLanes, a[m].y, Fragment::kFarPeer)};
      }
    }
  }
}

}  // namespace pagedkv
