// The split-KV combine: a reduction tree in which the last split to arrive does each step.
#pragma once

#include "attention/common/named_barriers.cuh"
#include "attention/epilogue/store.cuh"

namespace pagedkv {

// A worker combines `count` partial results for each of `rows`. The result goes to `target`, which
// may be one of the inputs, or to the output if `target` is null. Row 0 of `partials` and of
// `target` is `rows.begin`.
template <class Config, int MaxSplits, int Width, int Channels>
PAGEDKV_DEVICE void combine_rows(const AttentionParams& p, const WorkTile& work, Range rows,
                                 Worker worker, int count, Partials<Channels> partials,
                                 PartialRow<Channels>* target) {
  using Combined = CombinedRow<Channels, Width>;
  constexpr int kRowsPerStep = 32 / Combined::kLanes;
  constexpr int kSmallSplitCount = MaxSplits > 8 ? 8 : 2;
  const int row_count = warp_uniform(rows.end - rows.begin);
#pragma unroll 1
  for (int first = worker.warp_rank * kRowsPerStep; first < row_count;
       first += worker.warp_count * kRowsPerStep) {
    const int requested_row = first + lane_index() / Combined::kLanes;
    const int row = min(requested_row, row_count - 1);
    const RowId row_id = work.get_row_id(p, rows.begin + row);
    const float sink = load_sink(p, row_id);
    Combined combined;
    if (count > kSmallSplitCount) {
      combined.template combine<MaxSplits>(partials, count, row);
    } else {
      combined.template combine<kSmallSplitCount>(partials, count, row);
    }
    __syncwarp();
    if (warp_any(target != nullptr)) {
      if (requested_row == row) combined.store(target[row]);
      __syncwarp();
      continue;
    }
    store_combined<Config>(p, work, row_id, sink, combined, requested_row == row);
    __syncwarp();
  }
}

// Call after storing `partials[work.split_index]`. The last of every `FanIn` splits to arrive
// combines them, and so on up a tree. No CTA waits, and the order of the summation is fixed. Split
// i owns `counters[i * counter_step]`, and `target` is as in `combine_rows`. The tree stops once at
// most `max_remaining` results are left.
template <class Config, int FanIn, int Width, int Channels>
PAGEDKV_DEVICE void combine_splits(const AttentionParams& p, const WorkTile& work, Range rows,
                                   Worker worker, Partials<Channels> partials,
                                   typename Partials<Channels>::Row* target, uint32_t* counters,
                                   int counter_step, int max_remaining = 1) {
  constexpr int kBits = FanIn == 16 ? 4 : FanIn == 8 ? 3 : 2;
  static_assert(1 << kBits == FanIn);
  const int split_index = warp_uniform(work.split_index);
  const int split_count = warp_uniform(work.split_count);
#pragma unroll 1
  for (int level = 0; max_remaining << level < split_count; level += kBits) {
    const int first = split_index >> (level + kBits) << (level + kBits);
    const int count = min(FanIn, ((split_count - first - 1) >> level) + 1);
    if (count == 1) continue;
    // A split is the second of a group at only one level, so that group can use its counter.
    uint32_t* counter = counters + (first + (1 << level)) * counter_step;
    worker.barrier().sync();
    const bool last = worker.warp_rank == 0 && lane_index() == 0 && arrive_last(counter, count);
    if (!warp_any(worker.barrier().sync_any(last))) return;
    const Partials<Channels> combine_group = partials.subsample(level, first);
    combine_rows<Config, FanIn, Width>(
        p, work, rows, worker, count, combine_group,
        FanIn << level >= split_count ? target : combine_group.first);
  }
}

}  // namespace pagedkv
