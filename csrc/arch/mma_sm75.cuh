// mma.sync with ldmatrix, from sm75. Hopper's wgmma lays out its fragments the same way.
#pragma once

#include "arch/copy.cuh"
#include "arch/numeric.cuh"
#include "arch/warp.cuh"

namespace pagedkv {

struct Fragment {
  static constexpr int kNearPeer = 1;
  static constexpr int kFarPeer = 2;
  static constexpr int kPermutedChannels =
      8;  // channels are permuted only within groups of this size

  static PAGEDKV_DEVICE int row(int h, int lane = lane_index()) { return lane / 4 + 8 * h; }
  static PAGEDKV_DEVICE int key(int j, int lane = lane_index()) { return lane % 4 * 2 + 8 * j; }
  static PAGEDKV_DEVICE int channel(int j) { return key(j); }
};

template <bool Transposed>
PAGEDKV_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 x;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address));
  }
  return x;
}

// c[16 x 8] += a[16 x 16] * b[16 x 8]
template <class Element>
PAGEDKV_DEVICE void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define PAGEDKV_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (Element::kType == ElementType::Half) {
    PAGEDKV_MMA("f16");
  } else {
    PAGEDKV_MMA("bf16");
  }
#undef PAGEDKV_MMA
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

// Packs two adjacent fragments of probabilities into the A operand of the PV MMA.
template <class Element>
PAGEDKV_DEVICE uint4 make_a_operand(const float (&first)[4], const float (&second)[4]) {
  return {Element::pack(first[0], first[1]), Element::pack(first[2], first[3]),
          Element::pack(second[0], second[1]), Element::pack(second[2], second[3])};
}

// Two M tiles or a large head dimension leave no registers to keep the lane's addresses between
// iterations, so those shapes recompute them.
template <int MTiles, int Channels>
PAGEDKV_DEVICE int get_lane_index() {
  return MTiles > 1 || Channels >= 256 ? reread_lane_index() : lane_index();
}

// scores += q * transpose(k)
template <class Element, int Channels, int MTiles, int N, int Rows, class Keys>
PAGEDKV_DEVICE void accumulate_qk(float (&scores)[MTiles][N][4], Tile<Rows> q, Keys k) {
  const int lane = get_lane_index<MTiles, Channels>();
  // A small tile has too few independent accumulators to hide the MMA latency, so it uses two sets.
  constexpr bool kTwoAccumulators = MTiles * N <= 2;
  float other[MTiles][N][4] = {};
#pragma unroll
  for (int chunk = 0; chunk < Channels / 8; chunk += 2) {
    auto& sums = kTwoAccumulators && chunk % 4 ? other : scores;
    uint4 a[MTiles];
#pragma unroll
    for (int m = 0; m < MTiles; ++m) {
      a[m] = load_matrices<false>(q.at(lane % 16, lane / 16, 16 * m, chunk));
    }
#pragma unroll
    for (int j = 0; j < N; j += 2) {
      const uint4 b =
          load_matrices<false>(k.at(lane % 8 + lane / 16 * 8, lane / 8 % 2, 8 * j, chunk));
#pragma unroll
      for (int m = 0; m < MTiles; ++m) {
        mma<Element>(sums[m][j], a[m], b.x, b.y);
        mma<Element>(sums[m][j + 1], a[m], b.z, b.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * N && kTwoAccumulators; ++i)
    scores[0][i / 4][i % 4] += other[0][i / 4][i % 4];
}

// Loads two B operands: 16 keys from fragment `j` on, by 16 channels from `chunk` on.
template <int Keys>
PAGEDKV_DEVICE uint4 load_v_operands(Tile<Keys> v, int lane, int j, int chunk) {
  return load_matrices<true>(v.at(lane % 16, lane / 16, 8 * j, chunk));
}
template <int Channels>
PAGEDKV_DEVICE uint4 load_v_operands(ColumnTile<Channels> v, int lane, int j, int chunk) {
  return load_matrices<false>(v.at(lane % 8 + lane / 16 * 8, lane / 8 % 2, 8 * chunk, j));
}

// out += probs * v, omitting the last `PadDim` channels.
template <class Element, int PadDim = 0, int MTiles, int Chunks, int N, class Values>
PAGEDKV_DEVICE void accumulate_pv(float (&out)[MTiles][Chunks][4],
                                  const float (&probs)[MTiles][N][4], Values v) {
  const int lane = get_lane_index<MTiles, 8 * Chunks>();
#pragma unroll
  for (int j = 0; j < N; j += 2) {
    uint4 a[MTiles];
#pragma unroll
    for (int m = 0; m < MTiles; ++m) a[m] = make_a_operand<Element>(probs[m][j], probs[m][j + 1]);
#pragma unroll
    for (int chunk = 0; chunk < Chunks - PadDim / 8; chunk += 2) {
      const uint4 b = load_v_operands(v, lane, j, chunk);
#pragma unroll
      for (int m = 0; m < MTiles; ++m) {
        mma<Element>(out[m][chunk], a[m], b.x, b.y);
        mma<Element>(out[m][chunk + 1], a[m], b.z, b.w);
      }
    }
  }
}

}  // namespace pagedkv
