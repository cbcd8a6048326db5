#include "runtime/launch.h"

namespace pagedkv {

Kernel::Kernel(int device, const void* function, int shared_bytes)
    : device_(device),
      function_(function),
      primary_context_(Device::get(device).primary_context),
      shared_bytes_(shared_bytes),
      max_shared_bytes_(shared_bytes) {
  const DeviceGuard guard(device, DeviceGuard::Context::Primary);
  const RelaxedCaptureGuard relaxed;
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, function);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    throw MissingKernels();
  }
  check_cuda(status);
  uses_pdl_ = attributes.ptxVersion >= 90;
  allow_shared_memory();
}

void Kernel::allow_shared_memory() const {
  constexpr int kAlwaysAllowedBytes = 32 * 1024;  // the default of 48 KiB includes static memory
  if (max_shared_bytes_ <= kAlwaysAllowedBytes) return;
  check_cuda(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  max_shared_bytes_));
}

void Kernel::launch_untyped(int cta_count, int thread_count, cudaStream_t stream,
                            void** arguments) const {
  // The runtime may keep a function's attributes for each context.
  if (get_current_context() != primary_context_) allow_shared_memory();
#if CUDART_VERSION >= 11080
  if (uses_pdl_) {
    cudaLaunchAttribute pdl_attribute{};
    pdl_attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    pdl_attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{dim3(cta_count), dim3(thread_count), size_t(shared_bytes_),
                                    stream,          &pdl_attribute,     1};
    check_cuda(cudaLaunchKernelExC(&config, function_, arguments));
    return;
  }
#endif
  check_cuda(
      cudaLaunchKernel(function_, cta_count, thread_count, arguments, shared_bytes_, stream));
}

}  // namespace pagedkv
