// The grid-wide combine, the last phase of the persistent kernel. After a grid barrier, all CTAs
// divide the remaining reductions: the splits of large prefill work tiles, and the prefix and
// suffix partials of each row with a shared prefix.
#pragma once

#include "arch/grid_barrier.cuh"
#include "attention/common/block_table.cuh"
#include "attention/epilogue/prefill.cuh"
#include "attention/scheduler/prefill_queue.cuh"

namespace pagedkv {

// A lane keeps up to 32 loads in flight, so with fewer splits a warp combines more rows per step.
template <class Config, int MaxSplits>
constexpr int kGridCombineWidth = std::min(Config::kValueDim / 4, 32) / MaxSplits;

// Combines the prefix and suffix partials, at most `MaxSplits` per row, of some heads of one
// member.
template <class Config, int MaxSplits>
PAGEDKV_DEVICE void combine_cascade_rows(const AttentionParams& p, int member, int token,
                                         Range heads, bool stale) {
  using Row = PartialRow<Config::kValueDim>;
  using Combined = CombinedRow<Config::kValueDim, kGridCombineWidth<Config, MaxSplits>>;
  constexpr int kRowsPerStep = 32 / Combined::kLanes;
#pragma unroll 1
  for (int first = heads.begin + kRowsPerStep * warp_index(); first < heads.end;
       first += kRowsPerStep * Config::kWarps) {
    const int requested_head = first + lane_index() / Combined::kLanes;
    const RowId row_id{token, min(requested_head, heads.end - 1)};
    WorkTile work{};
    work.kv_head = p.gqa_group_size.divide(row_id.head);
    const int row = row_id.head - work.kv_head * p.gqa_group_size.value;
    auto sources = get_cascade_rows<Config>(p, 0, work.kv_head, member)[row].sources;
    // If the metadata changes during the launch, no CTA may have written these.
    if (!sources.is_within_bounds(p.partial_row_count)) sources = {0, 1, 0};
    const float sink = load_sink(p, row_id);
    char* const second =
        reinterpret_cast<char*>(reinterpret_cast<Row*>(p.partials) + sources.first);
    const Partials<Config::kValueDim> partials{
        get_cascade_rows<Config>(p, 1, work.kv_head, member) + row,
        reinterpret_cast<Row*>(second - sources.step_bytes), sources.step_bytes};
    Combined combined;
    combined.template combine<MaxSplits>(partials, sources.count + 1, 0);
    if (stale) combined.row_sum = not_a_number();
    store_combined<Config>(p, work, row_id, sink, combined, requested_head == row_id.head);
    __syncwarp();
  }
}

// Each split of a prefill work tile stands for a slice of its rows. This combines that slice over
// all splits. `tile_storage` is the mainloop's shared memory, which is free by now.
template <class Config, class TileStorageType>
PAGEDKV_DEVICE void combine_split_slice(const AttentionParams& p, const WorkTile work,
                                        TileStorageType& tile_storage) {
  using Row = PartialRow<Config::kValueDim>;
  if (!warp_any(work.uses_grid_combine && !work.seq.is_prefix_group)) return;
  if (!warp_any(work.split_count > 1 && PrefillQueue<Config>::is_within_bounds(p, work))) return;
  const int rows_per_split = quotient(work.row_count - 1, work.split_count) + 1;
  const Range rows{work.split_index * rows_per_split,
                   min(work.row_count, (work.split_index + 1) * rows_per_split)};
  const RemainingSplits remaining(work.split_count);
  const int count = warp_uniform(remaining.count);
  auto partials = get_prefill_partials<Config>(p, work, rows.begin).subsample(remaining.shift, 0);
  // Loads to registers are buffered in L1, and the wgmma tiles leave too little L1 for these. So
  // the partial rows are first copied to shared memory.
  if constexpr (Config::kTuning.uses_wgmma()) {
    static_assert(sizeof tile_storage >=
                  (Config::kPrefill.row_count() + kMaxGridCombineSplits) * sizeof(Row));
    Row* const copies = reinterpret_cast<Row*>(&tile_storage);
    const uint32_t bytes = warp_uniform(rows.size()) * sizeof(Row);
    Scheduler<Config>::barrier().sync();
#pragma unroll 1
    for (int split_index = 0; split_index < count; ++split_index) {
#pragma unroll 1
      for (uint32_t byte = 16 * threadIdx.x; byte < bytes; byte += 16 * 32 * Config::kWarps) {
        copy_async<false>(shared_address(copies) + split_index * bytes + byte,
                          reinterpret_cast<const char*>(partials.get_strided(split_index)) + byte,
                          true);
      }
      __syncwarp();
    }
    cp_async_wait_all();
    Scheduler<Config>::barrier().sync();
    partials = {copies, copies, bytes};
  }
  const Worker worker{0, Config::kWarps, warp_index()};
  Row* const to_output = nullptr;
  constexpr int kMaxSplits = kMaxGridCombineSplits + 1;
  if (count <= 4) {
    combine_rows<Config, 4, Config::kValueDim / 32>(p, work, rows, worker, count, partials,
                                                    to_output);
  } else {
    combine_rows<Config, kMaxSplits, kGridCombineWidth<Config, kMaxSplits>>(
        p, work, rows, worker, count, partials, to_output);
  }
}

// Stored in shared memory. Task t consists of split t of the prefill work tiles, and of prefix
// member t or a slice of a member's heads. The compute warps of every CTA call `run`, and may call
// `prepare` earlier for their first member.
template <class Config>
class GridCombine {
 public:
  // CTAs that start on prefill must wait for their first keys anyway, so they get the first tasks.
  PAGEDKV_DEVICE void prepare(const AttentionParams& p, const Scheduler<Config>& scheduler) {
    if (warp_any(scheduler.schedule.summary.member_count))
      prepare(p, scheduler, get_first_task(p, scheduler, blockIdx.x));
  }

  template <bool Prepared, class TileStorageType>
  PAGEDKV_DEVICE void run(const AttentionParams& p, const Scheduler<Config>& scheduler,
                          TileStorageType& tile_storage) {
    if (!warp_any(scheduler.schedule.summary.needs_grid_combine)) return;
    const int split_count = warp_sum(scheduler.load_warp_totals().split_count());
    const int member_tasks =
        warp_uniform(scheduler.schedule.summary.member_count * get_slice_count(p, scheduler));
    const NamedBarrier barrier = scheduler.barrier();
    GridBarrier grid_barrier(scheduler.counters.grid_barrier(p));
    const GridBarrier::Outcome outcome = grid_barrier.arrive_and_wait(barrier);
    if (outcome == GridBarrier::Outcome::TimedOut) return;
    bool prepared = Prepared;
#pragma unroll 1
    for (int task = get_first_task(p, scheduler, blockIdx.x);; prepared = false) {
      const WorkTile split_work =
          task < split_count ? *get_slot_work_tile<Config>(p, task) : WorkTile{};
      if (task < member_tasks) {
        if (!prepared) {
          barrier.sync();
          prepare(p, scheduler, task);
          barrier.sync();
        }
        const Range heads{warp_uniform(heads_.begin), warp_uniform(heads_.end)};
        if (warp_any(prefix_split_count_ < 8)) {
          combine_cascade_rows<Config, 8>(p, member_, token_, heads, stale_);
        } else {
          combine_cascade_rows<Config, kMaxGridCombineSplits + 1>(p, member_, token_, heads,
                                                                  stale_);
        }
      }
      combine_split_slice<Config>(p, split_work, tile_storage);
      task += gridDim.x;
      if (warp_any(task < max(split_count, member_tasks))) continue;
      if (outcome == GridBarrier::Outcome::AllArrived) return;
      barrier.sync();
      if (warp_index() == 0) {
        const int timed_out_cta = grid_barrier.take_timed_out_cta();
        if (lane_index() == 0) timed_out_cta_ = timed_out_cta;
      }
      barrier.sync();
      if (warp_any(timed_out_cta_ < 0)) return;
      task = get_first_task(p, scheduler, warp_uniform(timed_out_cta_));
    }
  }

 private:
  static PAGEDKV_DEVICE int get_first_task(const AttentionParams& p,
                                           const Scheduler<Config>& scheduler, int cta_index) {
    return gridDim.x - 1 -
           warp_uniform(scheduler.schedule.summary.decode.get_cta_rank(p, cta_index));
  }

  // The number of tasks into which a member's heads are divided.
  static PAGEDKV_DEVICE int get_slice_count(const AttentionParams& p,
                                            const Scheduler<Config>& scheduler) {
    const ScheduleSummary& summary = scheduler.schedule.summary;
    const int cta_count = p.cta_count - summary.decode.cta_count;
    return max(1, min(small_quotient(cta_count, max(summary.member_count, 1)), p.q_heads / 8));
  }

  PAGEDKV_DEVICE void prepare(const AttentionParams& p, const Scheduler<Config>& scheduler,
                              int task) {
    const ScheduleSummary& summary = scheduler.schedule.summary;
    const int count = get_slice_count(p, scheduler);
    const int member = small_quotient(task, count);
    if (warp_any(member >= summary.member_count)) return;
    const int4 member_record = __ldcg(PlanLayout(p).members() + member);
    const Sequence leader = scheduler.sequence(p, member_record.z);
    const Sequence seq = scheduler.sequence(p, member_record.y);
    const bool changed = seq.is_invalid() || leader.is_invalid();
    const int page_count = changed ? 0 : p.k.block_size.divide(member_record.w);
    const int difference = find_first_difference(p, BlockTableRow(p, seq), BlockTableRow(p, leader),
                                                 page_count, scheduler.kThreads);
    const bool stale = scheduler.barrier().sync_any(changed || difference < page_count);
    if (warp_index() != Config::kWarps - 1) return;
    const int split_count = PrefillSplit<Config>(p, leader.get_prefix_group_or_self())
                                .get_split_count(p, summary.prefill_cost_per_worker);
    const int slice_heads = quotient(p.q_heads - 1, count) + 1;
    const int first_head = (task - member * count) * slice_heads;
    if (lane_index() == 0) {
      if (stale) p.error.report();
      member_ = member;
      token_ = member_record.x;
      stale_ = stale;
      prefix_split_count_ = RemainingSplits(split_count).count;
      heads_ = {first_head, min(first_head + slice_heads, p.q_heads)};
    }
    __syncwarp();
  }

  int member_, token_, stale_, prefix_split_count_, timed_out_cta_;
  Range heads_;
};

}  // namespace pagedkv
