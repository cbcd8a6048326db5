// The first kernel of `plan`, for all architectures. Thread s records the metadata of sequence s,
// from a single read.
#include "arch/barrier.cuh"
#include "attention/common/sequence.cuh"
#include "attention/kernel/plan_record.h"

namespace pagedkv {
namespace {

constexpr int kThreads = 128;

__global__ __launch_bounds__(kThreads) void record_kernel(const __grid_constant__ AttentionParams p,
                                                          const PlanLayout plan) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait();
  if (index >= p.sequence_count) return;
  const Sequence seq = load_sequence<CacheLevel::L1>(p, index);
  const int query_count = seq.errors & Sequence::kInvalidOffsets ? -1 : seq.query_count;
  plan.sequences()[index] = {seq.length, query_count, seq.position, seq.keys.begin};
  plan.prefixes()[index] = {};
}

}  // namespace

PlanRecorder::PlanRecorder(int device) : kernel_(device, record_kernel) {}

void PlanRecorder::launch(const AttentionParams& params, cudaStream_t stream) const {
  AttentionParams without_plan = params;
  without_plan.plan = nullptr;
  without_plan.planning = false;
  kernel_.launch(ceil_div(params.sequence_count, kThreads), kThreads, stream, without_plan,
                 PlanLayout(params));
}

}  // namespace pagedkv
