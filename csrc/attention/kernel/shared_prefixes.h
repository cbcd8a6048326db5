#pragma once

#include "attention/common/params.h"
#include "runtime/launch.h"

namespace pagedkv {

// Launches the second kernel of `plan`, for calls whose sequences may have shared prefixes.
class PrefixFinder {
 public:
  explicit PrefixFinder(int device);
  void launch(const AttentionParams& params, cudaStream_t stream) const;

 private:
  Kernel kernel_;
};

}  // namespace pagedkv
