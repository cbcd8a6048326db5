// Grid-wide synchronisation without a cooperative launch, on words that are zero when the kernel
// starts.
//
// Another stream's work can keep some CTAs from starting until others have exited, so a wait for a
// CTA that has not started has a timeout. The timeout grows with the number of CTAs that have
// already arrived, so that few of them time out.
#pragma once

#include "arch/barrier.cuh"
#include "arch/warp.cuh"

namespace pagedkv {

// Three 20-bit counts of CTAs in one 64-bit word. One thread of each CTA uses them.
class GridBarrierCounts {
 public:
  enum Count { kStarted = 0, kFinished = 20, kTimedOut = 40 };

  PAGEDKV_DEVICE explicit GridBarrierCounts(uint32_t* word) : word_(word) {}

  PAGEDKV_DEVICE int operator[](Count count) const { return state_ >> count & 0xfffff; }
  PAGEDKV_DEVICE bool has_all_ctas(Count count) const { return (*this)[count] >= gridDim.x; }

  PAGEDKV_DEVICE void add(Count count) {
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(state_)
                 : "l"(word_), "l"(1ull << count)
                 : "memory");
    state_ += 1ull << count;
  }
  // Returns the previous count. There is no fence, and no stall unless the result is used.
  PAGEDKV_DEVICE int add_started() const {
    return atomicAdd(reinterpret_cast<unsigned long long*>(word_), 1) & 0xfffff;
  }

  // Returns true, with acquire semantics, once all CTAs have finished, or false on a timeout.
  PAGEDKV_DEVICE bool wait(bool use_long_timeout = true) {
    int spin_limit = use_long_timeout ? 8 + 8 * (*this)[kFinished] : 2;
    // A CTA that has started will finish, so `spin_limit` counts down only while one has not.
    // Moving the decrement out of the condition changes the register allocation of the callers.
    while (!has_all_ctas(kFinished) && (has_all_ctas(kStarted) || --spin_limit != 0)) {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(state_) : "l"(word_) : "memory");
    }
    return has_all_ctas(kFinished);
  }

 private:
  uint32_t* word_;
  uint64_t state_ = 0;
};

// Calls `task(task_index)` once for each index below gridDim.x, in whichever CTA claims it, and
// returns when all tasks are done. All threads of `cta_barrier` call this, in every CTA.
template <class Task>
PAGEDKV_DEVICE void run_grid_tasks(uint32_t* word, NamedBarrier cta_barrier, int& broadcast_slot,
                                   Task task) {
  GridBarrierCounts counts(word);
#pragma unroll 1
  for (bool first = true, done = false; !done; first = false) {
    if (threadIdx.x == 0) broadcast_slot = counts.add_started();
    cta_barrier.sync();
    const int task_index = warp_uniform(broadcast_slot);
    if (task_index < gridDim.x) task(task_index);
    cta_barrier.sync();
    if (threadIdx.x == 0 && task_index < gridDim.x) counts.add(GridBarrierCounts::kFinished);
    done = warp_any(cta_barrier.sync_any(threadIdx.x == 0 && counts.wait(first)));
  }
}

// A grid barrier with a timeout, for the end of a kernel. A CTA that times out exits, and the last
// CTA to arrive does its remaining work.
class GridBarrier {
 public:
  enum class Outcome { AllArrived, TimedOut, LastAfterTimeouts };

  // `words` holds the counts and, from the next cache line on, a timed-out bit for each CTA.
  PAGEDKV_DEVICE explicit GridBarrier(uint32_t* words)
      : counts_(words), timed_out_bits_(words + 32) {}

  // Every CTA calls this early in the kernel, so that the others know that it is resident.
  PAGEDKV_DEVICE void register_cta() const {
    if (threadIdx.x == 0) counts_.add_started();
  }

  // All threads of `cta_barrier` call this. Unless the outcome is TimedOut, they then observe the
  // writes of all CTAs.
  PAGEDKV_DEVICE Outcome arrive_and_wait(NamedBarrier cta_barrier) {
    cta_barrier.sync();
    bool timed_out = false;
    bool is_last_after_timeouts = false;
    if (threadIdx.x == 0) {
      counts_.add(GridBarrierCounts::kFinished);
      is_last_after_timeouts = counts_.has_all_ctas(GridBarrierCounts::kFinished) &&
                               counts_[GridBarrierCounts::kTimedOut];
      if (!counts_.wait()) {
        uint32_t* const word = timed_out_bits_ + blockIdx.x / 32;
        atomicOr(word, 1u << blockIdx.x % 32);
        counts_.add(GridBarrierCounts::kTimedOut);
        timed_out = !counts_.has_all_ctas(GridBarrierCounts::kFinished);
        if (!timed_out) atomicAnd(word, ~(1u << blockIdx.x % 32));
      }
    }
    const bool any_timeout = warp_any(cta_barrier.sync_any(timed_out || is_last_after_timeouts));
    if (!any_timeout) return Outcome::AllArrived;
    return warp_any(cta_barrier.sync_any(timed_out)) ? Outcome::TimedOut
                                                     : Outcome::LastAfterTimeouts;
  }

  // Called by one warp of the last CTA. Returns the index of each timed-out CTA once, and then -1.
  PAGEDKV_DEVICE int take_timed_out_cta() const {
    uint32_t* const word = timed_out_bits_ + lane_index();
    const uint32_t bits = 32 * lane_index() < gridDim.x ? __ldcg(word) : 0;
    const int lane_cta = bits ? 32 * lane_index() + __ffs(bits) - 1 : -1;
    const int cta_index = warp_max(lane_cta);
    if (bits && lane_cta == cta_index) atomicAnd(word, ~(1u << cta_index % 32));
    return cta_index;
  }

 private:
  GridBarrierCounts counts_;
  uint32_t* timed_out_bits_;
};

}  // namespace pagedkv
