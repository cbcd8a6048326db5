// TMA loads on sm90, and the mbarriers on which they complete.
#pragma once

#include <cuda.h>

#include "arch/copy.cuh"

namespace pagedkv {

// A phase completes when all expected arrivals and transaction bytes are in.
struct Mbarrier {
  uint64_t state;

  PAGEDKV_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  // By default lane 0 arrives for its warp. The instruction is predicated, because the compiler
  // would treat a branch as divergent.
  PAGEDKV_DEVICE void arrive(bool predicate = threadIdx.x % 32 == 0) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
            shared_address(this)),
        "r"(int(predicate))
        : "memory");
  }
  PAGEDKV_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Keeps the phase incomplete until this thread's earlier cp.async copies are done. It does not
  // count as an arrival.
  PAGEDKV_DEVICE void track_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  PAGEDKV_DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}" ::
            "r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// True in one lane. Unlike with a test of the lane index, the compiler then issues TMA instructions
// without a loop over the active lanes.
PAGEDKV_DEVICE bool is_elected_lane() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Orders generic writes to shared memory before later wgmma and TMA accesses (the async proxy).
PAGEDKV_DEVICE void fence_async_proxy_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

PAGEDKV_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

PAGEDKV_DEVICE void tma_load(uint32_t target, const CUtensorMap& map, int4 coordinates,
                             Mbarrier& done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(coordinates.x), "r"(coordinates.y), "r"(coordinates.z), "r"(coordinates.w),
      "r"(shared_address(&done)), "l"(policy)
      : "memory");
}

}  // namespace pagedkv
