// The `write_kv` and `gather_kv` kernels, for all architectures and cache formats. Each thread
// handles one chunk of 8 channels of a key and of a value.
#include "arch/barrier.cuh"
#include "arch/index_load.cuh"
#include "cache/row_io.cuh"
#include "cache/write_gather.h"

namespace pagedkv {
namespace {

constexpr int kThreads = 256;

template <class Element, Storage Kind>
struct ThreadChunk : RowChunk<Element, Kind> {
  int token;

  PAGEDKV_DEVICE explicit ThreadChunk(const SlotParams& p) {
    const int index = blockIdx.x * kThreads + threadIdx.x;
    const int row = p.lanes_per_row.divide(index);
    token = p.head_count.divide(row);
    this->head = row - token * p.head_count.value;
    this->channel = (index - row * p.lanes_per_row.value) * kChunk;
    this->lane_count = p.lanes_per_row.value;
  }

  PAGEDKV_DEVICE Fp8Scales get_scales(const SlotParams& p) const {
    return load_scales<Kind>(p.k_cache, p.v_cache, this->head, p.has_view_scale, p.error);
  }
};

struct CheckedSlot {
  int block, token;
  bool out_of_range, usable;

  PAGEDKV_DEVICE CheckedSlot(const SlotParams& p, int slot)
      : block(p.k_cache.block_size.divide(slot)),
        token(slot - block * p.k_cache.block_size.value),
        out_of_range(slot >= p.k_cache.block_count * p.k_cache.block_size.value),
        usable(slot >= 0 && !out_of_range) {
    if (out_of_range) p.error.report();
  }
};

template <class Element, Storage Kind>
__global__ __launch_bounds__(kThreads) void write_kernel(const __grid_constant__ SlotParams p) {
  const ThreadChunk<Element, Kind> chunk(p);
  pdl_wait();
  const bool in_bounds = chunk.token < p.token_count;
  // The loads of the rows overlap the load of the slot index.
  PendingIndex pending{-1, -1};
  pending.fetch(p.slots, p.slots.at(chunk.token), in_bounds);
  uint4 k{}, v{};
  if (in_bounds && chunk.exists(p.k_cache)) k = chunk.get_reference(p.k, chunk.token);
  if (in_bounds && chunk.exists(p.v_cache)) v = chunk.get_reference(p.v, chunk.token);
  const Fp8Scales scales = chunk.get_scales(p);
  const CheckedSlot slot(p, pending.value(p.slots));
  chunk.template write<true>(p.k_cache, scales.k, slot.block, slot.token, k, slot.usable);
  chunk.template write<false>(p.v_cache, scales.v, slot.block, slot.token, v, slot.usable);
}

template <class Element, Storage Kind>
__global__ __launch_bounds__(kThreads) void gather_kernel(const __grid_constant__ SlotParams p) {
  const ThreadChunk<Element, Kind> chunk(p);
  pdl_wait();
  const bool in_bounds = chunk.token < p.token_count;
  const Fp8Scales scales = chunk.get_scales(p);
  const CheckedSlot slot(p, in_bounds ? load_index(p.slots, chunk.token) : -1);
  uint4 k = chunk.template read<true>(p.k_cache, scales.k, slot.block, slot.token, slot.usable);
  uint4 v = chunk.template read<false>(p.v_cache, scales.v, slot.block, slot.token, slot.usable);
  if (slot.out_of_range) k = v = {~0u, ~0u, ~0u, ~0u};  // NaN in fp16 and bf16
  if (in_bounds && chunk.exists(p.k_cache)) chunk.get_reference(p.k, chunk.token) = k;
  if (in_bounds && chunk.exists(p.v_cache)) chunk.get_reference(p.v, chunk.token) = v;
}

template <class Element, Storage Kind>
auto select_kernel(bool gather) {
  return gather ? gather_kernel<Element, Kind> : write_kernel<Element, Kind>;
}

template <Storage Kind>
auto select_kernel(ElementType element, bool gather) {
  return element == ElementType::Half ? select_kernel<Half, Kind>(gather)
                                      : select_kernel<BFloat16, Kind>(gather);
}

auto select_kernel(ElementType element, Storage storage, bool gather) {
  return storage == Storage::Fp8    ? select_kernel<Storage::Fp8>(element, gather)
         : storage == Storage::Int8 ? select_kernel<Storage::Int8>(element, gather)
         : storage == Storage::Int4 ? select_kernel<Storage::Int4>(element, gather)
                                    : select_kernel<Half, Storage::Packed>(gather);
}

}  // namespace

SlotTransfer::SlotTransfer(int device, ElementType element, bool gather,
                           const SlotParams& signature)
    : kernel_(device,
              select_kernel(element, get_storage(signature.k_cache, signature.v_cache), gather)),
      params_(signature) {
  params_.head_count = FastDivmod(params_.k_cache.head_count);
  params_.lanes_per_row = FastDivmod(get_lanes_per_row(params_.k_cache, params_.v_cache));
  if (int64_t{params_.token_count} * params_.head_count.value * params_.lanes_per_row.value >
      INT32_MAX - kThreads) {
    throw Unsupported("k must have fewer than 2^34 elements");
  }
}

void SlotTransfer::launch(const SlotParams& p, cudaStream_t stream) const {
  const DeviceGuard guard(kernel_.device());
  kernel_.launch(ceil_div(p.token_count * p.head_count.value * p.lanes_per_row.value, kThreads),
                 kThreads, stream, p);
}

}  // namespace pagedkv
