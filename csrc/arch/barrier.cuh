// Synchronisation: named barriers within a CTA, arrival counters between CTAs, and programmatic
// dependent launch (PDL).
#pragma once

#include "common/tensor_views.h"

namespace pagedkv {

// A hardware barrier for a subset of a CTA's warps. ID 0 is the one that __syncthreads uses.
struct NamedBarrier {
  int id, thread_count;

  PAGEDKV_DEVICE void sync() const {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
  }
  PAGEDKV_DEVICE void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
  }
  PAGEDKV_DEVICE bool sync_any(bool condition) const {
    int any;
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
        : "=r"(any)
        : "r"(id), "r"(thread_count), "r"(int(condition))
        : "memory");
    return any;
  }
};

// Increments `counter` and returns whether this is the last of `expected` arrivals. The last
// arrival observes what the others wrote before they arrived, and resets the counter to zero.
PAGEDKV_DEVICE bool arrive_last(uint32_t* counter, uint32_t expected) {
  uint32_t earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return earlier == expected - 1;
}

// Call after `arrive_last`. Returns whether all arrivals are in, and if so acquires their writes.
PAGEDKV_DEVICE bool all_arrived(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count == 0;
}

// Orders generic writes to global memory before later TMA loads, which use the async proxy.
PAGEDKV_DEVICE void fence_async_proxy_global() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

// From sm90 every kernel uses PDL: it starts while the previous kernel of its stream still runs. It
// must call this before it writes global memory or relies on what it reads.
PAGEDKV_DEVICE void pdl_wait(bool launch_dependents = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (launch_dependents) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace pagedkv
