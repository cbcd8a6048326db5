// `copy_blocks` and `swap_blocks`: copies whole blocks of many tensors, within a GPU or between it
// and pinned host memory.
#pragma once

#include <vector>

#include "common/tensor_views.h"
#include "runtime/launch.h"

namespace pagedkv {

// A block consists of counts[0] * counts[1] * counts[2] contiguous runs of `run_bytes`.
struct BlockLayout {
  struct Side {
    int block_count;
    int64_t block_stride, strides[3];
  } source, target;
  int64_t run_bytes;
  int counts[3];

  int64_t run_count() const { return int64_t{counts[0]} * counts[1] * counts[2]; }
};

struct Pairs {
  IndexView sources, targets;
  int count;
};

struct TensorPair {
  const char* source;
  char* target;
};

class BlockMove {
 public:
  BlockMove(int device, const BlockLayout& layout, bool in_place, ErrorFlag error);

  // `claims` is scratch with one int per target block, or null if the host has validated the pairs.
  void launch(const std::vector<TensorPair>& tensors, const Pairs& pairs, int* claims,
              bool over_pcie, cudaStream_t stream) const;

 private:
  BlockLayout layout_;
  bool in_place_;
  ErrorFlag error_;
  Kernel claim_, copy_16_bytes_, copy_4_bytes_, copy_1_byte_;
};

}  // namespace pagedkv
