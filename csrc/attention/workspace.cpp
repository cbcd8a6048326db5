#include "attention/workspace.h"

#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "attention/common/workspace_layout.h"

namespace pagedkv {

namespace {

Workspace allocate_workspace(int device) {
  // The memory outlives any green context.
  const DeviceGuard guard(device, DeviceGuard::Context::Primary);
  const RelaxedCaptureGuard relaxed;
  const size_t total_bytes = WorkspaceLayout{Device::get(device).sm_count}.total_bytes();
  char* memory;
  cudaStream_t stream;
  check_cuda(cudaMalloc(reinterpret_cast<void**>(&memory), total_bytes));
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check_cuda(cudaMemsetAsync(memory, 0xff, WorkspaceLayout::kNanRowBytes, stream));
  char* const phase = memory + WorkspaceLayout::kPhaseOffset;
  check_cuda(cudaMemsetAsync(phase, 0, total_bytes - WorkspaceLayout::kPhaseOffset, stream));
  check_cuda(cudaStreamSynchronize(stream));
  check_cuda(cudaStreamDestroy(stream));

  return {memory, reinterpret_cast<uint32_t*>(phase),
          reinterpret_cast<uint32_t*>(memory + WorkspaceLayout::kBanksOffset)};
}

struct WorkspacePool {
  // The device, the context, the stream, and the capture or 0.
  using Owner = std::tuple<int, CUcontext, cudaStream_t, unsigned long long>;

  std::mutex mutex;
  std::map<Owner, Workspace> assigned;
  std::map<int, std::vector<Workspace>> idle;

  // Never destroyed, because graphs may outlive this module's static objects.
  static WorkspacePool& get() {
    static WorkspacePool& instance = *new WorkspacePool;
    return instance;
  }

  // CUDA calls this from an internal thread, once a graph is destroyed and its launches are done.
  static void release(void* pointer) {
    const Owner* owner = static_cast<Owner*>(pointer);
    const std::lock_guard<std::mutex> lock(get().mutex);
    get().idle[std::get<0>(*owner)].push_back(get().assigned.at(*owner));
    get().assigned.erase(*owner);
    delete owner;
  }
};

}  // namespace

Workspace Workspace::get(int device, cudaStream_t stream) {
  static const auto capture_info =
      get_driver_function<CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                   const CUgraphNode**, size_t*)>("cuStreamGetCaptureInfo_v2");
  CUstreamCaptureStatus status;
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  check_driver(capture_info(stream, &status, &capture, &graph, nullptr, nullptr));
  const bool capturing = status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  const WorkspacePool::Owner owner{device, get_current_context(), stream,
                                   capturing ? capture + 1 : 0};

  WorkspacePool& pool = WorkspacePool::get();
  Workspace workspace{};
  std::unique_lock<std::mutex> lock(pool.mutex);
  const auto found = pool.assigned.find(owner);
  if (found != pool.assigned.end()) return found->second;
  auto& idle = pool.idle[device];
  if (!idle.empty()) {
    workspace = idle.back();
    idle.pop_back();
  }
  // No CUDA call may run under the lock, because CUDA's callback thread may be waiting for it.
  lock.unlock();
  if (!workspace.counters) workspace = allocate_workspace(device);
  lock.lock();
  pool.assigned[owner] = workspace;
  lock.unlock();
  if (capturing) {
    cudaUserObject_t lease;
    check_cuda(cudaUserObjectCreate(&lease, new WorkspacePool::Owner(owner), WorkspacePool::release,
                                    1, cudaUserObjectNoDestructorSync));
    check_cuda(cudaGraphRetainUserObject(graph, lease, 1, cudaGraphUserObjectMove));
  }
  return workspace;
}

}  // namespace pagedkv
