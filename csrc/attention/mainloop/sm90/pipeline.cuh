// What the producers and consumers of the sm90a prefill mainloop have in common: shared-memory
// stages, mbarrier pipelines, named barriers and register budgets.
#pragma once

#include "arch/tma_sm90.cuh"
#include "arch/wgmma_sm90.cuh"
#include "attention/common/named_barriers.cuh"
#include "attention/common/work_tile.cuh"
#include "attention/load/kv_packed.cuh"

namespace pagedkv {

// A ring of stages: producers `acquire` a stage and arrive at its full mbarrier, and consumers
// `wait` and `release`. One lane normally releases for its warp. racecheck accepts that only for
// data that wgmma reads, so other pipelines set `EveryLane`.
template <int Stages, bool EveryLane = false>
struct Pipeline {
  Mbarrier full[Stages], empty[Stages];

  PAGEDKV_DEVICE void init(int producer_count, int consumer_count) {
    for (int i = 0; i < Stages; ++i) {
      full[i].init(producer_count);
      empty[i].init(EveryLane ? 32 * consumer_count : consumer_count);
    }
  }
  PAGEDKV_DEVICE Mbarrier& acquire(uint32_t pipeline_index) {
    empty[pipeline_index % Stages].wait(~(pipeline_index / Stages) & 1);
    return full[pipeline_index % Stages];
  }
  PAGEDKV_DEVICE void wait(uint32_t pipeline_index) {
    full[pipeline_index % Stages].wait(pipeline_index / Stages & 1);
  }
  PAGEDKV_DEVICE void release(uint32_t pipeline_index) {
    empty[pipeline_index % Stages].arrive(EveryLane || lane_index() == 0);
  }
};

template <class Config>
struct WgmmaResources {
  static constexpr int kKeyDim = Config::kKeyDim;
  static constexpr int kValueDim = Config::kValueDim;
  static constexpr int kRows = Config::kPrefill.row_count();
  static constexpr int kKeys = Config::kPrefill.key_count;
  static constexpr int kConsumers = Config::kPrefill.warp_count;
  static constexpr int kWorkStages = 4;
  static constexpr bool kConvertsLoads = Config::kTuning.converts_loads();
  static constexpr int kLoaders = Config::kTuning.producer_warp_count() - 2;
  // A KV tile is loaded in this many subtiles. A converted subtile is as much as one warp can hold.
  static constexpr int kSubtiles = kConvertsLoads ? 8 : kLoaders;
  static constexpr int kStages = kKeyDim <= 64 ? 4 : 2;
  static constexpr int kQueryStages = kKeyDim <= 128 ? 2 : 1;

  // Each loader warp has a buffer for one unconverted subtile.
  static constexpr int kRawBytes =
      kConvertsLoads ? Config::kTuning.raw_tile_bytes(kKeys / kSubtiles) / 2 : 0;

  // Registers per thread. Converting loads need two producer warpgroups, which give their registers
  // to the consumers until the decode phase has ended.
  struct Registers {
    int consumer, producer;
  };
  static constexpr Registers kInitialRegisters =
      kConvertsLoads ? Registers{232, 24} : Registers{224, 56};
  static constexpr Registers kPrefillRegisters = !kConvertsLoads   ? kInitialRegisters
                                                 : kValueDim > 128 ? Registers{216, 40}
                                                                   : Registers{208, 48};

  struct Shared {
    TileStorage<kRows, kKeyDim> q[kQueryStages];
    TileStorage<kKeys, kKeyDim> k[kStages];
    TileStorage<kKeys, kValueDim> v[kStages];
    char raw_subtiles[kLoaders][kRawBytes ? ceil_div(kRawBytes, kCacheLine) * kCacheLine : 1];

    PAGEDKV_DEVICE KeyTile<Config, kKeys> keys(uint32_t pipeline_index) const {
      return {k[pipeline_index % kStages].tile().base};
    }
    PAGEDKV_DEVICE ValueTile<Config, kKeys> values(uint32_t pipeline_index) const {
      return {v[pipeline_index % kStages].tile().base};
    }
  };
  struct Control {
    Pipeline<kWorkStages, true> work_tiles;
    Pipeline<kQueryStages, true> q;
    Pipeline<kStages, kConvertsLoads> k, v;
    Mbarrier nearly_loaded;
    WorkTile work[kWorkStages];

    PAGEDKV_DEVICE void init() {
      work_tiles.init(1, kConsumers + kLoaders + 1);
      q.init(1, kConsumers);
      // Every lane of a converting producer arrives, again for racecheck.
      constexpr int kArrivals = kConvertsLoads ? 32 * kSubtiles : kSubtiles;
      k.init(kArrivals, kConsumers);
      v.init(kArrivals, kConsumers);
      nearly_loaded.init(1);
    }

    // Calls `visit(work, work_index)` for each of the CTA's work tiles.
    template <class Visit>
    PAGEDKV_DEVICE void for_each_work_tile(Visit visit) {
#pragma unroll 1
      for (uint32_t work_index = 0;; ++work_index) {
        work_tiles.wait(work_index);
        if (warp_any(work[work_index % kWorkStages].row_count == 0)) return;
        visit(work[work_index % kWorkStages], work_index);
        work_tiles.release(work_index);
      }
    }
  };

  // `warpgroup` waits here for its access to the tensor cores.
  static PAGEDKV_DEVICE NamedBarrier ping_pong_barrier(int warpgroup) {
    return make_barrier(WgmmaPrefillBarrier::PingPong0, 2 * kWarpgroupThreads, warpgroup);
  }
  // Signals that the decode phase no longer uses shared memory.
  static PAGEDKV_DEVICE NamedBarrier handover_barrier() {
    return make_barrier(WgmmaPrefillBarrier::Handover, Config::kThreads);
  }
  // The scheduler warp may read the speculative schedule from here until `speculation_consumed`.
  static PAGEDKV_DEVICE void publish_speculation() {
    // One barrier would suffice, but racecheck can report the first reads after a barrier that
    // covers only some of a CTA's warps.
    make_barrier(WgmmaPrefillBarrier::SpeculationPublished, 32 * (kConsumers + 1)).sync();
    make_barrier(WgmmaPrefillBarrier::SpeculationPublishedAgain, 32 * (kConsumers + 1)).sync();
  }
  // Synchronises one consumer warpgroup. A worker's barrier may still be in use for a combine.
  static PAGEDKV_DEVICE NamedBarrier warpgroup_barrier(int warpgroup) {
    static_assert(kConvertsLoads, "other instances use these IDs for the speculative schedule");
    return make_barrier(WgmmaPrefillBarrier::Warpgroup0, kWarpgroupThreads, warpgroup);
  }
  static PAGEDKV_DEVICE NamedBarrier speculation_consumed() {
    return make_barrier(WgmmaPrefillBarrier::SpeculationConsumed, 32 * (kConsumers + 1));
  }
};

}  // namespace pagedkv
