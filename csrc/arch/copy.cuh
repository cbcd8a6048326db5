// Global and shared memory access: predicated loads and stores, L2 policies and cp.async.
#pragma once

#include "arch/smem_layout.cuh"
#include "common/tensor_views.h"

namespace pagedkv {

template <class Vector = uint4>
PAGEDKV_DEVICE Vector load_shared(uint32_t address) {
  Vector x;
  if constexpr (sizeof(Vector) == sizeof(uint4)) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address));
  } else if constexpr (sizeof(Vector) == sizeof(uint2)) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "r"(address));
  } else {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(x) : "r"(address));
  }
  return x;
}

PAGEDKV_DEVICE void store_shared(uint32_t address, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w));
}

PAGEDKV_DEVICE void store_shared(uint32_t address, uint32_t x) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(x));
}

PAGEDKV_DEVICE void store_global(const void* target, uint4 x, bool predicate) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(
          target),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(int(predicate)));
}

PAGEDKV_DEVICE void store_global(const void* target, uint2 x, bool predicate) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2};}" ::"l"(target),
      "r"(x.x), "r"(x.y), "r"(int(predicate)));
}

#if __CUDA_ARCH__ >= 750
#define PAGEDKV_LOAD_NO_ALLOCATE "ld.global.L1::no_allocate.L2::128B"
#else
#define PAGEDKV_LOAD_NO_ALLOCATE "ld.global.L1::no_allocate"
#endif

// Loads that do not allocate in L1. `x` keeps its value if `predicate` is false.
PAGEDKV_DEVICE void load_no_allocate(uint4& x, const void* source, bool predicate) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;"
      " @p " PAGEDKV_LOAD_NO_ALLOCATE ".v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(source), "r"(int(predicate)));
}

PAGEDKV_DEVICE void load_no_allocate(uint2& x, const void* source, bool predicate) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p " PAGEDKV_LOAD_NO_ALLOCATE
               ".v2.u32 {%0, %1}, [%2];}"
               : "+r"(x.x), "+r"(x.y)
               : "l"(source), "r"(int(predicate)));
}

PAGEDKV_DEVICE void load_no_allocate(uint32_t& x, const void* source, bool predicate) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p " PAGEDKV_LOAD_NO_ALLOCATE ".u32 %0, [%1];}"
               : "+r"(x)
               : "l"(source), "r"(int(predicate)));
}

#undef PAGEDKV_LOAD_NO_ALLOCATE

// Data loaded with `evict_first` leaves L2 first, so it does not displace data that is reused.
// Requires sm80.
PAGEDKV_DEVICE uint64_t make_l2_policy(bool evict_first) {
  uint64_t first = 0;
  uint64_t normal = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
#endif
  return evict_first ? first : normal;
}

template <class Chunk>
PAGEDKV_DEVICE Chunk load_evict_first(const void* source) {
  Chunk x;
#define PAGEDKV_LOAD "ld.global.L1::no_allocate.L2::cache_hint.L2::128B"
  if constexpr (sizeof(Chunk) == sizeof(uint4)) {
    asm volatile(PAGEDKV_LOAD ".v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "l"(source), "l"(make_l2_policy(true)));
  } else if constexpr (sizeof(Chunk) == sizeof(uint32_t)) {
    asm volatile(PAGEDKV_LOAD ".u32 %0, [%1], %2;"
                 : "=r"(x)
                 : "l"(source), "l"(make_l2_policy(true)));
  } else {
    asm volatile(PAGEDKV_LOAD ".v2.u32 {%0, %1}, [%2], %3;"
                 : "=r"(x.x), "=r"(x.y)
                 : "l"(source), "l"(make_l2_policy(true)));
  }
#undef PAGEDKV_LOAD
  return x;
}

constexpr int kCacheLine = 128;

PAGEDKV_DEVICE void prefetch_to_l2(const void* address, bool predicate) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address),
               "r"(int(predicate)));
}

// Evict-first copies must compute their shared-memory target from this base. For sm90, ptxas 12 and
// 13 emit an illegal instruction if a term of that address is in a uniform register, so the shuffle
// hides from the compiler that `base` is warp-uniform.
template <bool EvictFirst>
PAGEDKV_DEVICE uint32_t copy_base(uint32_t base) {
#if __CUDA_ARCH__ >= 800
  if (EvictFirst) return __shfl_xor_sync(0xffffffff, base + threadIdx.x, 1) - (threadIdx.x ^ 1);
#endif
  return base;
}

// Issues a 16-byte cp.async, which writes zeros if `predicate` is false. Before sm80 the copy is
// synchronous.
template <bool EvictFirst>
PAGEDKV_DEVICE void copy_async(uint32_t target, const void* source, bool predicate) {
#if __CUDA_ARCH__ >= 800
  if constexpr (EvictFirst) {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0;"
        " cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, %3;}" ::"r"(target),
        "l"(source), "r"(int(predicate)), "l"(make_l2_policy(true)));
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0;"
        " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(target),
        "l"(source), "r"(int(predicate)));
  }
#else
  uint4 x{};
  load_no_allocate(x, source, predicate);
  store_shared(target, x);
#endif
}

// Copies the first `bytes` of 16 bytes and zero-fills the rest. Requires sm80.
template <bool EvictFirst>
PAGEDKV_DEVICE void copy_partial_async(uint32_t target, const void* source, int bytes) {
  if constexpr (EvictFirst) {
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
        "l"(source), "r"(bytes), "l"(make_l2_policy(true)));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(bytes));
  }
}

// A 4-byte `copy_async`. Requires sm80.
PAGEDKV_DEVICE void copy_word_async(uint32_t target, const void* source, bool predicate) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
          target),
      "l"(source), "r"(int(predicate)));
}

PAGEDKV_DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
PAGEDKV_DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

PAGEDKV_DEVICE void cp_async_wait_all() {
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace pagedkv
