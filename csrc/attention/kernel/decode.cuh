// The decode phase of the persistent kernel, on all architectures: memory-bound sequences of few
// query rows, including short speculative verification.
//
// A work tile has up to 16 rows. The 1, 2, 4 or 8 warps of a worker take its KV tiles of 16 or 32
// keys in round-robin order, and each runs the mainloop alone. They combine their results through
// shared memory, and then with the other splits through the scratch buffer.
#pragma once

#include "attention/common/counters.cuh"
#include "attention/epilogue/combine_tree.cuh"
#include "attention/load/kv_multistage.cuh"
#include "attention/mainloop/mma_register.cuh"
#include "attention/mainloop/mma_smem.cuh"
#include "attention/scheduler/decode_tiles.cuh"

namespace pagedkv {

template <class Config>
struct DecodePhase {
  using Mainloop = SmemMainloop<Config, true>;
  using Row = PartialRow<Config::kValueDim>;
  static constexpr int kWarps = Config::kDecode.worker_count;

  static constexpr bool kHasMultistage = Config::kTuning.multistage_stage_count() > 0;
  static constexpr bool kAlwaysMultistage = kHasMultistage && Config::kQuantised;

  // A warp's tiles. After the mainloop the same memory holds its partial rows.
  union WarpMemory {
    std::conditional_t<kAlwaysMultistage, char, typename Mainloop::Tiles> tiles;
    alignas(kCacheLine) char raw_stages[std::max(1, Config::kTuning.multistage_bytes())];
    Row rows[16];
  };
  struct Shared {
    WarpMemory warps[kWarps];
  };

  // A worker has at most two split work tiles: one that ends a sequence and one that begins
  // another.
  static constexpr int get_slot_count(int cta_count) { return 2 * cta_count * kWarps; }

  static PAGEDKV_DEVICE Worker get_worker(const DecodeSchedule& schedule, int warp) {
    const int warp_count = 1 << warp_uniform(schedule.log2_worker_warps);
    return {warp & -warp_count, warp_count, warp & (warp_count - 1)};
  }

  // Prefetches a warp's first 32 keys and values to L2.
  static PAGEDKV_DEVICE void prefetch(const AttentionParams& p,
                                      const DecodeTileScheduler<Config>& tile_scheduler, int warp) {
    const WorkTile& work = tile_scheduler.work;
    const Worker worker = get_worker(tile_scheduler.schedule(), warp);
    constexpr int kKeys = Config::kDecode.key_count;
    const int tile =
        work.kv_tiles.begin + worker.warp_rank + lane_index() / kKeys * worker.warp_count;
    const int key = tile * kKeys + lane_index() % kKeys;
    const Slot slot =
        BlockTableRow(p, work.seq).look_up<CacheLevel::L2>(p, key, tile < work.kv_tiles.end).get(p);
    prefetch_row<Config, Config::kKeyDim>({p.k, work.kv_head}, slot);
    prefetch_row<Config, Config::kValueDim>({p.v, work.kv_head}, slot);
  }

  // Gives all warps of a worker the work tile of the first, so that they reach the same barriers
  // even if they have read different metadata. A work tile that is out of bounds becomes empty.
  static PAGEDKV_DEVICE void broadcast_work(const AttentionParams& p,
                                            DecodeTileScheduler<Config>& tile_scheduler, int warp,
                                            WarpTask* tasks) {
    if (warp_any(tile_scheduler.is_idle())) return;
    if (warp_any(!tile_scheduler.is_within_bounds(p))) tile_scheduler.work.row_count = 0;
    const Worker worker = get_worker(tile_scheduler.schedule(), warp);
    if (worker.warp_count == 1) return;
    WorkTile& first_work = tasks[worker.first_warp].work;
    __syncwarp();
    if (worker.warp_rank == 0 && lane_index() == 0) first_work = tile_scheduler.work;
    worker.barrier().sync();
    tile_scheduler.work = first_work;
    tile_scheduler.work.row_count = warp_uniform(tile_scheduler.work.row_count);
    worker.barrier().sync();
  }

  static PAGEDKV_DEVICE void attend(const AttentionParams& p,
                                    const DecodeTileScheduler<Config>& tile_scheduler,
                                    const Counters& counters, int warp, Shared& shared,
                                    WarpTask& task) {
    const DecodeSchedule& schedule = tile_scheduler.schedule();
    const Worker worker = get_worker(schedule, warp);
    task.set<Config>(p, tile_scheduler.work, 0, 16);
    const WorkTile& work = task.work;
    if (run_mainloop(p, task, worker, shared.warps[warp])) return;
    worker.barrier().sync();
    // A warp with several rows combines them together, at the cost of a smaller fan-in.
    constexpr int kVectorsPerLane = std::min(4, Config::kValueDim / 32);
    if (warp_any(work.row_count > worker.warp_count && work.split_count <= 8)) {
      combine<8, kVectorsPerLane>(p, work, schedule, counters, worker, shared);
    } else {
      combine<kDecodeFanIn<Config>, (Config::kValueDim <= 128 ? 1 : 2)>(p, work, schedule, counters,
                                                                        worker, shared);
    }
  }

  // Returns true if the output is written, or false if partial rows are left in `warp_memory`.
  static PAGEDKV_DEVICE bool run_mainloop(const AttentionParams& p, const WarpTask& task,
                                          Worker worker, WarpMemory& warp_memory) {
    const WorkTile& work = task.work;
    if constexpr (kHasMultistage) {
      if (kAlwaysMultistage || p.can_copy_raw_rows) {
        run_multistage_mainloop<false>(p, task, worker, warp_memory);
        return false;
      }
    }
    if constexpr (kHasMultistage && Config::kFp8) {
      if (p.can_copy_raw_packed) {
        run_multistage_mainloop<true>(p, task, worker, warp_memory);
        return false;
      }
    }
    if constexpr (!kAlwaysMultistage) {
      Mainloop mainloop;
      mainloop.run(p, task, warp_memory.tiles, 0, worker.warp_rank, worker.warp_count,
                   [] { __syncwarp(); });
      __syncwarp();
      // With nothing to combine, the combine step would only be a slow way to store several rows.
      if (warp_any(worker.warp_count == 1 && work.split_count == 1 && work.row_count > 4 &&
                   !work.seq.member)) {
        store_rows<Config>(p, work, 0, mainloop.out[0], mainloop.softmax[0],
                           warp_memory.tiles.q.tile());
        return true;
      }
      store_partial_rows(warp_memory.rows, work.row_count, mainloop.out[0], mainloop.softmax[0],
                         work.seq.is_invalid());
    }
    return false;
  }

  template <bool Packed>
  static PAGEDKV_DEVICE void run_multistage_mainloop(const AttentionParams& p, const WarpTask& task,
                                                     Worker worker, WarpMemory& warp_memory) {
    const WorkTile& work = task.work;
    RegisterMainloop<Config, Config::kDecode.key_count> mainloop;
    mainloop.run(
        p, work, [&]() -> const ScoreModifier& { return task.scores; },
        warp_uniform(work.kv_tiles.begin + worker.warp_rank), worker.warp_count,
        MultistageKvLoader<Config, Packed>(p, work, task.table_row, worker.warp_count,
                                           shared_address(warp_memory.raw_stages)));
    __syncwarp();
    mainloop.store_partial(warp_memory.rows, work);
  }

  template <int FanIn, int Width>
  static PAGEDKV_DEVICE void combine(const AttentionParams& p, const WorkTile& work,
                                     const DecodeSchedule& schedule, const Counters& counters,
                                     Worker worker, Shared& shared) {
    const Range rows{0, work.row_count};
    const bool is_split = warp_any(work.split_count > 1);
    // With batch invariance the slots of a sequence's splits are contiguous. Otherwise each worker
    // has two slots.
    const bool contiguous = p.max_invariant_splits;
    const int step = contiguous ? 1 : schedule.output_tile_count;
    const int slots_per_worker = contiguous ? 1 : 2;
    const int slot_rows = min(schedule.max_rows, 16);
    Row* const slots = reinterpret_cast<Row*>(p.partials) +
                       uint32_t(slots_per_worker * work.first_slot * slot_rows);
    const Partials<Config::kValueDim> partials{
        slots + (contiguous ? 0 : slot_rows), slots,
        uint32_t(slots_per_worker * step * slot_rows * sizeof(Row))};
    Row* const first = shared.warps[worker.first_warp].rows;
    Row* const target = get_combine_target<Config>(p, work, 0);
    combine_rows<Config, kWarps, Width>(
        p, work, rows, worker, worker.warp_count,
        Partials<Config::kValueDim>{first, first, sizeof(WarpMemory)},
        is_split ? partials[work.split_index] : target);
    if (!is_split) {
      worker.barrier().sync();
      return;
    }
    combine_splits<Config, FanIn, Width>(p, work, rows, worker, partials, target,
                                         counters.decode_splits(p) + work.first_slot, step);
    // The next sequence may get the same slots.
    if (contiguous) worker.barrier().sync();
  }
};

}  // namespace pagedkv
