// Kernel launches, with programmatic dependent launch (PDL) where the compiled code supports it.
#pragma once

#include "runtime/device.h"

namespace pagedkv {

class Kernel {
 public:
  Kernel(int device, const void* function, int shared_bytes);
  template <class... Arguments>
  Kernel(int device, void (*function)(Arguments...))
      : Kernel(device, reinterpret_cast<const void*>(function), 0) {}

  int device() const { return device_; }

  Kernel with_less_shared_memory(int bytes) const {
    Kernel smaller = *this;
    smaller.shared_bytes_ -= bytes;
    return smaller;
  }

  // Call under a `DeviceGuard`.
  template <class... Arguments>
  void launch(int cta_count, int thread_count, cudaStream_t stream,
              const Arguments&... arguments) const {
    const void* pointers[] = {&arguments...};
    launch_untyped(cta_count, thread_count, stream, const_cast<void**>(pointers));
  }

 private:
  void launch_untyped(int cta_count, int thread_count, cudaStream_t stream, void** arguments) const;

  void allow_shared_memory() const;

  int device_;
  const void* function_;
  void* primary_context_;
  int shared_bytes_, max_shared_bytes_;
  bool uses_pdl_;  // the kernel calls `pdl_wait`, so it may start before the previous one ends
};

}  // namespace pagedkv
