// The prefill phase on mma.sync, for every instance without wgmma. A CTA has one or two workers of
// up to 8 warps, each of which claims work tiles from the prefill queue. The warps of a worker
// share each KV tile, and have 16 or 32 rows each.
#pragma once

#include "attention/epilogue/prefill.cuh"
#include "attention/mainloop/mma_smem.cuh"
#include "attention/scheduler/prefill_queue.cuh"

namespace pagedkv {

template <class Config>
struct MmaPrefillPhase {
  using Mainloop = SmemMainloop<Config, false>;
  static constexpr int kWorkers = Config::kPrefill.worker_count;
  static constexpr int kWarps = Config::kPrefill.warp_count;
  static_assert(int(MmaPrefillBarrier::Worker0) + kWorkers <= int(MmaPrefillBarrier::Count));

  struct Arguments {
    Arguments(const AttentionParams&) {}
  };
  struct Shared {
    typename Mainloop::Tiles workers[kWorkers];
  };
  struct Control {
    WorkTile next[kWorkers];
    typename PrefillQueue<Config>::Position positions[kWorkers];
  };

  // Calls `begin`, which may use the same shared memory and returns whether there is prefill work.
  template <class Begin, class Memory>
  static PAGEDKV_DEVICE void run_after(Begin begin, const AttentionParams& p, const Arguments&,
                                       Memory& memory) {
    Control& control = memory.control;
    if (!begin([](bool) {})) return;
    if (threadIdx.x < kWorkers) control.positions[threadIdx.x] = {};
    __syncthreads();
    const int worker = warp_index() / kWarps;
    const int warp = warp_index() % kWarps;
    const NamedBarrier barrier = make_barrier(MmaPrefillBarrier::Worker0, 32 * kWarps, worker);
    WarpTask& task = memory.tasks[worker * kWarps + warp];
    const auto& tiles = memory.prefill.workers[worker];
#pragma unroll 1
    for (bool first = true;; first = false) {
      // Warp 0 finds the next work tile while the other warps finish their epilogue.
      bool found = false;
      if (warp == 0) {
        PrefillQueue<Config> queue(p, memory.scheduler, control.positions[worker]);
        const WorkTile next = queue.get_work_tile(
            warp_uniform(first ? queue.get_first_index(worker) : queue.claim_next_index()));
        found = next.row_count > 0;
        __syncwarp();
        if (lane_index() == 0) {
          control.next[worker] = next;
          control.positions[worker] = queue.position;
        }
      }
      if (!warp_any(barrier.sync_any(found))) break;
      task.set<Config>(p, control.next[worker], warp * Mainloop::kWarpRows, Mainloop::kWarpRows);
      Mainloop mainloop;
      mainloop.run(p, task, tiles, warp, 0, 1, [&] { barrier.sync(); });
      run_prefill_epilogue<Config>(p, task.work, memory.scheduler.counters, warp, mainloop.out,
                                   mainloop.softmax, tiles.q.tile());
    }
    memory.grid_combine.template run<false>(p, memory.scheduler, memory.prefill);
  }
};

}  // namespace pagedkv
