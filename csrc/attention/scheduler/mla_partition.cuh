// The stream-K partitioning of the MLA kernel. Lengths and costs are in KV tiles.
//
// An output tile is one row tile of one KV head. A partition has one CTA for each of several output
// tiles, so that they read the same keys at the same time. It needs one or more passes over a
// sequence to cover all its output tiles. The passes of all sequences are concatenated, and each
// partition takes an equal range.
#pragma once

#include <algorithm>

#include "arch/numeric.cuh"
#include "attention/common/sequence.cuh"
#include "attention/tuning/cost_model.h"

namespace pagedkv {

constexpr int kMlaWorkTileCost = get_cost_model(kCompiledArch).mla.work_tile;
// With batch invariance, the maximum number of partial rows over all splits of an output tile.
constexpr int kInvariantRows = 512;

struct MlaPartitions {
  int count;
  FastDivmod width;
  int slot_rows;  // rows in each of a CTA's two scratch slots

  // `width`, the number of CTAs per partition, fits a sequence with the mean number of queries.
  MlaPartitions(const AttentionParams& p, int tile_rows) {
    constexpr int kMaxWidth = 8;
    const int query_count = p.cu_seqlens_q ? std::max(1, p.token_count / p.sequence_count) : 1;
    const int output_tile_count =
        p.k.head_count * ceil_div(query_count * p.gqa_group_size.value, tile_rows);
    width = FastDivmod(
        std::min(ceil_div(output_tile_count, ceil_div(output_tile_count, kMaxWidth)), p.cta_count));
    count = p.cta_count / width.value;
    slot_rows = p.max_invariant_splits ? kInvariantRows : std::min(p.get_max_rows(), tile_rows);
  }
  PAGEDKV_HOST_DEVICE int cta_count() const { return count * width.value; }
};

// `total` / `divisor`, rounded up, and at least 1.
PAGEDKV_DEVICE int ceil_div_positive(int total, int divisor) {
  return quotient(max(total, 1) - 1, divisor) + 1;
}

// The `count` passes of one sequence.
template <class Config>
struct MlaSequenceWork {
  Sequence seq;
  Range tiles;
  int row_tile_count, count;
  int size;            // the length of each pass
  int split_size = 0;  // set with batch invariance, and depends only on the sequence

  PAGEDKV_DEVICE MlaSequenceWork(const AttentionParams& p, const MlaPartitions& partitions,
                                 const Sequence& seq)
      : seq(seq),
        tiles(seq.get_visible_keys(p).template get_tiles<Config::kKeys>()),
        size(tiles.size()) {
    const int row_count = seq.row_count(p);
    row_tile_count = ceil_div<uint32_t>(row_count, Config::kRows);
    count = partitions.width.divide(row_tile_count * p.k.head_count + partitions.width.value - 1);
    if (!p.max_invariant_splits) return;
    // Splits with more rows cost more to combine, so they are made longer.
    constexpr int kKeysPerRow = get_cost_model(Config::kTuning.arch).mla.invariant_keys_per_row;
    const int height = min(max(row_count, 16), Config::kRows);
    const int requested_splits =
        ceil_div_positive(size, ceil_div(kKeysPerRow * height, Config::kKeys));
    split_size =
        ceil_div_positive(size, min(requested_splits, small_quotient(kInvariantRows, height)));
    size = ceil_div_positive(size, split_size) * (split_size + kMlaWorkTileCost) - kMlaWorkTileCost;
  }
};

// Totals over the passes of some sequences.
struct MlaTotals {
  int pass_count, size, max_tiles, errors;
  float approximate_length;  // a float, so that it cannot overflow

  template <class SequenceWork>
  PAGEDKV_DEVICE void add(const SequenceWork& local) {
    *this = {pass_count + local.count, size + local.count * local.size,
             max(max_tiles, local.count ? local.size : 0), max(errors, local.seq.errors),
             fmaf(local.count, local.size + kMlaWorkTileCost, approximate_length)};
  }
  PAGEDKV_DEVICE MlaTotals reduce_over_warp() const {
    const float length = warp_sum(approximate_length);
    return {warp_sum(pass_count), warp_sum(size), warp_max(max_tiles),
            length < 1 << 28 ? warp_max(errors) : Sequence::kInvalidOffsets, length};
  }
};

// If `uniform_length` is 0, each pass occupies its length plus a gap for the next one's fixed cost.
// Otherwise all passes occupy `uniform_length`, which the partitions' ranges divide evenly.
struct MlaSchedule {
  int uniform_length, tiles_per_partition;

  PAGEDKV_DEVICE int length(int pass_count, int size) const {
    return uniform_length ? pass_count * uniform_length : size + pass_count * kMlaWorkTileCost;
  }
};

// Each lane evaluates the cost model for one candidate: uniform lengths in lanes 0 to 15 and actual
// lengths in the others, each with a different limit on the splits of a pass.
template <class Config>
PAGEDKV_DEVICE MlaSchedule select_mla_schedule(const AttentionParams& p,
                                               const MlaPartitions& partitions, MlaTotals batch) {
  constexpr CostModel::Mla kCosts = get_cost_model(Config::kTuning.arch).mla;
  constexpr float kCombineLevel = kCosts.combine_level / Config::kKeys;
  constexpr float kRow = kCosts.partial_row / Config::kKeys;
  MlaSchedule schedule{};
  schedule.tiles_per_partition =
      ceil_div_positive(schedule.length(batch.pass_count, batch.size), partitions.count);
  if (p.max_invariant_splits) return schedule;

  int split_count = 1 << lane_index() % 16;
  int moved_rows = partitions.slot_rows;
  float critical_path;
  if (lane_index() < 16) {
    split_count = max(1, min(split_count, quotient(partitions.count, max(batch.pass_count, 1))));
    const int split_size = ceil_div_positive(batch.max_tiles, split_count);
    const int waves = ceil_div_positive(batch.pass_count, partitions.count);
    schedule = {split_size * split_count, split_size * waves};
    critical_path = fmaf(waves, split_size + kMlaWorkTileCost, -kMlaWorkTileCost);
  } else {
    schedule.tiles_per_partition =
        max(schedule.tiles_per_partition, ceil_div_positive(batch.max_tiles, split_count));
    critical_path = schedule.tiles_per_partition;
    split_count = ceil_div_positive(batch.max_tiles, schedule.tiles_per_partition) + 1;
    moved_rows *= 3;
  }
  float cost = fmaxf(critical_path,
                     batch.size * fast_reciprocal(kCosts.saturating_fraction * partitions.count)) +
               kCosts.exposed_path * critical_path;
  if (split_count > 1) {
    cost += kCombineLevel * (2 + ceilf(0.5f * __log2f(split_count))) +
            kRow * (moved_rows + max(partitions.slot_rows, split_count));
  }
  const int best = find_min_cost_lane(cost);
  return {__shfl_sync(kAllLanes, schedule.uniform_length, best),
          __shfl_sync(kAllLanes, schedule.tiles_per_partition, best)};
}

}  // namespace pagedkv
