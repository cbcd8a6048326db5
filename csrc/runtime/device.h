// Host-side access to CUDA: errors, driver functions, device properties and contexts.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace pagedkv {

// A valid call that this backend does not support, though another may.
struct Unsupported : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The build has no code that this GPU can run.
struct MissingKernels : Unsupported {
  MissingKernels() : Unsupported("no kernels for this GPU") {}
};

void check_cuda(cudaError_t status);
void check_driver(CUresult status);

// Looked up at run time, so that the module imports with an old driver or none.
void* get_driver_symbol(const char* name);

template <class Function>
Function* get_driver_function(const char* name) {
  return reinterpret_cast<Function*>(get_driver_symbol(name));
}

CUcontext get_current_context();

// Allows one-time setup during a graph capture, whose default mode forbids calls such as
// cudaMalloc.
class RelaxedCaptureGuard {
 public:
  RelaxedCaptureGuard() { check_cuda(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCaptureGuard() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Device {
  int arch, sm_count, shared_bytes, l2_bytes;
  int handle;
  void* primary_context;

  static const Device& get(int index);
};

// Makes a context of `device` current. If one already is, such as a green context, it is kept,
// because the default stream is that of the current context. Unlike cudaSetDevice, this restores
// the thread's state exactly, and so never creates a context on the previously current device.
class DeviceGuard {
 public:
  enum class Context { Any, Primary };

  explicit DeviceGuard(int device, Context required = Context::Any);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  bool has_pushed_ = false;
};

}  // namespace pagedkv
