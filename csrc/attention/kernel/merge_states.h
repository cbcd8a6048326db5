#pragma once

#include "common/tensor_views.h"
#include "runtime/launch.h"

namespace pagedkv {

// More inputs than this are passed as one tensor, concatenated along the token axis.
constexpr int kMaxSeparateParts = 16;

struct MergeParams {
  struct Part {
    RowsView out;
    FloatsView lse;
  } parts[kMaxSeparateParts];
  int count, token_count, head_count, head_dim;
  RowsView out;
  float* lse;
};

void merge_states(int device, ElementType element, const MergeParams& params, cudaStream_t stream);

}  // namespace pagedkv
