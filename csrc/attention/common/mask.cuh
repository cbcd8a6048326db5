// Element-wise masks on a warp's scores: causal, sliding window and tree.
#pragma once

#include "arch/mma.cuh"
#include "attention/common/work_tile.cuh"

namespace pagedkv {

// The distance from a lane's first key to its `i`th, which folds to a constant.
PAGEDKV_DEVICE int get_key_offset(int i) { return Fragment::key(i / 2) - Fragment::key(0) + i % 2; }

// Masks the keys after each row's visible range and, with `BothEnds`, those before it. The score is
// overwritten, not added to, because a masked key may hold NaN.
template <bool BothEnds, int N>
PAGEDKV_DEVICE void apply_range_mask(const AttentionParams& p, const WorkTile& work,
                                     float (&s)[N][4], int first_row, int first_key) {
  const int lane = reread_lane_index();
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int query = work.get_query_index(p, first_row + Fragment::row(h, lane));
    const Range visible_keys = work.seq.get_visible_keys(p, query, query);
    const int lane_key = first_key + Fragment::key(0, lane);
    const Range lane_visible{visible_keys.begin - lane_key, max(visible_keys.end, 0) - lane_key};
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      if (get_key_offset(i) >= lane_visible.end ||
          (BothEnds && get_key_offset(i) < lane_visible.begin))
        s[i / 2][2 * h + i % 2] = -infinity();
    }
  }
}

template <int N>
PAGEDKV_DEVICE void apply_tree_mask(const AttentionParams& p, const WorkTile& work,
                                    float (&s)[N][4], int first_row, int first_key) {
  const int lane = reread_lane_index();
  const int lane_key = first_key + Fragment::key(0, lane) - work.seq.position;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int token = work.get_row_id(p, first_row + Fragment::row(h, lane)).token;
    const uint64_t masked_bits = ~*reinterpret_cast<const uint64_t*>(p.tree_mask.at(token));
    uint32_t bits = 0;  // the mask of the next 32 keys, of which this lane holds eight
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const int from = lane_key + get_key_offset(i);
      if (i % 8 == 0) {
        bits = from >= 64 || from <= -32 ? 0
               : from >= 0               ? masked_bits >> from
                                         : masked_bits << -from;
      }
      if (bits >> get_key_offset(i % 8) & 1) s[i / 2][2 * h + i % 2] = -infinity();
    }
  }
}

}  // namespace pagedkv
