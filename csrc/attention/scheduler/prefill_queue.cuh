// The dynamic queue of prefill work tiles. Workers claim indices from an atomic counter, and this
// maps an index to a work tile.
#pragma once

#include "attention/common/counters.cuh"
#include "attention/common/work_tile.cuh"
#include "attention/scheduler/batch.cuh"

namespace pagedkv {

// Work tiles are ordered by priority, sequence, section of heads, row tile (last first), head and
// split. So the longest come first, and those that run at the same time read keys that fit L2.
template <class Config>
class PrefillQueue {
 public:
  static constexpr int kWorkers = Config::kPrefill.worker_count;
  static constexpr int get_slot_count(int cta_count) {
    return kMaxWaves * cta_count * kWorkers * 101 / 100 + 1;
  }

  // Where the previous search ended.
  struct Position {
    int priority, priority_begin;
    typename Scheduler<Config>::Cursor cursor;
  } position;

  // A whole warp calls each method.
  PAGEDKV_DEVICE PrefillQueue(const AttentionParams& p, const Scheduler<Config>& scheduler,
                              Position position)
      : position(position), p_(p), scheduler_(scheduler) {
    work_tile_count_ = warp_sum(scheduler.load_warp_totals().work_tile_count());
  }

  PAGEDKV_DEVICE bool has_static_index() const {
    return summary().prefill_cost_per_worker > 0 &&
           summary().decode.get_cta_rank(p_) >= summary().decode.cta_count;
  }

  // A worker that starts on prefill has a static first index, with no atomic. The result is in lane
  // 0.
  PAGEDKV_DEVICE int get_first_index(int worker) const {
    const int cta_rank = summary().decode.get_cta_rank(p_) - summary().decode.cta_count;
    return !has_static_index() ? claim_next_index()
                               : (p_.cta_count - summary().decode.cta_count) * worker + cta_rank;
  }

  PAGEDKV_DEVICE int claim_next_index() const {
    const int static_count = (p_.cta_count - summary().decode.cta_count) * kWorkers;
    return lane_index() == 0 ? static_count + atomicAdd(scheduler_.counters.queue(p_), 1) : 0;
  }

  // Whether all rows and slots of `work` exist. That fails only if the metadata changes during the
  // launch: `work` may then derive from two different reads, or be scratch that no CTA wrote.
  static PAGEDKV_DEVICE bool is_within_bounds(const AttentionParams& p, const WorkTile& work) {
    const auto fits = [](uint32_t first, uint32_t count, uint32_t limit) {
      return (count > 0) & (count <= limit) & (first <= limit - count);
    };
    const bool has_slots = fits(work.first_slot, work.split_count, get_slot_count(p.cta_count)) &
                           (work.row_count <= p.prefill_slot_rows);
    const bool is_second_pass = p.value_pass_count == 2 && work.first_channel == Config::kValueDim;
    return fits(work.seq.first_token, work.seq.query_count, p.token_count) &
           fits(work.first_row, work.row_count, work.seq.row_count(p)) &
           fits(work.kv_head, 1, p.k.head_count) &
           Range{0, work.split_count}.contains(work.split_index) &
           ((work.split_count == 1) | has_slots) & ((work.first_channel == 0) | is_second_pass);
  }

  // `row_count` is 0 past the end of the queue.
  PAGEDKV_DEVICE WorkTile get_work_tile(int index) {
    WorkTile work{};
    if (index >= work_tile_count_) return work;
    // Skips the priorities that end before `index`. Moving the assignment of `count` out of the
    // condition changes the register allocation of the prefill phase.
    for (int count; position.priority < kPriorityCount - 1 &&
                    index - position.priority_begin >=
                        (count = warp_sum(get_warp_tile_count(position.priority)));) {
      position = {position.priority + 1, position.priority_begin + count, {}};
    }
    index -= position.priority_begin;
    const int priority = position.priority;
    const float cost_per_worker = summary().prefill_cost_per_worker;
    const auto found = scheduler_.find(
        p_, position.cursor, index, get_warp_tile_count(priority), [&](const Sequence& seq) {
          if (!is_prefill_work(p_, seq, summary().decode.max_rows)) return 0;
          const PrefillSplit<Config> split(p_, seq.get_prefix_group_or_self());
          return split.count_work_tiles(priority, cost_per_worker,
                                        split.get_split_count(p_, cost_per_worker));
        });
    if (found.index < 0) return work;
    work.seq = scheduler_.sequence(p_, found.index).get_prefix_group_or_self();
    const PrefillSplit<Config> split(p_, work.seq);
    work.split_count = priority <= kShortSplits
                           ? quotient(found.size, split.row_tile_count * split.head_pass_count)
                           : 1;
    const int unsplit_index = quotient(index - found.start, work.split_count);
    work.split_index = index - found.start - unsplit_index * work.split_count;
    work.first_slot = position.priority_begin + index - work.split_index;
    work.uses_grid_combine = split.uses_grid_combine(work.split_count);
    set_tile_ranges(work, split, split.get_row_tiles(priority, cost_per_worker, work.split_count),
                    unsplit_index);
    if (scheduler_.reloads_sequences(p_) && !is_within_bounds(p_, work)) work.row_count = 0;
    return work;
  }

 private:
  PAGEDKV_DEVICE int get_warp_tile_count(int priority) const {
    return lane_index() < Config::kWarps
               ? scheduler_.schedule.warp_totals[lane_index()].work_tile_counts[priority]
               : 0;
  }
  PAGEDKV_DEVICE const ScheduleSummary& summary() const { return scheduler_.schedule.summary; }

  PAGEDKV_DEVICE void set_tile_ranges(WorkTile& work, const PrefillSplit<Config>& split,
                                      Range row_tiles, int index) const {
    constexpr int kRows = PrefillSplit<Config>::kRows;
    constexpr int kKeys = PrefillSplit<Config>::kKeys;
    constexpr float kTileBytes =
        kKeys * Config::kTuning.stored_bytes(Config::kKeyDim + Config::kValueDim);
    const int head_pass_count = split.head_pass_count;
    const int fit = p_.l2_budget_bytes * fast_reciprocal(split.max_tiles * kTileBytes);
    const int section = min(max(fit, 1), head_pass_count);
    const int first_head_pass = quotient(index, section * row_tiles.size()) * section;
    const int section_offset = index - first_head_pass * row_tiles.size();
    const int width = min(section, head_pass_count - first_head_pass);
    const int from_last = quotient(section_offset, width);
    work.set_head_pass<Config>(p_, first_head_pass + section_offset - from_last * width);
    work.first_row = (row_tiles.end - 1 - from_last) * kRows;
    work.row_count = min(kRows, work.seq.row_count(p_) - work.first_row);

    const Range all_tiles =
        work.seq
            .get_visible_keys(p_, work.get_query_index(p_, 0), work.get_query_index(p_, kRows - 1))
            .template get_tiles<kKeys>();
    const int tiles_per_split = quotient(all_tiles.size(), work.split_count);
    const int remainder = all_tiles.size() - tiles_per_split * work.split_count;
    const int begin =
        all_tiles.begin + tiles_per_split * work.split_index + min(work.split_index, remainder);
    // An empty split takes the KV tile after the last, which is fully masked.
    work.kv_tiles = {begin, begin + max(1, tiles_per_split + (work.split_index < remainder))};
  }

  const AttentionParams& p_;
  const Scheduler<Config>& scheduler_;
  int work_tile_count_;
};

}  // namespace pagedkv
