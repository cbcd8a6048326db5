// The epilogue of both prefill mainloops: stores the output, or a partial result and combines it.
#pragma once

#include "attention/common/counters.cuh"
#include "attention/epilogue/combine_tree.cuh"
#include "attention/scheduler/prefill_split.cuh"

namespace pagedkv {

// The partial results of a split work tile, starting at `row`.
template <class Config>
PAGEDKV_DEVICE Partials<Config::kValueDim> get_prefill_partials(const AttentionParams& p,
                                                                const WorkTile& work, int row) {
  using Row = PartialRow<Config::kValueDim>;
  Row* const first = reinterpret_cast<Row*>(p.partials) +
                     (p.first_prefill_partial + work.first_slot * p.prefill_slot_rows + row);
  return {first, first, uint32_t(p.prefill_slot_rows * sizeof(Row))};
}

// Each split stores its `WorkTile` here, which saves the grid-wide combine a search of the queue.
template <class Config>
PAGEDKV_DEVICE WorkTile* get_slot_work_tile(const AttentionParams& p, int slot) {
  using Row = PartialRow<Config::kValueDim>;
  static_assert(sizeof(WorkTile) <= sizeof(Row));
  return reinterpret_cast<WorkTile*>(reinterpret_cast<Row*>(p.partials) +
                                     (p.first_work_tile_row + slot));
}

// The splits that the combine tree leaves to the grid-wide combine: every (1 << shift)th.
struct RemainingSplits {
  int count;
  int shift = 0;

  PAGEDKV_DEVICE explicit RemainingSplits(int split_count) : count(split_count) {
    static_assert(kPrefillFanIn == 4);
    for (; count > kMaxGridCombineSplits; shift += 2) count = (count + 3) >> 2;
  }
};

// Whether the work tile needs no combine.
PAGEDKV_DEVICE bool writes_output_directly(const WorkTile& work) {
  return work.split_count == 1 && !work.uses_grid_combine;
}

// Stores the rows of the worker's warp number `warp`. The optional `staging` is its query tile.
template <class Config, int MTiles, int Chunks, class... Staging>
PAGEDKV_DEVICE void run_prefill_epilogue(const AttentionParams& p, const WorkTile& work,
                                         const Counters& counters, int warp,
                                         const float (&out)[MTiles][Chunks][4],
                                         const OnlineSoftmax (&softmax)[MTiles],
                                         Staging... staging) {
  using Row = PartialRow<8 * Chunks>;
  const int first_row = prevent_hoisting(16 * MTiles * warp);
  const Range rows{first_row, warp_uniform(min(first_row + 16 * MTiles, work.row_count))};
  if (warp_any(rows.size() == 0)) return;
  if (__builtin_expect(warp_any(writes_output_directly(work)), true)) {
#pragma unroll
    for (int m = 0; m < MTiles; ++m) {
      store_rows<Config>(p, work, rows.begin + 16 * m, out[m], softmax[m], staging...);
    }
    return;
  }
  const auto partials = get_prefill_partials<Config>(p, work, rows.begin);
  Row* const cascade_rows = get_combine_target<Config>(p, work, rows.begin);
  Row* const target = work.split_count == 1 ? cascade_rows : partials[work.split_index];
#pragma unroll
  for (int m = 0; m < MTiles; ++m) {
    store_partial_rows(target + 16 * m, rows.size() - 16 * m, out[m], softmax[m],
                       work.seq.is_invalid());
  }
  const int vector = reread_lane_index();
  if (warp == 0 && work.split_count > 1 && 16 * vector < sizeof work) {
    reinterpret_cast<int4*>(
        get_slot_work_tile<Config>(p, work.first_slot + work.split_index))[vector] =
        reinterpret_cast<const int4*>(&work)[vector];
  }
  if (cascade_rows && work.split_index == 0 && lane_index() < rows.size()) {
    const RemainingSplits remaining(work.split_count);
    cascade_rows[lane_index()].sources = {
        uint32_t(target + lane_index() - reinterpret_cast<Row*>(p.partials)),
        uint32_t(remaining.count), partials.step_bytes << remaining.shift};
  }
  constexpr int kWarps = Config::kPrefill.warp_count;
  combine_splits<Config, kPrefillFanIn, std::min(8, Chunks / 2)>(
      p, work, rows, Worker{warp_index(), 1, 0}, partials, nullptr,
      counters.prefill_splits(p) + work.first_slot * kWarps + warp, kWarps,
      warp_uniform(work.uses_grid_combine) ? kMaxGridCombineSplits : 1);
}

}  // namespace pagedkv
