// The records through which each compiled instance registers its kernels with the dispatcher.
#pragma once

#include <vector>

#include "attention/common/params.h"
#include "attention/tuning/tile_config.h"
#include "runtime/launch.h"

namespace pagedkv {

struct MlaKernelEntry {
  const void* function;  // null if the instance has no MLA kernel
  int shared_bytes;
  int64_t (*scratch_bytes)(const AttentionParams&);
  void (*launch)(const Kernel&, const AttentionParams&, cudaStream_t);
};

struct Instance {
  Tuning tuning;
  ElementType element;
  bool has_ptx;
  const void* function;
  int shared_bytes, partial_row_bytes;
  int (*decode_slots)(int cta_count);
  int (*prefill_slots)(int cta_count);
  void (*launch)(const Kernel&, const AttentionParams&, cudaStream_t);
  const void* low_latency_decode;  // null if the instance has no such kernel
  MlaKernelEntry mla;
};

bool add_instance(const Instance& instance);
const std::vector<Instance>& get_instances();

}  // namespace pagedkv
