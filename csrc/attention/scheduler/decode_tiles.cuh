// Enumerates the decode work tiles of one worker, following the `DecodeSchedule`.
#pragma once

#include "attention/common/work_tile.cuh"
#include "attention/scheduler/batch.cuh"

namespace pagedkv {

template <class Config>
class DecodeTileScheduler {
 public:
  WorkTile work;  // `row_count` is 0 when no work is left

  PAGEDKV_DEVICE void begin(const AttentionParams& p, const DecodeSchedule& schedule, int warp) {
    schedule_ = schedule;
    constexpr int kWarps = Config::kDecode.worker_count;
    const int cta_rank = schedule.get_cta_rank(p);
    worker_index_ = (cta_rank * kWarps + warp) >> schedule.log2_worker_warps;
    partition_index_ = small_quotient(worker_index_, schedule.output_tile_count);
    const bool idle = warp >= kWarps || cta_rank >= schedule.cta_count ||
                      partition_index_ >= schedule.partition_count;
    output_tile_ = idle ? schedule.output_tile_count
                        : worker_index_ - partition_index_ * schedule.output_tile_count;
    if (idle) worker_index_ = -1;
    rewind(p);
  }

  PAGEDKV_DEVICE const DecodeSchedule& schedule() const { return schedule_; }
  PAGEDKV_DEVICE bool is_idle() const { return worker_index_ < 0; }

  // Whether the splits of `work` have slots for their partial results. See `reloads_sequences`.
  PAGEDKV_DEVICE bool is_within_bounds(const AttentionParams& p) const {
    const int stride = p.max_invariant_splits ? 1 : schedule_.output_tile_count;
    const int slot_count = p.cta_count * (p.max_invariant_splits ? 2 * p.max_invariant_splits
                                                                 : Config::kDecode.worker_count);
    const bool has_slots = work.first_slot >= 0 &&
                           work.first_slot + int64_t{work.split_count - 1} * stride < slot_count;
    return Range{0, work.split_count}.contains(work.split_index) &&
           (work.split_count == 1 || has_slots);
  }

  PAGEDKV_DEVICE void advance(const AttentionParams& p, const Scheduler<Config>& scheduler) {
    work = {};
#pragma unroll 1
    while (warp_any(work.row_count <= 0 && output_tile_ < schedule_.output_tile_count)) {
      if (warp_any(cursor_index_ < partition_end_)) {
        get_next_work_tile(p, scheduler);
      } else {
        // With more output tiles than workers there is one partition, and each worker takes
        // several.
        output_tile_ +=
            schedule_.cta_count * Config::kDecode.worker_count >> schedule_.log2_worker_warps;
        rewind(p);
      }
    }
    work.row_count = warp_uniform(max(work.row_count, 0));
  }

 private:
  using Found = typename Scheduler<Config>::Found;

  PAGEDKV_DEVICE void rewind(const AttentionParams& p) {
    cursor_index_ = partition_index_ * schedule_.tiles_per_partition;
    partition_end_ = schedule_.split_count ? p.sequence_count * schedule_.split_count
                                           : cursor_index_ + schedule_.tiles_per_partition;
    cursor_ = {};
  }

  PAGEDKV_DEVICE void get_next_work_tile(const AttentionParams& p,
                                         const Scheduler<Config>& scheduler) {
    const bool is_uniform = warp_any(schedule_.split_count != 0);
    Found found{schedule_.split_count == 1 ? cursor_index_
                                           : small_quotient(cursor_index_, schedule_.split_count),
                0, 0};
    if (!is_uniform) found = find_sequence(p, scheduler);
    if (warp_any(found.index < 0)) {
      cursor_index_ = partition_end_;
      return;
    }
    work.seq = scheduler.sequence(p, found.index);
    work.kv_tiles = get_decode_kv_tiles<Config>(p, work.seq, schedule_.max_rows);
    bool has_work;
    if (is_uniform) {
      has_work = split_uniformly();
    } else if (p.max_invariant_splits) {
      has_work = split_by_length(p, found);
    } else {
      has_work = clip_to_partition(found.start + schedule_.gap);
    }

    const int head_pass_count = p.k.head_count * p.value_pass_count;
    constexpr int kRows = Config::kDecode.row_count();
    const int row_tile =
        schedule_.max_rows > kRows ? small_quotient(output_tile_, head_pass_count) : 0;
    work.template set_head_pass<Config>(p, output_tile_ - row_tile * head_pass_count);
    work.first_row = kRows * row_tile;
    work.row_count = has_work ? min(kRows, work.seq.row_count(p) - work.first_row) : 0;
    if (!p.max_invariant_splits)
      work.first_slot = worker_index_ - work.split_index * schedule_.output_tile_count;
  }

  PAGEDKV_DEVICE Found find_sequence(const AttentionParams& p, const Scheduler<Config>& scheduler) {
    const DecodeTotals totals = scheduler.load_warp_totals().decode;
    return scheduler.find(
        p, cursor_, cursor_index_, totals.tile_count + totals.count * schedule_.gap,
        [&](const Sequence& seq) {
          const int tile_count = get_decode_kv_tiles<Config>(p, seq, schedule_.max_rows).size();
          return tile_count + get_min_splits<Config>(p, tile_count) * schedule_.gap;
        });
  }

  PAGEDKV_DEVICE void clip_to_split(int split_index, int split_count) {
    const Range all_tiles = work.kv_tiles;
    const int steps = ((all_tiles.size() - 1) >> schedule_.log2_worker_warps) + 1;
    work.split_index = split_index;
    work.split_count = min(split_count, steps);
    const float steps_per_split = (steps + 0.01f) * fast_reciprocal(work.split_count);
    const auto start = [&](int split_index) {
      return split_index == work.split_count ? all_tiles.end
                                             : all_tiles.begin + (int(split_index * steps_per_split)
                                                                  << schedule_.log2_worker_warps);
    };
    work.kv_tiles = {start(work.split_index), start(work.split_index + 1)};
  }

  PAGEDKV_DEVICE bool split_uniformly() {
    clip_to_split(cursor_index_ - work.seq.index * schedule_.split_count, schedule_.split_count);
    cursor_index_ += schedule_.partition_count;
    return work.split_index < work.split_count;
  }

  // Batch invariance: a partition takes the splits whose midpoint is in its stream-K range. The
  // partition in which a sequence starts provides the scratch slots: one set for the sequence that
  // extends past its range, and one that all its other sequences reuse.
  PAGEDKV_DEVICE bool split_by_length(const AttentionParams& p, Found found) {
    const int split_count = get_min_splits<Config>(p, work.kv_tiles.size());
    const int end = found.start + found.size;
    const int split_size = quotient(found.size, split_count);
    const int first = found.start + split_size / 2;
    const int split_index =
        cursor_index_ <= first ? 0 : quotient(cursor_index_ - first - 1, split_size) + 1;
    const int middle = first + split_index * split_size;
    const int slot_owner = quotient(found.start, schedule_.tiles_per_partition);
    const int slot_set =
        2 * (worker_index_ - (partition_index_ - slot_owner) * schedule_.output_tile_count) +
        (end > (slot_owner + 1) * schedule_.tiles_per_partition);
    clip_to_split(split_index, split_count);
    work.first_slot = slot_set * p.max_invariant_splits;
    cursor_index_ = split_index + 1 < split_count ? middle + 1 : end;
    return split_index < split_count && middle < partition_end_;
  }

  // Stream-K: `start` is the index of the sequence's first KV tile among the concatenated tiles.
  // Clips `work.kv_tiles` to this partition, and returns false if the sequence starts after it.
  PAGEDKV_DEVICE bool clip_to_partition(int start) {
    const uint32_t end = start + work.kv_tiles.size();
    const uint32_t first_partition = quotient(start, schedule_.tiles_per_partition);
    work.split_index = partition_index_ - first_partition;
    work.split_count = quotient(end - 1, schedule_.tiles_per_partition) - first_partition + 1;
    const int tile_offset = work.kv_tiles.begin - start;
    work.kv_tiles = {max(cursor_index_, start) + tile_offset,
                     min(partition_end_, int(end)) + tile_offset};
    cursor_index_ = end;
    return start < partition_end_;
  }

  DecodeSchedule schedule_;
  int worker_index_, partition_index_, output_tile_, cursor_index_, partition_end_;
  typename Scheduler<Config>::Cursor cursor_;
};

}  // namespace pagedkv
