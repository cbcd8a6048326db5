// The `merge_states` kernel, for all architectures: combines normalised outputs over disjoint keys
// by their LSEs. Each thread produces four channels of one (token, head) row.
#include "arch/barrier.cuh"
#include "attention/epilogue/partial.cuh"
#include "attention/kernel/merge_states.h"

namespace pagedkv {
namespace {

constexpr int kThreads = 256;

template <class Element>
__global__ __launch_bounds__(kThreads) void merge_states_kernel(
    const __grid_constant__ MergeParams p) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t row = index / (p.head_dim / 4);
  const int token = row / p.head_count;
  const int head = row % p.head_count;
  const int channel = index % (p.head_dim / 4) * 4;
  pdl_wait();
  if (token >= p.token_count) return;

  const bool concatenated = p.count > kMaxSeparateParts;
  const auto load_lse = [&](int i) {
    return p.parts[concatenated ? 0 : i].lse.at(token + concatenated * i * p.token_count, head);
  };
  const auto get_row = [&](int i) {
    return p.parts[concatenated ? 0 : i].out.row(token + concatenated * i * p.token_count, head);
  };

  // The maximum is subtracted before the conversion to base 2, so that a huge LSE loses no
  // precision.
  float max_lse = kInitialRowMax;
  for (int i = 0; i < p.count; ++i) max_lse = fmaxf(max_lse, load_lse(i));
  float4 merged{};
  float sum = 0;
#pragma unroll 2
  for (int i = 0; i < p.count; ++i) {
    const uint2 pairs = *reinterpret_cast<const uint2*>(get_row(i) + 2 * channel);
    const float lse = load_lse(i);
    const float2 low = Element::unpack(pairs.x);
    const float2 high = Element::unpack(pairs.y);
    // The output of an input with no keys may hold anything.
    if (lse == -infinity()) continue;
    const float weight = fast_exp2((lse - max_lse) * kLog2E);
    add_weighted(merged, weight, {low.x, low.y, high.x, high.y});
    sum += weight;
  }
  const Normaliser normaliser(0, sum);
  store_four<Element>(p.out.row(token, head), channel, merged, normaliser.factor);
  if (channel == 0) p.lse[row] = max_lse + normaliser.lse;
}

}  // namespace

void merge_states(int device, ElementType element, const MergeParams& p, cudaStream_t stream) {
  const int64_t thread_count = int64_t{p.token_count} * p.head_count * (p.head_dim / 4);
  if (thread_count > INT32_MAX - kThreads)
    throw Unsupported("each tensor of outs must have fewer than 2^33 elements");
  const auto function =
      element == ElementType::Half ? merge_states_kernel<Half> : merge_states_kernel<BFloat16>;
  const Kernel kernel(device, function);
  const DeviceGuard guard(device);
  kernel.launch(ceil_div<int>(thread_count, kThreads), kThreads, stream, p);
}

}  // namespace pagedkv
