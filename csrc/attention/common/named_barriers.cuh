// The IDs of all named barriers. A CTA has 16, and two uses that can overlap in time need distinct
// IDs. Each kernel uses `CommonBarrier` and at most one of the other enums.
#pragma once

#include "arch/barrier.cuh"

namespace pagedkv {

constexpr int kMaxNamedBarriers = 16;
constexpr int kMaxComputeWarps = 8;

// All attention kernels. The low-latency decode kernel uses no others.
enum class CommonBarrier {
  Cta = 0,  // also used by __syncthreads
  // A worker uses FirstWorker + the index of its first warp.
  FirstWorker = 1,
  LastWorker = FirstWorker + kMaxComputeWarps - 1,
  Count
};

// The persistent kernel with the mma.sync prefill phase.
enum class MmaPrefillBarrier { Worker0 = int(CommonBarrier::Count), Worker1, Count };

// The persistent kernel with the wgmma prefill phase.
enum class WgmmaPrefillBarrier {
  PingPong0 = int(CommonBarrier::Count),
  PingPong1,
  Handover,
  SpeculationPublished,
  SpeculationConsumed,
  SpeculationPublishedAgain,
  Count,
  // Only instances with converting loads use these two. Their producers do not read the speculative
  // schedule, so its IDs are free.
  Warpgroup0 = SpeculationPublished,
  Warpgroup1 = SpeculationConsumed
};

// The MLA kernel on mma.sync: one barrier for the four warps of each M tile.
enum class MlaMmaBarrier { MTile0 = int(CommonBarrier::Count), MTile1, Count };

// The MLA kernel on wgmma.
enum class MlaWgmmaBarrier { QueriesLoaded = int(CommonBarrier::Count), Qk, Pv, RowSum, Count };

static_assert(int(MmaPrefillBarrier::Count) <= kMaxNamedBarriers);
static_assert(int(WgmmaPrefillBarrier::Count) <= kMaxNamedBarriers);
static_assert(int(MlaMmaBarrier::Count) <= kMaxNamedBarriers);
static_assert(int(MlaWgmmaBarrier::Count) <= kMaxNamedBarriers);

// `index` selects among consecutive IDs, such as PingPong0 and PingPong1.
template <class Id>
PAGEDKV_DEVICE NamedBarrier make_barrier(Id id, int thread_count, int index = 0) {
  return {int(id) + index, thread_count};
}

// One to eight consecutive warps that process the same work tile.
struct Worker {
  int first_warp, warp_count, warp_rank;

  PAGEDKV_DEVICE NamedBarrier barrier() const {
    return {int(CommonBarrier::FirstWorker) + first_warp, 32 * warp_count};
  }
};

}  // namespace pagedkv
