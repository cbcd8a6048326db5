// Selects the split-KV strategy of the decode phase, whose time is that of reading the cache.
//
// An output tile is one row tile of one KV head. A worker of 1, 2, 4 or 8 warps processes the KV
// tiles of one output tile in round-robin order. A partition has one worker per output tile, all on
// the same keys, so that all heads of a page are read at about the same time.
#pragma once

#include "arch/numeric.cuh"
#include "arch/warp.cuh"
#include "attention/common/sequence.cuh"
#include "attention/tuning/cost_model.h"

namespace pagedkv {

// Totals over some decode sequences.
struct DecodeTotals {
  int tile_count, count, max_tiles, max_rows;  // `count` is the sum of `get_min_splits`

  PAGEDKV_DEVICE DecodeTotals reduce_over_warp() const {
    return {warp_sum(tile_count), warp_sum(count), warp_max(max_tiles), warp_max(max_rows)};
  }
};

struct DecodeSchedule {
  // The CTAs with the lowest ranks run decode. 0 if there is no decode work.
  int cta_count;
  int log2_worker_warps;
  int output_tile_count, partition_count;
  int max_rows;  // sequences with more rows go to the prefill queue
  // If `split_count` is positive, every sequence is split uniformly. 0 means stream-K: the
  // sequences are concatenated, each after a `gap` that models its fixed cost, and each partition
  // takes `tiles_per_partition` consecutive indices.
  int split_count, gap, tiles_per_partition;

  // In a mixed batch the decode CTAs are spread over the grid. Otherwise the ranks follow the
  // launch order, so that the CTAs that start first get the work.
  PAGEDKV_DEVICE int get_cta_rank(const AttentionParams& p, int cta_index = blockIdx.x) const {
    return cta_count > p.cta_count / 8 && cta_count < p.cta_count ? p.cta_order.permute(cta_index)
                                                                  : cta_index;
  }
};

// The number of splits that one step of the combine tree reduces.
template <class Config>
constexpr int kDecodeFanIn = Config::kValueDim <= 128 ? 16 : 8;

// With batch invariance, the split count depends only on the sequence's length, and a worker is a
// whole CTA. Small batches favour short splits and large ones long splits; the square root is a
// compromise.
template <class Config>
PAGEDKV_DEVICE int get_min_splits(const AttentionParams& p, int tile_count) {
  constexpr CostModel::Decode kCosts = get_cost_model(Config::kTuning.arch).decode;
  if (!p.max_invariant_splits) return tile_count > 0;
  const int steps = ceil_div(tile_count, Config::kDecode.worker_count);
  const float split_count =
      sqrtf(__fmul_rn(steps, p.max_invariant_splits * kCosts.invariant_split_density));
  return min(min(steps, p.max_invariant_splits), max(1, __float2int_rn(split_count)));
}

// Each lane evaluates the cost model for one of 16 candidates, four strategies times four worker
// sizes, and the cheapest is selected. The unit of cost is one warp's time for one KV tile.
template <class Config>
PAGEDKV_DEVICE DecodeSchedule select_decode_schedule(const AttentionParams& p, DecodeTotals totals,
                                                     int cta_count) {
  constexpr int kWarps = Config::kDecode.worker_count;
  constexpr int kFanIn = kDecodeFanIn<Config>;
  constexpr CostModel::Decode kCosts = get_cost_model(Config::kTuning.arch).decode;
  // Strategies: 0 no split, 1 a uniform split that one combine step can reduce, 2 a uniform split
  // over all partitions, 3 stream-K.
  const int log2_warps = lane_index() % 4;
  const int strategy = lane_index() / 4 % 4;
  const bool stream_k = strategy == 3;

  const int output_tile_count = p.k.head_count * p.value_pass_count *
                                ceil_div<uint32_t>(totals.max_rows, Config::kDecode.row_count());
  const int row_count = min(totals.max_rows, Config::kDecode.row_count());
  const int worker_count = max(1, cta_count * kWarps >> log2_warps);
  const int max_tiles = ((totals.max_tiles - 1) >> log2_warps) + 1;
  const int steps = ((totals.tile_count - 1) >> log2_warps) + 1;
  int partition_count = max(1, small_quotient(worker_count, output_tile_count));
  int split_count;
  float critical_path, overhead;
  if (stream_k) {
    partition_count = min(partition_count, steps + totals.count);
    const float work_tile_count = totals.count * fast_reciprocal(partition_count);
    critical_path = steps * fast_reciprocal(partition_count) + 0.5f * work_tile_count;
    overhead = (work_tile_count + 1) * kCosts.stream_k_work_tile;
    split_count =
        min(partition_count, 2 + int(max_tiles * fast_reciprocal(critical_path + overhead)));
  } else {
    const int max_splits = min(max_tiles, strategy == 0   ? 1
                                          : strategy == 1 ? kFanIn
                                                          : partition_count);
    split_count = max(1, min(small_quotient(partition_count, p.sequence_count), max_splits));
    const float extra_work_tiles =
        small_quotient(p.sequence_count * split_count - 1, partition_count);
    critical_path = small_quotient(max_tiles - 1, split_count) + 1;
    critical_path +=
        extra_work_tiles *
        (critical_path +
         kCosts.mean_length_weight * (steps * fast_reciprocal(p.sequence_count) - critical_path));
    overhead = (extra_work_tiles + 1) * kCosts.work_tile;
  }
  const float rounds = small_quotient(output_tile_count - 1, worker_count) + 1;
  critical_path *= rounds;
  overhead *= rounds;
  // Heads in the same cache line fetch it only once if they stay in step, as within one CTA.
  const float reread_factor =
      1 + (p.heads_share_cache_line ? kCosts.cache_line_reread * log2_warps : 0);
  const float memory = reread_factor * kCosts.saturated_step * totals.tile_count *
                       output_tile_count * fast_reciprocal(p.cta_count * kWarps);
  const int levels = (split_count > 1) + (split_count > kFanIn) + (split_count > kFanIn * kFanIn);
  const int passes = ((row_count - 1) >> (split_count <= 8 ? log2_warps + 2 : log2_warps)) + 1;
  const float combine_cost = levels ? levels * passes * kCosts.combine_pass +
                                          kCosts.combine_split * min(split_count, kFanIn)
                                    : 0;
  const float time = fmaxf(critical_path + overhead, memory) + kCosts.exposed_path * critical_path +
                     kCosts.exposed_overhead * overhead;
  const bool possible =
      p.max_invariant_splits ? stream_k && 1 << log2_warps == kWarps : 1 << log2_warps <= kWarps;
  const float cost = !possible ? infinity() : time + combine_cost;

  const int best = find_min_cost_lane(cost);
  DecodeSchedule schedule;
  schedule.cta_count = cta_count;
  schedule.log2_worker_warps = best % 4;
  schedule.output_tile_count = output_tile_count;
  schedule.max_rows = totals.max_rows;
  schedule.partition_count = __shfl_sync(kAllLanes, partition_count, best);
  schedule.split_count = __shfl_sync(kAllLanes, stream_k ? 0 : split_count, best);
  schedule.gap = (schedule.log2_worker_warps == 3 ? 3 : 4) << schedule.log2_worker_warps;
  schedule.tiles_per_partition = 1;
  if (warp_any(!schedule.split_count))
    schedule.tiles_per_partition =
        quotient(totals.tile_count + totals.count * schedule.gap - 1, schedule.partition_count) + 1;
  return schedule;
}

}  // namespace pagedkv
