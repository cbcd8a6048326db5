// The host side of attention: selects an instance and a kernel, and launches it.
#pragma once

#include <optional>
#include <vector>

#include "attention/common/kernel_entry.h"
#include "attention/common/plan_layout.h"
#include "attention/kernel/plan_record.h"
#include "attention/kernel/shared_prefixes.h"

namespace pagedkv {

// The prepared kernels for all calls of one signature (shapes, strides, dtypes and options).
class Attention {
 public:
  // The pointers in `signature` are placeholders, which only indicate that a tensor is present.
  Attention(int device, ElementType element, const AttentionParams& signature,
            bool batch_invariant);

  const Instance& instance() const { return instance_; }
  const AttentionParams& params() const { return params_; }
  bool uses_low_latency_decode(const AttentionParams& params) const;
  bool uses_mla(const AttentionParams& params) const;
  int64_t scratch_bytes(bool planned) const;
  int plan_size() const { return PlanLayout(params_).get_size(); }

  // `params` is a copy of `params()` with its pointers set.
  void launch(AttentionParams& params, cudaStream_t stream) const;

 private:
  const Instance& instance_;
  Kernel kernel_;
  // These two replace `kernel_` for the calls that they support, but never for planning.
  std::optional<Kernel> low_latency_decode_;
  std::optional<Kernel> mla_;
  PlanRecorder plan_recorder_;
  std::optional<PrefixFinder> prefix_finder_;
  AttentionParams params_;
  int max_prefix_members_ = 0;  // applies only to calls with a plan
};

}  // namespace pagedkv
