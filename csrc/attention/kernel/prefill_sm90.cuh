// The warp-specialised prefill phase on sm90a, for head dimensions up to 256. Warps 0 to 7 are two
// consumer warpgroups of 64 rows each, and the other 4 or 8 warps are producers. A KV tile has 128
// keys, or 64 if the value dimension exceeds 128.
#pragma once

#include "attention/mainloop/sm90/consumer.cuh"
#include "attention/mainloop/sm90/producer.cuh"

namespace pagedkv {

template <class Config>
struct WgmmaPrefillPhase {
  using Resources = WgmmaResources<Config>;
  using Arguments = KvTensorMaps;
  using Shared = typename Resources::Shared;
  using Control = typename Resources::Control;
  // After an early `GridCombine::prepare`, the ptxas of CUDA 12 no longer proves warp uniformity,
  // and the mainloop spills.
  static constexpr bool kPreparesGridCombine = __CUDACC_VER_MAJOR__ >= 13;

  // The consumer warps call `begin`, which may use the same shared memory and returns whether there
  // is prefill work.
  template <class Begin, class Memory>
  static PAGEDKV_DEVICE void run_after(Begin begin, const AttentionParams& p,
                                       const KvTensorMaps& tensor_maps, Memory& memory) {
    const int warp = warp_index();
    if (warp < Resources::kConsumers) {
      warpgroup_reg_alloc<Resources::kInitialRegisters.consumer>();
      const bool has_prefill = begin([&](bool is_speculative) {
        if (p.may_have_prefill && !Resources::kConvertsLoads) {
          if (is_speculative) {
            Resources::publish_speculation();
          } else {
            Resources::speculation_consumed().sync();
          }
        }
      });
      if (!p.may_have_prefill) return;
      if (has_prefill) fence_async_proxy_shared();
      if (!warp_any(Resources::handover_barrier().sync_any(has_prefill))) return;
      if constexpr (Resources::kConvertsLoads)
        warpgroup_reg_dealloc<Resources::kPrefillRegisters.consumer>();
      if (kPreparesGridCombine) memory.grid_combine.prepare(p, memory.scheduler);
      Consumer<Config>(p, memory.scheduler.counters, tensor_maps.usable, memory.prefill,
                       memory.control)
          .run();
      memory.grid_combine.template run<kPreparesGridCombine>(p, memory.scheduler, memory.prefill);
    } else {
      warpgroup_reg_dealloc<Resources::kInitialRegisters.producer>();
      if (!p.may_have_prefill) return;
      Producer<Config>::run(p, tensor_maps, warp - Resources::kConsumers, memory.scheduler,
                            memory.prefill, memory.control);
    }
  }
};

}  // namespace pagedkv
