// Device memory that persists between launches. common/workspace_layout.h gives its layout.
#pragma once

#include "runtime/device.h"

namespace pagedkv {

// Launches that may run concurrently never use the same workspace: each stream has one, and so has
// each stream of each captured graph, for the lifetime of that graph.
struct Workspace {
  const char* nan_row;
  uint32_t *counter_phase, *counters;

  // Call under a `DeviceGuard`.
  static Workspace get(int device, cudaStream_t stream);
};

}  // namespace pagedkv
