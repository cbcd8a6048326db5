// Turns QK scores into logits: scale, softcap, ALiBi, and then the masks of mask.cuh.
#pragma once

#include "arch/mma.cuh"
#include "attention/common/mask.cuh"
#include "attention/common/work_tile.cuh"

namespace pagedkv {

// Returns NaN if the fp8 scale of the keys or of the values is invalid, which makes the rows NaN.
template <class Config>
PAGEDKV_DEVICE float load_key_scale(const AttentionParams& p, const WorkTile& work) {
  return load_scales<Config::kStorage>(p, work.kv_head).k;
}

// The modifiers and masks for the rows of one warp or warpgroup. Logits are in base 2.
class ScoreModifier {
 public:
  PAGEDKV_DEVICE ScoreModifier(const AttentionParams& p, const WorkTile& work, int first_row,
                               int row_count, float key_scale)
      : scale_(p.scale * kLog2E * key_scale),
        modified_(p.softcap > 0 || p.alibi_slopes || !(scale_ > 0)) {
    const int first = work.get_query_index(p, first_row);
    const int last = work.get_query_index(p, first_row + row_count - 1);
    visible_to_all_ = work.seq.get_visible_keys(p, last, first);
    if (p.tree_mask) visible_to_all_.end = min(visible_to_all_.end, work.seq.position);
  }

  PAGEDKV_DEVICE bool is_visible_to_all(Range keys) const { return visible_to_all_.contains(keys); }

  // The keys that need no mask or modifier: their logits are the scores times `scale()`.
  PAGEDKV_DEVICE Range unmodified_keys() const { return modified_ ? Range{0, 0} : visible_to_all_; }
  PAGEDKV_DEVICE float scale() const { return scale_; }

  // Modifies the scores `s` of the rows from `first_row` on. Returns a positive factor that is
  // still to be applied, because the softmax folds that multiplication into an FMA.
  template <int MTiles, int N>
  PAGEDKV_DEVICE float apply(const AttentionParams& p, const WorkTile& work,
                             float (&s)[MTiles][N][4], int first_row, int first_key) const {
    const bool fully_visible = is_visible_to_all({first_key, first_key + 8 * N});
    if (__builtin_expect(warp_any(fully_visible && !modified_), true)) return scale_;
    // Keeps the code below from holding registers on the fast path.
    first_row = prevent_hoisting(first_row);
    float factor = scale_;
    if (p.softcap > 0) {
      const float inner = factor * fast_reciprocal(p.softcap * kLog2E);
      for_each_element(s, [&](float& x, int, int) { x = fast_tanh(x * inner); });
      factor = p.softcap * kLog2E;
    }
    if (warp_any(p.alibi_slopes || !(factor > 0))) {
      for_each_m_tile(s, [&](auto& m_tile, int m) {
        apply_scale_and_alibi(p, work, m_tile, first_row + 16 * m, first_key, factor);
      });
      factor = 1;
    }
    if (warp_any(first_key < visible_to_all_.begin)) {
      for_each_m_tile(s, [&](auto& m_tile, int m) {
        apply_range_mask<true>(p, work, m_tile, first_row + 16 * m, first_key);
      });
    } else if (warp_any(!fully_visible)) {
      for_each_m_tile(s, [&](auto& m_tile, int m) {
        apply_range_mask<false>(p, work, m_tile, first_row + 16 * m, first_key);
      });
    }
    if (__builtin_expect(bool(p.tree_mask), false) && warp_any(!fully_visible)) {
      for_each_m_tile(s, [&](auto& m_tile, int m) {
        apply_tree_mask(p, work, m_tile, first_row + 16 * m, first_key);
      });
    }
    return factor;
  }

 private:
  template <int MTiles, int N, class Visit>
  static PAGEDKV_DEVICE void for_each_m_tile(float (&s)[MTiles][N][4], Visit visit) {
#pragma unroll
    for (int m = 0; m < MTiles; ++m) visit(s[m], m);
  }

  template <int N>
  static PAGEDKV_DEVICE void apply_scale_and_alibi(const AttentionParams& p, const WorkTile& work,
                                                   float (&s)[N][4], int first_row, int first_key,
                                                   float factor) {
    const int lane = reread_lane_index();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = first_row + Fragment::row(h, lane);
      const float slope =
          p.alibi_slopes ? p.alibi_slopes.at(work.seq.index, work.get_row_id(p, row).head) * kLog2E
                         : 0;
      const float distance =
          work.seq.position + work.get_query_index(p, row) - first_key - Fragment::key(0, lane);
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        float& x = s[i / 2][2 * h + i % 2];
        x = x * factor - slope * fabsf(distance - get_key_offset(i));
      }
    }
  }

  float scale_;
  bool modified_;
  Range visible_to_all_;
};

}  // namespace pagedkv
