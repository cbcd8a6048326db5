// The split-KV combine of the MLA kernel. A partial result has up to 128 KiB, too much for the last
// CTA to read alone. So idle CTAs spin briefly, and all CTAs that observe the last arrival claim
// tasks of a few rows each. Progress never depends on those helpers, and the order of the summation
// is fixed.
#pragma once

#include "attention/epilogue/combine_tree.cuh"
#include "attention/tuning/tile_config.h"

namespace pagedkv {

using MlaRow = PartialRow<kMlaValueDim>;

template <class Config>
class MlaCombine {
 public:
  static constexpr int kWarps = 8;
  static constexpr int kCounters = 2;

  // The first `kWarps` warps call this after storing `partials[work.split_index]`.
  PAGEDKV_DEVICE void run(const AttentionParams& p, const WorkTile& work,
                          Partials<kMlaValueDim> partials, uint32_t* counters, bool idle) {
    constexpr int kMinReads = 32;
    constexpr int kSpinLimit = 64;
    const int row_count = warp_uniform(work.row_count);
    const int count = warp_uniform(work.split_count);
    const int rows_per_task = small_quotient(max(row_count, kMinReads) - 1, count) + 1;
    const int task_count = small_quotient(row_count - 1, rows_per_task) + 1;
    const bool is_single_task = warp_any(task_count == 1);
    bool complete = false;
    barrier().sync();
    if (threadIdx.x == 0) {
      complete = arrive_last(counters, count);
#pragma unroll 1
      for (int i = idle && !is_single_task ? kSpinLimit : 0; i && !complete; --i)
        complete = all_arrived(counters);
    }
#pragma unroll 1
    do {
      if (threadIdx.x == 0)
        task_index_ =
            is_single_task ? !complete : claim_task(counters + 1, task_count, count, complete);
      // One barrier would suffice. The second is for racecheck, as in `publish_speculation`.
      barrier().sync();
      make_barrier(CommonBarrier::LastWorker, 32 * kWarps).sync();
      const int first = warp_uniform(task_index_) * rows_per_task;
      barrier().sync();
      if (warp_any(first >= row_count)) return;
      combine(p, work, {first, min(first + rows_per_task, row_count)}, partials, count);
    } while (!is_single_task);
  }

 private:
  static PAGEDKV_DEVICE NamedBarrier barrier() { return Worker{0, kWarps, 0}.barrier(); }

  // The counter's low half counts claims, and its high half the splits that decline to help. Every
  // split ends with one failed claim or one decline, so the last can tell that it is last, and
  // resets the counter.
  static PAGEDKV_DEVICE int claim_task(uint32_t* counter, int task_count, int split_count,
                                       bool predicate) {
    const uint32_t earlier = atomicAdd(counter, predicate ? 1 : 1 << 16);
    const int claimed = earlier & 0xffff;
    if (claimed + (earlier >> 16) == task_count + split_count - 1) *counter = 0;
    return predicate ? claimed : task_count;
  }

  static PAGEDKV_DEVICE Partials<kMlaValueDim> from_row(Partials<kMlaValueDim> partials, int row) {
    return {partials.first + row, partials.base + row, partials.step_bytes};
  }

  // A tree with fan-in 4: a warp combines four splits of one row into the first of them.
  static PAGEDKV_DEVICE void combine(const AttentionParams& p, const WorkTile& work, Range rows,
                                     Partials<kMlaValueDim> partials, int split_count) {
    // Two splits leave enough registers for two rows at a time.
    if (warp_any(split_count == 2)) {
      combine_rows<Config, 2, 8, kMlaValueDim>(p, work, rows, Worker{0, kWarps, warp_index()}, 2,
                                               from_row(partials, rows.begin), nullptr);
      return;
    }
#pragma unroll 1
    for (int level = 0; 1 << level < split_count; level += 2) {
      const int group_count = ((split_count - 1) >> (level + 2)) + 1;
      if (level) barrier().sync();
#pragma unroll 1
      for (int task = warp_index(); warp_any(task < group_count * rows.size()); task += kWarps) {
        const int index = small_quotient(task, group_count);
        const int row = rows.begin + index;
        const int first = (task - index * group_count) << (level + 2);
        const auto combine_group = from_row(partials.subsample(level, first), row);
        combine_rows<Config, 4, 4>(p, work, {row, row + 1}, Worker{0, 1, 0},
                                   warp_uniform(min(4, ((split_count - first - 1) >> level) + 1)),
                                   combine_group, group_count > 1 ? combine_group.first : nullptr);
      }
    }
  }

  int task_index_;
};

}  // namespace pagedkv
