#include "runtime/device.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

namespace pagedkv {
namespace {

CUdevice get_current_device() {
  static const auto get = get_driver_function<CUresult(CUdevice*)>("cuCtxGetDevice");
  CUdevice device;
  check_driver(get(&device));
  return device;
}

}  // namespace

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) +
                           "; `pagedkv doctor` checks the driver and the build");
}

void check_driver(CUresult status) {
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA driver error " + std::to_string(status) +
                             "; try `pagedkv doctor`");
  }
}

CUcontext get_current_context() {
  static const auto get = get_driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context;
  check_driver(get(&context));
  return context;
}

void* get_driver_symbol(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = driver ? dlsym(driver, name) : nullptr;
  if (!symbol) throw Unsupported(std::string("the NVIDIA driver is missing or lacks ") + name);
  return symbol;
}

const Device& Device::get(int index) {
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = devices.find(index);
  if (found != devices.end()) return found->second;

  int count;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    throw Unsupported(std::string(cudaGetErrorString(status)) +
                      "; `pagedkv doctor` says what to do");
  }
  const auto attribute = [&](cudaDeviceAttr attribute_id) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, attribute_id, index));
    return value;
  };
  CUdevice handle;
  CUcontext context;
  check_driver(get_driver_function<decltype(cuDeviceGet)>("cuDeviceGet")(&handle, index));
  check_driver(get_driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain")(
      &context, handle));
  devices[index] = {10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                        attribute(cudaDevAttrComputeCapabilityMinor),
                    attribute(cudaDevAttrMultiProcessorCount),
                    attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                    attribute(cudaDevAttrL2CacheSize),
                    handle,
                    context};
  return devices[index];
}

DeviceGuard::DeviceGuard(int device, Context required) {
  static const auto push = get_driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2");
  const Device& properties = Device::get(device);
  const CUcontext current = get_current_context();
  if (current == properties.primary_context) return;
  if (current && required == Context::Any && get_current_device() == properties.handle) return;
  check_driver(push(static_cast<CUcontext>(properties.primary_context)));
  has_pushed_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (!has_pushed_) return;
  static const auto pop = get_driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2");
  CUcontext context;
  pop(&context);
}

}  // namespace pagedkv
