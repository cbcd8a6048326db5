// What both MLA mainloops use: the CTA's work tiles, the key loader and the epilogue.
#pragma once

#include "attention/common/counters.cuh"
#include "attention/common/warp_task.cuh"
#include "attention/epilogue/combine_mla.cuh"
#include "attention/load/query.cuh"
#include "attention/scheduler/mla_tiles.cuh"

namespace pagedkv {

// The RoPE channels, which follow the value channels in each key.
constexpr int kMlaRopeDim = kMlaKeyDim - kMlaValueDim;

// Loads one warp's eight keys of each KV tile of a work tile, in order.
template <class Config>
struct MlaKeyLoader {
  const AttentionParams& p;
  const WarpTask& task;
  int tile, first_warp_key;
  PendingSlot pending;

  PAGEDKV_DEVICE MlaKeyLoader(const AttentionParams& p, const WarpTask& task, int first_warp_key)
      : p(p),
        task(task),
        tile(warp_uniform(task.work.kv_tiles.begin)),
        first_warp_key(first_warp_key) {
    look_up();
  }

  PAGEDKV_DEVICE bool has_more() const {
    return warp_any(tile < task.work.kv_tiles.end && first_warp_key < Config::kKeys);
  }

  PAGEDKV_DEVICE void look_up() {
    pending =
        task.table_row.look_up(p, tile * Config::kKeys + first_warp_key + lane_index() % 8, true);
  }
  PAGEDKV_DEVICE void advance() {
    ++tile;
    look_up();
  }

  // An invalid block has NaN only in the RoPE channels, which the PV GEMM does not read, so that
  // rows that do not attend to it stay correct.
  template <int Rows>
  PAGEDKV_DEVICE void copy(Slot slot, Tile<Rows> target) const {
    AsyncLoader<8, kMlaValueDim>().start(p, {p.k, task.keys, kMlaValueDim}, slot.for_values(),
                                         target);
    AsyncLoader<8, kMlaRopeDim>().start(p, {p.k, task.keys + 2 * kMlaValueDim, kMlaRopeDim}, slot,
                                        from_channel(target, kMlaValueDim));
  }
};

// Stored in shared memory.
template <class Config>
class MlaCtaState {
 public:
  static constexpr int kChannels = kMlaValueDim / Config::kSlices;
  using TileScheduler = MlaTileScheduler<Config>;

  int broadcast_slot;  // for `append_cooperatively`
  Counters counters;

  // A CTA has at most two split work tiles: one that ends a pass and one that begins another.
  static int64_t scratch_bytes(const MlaPartitions& partitions) {
    return int64_t{2} * partitions.cta_count() * partitions.slot_rows * sizeof(MlaRow);
  }

  static PAGEDKV_DEVICE NamedBarrier barrier() {
    return make_barrier(CommonBarrier::Cta, 32 * Config::kWarps);
  }

  // Finds the first work tile, and returns the most severe metadata error of any sequence. As in
  // the persistent kernel, the first schedule is speculative and is validated after `pdl_wait`.
  PAGEDKV_DEVICE int begin(const AttentionParams& p, const MlaPartitions& partitions,
                           Sequence* cached_sequences) {
    const auto wait_and_acquire_counters = [&] {
      pdl_wait();
      if (warp_index() == Config::kWarps - 1) counters.acquire(p);
    };
    bool speculative =
        Config::kTuning.has_pdl() && p.sequence_count <= TileScheduler::kMaxCachedSequences;
    if (speculative) {
      Counters::prefetch(p);
    } else {
      wait_and_acquire_counters();
    }
#pragma unroll 1
    for (;; speculative = false) {
      const int errors = tile_scheduler_.compute_schedule(p, partitions, cached_sequences);
      find_work_tile(p, partitions, 0, cached_sequences);
      __syncthreads();
      if (!speculative) return errors;
      if (exists(0)) prefetch(p, task(0));
      wait_and_acquire_counters();
      bool changed = false;
#pragma unroll 1
      for (int i = threadIdx.x; i < p.sequence_count; i += 32 * Config::kWarps)
        changed |= load_sequence<CacheLevel::L2>(p, i) != cached_sequences[i];
      if (!__syncthreads_or(changed)) return errors;
    }
  }

  // All warps call this. `visit` must find the next work tile, and then synchronise all warps.
  template <class Visit>
  PAGEDKV_DEVICE void for_each_work_tile(Visit visit) const {
#pragma unroll 1
    for (int work_index = 0; exists(work_index); ++work_index) {
      barrier().sync();
      visit(work_index);
    }
  }

  PAGEDKV_DEVICE const WarpTask& task(uint32_t work_index) const { return tasks_[work_index % 2]; }
  PAGEDKV_DEVICE bool exists(int work_index) const {
    return warp_any(task(work_index).work.row_count > 0);
  }

  PAGEDKV_DEVICE void find_work_tile(const AttentionParams& p, const MlaPartitions& partitions,
                                     uint32_t work_index,
                                     const Sequence* cached_sequences = nullptr) {
    if (warp_index() != Config::kSchedulerWarp) return;
    tasks_[work_index % 2].template set<Config>(
        p, tile_scheduler_.get_next_work_tile(p, partitions, cached_sequences), 0, Config::kRows);
  }

  // Stores a warp's 16 rows of its channel slice. `staging` is large enough for all slices.
  PAGEDKV_DEVICE void run_epilogue(const AttentionParams& p, const MlaPartitions& partitions,
                                   int work_index, int slice, int m_tile,
                                   const float (&out)[kChannels / 8][4],
                                   const OnlineSoftmax& softmax, Tile<Config::kRows> staging) {
    const WorkTile& work = task(work_index).work;
    const int first_row = prevent_hoisting(16 * m_tile);
    const int first_channel = kChannels * slice;
    if (warp_any(work.split_count == 1)) {
      if (warp_any(first_row >= work.row_count)) return;
      WorkTile slice_work = work;
      slice_work.first_channel = first_channel;
      store_rows<Config>(p, slice_work, first_row, out, softmax,
                         from_channel(staging, first_channel));
      return;
    }
    const int slot_rows = partitions.slot_rows;
    MlaRow* const slot = reinterpret_cast<MlaRow*>(p.partials) + work.first_slot * slot_rows;
    const uint32_t step =
        p.max_invariant_splits ? work.row_count : 2 * partitions.width.value * slot_rows;
    const Partials<kMlaValueDim> partials{p.max_invariant_splits ? slot : slot + slot_rows, slot,
                                          uint32_t(step * sizeof(MlaRow))};
    store_partial_rows(partials[work.split_index] + first_row, work.row_count - first_row, out,
                       softmax, work.seq.is_invalid(), first_channel);
    combine_.run(p, work, partials,
                 counters.decode_splits(p) + combine_.kCounters * work.first_slot,
                 !exists(work_index + 1));
  }

 private:
  // Prefetches a work tile's queries and first two KV tiles to L2, one row per thread.
  static PAGEDKV_DEVICE void prefetch(const AttentionParams& p, const WarpTask& task) {
    const WorkTile& work = task.work;
    const int thread = threadIdx.x;
    const int key = thread - work.row_count;
    const bool predicate = Range{0, min(work.kv_tiles.size(), 2) * Config::kKeys}.contains(key);
    const Slot slot =
        task.table_row
            .look_up<CacheLevel::L2>(p, work.kv_tiles.begin * Config::kKeys + key, predicate)
            .get(p);
    prefetch_row<Config, kMlaKeyDim>({p.k, work.kv_head}, slot);
    const RowId row_id = work.get_row_id(p, thread);
#pragma unroll
    for (int offset = 0; offset < 2 * kMlaKeyDim; offset += kCacheLine)
      prefetch_to_l2(p.q.row(row_id.token, row_id.head) + offset, key < 0);
  }

  TileScheduler tile_scheduler_;
  WarpTask tasks_[2];
  MlaCombine<Config> combine_;
};

}  // namespace pagedkv
