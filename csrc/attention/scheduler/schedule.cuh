// The schedule of a batch, as it is stored in shared memory and in a plan.
#pragma once

#include "attention/common/named_barriers.cuh"
#include "attention/scheduler/decode_partition.cuh"
#include "attention/scheduler/prefill_split.cuh"

namespace pagedkv {

// Totals over the contiguous range of sequences that one warp scans.
struct alignas(16) WarpTotals {
  DecodeTotals decode;
  int work_tile_counts[kPriorityCount];
  float prefill_cost, prefill_demand;
  uint16_t member_count;
  uint16_t optional_count;  // decode sequences that could take the prefill path; saturates

  PAGEDKV_DEVICE int split_count() const {
    return work_tile_counts[kLongSplits] + work_tile_counts[kShortSplits];
  }
  PAGEDKV_DEVICE int work_tile_count() const {
    return split_count() + work_tile_counts[kLong] + work_tile_counts[kShort] +
           work_tile_counts[kEarlyRows];
  }
};

struct alignas(16) ScheduleSummary {
  DecodeSchedule decode;
  float prefill_cost_per_worker;  // 0 if there is no prefill work
  int errors;                     // the most severe of any sequence
  int member_count;               // query tokens that use a shared prefix
  int needs_grid_combine;         // whether any work tile has `uses_grid_combine`
};

struct Schedule {
  WarpTotals warp_totals[kMaxComputeWarps];
  ScheduleSummary summary;
};

constexpr int kScheduleVectors = sizeof(Schedule) / sizeof(int4);

// Whether `seq`, or the prefix group that it leads, goes to the prefill queue.
PAGEDKV_DEVICE bool is_prefill_work(const AttentionParams& p, const Sequence& seq,
                                    int max_decode_rows) {
  return seq.row_count(p) > max_decode_rows || seq.group_member_count;
}

template <class Config>
PAGEDKV_DEVICE Range get_decode_kv_tiles(const AttentionParams& p, const Sequence& seq,
                                         int max_decode_rows) {
  const Range tiles = seq.get_visible_keys(p).template get_tiles<Config::kDecode.key_count>();
  return seq.query_count == 0 || seq.row_count(p) > max_decode_rows ? Range{0, 0} : tiles;
}

}  // namespace pagedkv
