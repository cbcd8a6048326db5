// `write_kv` and `gather_kv`: copy rows to and from the slots of a cache.
#pragma once

#include "cache/cache_view.h"
#include "runtime/launch.h"

namespace pagedkv {

struct SlotParams {
  IndexView slots;
  int token_count = 0;
  FastDivmod head_count, lanes_per_row;
  RowsView k, v;
  CacheView k_cache, v_cache;   // `v_cache.head_dim` is 0 if there are no values
  bool has_view_scale = false;  // `v_cache` has only a scale, which must equal that of the keys
  ErrorFlag error;
};

class SlotTransfer {
 public:
  SlotTransfer(int device, ElementType element, bool gather, const SlotParams& signature);

  const SlotParams& params() const { return params_; }
  // `params` is a copy of `params()` with its pointers set.
  void launch(const SlotParams& params, cudaStream_t stream) const;

 private:
  Kernel kernel_;
  SlotParams params_;
};

}  // namespace pagedkv
