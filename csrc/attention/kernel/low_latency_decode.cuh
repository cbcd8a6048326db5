// The low-latency decode kernel, for batches of up to 32 sequences that leave SMs idle. It supports
// sm80 and later, and head dimensions 64 and 128.
//
// The duration of such a call is the latency of its longest instruction path, so this kernel is
// minimal: lane s loads sequence s, one warp scan gives the schedule, and a CTA processes one split
// of one KV head. Its 8 warps take KV tiles of 16 or 32 keys in round-robin order, for 16 rows at a
// time, and load them straight into MMA registers.
#pragma once

#include "attention/epilogue/combine_tree.cuh"
#include "attention/kernel/append.cuh"
#include "attention/load/kv_direct.cuh"
#include "attention/mainloop/mma_register.cuh"
#include "attention/tuning/cost_model.h"
#include "attention/tuning/tile_config.h"

namespace pagedkv {

// Dequantising a tile is a long instruction path, so integer formats use the smallest tile.
template <class Config>
constexpr int kLowLatencyKeys = Config::kQuantised ? 16 : Config::kDecode.key_count;

// A partition has one CTA per KV head. Every sequence gets one partition, and the rest are
// distributed in proportion to the lengths.
template <class Config>
PAGEDKV_DEVICE WorkTile get_low_latency_work_tile(const AttentionParams& p,
                                                  const Sequence& lane_seq, int partition) {
  constexpr int kKeys = kLowLatencyKeys<Config>;
  constexpr int kFanIn = 16;
  Sequence seq = lane_seq;
  int first_partition = 0;
  int partition_count = p.partition_count;
  if (p.sequence_count > 1) {
    const int tile_count = lane_seq.get_visible_keys(p).get_tiles<kKeys>().size();
    const bool in_bounds = lane_index() < p.sequence_count;
    const int inclusive_sum =
        warp_inclusive_scan(in_bounds & (lane_seq.query_count > 0) ? tile_count : 0);
    const float idle_per_tile = (p.partition_count - p.sequence_count) *
                                fast_reciprocal(max(1, __shfl_sync(kAllLanes, inclusive_sum, 31)));
    const int end_partition = lane_index() + 1 + __float2int_rn(inclusive_sum * idle_per_tile);
    const int index = __popc(__ballot_sync(
        kAllLanes, lane_index() < p.sequence_count - 1 && end_partition <= partition));
    first_partition = index ? __shfl_sync(kAllLanes, end_partition, index - 1) : 0;
    partition_count = __shfl_sync(kAllLanes, end_partition, index) - first_partition;
    seq = lane_seq.shuffle_from(index);
  }
  WorkTile work{seq};
  work.kv_tiles = seq.get_visible_keys(p).get_tiles<kKeys>();
  // Another level of the combine tree is used only if it saves more iterations than it costs.
  constexpr int kLevelSteps = get_cost_model(Config::kTuning.arch).low_latency.combine_level_steps;
  const int steps = ceil_div<uint32_t>(work.kv_tiles.end - work.kv_tiles.begin, kLowLatencyWarps);
  work.split_count = min(partition_count, steps <= kLevelSteps                  ? 1
                                          : steps <= (kLevelSteps + 1) * kFanIn ? min(steps, kFanIn)
                                                                                : steps);
  work.split_index = partition - first_partition;
  work.first_slot = first_partition;
  return work;
}

template <class Config>
__global__ __launch_bounds__(32 * kLowLatencyWarps, 1) void low_latency_decode_kernel(
    const __grid_constant__ AttentionParams p) {
  static_assert(Config::kWarps == kLowLatencyWarps);
  constexpr int kKeys = kLowLatencyKeys<Config>;
  using Mainloop = RegisterMainloop<Config, kKeys>;
  using Row = PartialRow<Mainloop::kDim>;
  extern __shared__ __align__(1024) char memory[];
  const int warp = warp_index();
  const int partition = p.kv_heads.divide(blockIdx.x);
  const int kv_head = blockIdx.x - partition * p.kv_heads.value;
  Sequence lane_seq{};
  WorkTile work{};
  KeyGroups<Config, kKeys> key_groups;
  int first_tile = 0;

  // With PDL, the first iteration overlaps the previous kernel and prefetches the first tile to L2.
  // The second reloads the table and the lengths, and reschedules only if a length has changed.
  constexpr bool kUsesPdl = Config::kTuning.has_pdl();
  constexpr CacheLevel kCache = kUsesPdl ? CacheLevel::L2 : CacheLevel::L1;
#pragma unroll 1
  for (bool speculative = kUsesPdl;; speculative = false) {
    if (kUsesPdl && !speculative) {
      const BlockTableRow table_row(p, work.seq);
      pdl_wait();
      key_groups.look_up(p, table_row, first_tile, work.kv_tiles.end);
    }
    const Sequence current = load_sequence<kCache>(p, min(lane_index(), p.sequence_count - 1));
    if (!kUsesPdl || warp_any(speculative || current != lane_seq)) {
      lane_seq = current;
      work = get_low_latency_work_tile<Config>(p, lane_seq, partition);
      first_tile = work.kv_tiles.begin + work.split_index * kLowLatencyWarps + warp;
      if (work.split_index >= work.split_count) work.kv_tiles.end = 0;
      key_groups.template look_up<kCache>(p, BlockTableRow(p, work.seq), first_tile,
                                          work.kv_tiles.end);
    }
    if (!speculative) break;
    key_groups.prefetch(p, kv_head);
    __syncwarp();
  }

  const Counters counters = Counters::load(p);
  const int errors = warp_max(lane_seq.errors);
  const int sequence_rows =
      warp_uniform(errors < Sequence::kInvalidOffsets && work.split_index < work.split_count
                       ? work.seq.row_count(p)
                       : 0);
  if (__builtin_expect(p.k_new.data != nullptr, false)) {
    // Every CTA writes all new rows of its KV head, so that it need not wait for another CTA.
    if (warp_any(errors < Sequence::kInvalidOffsets)) {
      append_rows<Config>(p, {kv_head, FastDivmod()}, threadIdx.x, blockDim.x, [&](int index) {
        Sequence seq = lane_seq.shuffle_from(index);
        seq.length = __shfl_sync(kAllLanes, lane_seq.length, index);
        return seq;
      });
    }
    __syncthreads();
  }
  work.kv_head = kv_head;
  if (sequence_rows == 0) work.kv_tiles.end = 0;
  first_tile = warp_uniform(first_tile);
  const int step = warp_uniform(work.split_count) * kLowLatencyWarps;
  // Each warp has loaded the metadata itself. If another stream changed it meanwhile, the warps
  // could expect different barriers. So at the first barrier they compare the values that determine
  // the later ones.
  uint32_t* const barrier_signatures = reinterpret_cast<uint32_t*>(memory);
  const uint32_t barrier_signature =
      sequence_rows << 20 | work.split_count << 10 | work.split_index;
#pragma unroll 1
  do {
    work.row_count = min(16, sequence_rows - work.first_row);
    Mainloop mainloop;
    mainloop.run(
        p, work, [&] { return ScoreModifier(p, work, 0, 16, load_key_scale<Config>(p, work)); },
        first_tile, step, DirectKvLoader<Config, kKeys>(p, work, step, key_groups));
    Row* const warp_rows = reinterpret_cast<Row*>(memory + kLowLatencyHeaderBytes);
    if (work.first_row) __syncthreads();
    mainloop.store_partial(warp_rows + warp * work.row_count, work);
    if (lane_index() == 0) barrier_signatures[warp] = barrier_signature;
    __syncthreads();
    const uint32_t other_signature = barrier_signatures[lane_index() % kLowLatencyWarps];

    // Each pass over 16 rows has its own slots and counters, because CTAs are not in lockstep.
    const Worker worker{0, kLowLatencyWarps, warp};
    const Range rows{0, work.row_count};
    const int first_cta = work.first_slot * p.kv_heads.value + kv_head;
    Row* const slots = reinterpret_cast<Row*>(p.partials) +
                       uint32_t(first_cta * p.low_latency_slot_rows + work.first_row);
    const Partials<Mainloop::kDim> partials{
        slots, slots, uint32_t(p.kv_heads.value * p.low_latency_slot_rows * sizeof(Row))};
    const Partials<Mainloop::kDim> warp_partials{warp_rows, warp_rows,
                                                 uint32_t(work.row_count * sizeof(Row))};
    const bool is_split = step > kLowLatencyWarps;
    combine_rows<Config, kLowLatencyWarps, 1>(
        p, work, rows, worker, kLowLatencyWarps, warp_partials,
        is_split ? partials.get_strided(work.split_index) : nullptr);
    if (warp_any(other_signature != barrier_signature || sequence_rows == 0)) break;
    if (is_split) {
      combine_splits<Config, 16, 1>(p, work, rows, worker, partials, nullptr,
                                    counters.bank(p) + work.first_row / 16 * gridDim.x + first_cta,
                                    p.kv_heads.value);
    }
    work.first_row += 16;
  } while (work.first_row < sequence_rows);

  // The last warp has the fewest rows to combine.
  if (warp == kLowLatencyWarps - 1) counters.release(p);
  if (errors && threadIdx.x == 0) p.error.report();
  if (p.cu_seqlens_q) {
    const Range used{warp_uniform(lane_seq.first_token),
                     __shfl_sync(kAllLanes, lane_seq.first_token + lane_seq.query_count, 31)};
    fill_unused_rows<Config>(p, used, errors);
  }
}

}  // namespace pagedkv
