// The producer side of the sm90a prefill mainloop. Of its 4 or 8 warps, the last claims work tiles,
// the one before it loads queries, and the others load equal slices of each KV tile.
#pragma once

#include "attention/load/kv_tma_sm90.cuh"
#include "attention/load/query.cuh"
#include "attention/mainloop/sm90/pipeline.cuh"
#include "attention/mainloop/sm90/producer_convert.cuh"
#include "attention/scheduler/prefill_queue.cuh"

namespace pagedkv {

template <class Config>
class Producer {
  using Resources = WgmmaResources<Config>;
  using Shared = typename Resources::Shared;
  using Control = typename Resources::Control;
  // Swizzle atoms that hold only padding are never loaded.
  static constexpr int kUnread = Config::kPadDim / kAtomChannels * kAtomChannels;
  static constexpr int kKeys = Resources::kKeys;
  static constexpr int kKeyDim = Resources::kKeyDim - kUnread;
  static constexpr int kValueDim = Resources::kValueDim - kUnread;

 public:
  static PAGEDKV_DEVICE void run(const AttentionParams& p, const KvTensorMaps& tensor_maps,
                                 int warp, const Scheduler<Config>& scheduler, Shared& shared,
                                 Control& control) {
    if (warp == 0 && lane_index() == 0) {
      control.init();
      tensor_maps.prefetch();
    }
    // The first work tile is computed from the speculative schedule, unless it needs an atomic
    // claim.
    const bool is_scheduler_warp = warp > Resources::kLoaders;
    const bool speculating =
        !Resources::kConvertsLoads && is_scheduler_warp && Scheduler<Config>::can_speculate(p);
    if (speculating) Resources::publish_speculation();
    if (!speculating && !warp_any(Resources::handover_barrier().sync_any(false))) return;
    if constexpr (Resources::kConvertsLoads)
      warpgroup_reg_alloc<Resources::kPrefillRegisters.producer>();
    if (is_scheduler_warp) {
      schedule_work_tiles(p, scheduler, control, speculating);
      return;
    }
    if (warp == Resources::kLoaders) {
      load_queries(p, shared, control);
      return;
    }
    if constexpr (Resources::kConvertsLoads) {
      ConvertingProducer<Config>(p, warp, shared, control).run();
    } else {
      constexpr int kWarpKeys = kKeys / Resources::kLoaders;
      if constexpr (Config::kStorage == Storage::Plain) {
        if (tensor_maps.usable) {
          load_tiles<TmaTileLoader<kWarpKeys>>(p, tensor_maps, warp * kWarpKeys, shared, control);
          return;
        }
      }
      load_tiles<RowTileLoader<Config, kWarpKeys>>(p, tensor_maps, warp * kWarpKeys, shared,
                                                   control);
    }
  }

 private:
  // A work tile that is claimed early cannot go to an idle CTA, so each claim waits until the
  // previous work tile is nearly loaded.
  static PAGEDKV_DEVICE void schedule_work_tiles(const AttentionParams& p,
                                                 const Scheduler<Config>& scheduler,
                                                 Control& control, bool speculating) {
    typename PrefillQueue<Config>::Position position{};
#pragma unroll 1
    for (uint32_t work_index = 0;;) {
      PrefillQueue<Config> queue(p, scheduler, position);
      const bool deferred = speculating && warp_any(!queue.has_static_index());
      WorkTile work{};
      if (!deferred)
        work = queue.get_work_tile(
            warp_uniform(work_index ? queue.claim_next_index() : queue.get_first_index(0)));
      if (speculating) {
        speculating = false;
        Resources::speculation_consumed().arrive();
        if (!warp_any(Resources::handover_barrier().sync_any(false))) return;
        if (deferred || warp_any(!scheduler.speculation_is_valid)) continue;
      }
      position = queue.position;
      Mbarrier& full = control.work_tiles.acquire(work_index);
      if (lane_index() == 0) control.work[work_index % Resources::kWorkStages] = work;
      full.arrive();
      if (warp_any(work.row_count == 0)) return;
      const uint32_t issued_index = work_index;
      ++work_index;
      control.nearly_loaded.wait(issued_index % 2);
    }
  }

  // The consumers load the first work tile's queries, unless they are validating a prefix group.
  static PAGEDKV_DEVICE void load_queries(const AttentionParams& p, Shared& shared,
                                          Control& control) {
    control.for_each_work_tile([&](const WorkTile& work, uint32_t work_index) {
      Mbarrier& full = control.q.acquire(work_index);
#pragma unroll 1
      for (int row = 0; (work_index || work.seq.is_prefix_group) &&
                        row < (warp_any(work.row_count > 64) ? 128 : 64);
           row += 32) {
        copy_queries<32, kKeyDim>(p, work, shared.q[work_index % Resources::kQueryStages].tile(),
                                  row);
      }
      full.track_cp_async();
      __syncwarp();
      full.arrive();
    });
  }

  template <class Keys>
  static PAGEDKV_DEVICE void load_tiles(const AttentionParams& p, const KvTensorMaps& tensor_maps,
                                        int first_warp_key, Shared& shared, Control& control) {
    uint32_t pipeline_index = 0;
    control.for_each_work_tile([&](const WorkTile& work, uint32_t) {
      const BlockTableRow table_row(p, work.seq);
      const int begin = warp_uniform(work.kv_tiles.begin);
      const int end = warp_uniform(work.kv_tiles.end);
      const int head = warp_uniform(work.kv_head);
      // With a single row tile, no other CTA reads these keys.
      const uint64_t policy = make_l2_policy(warp_any(work.seq.row_count(p) <= Resources::kRows));
      Keys next, previous{};
      next.look_up(p, table_row, begin * kKeys + first_warp_key, true);
      // The consumers use one tile's values together with the next tile's keys, so load in that
      // order.
#pragma unroll 1
      for (int tile = begin; tile <= end; ++tile) {
        if (first_warp_key == 0 && tile == max(begin, end - 2)) control.nearly_loaded.arrive();
        const Keys current = next;
        next.look_up(p, table_row, (tile + 1) * kKeys + first_warp_key, tile + 1 < end);
        if (tile < end) {
          Mbarrier& full = control.k.acquire(pipeline_index);
          current.template load<kKeyDim, false>(
              p, table_row, tensor_maps.keys, p.k, head,
              shared.keys(pipeline_index).from_row(first_warp_key), full, policy);
        }
        if (tile > begin) {
          Mbarrier& full = control.v.acquire(pipeline_index - 1);
          previous.template load<kValueDim, true>(
              p, table_row, tensor_maps.values, p.v, head,
              shared.values(pipeline_index - 1).from_row(first_warp_key), full, policy);
        }
        previous = current;
        pipeline_index += tile < end;
      }
    });
  }
};

}  // namespace pagedkv
