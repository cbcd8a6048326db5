#pragma once

#include "attention/common/params.h"
#include "runtime/launch.h"

namespace pagedkv {

// Launches the first kernel of `plan`. The later ones work from its record of the sequences, so
// that a plan is consistent even if the lengths change while it is made.
class PlanRecorder {
 public:
  explicit PlanRecorder(int device);
  void launch(const AttentionParams& params, cudaStream_t stream) const;

 private:
  Kernel kernel_;
};

}  // namespace pagedkv
