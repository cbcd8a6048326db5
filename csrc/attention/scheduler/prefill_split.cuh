// Divides a prefill sequence into work tiles: each row tile of each KV head, against all its keys
// or one split of them. Costs are in KV tiles.
//
// The scheduler and the queue must agree on every count. So the arithmetic uses explicit
// intrinsics, and leaves no multiplication that the compiler could fuse in only one of them.
#pragma once

#include "arch/numeric.cuh"
#include "attention/common/sequence.cuh"
#include "attention/tuning/cost_model.h"

namespace pagedkv {

// Longest processing time first, so that short work tiles fill the gaps at the end. A split can be
// as long as a worker's whole load. The shortest are the early rows of causal prompts.
enum Priority { kLongSplits, kShortSplits, kLong, kShort, kEarlyRows, kPriorityCount };

// Splitting never creates more work tiles per worker than this, which bounds the scratch buffer.
constexpr int kMaxWaves = 3;
constexpr int kPrefillFanIn = 4;
// The grid-wide combine takes one more input, a member's suffix partial.
constexpr int kMaxGridCombineSplits = 15;

template <class Config>
struct PrefillSplit {
  static constexpr int kRows = Config::kPrefill.row_count();
  static constexpr int kKeys = Config::kPrefill.key_count;
  static constexpr CostModel::Prefill kCosts = get_cost_model(Config::kTuning.arch).prefill;
  static constexpr float kTile = 128.f / kKeys;  // the cost model's unit, in this instance's tiles
  static constexpr float kStart = kCosts.work_tile * kTile;
  static constexpr float kPartialStore = kCosts.partial_store * kTile;
  static constexpr float kGridBarrier = kCosts.grid_barrier * kTile;
  static constexpr float kLargePrefixDemand = kCosts.large_prefix_demand;
  static constexpr float kSmallPrefixDemand = kCosts.small_prefix_demand;

  int row_tile_count, head_pass_count;
  float fill;  // the fraction of a tile's rows in use
  bool is_prefix_group;
  float max_tiles, mean_tiles;

  PAGEDKV_DEVICE PrefillSplit(const AttentionParams& p, const Sequence& seq) {
    const int row_count = seq.row_count(p);
    const int last = seq.query_count - 1;
    row_tile_count = ceil_div<uint32_t>(row_count, kRows);
    head_pass_count = p.k.head_count * p.value_pass_count;
    fill = min(row_count, kRows) * (1.f / kRows);
    is_prefix_group = seq.is_prefix_group;
    max_tiles = seq.get_visible_keys(p, last, last).template get_tiles<kKeys>().size();
    mean_tiles = seq.get_visible_keys(p, last / 2, last / 2).template get_tiles<kKeys>().size();
    max_tiles = fmaxf(max_tiles, mean_tiles);
  }

  PAGEDKV_DEVICE float get_cost() const {
    return __fmul_rn(row_tile_count * head_pass_count, mean_tiles + kStart);
  }

  // The cost with which this competes against decode for CTAs. A prefix group's keys come from
  // DRAM, and on an H100 two stages hide that latency only while a single warpgroup has rows.
  PAGEDKV_DEVICE float get_demand() const {
    return get_cost() * (!is_prefix_group || !Config::kTuning.uses_wgmma() ? 1
                         : fill > 0.5f                                     ? kLargePrefixDemand
                                                                           : kSmallPrefixDemand);
  }

  PAGEDKV_DEVICE bool is_uniform_length() const {
    return __fmul_rn(mean_tiles, 1.25f) >= max_tiles;
  }

  // Whether the splits are left to the grid-wide combine, because the last CTA to arrive would need
  // several microseconds to read them alone.
  PAGEDKV_DEVICE bool uses_grid_combine(float split_count) const {
    return is_prefix_group || split_count > kPrefillFanIn ||
           (split_count > 1 && __fmul_rn(fill, split_count) > 1);
  }

  // `cost_per_worker` assumes a perfect balance. Work tiles of equal length run in waves, so this
  // searches for the split count that best fills a few whole waves.
  PAGEDKV_DEVICE int get_split_count(const AttentionParams& p, float cost_per_worker) const {
    constexpr float kRounding = 0.999f;
    const float wave_count =
        __fmul_rn(__fmul_rn(cost_per_worker, kRounding), fast_reciprocal(mean_tiles + kStart));
    if (2 * wave_count > kMaxWaves || p.max_invariant_splits) return 1;
    const float unsplit_time = max_tiles + kStart;
    float min_time = is_uniform_length() ? __fmul_rn(ceilf(wave_count), unsplit_time)
                                         : fmaxf(cost_per_worker, unsplit_time);
    int best = 1;
    const float one_wave = fast_reciprocal(wave_count);
    const float overhead = fmaf(fill, kPartialStore, kStart);
#pragma unroll
    for (int waves = 1; waves <= kMaxWaves; ++waves) {
      float split_count = fminf(floorf(__fmul_rn(waves, one_wave)), max_tiles);
      if (split_count <= 1.5f * kMaxGridCombineSplits)
        split_count = fminf(split_count, kMaxGridCombineSplits);
      const float split_time =
          ceilf(__fmul_rn(max_tiles, fast_reciprocal(split_count)) - 0.01f) + overhead;
      // A CTA combines one tile per wave, after one level of the tree if there are too many splits.
      const float tiles = split_count > kMaxGridCombineSplits ? waves + kPrefillFanIn : waves;
      const float combine_time =
          fmaf(__fmul_rn(fill, tiles), kPartialStore, is_prefix_group ? 0 : kGridBarrier);
      const float time = fmaf(ceilf(__fmul_rn(split_count, wave_count)), split_time, combine_time);
      if (split_count >= 2 && time < min_time) {
        min_time = time;
        best = split_count;
      }
    }
    return best;
  }

  // The row tiles that have this priority.
  PAGEDKV_DEVICE Range get_row_tiles(int priority, float cost_per_worker, int split_count) const {
    const int early_tile_count = split_count > 1 || is_uniform_length() ? 0 : row_tile_count / 4;
    const int split_priority = __fmul_rn(1.5f, max_tiles) > __fmul_rn(cost_per_worker, split_count)
                                   ? kLongSplits
                                   : kShortSplits;
    const int late_priority = split_count > 1                   ? split_priority
                              : 4 * max_tiles > cost_per_worker ? kLong
                                                                : kShort;
    return priority == kEarlyRows
               ? Range{0, early_tile_count}
               : Range{early_tile_count,
                       priority == late_priority ? row_tile_count : early_tile_count};
  }
  PAGEDKV_DEVICE int count_work_tiles(int priority, float cost_per_worker, int split_count) const {
    return get_row_tiles(priority, cost_per_worker, split_count).size() * head_pass_count *
           split_count;
  }
};

}  // namespace pagedkv
