// The persistent attention kernel, for all architectures and cache formats. One launch with one CTA
// per SM handles any mix of decode and prefill. A CTA has up to 8 compute warps, plus 4 or 8
// producer warps with wgmma. tuning/tile_config.h selects the tile shapes.
//
// Phases: (1) schedule, speculatively under PDL; (2) append; (3) decode; (4) zero the padding rows;
// (5) prefill; (6) grid-wide combine. `begin_attention` runs 1 to 4. The architecture's
// `PrefillPhase` calls it, because that class assigns warp roles and registers first, and then runs
// 5 and 6.
#pragma once

#include "attention/epilogue/combine_grid.cuh"
#include "attention/kernel/append.cuh"
#include "attention/kernel/decode.cuh"

namespace pagedkv {

template <class Config>
struct TileMemory {
  union {
    typename DecodePhase<Config>::Shared decode;
    typename Config::PrefillPhase::Shared prefill;
  };
};

template <class Config>
struct ControlMemory {
  Scheduler<Config> scheduler;
  GridCombine<Config> grid_combine;
  int broadcast_slot;
  WarpTask tasks[Config::kWarps];
  typename Config::PrefillPhase::Control control;
};

template <class First, class Second>
struct InOrder : First, Second {};

// Loads to registers are buffered in L1, which is whatever shared memory leaves free. So wgmma
// instances with converting loads put the tiles last, and a launch without prefill does not request
// the prefill tiles.
template <class Config>
constexpr bool kTilesLast = Config::kTuning.uses_wgmma() && Config::kTuning.converts_loads();

template <class Config>
struct SharedStorage
    : std::conditional_t<kTilesLast<Config>, InOrder<ControlMemory<Config>, TileMemory<Config>>,
                         InOrder<TileMemory<Config>, ControlMemory<Config>>> {
  static constexpr int kPrefillOnlyBytes =
      kTilesLast<Config> ? sizeof(TileMemory<Config>) - sizeof(typename DecodePhase<Config>::Shared)
                         : 0;
};

// Runs the phases up to prefill, and returns whether there is prefill work. Calls
// `on_speculation(true)` after making a speculative schedule, and `on_speculation(false)` before
// discarding it.
template <class Config, class OnSpeculation>
PAGEDKV_DEVICE bool begin_attention(const AttentionParams& p, SharedStorage<Config>& shared,
                                    OnSpeculation on_speculation) {
  Scheduler<Config>& scheduler = shared.scheduler;
  const int warp = warp_index();
  ScheduleSummary summary;
  DecodeTileScheduler<Config> tile_scheduler;
  const auto wait_and_acquire_counters = [&] {
    pdl_wait(!p.planning);
    // The last warp has the fewest sequences to load before the next barrier.
    if (warp == Config::kWarps - 1 && !p.planning) scheduler.counters.acquire(p);
  };
  // The previous kernel rarely writes the lengths. So the first schedule is speculative: it
  // overlaps that kernel, and is validated after `pdl_wait`.
  bool speculative = Scheduler<Config>::can_speculate(p);
  if (speculative) {
    Counters::prefetch(p);
  } else {
    wait_and_acquire_counters();
  }
#pragma unroll 1
  for (;; speculative = false) {
    summary = scheduler.compute_schedule(p);
    if (threadIdx.x == 0) scheduler.speculation_is_valid = speculative;
    if (speculative) on_speculation(true);
    tile_scheduler.begin(p, summary.decode, warp);
    tile_scheduler.advance(p, scheduler);
    if (!speculative) break;
    if (tile_scheduler.work.row_count) DecodePhase<Config>::prefetch(p, tile_scheduler, warp);
    wait_and_acquire_counters();
    if (scheduler.validate_speculation(p)) break;
    on_speculation(false);
  }
  if (summary.errors && threadIdx.x == 0) p.error.report();
  if (p.planning) {
    scheduler.save_plan(p);
    return false;
  }
  if (warp_any(summary.needs_grid_combine))
    GridBarrier(scheduler.counters.grid_barrier(p)).register_cta();
  if (p.k_new.data && warp_any(summary.errors < Sequence::kInvalidOffsets))
    append_cooperatively<Config>(p, scheduler.counters, scheduler.barrier(), shared.broadcast_slot,
                                 [&](int index) { return scheduler.sequence(p, index); });
#pragma unroll 1
  for (;; tile_scheduler.advance(p, scheduler)) {
    if (scheduler.reloads_sequences(p))
      DecodePhase<Config>::broadcast_work(p, tile_scheduler, warp, shared.tasks);
    if (!tile_scheduler.work.row_count) break;
    DecodePhase<Config>::attend(p, tile_scheduler, scheduler.counters, warp, shared.decode,
                                shared.tasks[warp]);
  }

  if (p.cu_seqlens_q || warp_any(summary.errors)) {
    const Sequence last = scheduler.sequence(p, p.sequence_count - 1);
    const Range used{warp_uniform(scheduler.cached_sequences[0].first_token),
                     warp_uniform(last.first_token + last.query_count)};
    fill_unused_rows<Config>(p, used, summary.errors);
  }
  return warp_any(summary.prefill_cost_per_worker > 0);
}

template <class Config>
__global__ __launch_bounds__(Config::kThreads, 1) void attention_kernel(
    const __grid_constant__ AttentionParams p,
    const __grid_constant__ typename Config::PrefillPhase::Arguments arguments) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  Config::PrefillPhase::run_after(
      [&](auto on_speculation) __attribute__((always_inline)) {
        return begin_attention<Config>(p, shared, on_speculation);
      },
      p, arguments, shared);
}

}  // namespace pagedkv
