// Enumerates the work tiles of one CTA of the MLA kernel, which derives them from the lengths.
#pragma once

#include "attention/common/work_tile.cuh"
#include "attention/scheduler/mla_partition.cuh"

namespace pagedkv {

// Stored in shared memory.
template <class Config>
class MlaTileScheduler {
 public:
  // The first sequences are cached in the KV stages until the first work tile begins.
  static constexpr int kMaxCachedSequences = 1024;
  static constexpr CacheLevel kCache = Config::kTuning.has_pdl() ? CacheLevel::L2 : CacheLevel::L1;

  static PAGEDKV_DEVICE Sequence sequence(const AttentionParams& p, int index,
                                          const Sequence* cached_sequences) {
    return cached_sequences && index < kMaxCachedSequences ? cached_sequences[index]
                                                           : load_sequence<kCache>(p, index);
  }

  // The whole CTA calls this, and each warp sums a contiguous range of the sequences. Returns the
  // most severe metadata error of any sequence.
  PAGEDKV_DEVICE int compute_schedule(const AttentionParams& p, const MlaPartitions& partitions,
                                      Sequence* cached_sequences) {
    const int warp = warp_index();
    const int lane = lane_index();
    const int sequences_per_warp = 32 * ceil_div<uint32_t>(p.sequence_count, 32 * Config::kWarps);
    MlaTotals totals{};
#pragma unroll 1
    for (int i = warp * sequences_per_warp;
         i < min((warp + 1) * sequences_per_warp, p.sequence_count); i += 32) {
      const Sequence seq = load_sequence<kCache>(p, min(i + lane, p.sequence_count - 1));
      if (i < kMaxCachedSequences) cached_sequences[i + lane] = seq;
      if (i + lane < p.sequence_count) totals.add(SequenceWork(p, partitions, seq));
    }
    totals = totals.reduce_over_warp();
    if (lane == 0) warp_totals_[warp] = totals;
    __syncthreads();

    totals = lane < Config::kWarps ? warp_totals_[lane] : MlaTotals{};
    const MlaTotals batch = totals.reduce_over_warp();
    if (warp != Config::kSchedulerWarp) return batch.errors;
    const MlaSchedule schedule = select_mla_schedule<Config>(p, partitions, batch);
    const bool usable = batch.errors < Sequence::kInvalidOffsets;
    const int position =
        usable ? partitions.width.divide(blockIdx.x) * schedule.tiles_per_partition : 0;
    const int total = usable ? schedule.length(batch.pass_count, batch.size) : 0;
    const int local = schedule.length(totals.pass_count, totals.size);
    const int inclusive_sum = warp_inclusive_scan(local);
    if (lane == max(0, find_first_lane(inclusive_sum > position))) {
      schedule_ = schedule;
      cursor_ = {lane * sequences_per_warp, inclusive_sum - local, position,
                 min(position + schedule.tiles_per_partition, total)};
    }
    __syncwarp();
    return batch.errors;
  }

  // The scheduler warp calls this. `row_count` is 0 when no work is left.
  PAGEDKV_DEVICE WorkTile get_next_work_tile(const AttentionParams& p,
                                             const MlaPartitions& partitions,
                                             const Sequence* cached_sequences) {
    Cursor cursor = cursor_;
    WorkTile work{};
#pragma unroll 1
    while (warp_any(work.row_count == 0 && cursor.position < cursor.end &&
                    cursor.first < p.sequence_count)) {
      const int index = min(cursor.first + lane_index(), p.sequence_count - 1);
      const SequenceWork passes(p, partitions, sequence(p, index, cached_sequences));
      const int local = schedule_.length(passes.count, passes.count * passes.size);
      const int inclusive_sum = cursor.before + warp_inclusive_scan(local);
      const int lane = find_first_lane(inclusive_sum > cursor.position);
      if (lane < 0) {
        cursor.first += 32;
        cursor.before = __shfl_sync(kAllLanes, inclusive_sum, 31);
        continue;
      }
      const int start = __shfl_sync(kAllLanes, inclusive_sum - local, lane);
      work = make_work_tile(
          p, partitions, SequenceWork(p, partitions, passes.seq.shuffle_from(lane)), start, cursor);
    }
    __syncwarp();
    if (lane_index() == 0) cursor_ = cursor;
    return work;
  }

 private:
  static constexpr int kRows = Config::kRows;
  static constexpr int kKeys = Config::kKeys;
  using SequenceWork = MlaSequenceWork<Config>;

  struct Cursor {
    int first, before;  // the first of 32 sequences, and the total length of all before it
    int position, end;  // the rest of the partition's range
  };

  // Returns this CTA's work tile in the pass at `cursor`. The sequence's passes begin at `start`.
  PAGEDKV_DEVICE WorkTile make_work_tile(const AttentionParams& p, const MlaPartitions& partitions,
                                         const SequenceWork& passes, int start,
                                         Cursor& cursor) const {
    const int length = schedule_.length(1, passes.size);
    const int pass = quotient(cursor.position - start, length);
    const Range pass_range{start + pass * length, start + (pass + 1) * length};
    const int partition = partitions.width.divide(blockIdx.x);
    const int first_partition = quotient(pass_range.begin, schedule_.tiles_per_partition);
    WorkTile work{passes.seq};
    work.first_slot = 2 * (blockIdx.x - (partition - first_partition) * partitions.width.value);
    Range local;
    if (p.max_invariant_splits) {
      // A partition takes the splits whose midpoint is in its range. The pass's first partition
      // provides the scratch slot: one for the pass that extends past its range, and one that all
      // others reuse.
      const int step = passes.split_size + kMlaWorkTileCost;
      const int first = pass_range.begin + step / 2;
      work.split_index =
          cursor.position <= first ? 0 : ceil_div_positive(cursor.position - first, step);
      work.split_count = quotient(length, step);
      work.first_slot += pass_range.end > (first_partition + 1) * schedule_.tiles_per_partition;
      const int middle = first + work.split_index * step;
      const int begin = work.split_index * passes.split_size;
      local = {begin, middle < cursor.end ? begin + passes.split_size : 0};
      cursor.position = work.split_index + 1 < work.split_count ? middle + 1 : pass_range.end;
    } else {
      work.split_index = partition - first_partition;
      // The bound matters only if another stream has lengthened the sequence since
      // `compute_schedule`.
      const int last_partition =
          min(quotient(pass_range.begin + passes.size - 1, schedule_.tiles_per_partition),
              partitions.count - 1);
      work.split_count = last_partition - first_partition + 1;
      local = {cursor.position - pass_range.begin, cursor.end - pass_range.begin};
      cursor.position = pass_range.end;
    }
    local.end = min(local.end, passes.tiles.size());

    const int output_tile = blockIdx.x + (pass - partition) * partitions.width.value;
    work.kv_head = quotient(output_tile, passes.row_tile_count);
    if (local.size() == 0 || work.kv_head >= p.k.head_count) return work;
    work.first_row = (output_tile - work.kv_head * passes.row_tile_count) * kRows;
    work.row_count = min(kRows, work.seq.row_count(p) - work.first_row);

    // Rows that attend to none of this range still take one KV tile of it, which is fully masked.
    const Range visible_keys =
        work.seq.get_visible_keys(p, work.get_query_index(p, 0), work.get_query_index(p, kRows - 1))
            .template get_tiles<kKeys>();
    const int end = passes.tiles.begin + local.end;
    const int begin = min(max(passes.tiles.begin + local.begin, visible_keys.begin), end - 1);
    work.kv_tiles = {begin, max(min(end, visible_keys.end), begin + 1)};
    return work;
  }

  MlaTotals warp_totals_[Config::kWarps];
  MlaSchedule schedule_;
  Cursor cursor_;
};

}  // namespace pagedkv
