// The counters with which the CTAs of one launch synchronise.
//
// A workspace has two banks. A launch uses one and zeroes the other for the next launch, so
// whatever it leaves in its own bank, as when the lengths change while it runs, reaches no later
// launch. The top bit of the phase word selects the bank. The CTAs of a launch add 2^31 to it in
// total, each after reading it, so the bit flips only when all have read it. That needs no help
// from the host, and so holds for the replays of a graph.
#pragma once

#include "arch/copy.cuh"
#include "arch/warp.cuh"
#include "attention/common/params.h"
#include "attention/common/workspace_layout.h"

namespace pagedkv {

class Counters {
 public:
  static PAGEDKV_DEVICE void prefetch(const AttentionParams& p) {
    prefetch_to_l2(p.counter_phase, true);
  }

  // Call after `pdl_wait`, and before this CTA's `release`.
  static PAGEDKV_DEVICE Counters load(const AttentionParams& p) {
    Counters counters;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                 : "=r"(counters.phase_)
                 : "l"(p.counter_phase)
                 : "memory");
    return counters;
  }

  // One warp of every CTA calls this once. The CTA may go on using its bank.
  PAGEDKV_DEVICE void release(const AttentionParams& p) const {
    uint4* const next_bank = reinterpret_cast<uint4*>(p.counters + (~phase_ >> 31) * p.bank_size);
#pragma unroll 1
    for (uint32_t i = 32 * blockIdx.x + lane_index(); i < p.bank_size / 4; i += 32 * gridDim.x)
      next_bank[i] = {};
    __syncwarp();
    const uint32_t increment = blockIdx.x == 0 ? 0x80000000 - (gridDim.x - 1) : 1;
    if (lane_index() == 0) atomicAdd(p.counter_phase, increment);
    __syncwarp();
  }

  // `load` and `release`, for an object in shared memory. Other warps may use it after a barrier.
  PAGEDKV_DEVICE void acquire(const AttentionParams& p) {
    const Counters loaded = load(p);
    if (lane_index() == 0) *this = loaded;
    loaded.release(p);
  }

  // The low-latency decode kernel uses the whole bank for its split counters.
  PAGEDKV_DEVICE uint32_t* bank(const AttentionParams& p) const {
    return p.counters + (phase_ >> 31) * p.bank_size;
  }
  PAGEDKV_DEVICE uint32_t* append(const AttentionParams& p) const {
    return bank(p) + WorkspaceLayout::kAppend;
  }
  PAGEDKV_DEVICE uint32_t* grid_barrier(const AttentionParams& p) const {
    return bank(p) + WorkspaceLayout::kGridBarrier;
  }
  PAGEDKV_DEVICE uint32_t* queue(const AttentionParams& p) const {
    return bank(p) + WorkspaceLayout::kPrefillQueue;
  }
  PAGEDKV_DEVICE uint32_t* prefix_arrivals(const AttentionParams& p) const {
    return bank(p) + WorkspaceLayout::kPrefixArrivals;
  }
  // One for each worker, or with batch invariance for each split of two sequences of each CTA.
  PAGEDKV_DEVICE uint32_t* decode_splits(const AttentionParams& p) const {
    return bank(p) + WorkspaceLayout::kSplits;
  }
  // One for each warp and slot. Batch invariance uses none.
  PAGEDKV_DEVICE uint32_t* prefill_splits(const AttentionParams& p) const {
    return decode_splits(p) + WorkspaceLayout::kDecodeSplitsPerCta * p.cta_count;
  }

 private:
  uint32_t phase_;
};

}  // namespace pagedkv
