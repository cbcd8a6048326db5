// Loads of int32 or int64 metadata whose latency can overlap other work.
#pragma once

#include "common/tensor_views.h"

namespace pagedkv {

// The innermost cache that a load may use. Loads before `pdl_wait` must bypass L1, which is not
// coherent with the previous kernel's writes.
enum class CacheLevel { L1, L2 };

template <CacheLevel Cache>
PAGEDKV_DEVICE int4 load_vector(const int4* address) {
  return Cache == CacheLevel::L2 ? __ldcg(address) : __ldca(address);
}

// An index whose load may be in flight. A thread stalls at the first use, not at the load.
struct PendingIndex {
  int low = 0;
  int high = 0;

  // Keeps the old value if `predicate` is false.
  template <CacheLevel Cache = CacheLevel::L1>
  PAGEDKV_DEVICE void fetch(const IndexView& view, const char* address, bool predicate = true) {
#define PAGEDKV_FETCH(load)                                                                    \
  asm volatile("{.reg .pred p, w; setp.ne.b32 p, %3, 0; setp.ne.and.b32 w, %4, 0, p; @p " load \
               " %0, [%2]; @w " load " %1, [%2 + 4];}"                                         \
               : "+r"(low), "+r"(high)                                                         \
               : "l"(address), "r"(int(predicate)), "r"(view.is_int64))
    if constexpr (Cache == CacheLevel::L1) {
      PAGEDKV_FETCH("ld.global.s32");
    } else {
      PAGEDKV_FETCH("ld.global.cg.s32");
    }
#undef PAGEDKV_FETCH
  }

  PAGEDKV_DEVICE int64_t get_int64(const IndexView& view) const {
    return view.is_int64 ? int64_t(uint64_t(high) << 32 | uint32_t(low)) : low;
  }

  // Saturates, so that a huge int64 never wraps round to a valid index.
  PAGEDKV_DEVICE int value(const IndexView& view) const {
    return view.is_int64 && high != low >> 31 ? (high >> 31) ^ INT32_MAX : low;
  }
};

template <CacheLevel Cache = CacheLevel::L1>
PAGEDKV_DEVICE int load_index(const IndexView& view, int i) {
  PendingIndex index;
  index.fetch<Cache>(view, view.at(i));
  return index.value(view);
}

// Makes `x` opaque to the optimiser, so that values derived from it are not hoisted above this
// point, where they would occupy registers for longer.
PAGEDKV_DEVICE int prevent_hoisting(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

PAGEDKV_DEVICE const char* prevent_hoisting(const char* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

}  // namespace pagedkv
