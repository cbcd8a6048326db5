// The block copy kernels, for all architectures. One launch covers many tensors. Each warp copies
// 256 words of one block at a time, with the widest word that the alignment allows.
#include <algorithm>

#include "arch/barrier.cuh"
#include "arch/index_load.cuh"
#include "cache/block_copy.h"

namespace pagedkv {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerLane = 8;
constexpr int kWordsPerTask = 32 * kWordsPerLane;
constexpr int kMaxTensors = 192;  // fits the 4 KiB limit on kernel parameters
// Enough CTAs to saturate PCIe, and few enough to leave most SMs to the model.
constexpr int kPcieCtaCount = 16;

struct BlockCopyParams {
  BlockLayout::Side source, target;
  Pairs pairs;
  const int* claims;
  ErrorFlag error;
  // Words per block, and tasks per launch. A task is kWordsPerTask words of one block of one
  // tensor.
  int word_count, task_count;
  FastDivmod tasks_per_block, pair_count, run_words, inner_count, middle_count;
  TensorPair tensors[kMaxTensors];
};

PAGEDKV_DEVICE bool is_valid_block(int block, int block_count) {
  return uint32_t(block) < uint32_t(block_count);
}

// Detects conflicts: counts the pairs that write each target and, if `in_place`, those that read
// it.
__global__ __launch_bounds__(1024) void claim_kernel(const __grid_constant__ Pairs pairs,
                                                     int* claims, int block_count, bool in_place) {
  pdl_wait();
  const auto for_each_claim = [&](auto visit) {
    for (int i = threadIdx.x; i < pairs.count; i += blockDim.x) {
      const int source = load_index(pairs.sources, i);
      const int target = load_index(pairs.targets, i);
      if (is_valid_block(target, block_count)) visit(claims + target);
      if (in_place && source != target && is_valid_block(source, block_count))
        visit(claims + source);
    }
  };
  for_each_claim([](int* count) { *count = 0; });
  __syncthreads();
  for_each_claim([](int* count) { atomicAdd(count, 1); });
}

template <class Word>
PAGEDKV_DEVICE int64_t get_word_offset(const BlockCopyParams& p, const BlockLayout::Side& side,
                                       int word) {
  const int run = p.run_words.divide(word);
  const int row = p.inner_count.divide(run);
  const int plane = p.middle_count.divide(row);
  return plane * side.strides[0] + (row - plane * p.middle_count.value) * side.strides[1] +
         (run - row * p.inner_count.value) * side.strides[2] +
         (word - run * p.run_words.value) * int64_t{sizeof(Word)};
}

template <class Word, bool Contiguous>
__global__ __launch_bounds__(kThreads) void block_copy_kernel(
    const __grid_constant__ BlockCopyParams p) {
  pdl_wait();
  for (uint32_t task = blockIdx.x * (kThreads / 32) + threadIdx.x / 32; task < p.task_count;
       task += gridDim.x * (kThreads / 32)) {
    const int block = p.tasks_per_block.divide(task);
    const int tensor = p.pair_count.divide(block);
    const int pair = block - tensor * p.pair_count.value;
    const int source = load_index(p.pairs.sources, pair);
    const int target = load_index(p.pairs.targets, pair);
    if (!is_valid_block(source, p.source.block_count) ||
        !is_valid_block(target, p.target.block_count) || (p.claims && p.claims[target] != 1)) {
      p.error.report();
      continue;
    }
    const char* from = p.tensors[tensor].source + source * p.source.block_stride;
    char* to = p.tensors[tensor].target + target * p.target.block_stride;
    const int first = (task - block * p.tasks_per_block.value) * kWordsPerTask + threadIdx.x % 32;
    const auto offset = [&](const BlockLayout::Side& side, int i) {
      return Contiguous ? (int64_t{first} + 32 * i) * int64_t{sizeof(Word)}
                        : get_word_offset<Word>(p, side, first + 32 * i);
    };
    Word words[kWordsPerLane];
#pragma unroll
    for (int i = 0; i < kWordsPerLane; ++i) {
      if (first + 32 * i < p.word_count)
        words[i] = *reinterpret_cast<const Word*>(from + offset(p.source, i));
    }
#pragma unroll
    for (int i = 0; i < kWordsPerLane; ++i) {
      if (first + 32 * i < p.word_count)
        *reinterpret_cast<Word*>(to + offset(p.target, i)) = words[i];
    }
  }
}

int select_word_bytes(const BlockLayout& layout, const std::vector<TensorPair>& tensors) {
  uint64_t bits = layout.run_bytes;
  for (const BlockLayout::Side& side : {layout.source, layout.target}) {
    bits |= side.block_stride;
    for (int axis = 0; axis < 3; ++axis) bits |= layout.counts[axis] > 1 ? side.strides[axis] : 0;
  }
  for (const TensorPair& pair : tensors) bits |= uint64_t(pair.source) | uint64_t(pair.target);
  return bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 1;
}

}  // namespace

BlockMove::BlockMove(int device, const BlockLayout& layout, bool in_place, ErrorFlag error)
    : layout_(layout),
      in_place_(in_place),
      error_(error),
      claim_(device, claim_kernel),
      copy_16_bytes_(device, layout.run_count() == 1 ? block_copy_kernel<uint4, true>
                                                     : block_copy_kernel<uint4, false>),
      copy_4_bytes_(device, block_copy_kernel<uint32_t, false>),
      copy_1_byte_(device, block_copy_kernel<uint8_t, false>) {}

void BlockMove::launch(const std::vector<TensorPair>& tensors, const Pairs& pairs, int* claims,
                       bool over_pcie, cudaStream_t stream) const {
  const BlockLayout& layout = layout_;
  const int bytes = select_word_bytes(layout, tensors);
  const int64_t word_count = layout.run_count() * layout.run_bytes / bytes;
  const int64_t tasks_per_tensor = ceil_div<int64_t>(word_count, kWordsPerTask) * pairs.count;
  if (std::max(word_count, tasks_per_tensor) > 1 << 30) {
    throw std::invalid_argument(
        "a block must have at most 2^30 words, and a call at most 2^30 tasks of 256 words");
  }
  const Kernel& kernel = bytes == 16 ? copy_16_bytes_ : bytes == 4 ? copy_4_bytes_ : copy_1_byte_;
  const DeviceGuard guard(kernel.device());
  if (claims) claim_.launch(1, 1024, stream, pairs, claims, layout.target.block_count, in_place_);

  BlockCopyParams p{layout.source,
                    layout.target,
                    pairs,
                    claims,
                    error_,
                    int(word_count),
                    0,
                    FastDivmod(ceil_div<int>(word_count, kWordsPerTask)),
                    FastDivmod(pairs.count),
                    FastDivmod(layout.run_bytes / bytes),
                    FastDivmod(layout.counts[2]),
                    FastDivmod(layout.counts[1]),
                    {}};
  const size_t tensors_per_launch = std::min<int64_t>(kMaxTensors, (1 << 30) / tasks_per_tensor);
  for (size_t first = 0; first < tensors.size(); first += tensors_per_launch) {
    const size_t count = std::min(tensors_per_launch, tensors.size() - first);
    std::copy_n(tensors.begin() + first, count, p.tensors);
    p.task_count = count * tasks_per_tensor;
    const int cta_count = ceil_div(p.task_count, kThreads / 32);
    kernel.launch(over_pcie ? std::min(cta_count, kPcieCtaCount) : cta_count, kThreads, stream, p);
  }
}

}  // namespace pagedkv
