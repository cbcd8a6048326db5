// wgmma on sm90a: asynchronous MMAs of 64 rows, issued by a warpgroup of four warps.
#pragma once

#include <algorithm>
#include <type_traits>

#include "arch/mma.cuh"

namespace pagedkv {

constexpr int kWarpgroupThreads = 128;

template <int Registers>
PAGEDKV_DEVICE void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
PAGEDKV_DEVICE void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// The inverse of `load_matrices<false>`.
PAGEDKV_DEVICE void store_matrices(uint32_t address, uint4 x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

// Keeps the compiler from moving accesses to `x` across the issue or the wait of a wgmma.
template <int PadDim = 0, int N>
PAGEDKV_DEVICE void fence_registers(float (&x)[N][4]) {
#pragma unroll
  for (int j = 0; j < N - PadDim / 8; ++j) {
    asm volatile("" : "+f"(x[j][0]), "+f"(x[j][1]), "+f"(x[j][2]), "+f"(x[j][3])::"memory");
  }
}

// Waits until at most `Pending` committed groups are in flight. `result` is the accumulator of a
// group that is then complete.
template <int Pending, int PadDim = 0, int N>
PAGEDKV_DEVICE void wgmma_wait(float (&result)[N][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  fence_registers<PadDim>(result);
}

template <class AnyTile, class = decltype(AnyTile::base)>
PAGEDKV_DEVICE AnyTile warp_uniform(AnyTile tile) {
  return {uint32_t(warp_uniform(int(tile.base)))};
}

// The wgmma matrix descriptor of a swizzled tile, starting at byte `offset`.
template <int Rows>
PAGEDKV_DEVICE uint64_t make_smem_descriptor(Tile<Rows> tile, int offset,
                                             uint32_t row_group_stride = 8 * kAtomRowBytes) {
  constexpr uint32_t kSwizzle128 = 1 << 30;
  const uint32_t start = (tile.base >> 4 | Tile<Rows>::kAtomBytes >> 4 << 16) + (offset >> 4);
  return uint64_t{kSwizzle128 | row_group_stride >> 4} << 32 | start;
}

// The descriptor of queries or keys, starting at `channel`.
template <int Rows>
PAGEDKV_DEVICE uint64_t make_qk_descriptor(Tile<Rows> tile, int channel) {
  return make_smem_descriptor(
      tile, channel / kAtomChannels * tile.kAtomBytes + channel % kAtomChannels * 2);
}
template <int Rows>
PAGEDKV_DEVICE uint64_t make_qk_descriptor(ChunkTile<Rows> k, int channel) {
  constexpr uint32_t kEightRows = 8 * 16;
  return uint64_t{kEightRows >> 4} << 32 |
         (k.base >> 4 | k.kChunkBytes >> 4 << 16) + (channel / 8 * k.kChunkBytes >> 4);
}

// The descriptor of values, starting at `key` and `channel`.
template <int Keys>
PAGEDKV_DEVICE uint64_t make_v_descriptor(Tile<Keys> v, int key, int channel) {
  return make_smem_descriptor(v, key * kAtomRowBytes + channel / kAtomChannels * v.kAtomBytes);
}
template <int Channels>
PAGEDKV_DEVICE uint64_t make_v_descriptor(ColumnTile<Channels> v, int key, int channel) {
  constexpr uint32_t kSwizzle32 = 3u << 30;
  const int offset = key / 16 * v.kStepBytes + channel * v.kChannelBytes;
  return uint64_t{kSwizzle32 | 8 * v.kChannelBytes >> 4} << 32 |
         (v.base >> 4 | 1 << 16) + (offset >> 4);
}

#define PAGEDKV_4(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define PAGEDKV_16(j) PAGEDKV_4(j), PAGEDKV_4(j + 1), PAGEDKV_4(j + 2), PAGEDKV_4(j + 3)
#define PAGEDKV_32(j) PAGEDKV_16(j), PAGEDKV_16(j + 4)
#define PAGEDKV_24 PAGEDKV_16(0), PAGEDKV_4(4), PAGEDKV_4(5)
#define PAGEDKV_FIRST_24                                                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23"
#define PAGEDKV_FIRST_32 PAGEDKV_FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PAGEDKV_FIRST_48 \
  PAGEDKV_FIRST_32       \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define PAGEDKV_FIRST_64 \
  PAGEDKV_FIRST_48       \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PAGEDKV_FIRST_128                                                                      \
  PAGEDKV_FIRST_64                                                                             \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, "    \
  "%81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, " \
  "%99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, "  \
  "%114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define PAGEDKV_WGMMA_OF(shape, operands, ...)                                                  \
  if constexpr (Element::kType == ElementType::Half) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands __VA_ARGS__);   \
  } else {                                                                                      \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands __VA_ARGS__); \
  }

// c[64 x 8N] = a * transpose(b), plus c if `Add`, over 16 channels.
template <class Element, bool Add, int N>
PAGEDKV_DEVICE void wgmma(float (&c)[N][4], uint64_t a, uint64_t b) {
  static_assert(N == 6 || N == 8 || N == 16);
  if constexpr (N == 6) {
    PAGEDKV_WGMMA_OF("m64n48k16",
                     "{" PAGEDKV_FIRST_24 "}, %24, %25, %26, 1, 1, 0, 0;", : PAGEDKV_24 : "l"(a),
                     "l"(b), "n"(int(Add)))
  } else if constexpr (N == 8) {
    PAGEDKV_WGMMA_OF("m64n64k16",
                     "{" PAGEDKV_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0;", : PAGEDKV_32(0) : "l"(a),
                     "l"(b), "n"(int(Add)))
  } else {
    PAGEDKV_WGMMA_OF("m64n128k16",
                     "{" PAGEDKV_FIRST_64 "}, %64, %65, %66, 1, 1, 0, 0;", : PAGEDKV_32(0),
                     PAGEDKV_32(8) : "l"(a), "l"(b), "n"(int(Add)))
  }
}

// Fragments [First, First + Count) of c += a * b over 16 keys. With `ByKeys`, b has a row per key.
template <class Element, int First, int Count, bool ByKeys, int N>
PAGEDKV_DEVICE void wgmma(float (&c)[N][4], uint4 a, uint64_t b) {
  static_assert(Count == 8 || Count == 12 || Count == 16);
#define PAGEDKV_INPUTS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int(ByKeys))
  if constexpr (Count == 12) {
    PAGEDKV_WGMMA_OF(
        "m64n96k16",
        "{" PAGEDKV_FIRST_48 "}, {%48, %49, %50, %51}, %52, 1, 1, 1, %53;", : PAGEDKV_32(First),
        PAGEDKV_16(First + 8) : PAGEDKV_INPUTS)
  } else if constexpr (Count == 8) {
    PAGEDKV_WGMMA_OF(
        "m64n64k16",
        "{" PAGEDKV_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;", : PAGEDKV_32(First) : PAGEDKV_INPUTS)
  } else {
    PAGEDKV_WGMMA_OF(
        "m64n128k16",
        "{" PAGEDKV_FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69;", : PAGEDKV_32(First),
        PAGEDKV_32(First + 8) : PAGEDKV_INPUTS)
  }
#undef PAGEDKV_INPUTS
}

// c[64 x 48] += a * transpose(b) over 16 channels.
template <class Element>
PAGEDKV_DEVICE void wgmma(float (&c)[6][4], uint4 a, uint64_t b) {
  PAGEDKV_WGMMA_OF(
      "m64n48k16",
      "{" PAGEDKV_FIRST_24 "}, {%24, %25, %26, %27}, %28, 1, 1, 1, 0;", : PAGEDKV_24 : "r"(a.x),
      "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
}

// c[64 x 256] += transpose(a) * b over 16 keys.
template <class Element>
PAGEDKV_DEVICE void wgmma(float (&c)[32][4], uint64_t a, uint64_t b){
    PAGEDKV_WGMMA_OF("m64n256k16",
                     "{" PAGEDKV_FIRST_128 "}, %128, %129, 1, 1, 1, 1, 1;", : PAGEDKV_32(0),
                     PAGEDKV_32(8), PAGEDKV_32(16), PAGEDKV_32(24) : "l"(a), "l"(b))}
#undef PAGEDKV_WGMMA_OF
#undef PAGEDKV_FIRST_128
#undef PAGEDKV_FIRST_64
#undef PAGEDKV_FIRST_48
#undef PAGEDKV_FIRST_32
#undef PAGEDKV_FIRST_24
#undef PAGEDKV_24
#undef PAGEDKV_32
#undef PAGEDKV_16
#undef PAGEDKV_4

// The inverse of `load_matrices<true>`.
PAGEDKV_DEVICE void store_transposed(uint32_t address, uint4 x) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
      : "memory");
}

PAGEDKV_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PAGEDKV_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Issues and commits scores = q * transpose(k).
template <class Element, int Channels, int N, int Rows, class Keys>
PAGEDKV_DEVICE void issue_qk_gemm(float (&scores)[N][4], Tile<Rows> q, Keys k) {
  wgmma_fence();
  wgmma<Element, false>(scores, make_qk_descriptor(q, 0), make_qk_descriptor(k, 0));
#pragma unroll
  for (int channel = 16; channel < Channels; channel += 16)
    wgmma<Element, true>(scores, make_qk_descriptor(q, channel), make_qk_descriptor(k, channel));
  wgmma_commit();
}

// Issues and commits out += probs * v, omitting the last `PadDim` channels.
template <class Element, int PadDim = 0, int Chunks, int Steps, class Values>
PAGEDKV_DEVICE void issue_pv_gemm(float (&out)[Chunks][4], const uint4 (&probs)[Steps], Values v) {
  constexpr int kUsed = Chunks - PadDim / 8;
  constexpr bool kByKeys = std::is_same_v<Values, Tile<16 * Steps>>;
  fence_registers<PadDim>(out);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < Steps; ++i) {
    wgmma<Element, 0, std::min(kUsed, 16), kByKeys>(out, probs[i], make_v_descriptor(v, 16 * i, 0));
    if constexpr (kUsed > 16)
      wgmma<Element, 16, kUsed - 16, kByKeys>(out, probs[i], make_v_descriptor(v, 16 * i, 128));
  }
  wgmma_commit();
}

}  // namespace pagedkv
