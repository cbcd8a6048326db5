// Split-KV partial results, and the arithmetic that combines and normalises them.
#pragma once

#include "attention/common/softmax.cuh"

namespace pagedkv {

// One row's output before the division by `row_sum`. The padding avoids bank conflicts between
// rows.
template <int Channels>
struct alignas(16) PartialRow {
  float values[Channels];
  float row_max, row_sum;
  float padding[2];
  // Set only in a row's prefix partial: the location of the splits that it consists of.
  struct alignas(16) Sources {
    uint32_t first, count, step_bytes;

    PAGEDKV_DEVICE bool is_within_bounds(uint32_t row_count) const {
      const uint64_t last = uint64_t{first} * sizeof(PartialRow) + uint64_t{count - 1} * step_bytes;
      return (count - 1 < 32) & (step_bytes % sizeof(PartialRow) == 0) &
             (last < uint64_t{row_count} * sizeof(PartialRow));
    }
  } sources;
};

// The partial results of the same rows. Split i > 0 is at `base` + i * `step_bytes`, and split 0 at
// `first`.
template <int Channels>
struct Partials {
  using Row = PartialRow<Channels>;
  Row *first, *base;
  uint32_t step_bytes;

  PAGEDKV_DEVICE Row* get_strided(uint32_t i) const {
    return reinterpret_cast<Row*>(reinterpret_cast<char*>(base) + uint64_t{i} * step_bytes);
  }
  PAGEDKV_DEVICE Row* operator[](uint32_t i) const { return i ? get_strided(i) : first; }
  PAGEDKV_DEVICE Partials subsample(int shift, int from) const {
    return {(*this)[from], get_strided(from), step_bytes << shift};
  }
};

PAGEDKV_DEVICE void add_weighted(float4& accumulator, float weight, float4 x) {
  accumulator = {fmaf(weight, x.x, accumulator.x), fmaf(weight, x.y, accumulator.y),
                 fmaf(weight, x.z, accumulator.z), fmaf(weight, x.w, accumulator.w)};
}

// One lane's slice of a combined row: `Width` vectors of four channels.
template <int Channels, int Width>
struct CombinedRow {
  static constexpr int kWidth = Width;
  static constexpr int kLanes = Channels / 4 / Width;  // lanes per row

  float4 values[Width] = {};
  float row_max, row_sum;

  static PAGEDKV_DEVICE int channel(int vector_index) {
    return 4 * (lane_index() % kLanes + kLanes * vector_index);
  }

  // All loads are in flight together, and each lane computes the rescale factor of one split.
  template <int MaxSplits>
  PAGEDKV_DEVICE void combine(Partials<Channels> partials, int count, uint32_t row) {
    static_assert(MaxSplits <= kLanes && kLanes <= 32);
    const int lane_split = lane_index() % MaxSplits;
    float2 statistics{kInitialRowMax, 0};
    if (lane_split < count)
      statistics = *reinterpret_cast<const float2*>(&partials[lane_split][row].row_max);
    const float* first = partials.first[row].values + channel(0);
    const float* base = partials.base[row].values + channel(0);
    float4 loaded[MaxSplits][Width];
#pragma unroll
    for (int i = 0; i < MaxSplits; ++i) {
      const float* from =
          i ? base + uint64_t{partials.step_bytes / 4} * uint32_t(min(i, count - 1)) : first;
#pragma unroll
      for (int w = 0; w < Width; ++w)
        loaded[i][w] = *reinterpret_cast<const float4*>(from + 4 * kLanes * w);
    }
    row_max = warp_reduce<MaxSplits>(statistics.x, [](float a, float b) { return fmaxf(a, b); });
    const float lane_weight = lane_split < count ? fast_exp2(statistics.x - row_max) : 0;
    row_sum =
        warp_reduce<MaxSplits>(lane_weight * statistics.y, [](float a, float b) { return a + b; });
#pragma unroll
    for (int i = 0; i < MaxSplits; ++i) {
      const float weight = __shfl_sync(kAllLanes, lane_weight, i, MaxSplits);
#pragma unroll
      for (int w = 0; w < Width; ++w) add_weighted(values[w], weight, loaded[i][w]);
    }
  }

  PAGEDKV_DEVICE void store(PartialRow<Channels>& target) const {
#pragma unroll
    for (int w = 0; w < Width; ++w)
      *reinterpret_cast<float4*>(target.values + channel(w)) = values[w];
    if (channel(0) == 0) *reinterpret_cast<float2*>(&target.row_max) = {row_max, row_sum};
  }
};

// The factor that normalises a row's output, and its LSE, including the attention sink.
struct Normaliser {
  float factor, lse;

  PAGEDKV_DEVICE Normaliser(float row_max, float row_sum, float sink = -infinity()) {
    const float new_max = fmaxf(row_max, sink);
    const float weight = fast_exp2(row_max - new_max);
    const float denominator = row_sum * weight + fast_exp2(sink - new_max);
    factor = denominator == 0 ? 0 : weight * fast_reciprocal(denominator);
    lse = (new_max + __log2f(denominator)) * kLn2;
  }
};

template <class Element>
PAGEDKV_DEVICE void store_four(char* row, int channel, float4 x, float factor) {
  *reinterpret_cast<uint2*>(row + 2 * channel) = {Element::pack(x.x * factor, x.y * factor),
                                                  Element::pack(x.z * factor, x.w * factor)};
}

}  // namespace pagedkv
