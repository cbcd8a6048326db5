// The loaders with which an sm90 producer warp fills its rows of a KV tile: by TMA, 16 keys per
// load, or with cp.async for the packed layout and for block sizes that are not multiples of 16.
#pragma once

#include "arch/tma_sm90.cuh"
#include "attention/load/kv_packed.cuh"
#include "runtime/device.h"

namespace pagedkv {

// Returns false for what a tensor map cannot express, such as an empty cache.
inline bool encode_tensor_map(CUtensorMap& map, void* data, const cuuint64_t (&sizes)[4],
                              const cuuint64_t (&strides)[3], const cuuint32_t (&box)[4]) {
  static const auto encode =
      get_driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t steps[] = {1, 1, 1, 1};
  // With 128-byte promotion, a cache line that spans two heads would be fetched for each of them.
  const auto l2_promotion = 2 * sizes[0] % kCacheLine ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B
                                                      : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, l2_promotion,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

struct KvTensorMaps {
  // Keys per TMA load. With fewer, TMA is slower than cp.async.
  static constexpr int kKeys = 16;

  CUtensorMap keys, values;
  int usable = false;

  KvTensorMaps(const AttentionParams& p) {
    usable = p.may_have_prefill && !p.planning && get_storage(p.k, p.v) == Storage::Plain &&
             (!p.paged || p.k.block_size.value % kKeys == 0) && encode(keys, p.k) &&
             encode(values, p.v);
  }

  PAGEDKV_DEVICE void prefetch() const {
    if (usable) {
      prefetch_tensor_map(keys);
      prefetch_tensor_map(values);
    }
  }

 private:
  static bool encode(CUtensorMap& map, const CacheView& cache) {
    return encode_tensor_map(map, cache.data,
                             {cuuint64_t(cache.head_dim), cuuint64_t(cache.block_size.value),
                              cuuint64_t(cache.head_count), cuuint64_t(cache.block_count)},
                             {cache.token_stride, cache.head_stride, cache.block_stride},
                             {kAtomChannels, kKeys, 1, 1});
  }
};

// Loads a warp's `Count` keys of one tile with cp.async. `load` counts as one arrival at `full`.
template <class Config, int Count>
struct RowTileLoader {
  PendingSlot slots[Count / 32];

  PAGEDKV_DEVICE void look_up(const AttentionParams& p, const BlockTableRow& table_row,
                              int first_key, bool predicate) {
#pragma unroll
    for (int i = 0; i < Count / 32; ++i)
      slots[i] = table_row.look_up(p, first_key + 32 * i + lane_index(), predicate);
  }

  template <int Channels, bool Values, class Target>
  PAGEDKV_DEVICE void load(const AttentionParams& p, const BlockTableRow&, const CUtensorMap&,
                           const CacheView& cache, int head, Target tile, Mbarrier& full,
                           uint64_t) const {
#pragma unroll
    for (int i = 0; i < Count / 32; ++i) {
      const Slot slot = Values ? slots[i].get(p).for_values() : slots[i].get_checked(p);
      CpAsyncLoader<Config, 32, Channels, Values>().start(p, {cache, head}, slot,
                                                          tile.from_row(32 * i));
    }
    full.track_cp_async();
    __syncwarp();
    full.arrive();
  }
};

template <int Count>
struct TmaTileLoader {
  static constexpr int kBoxKeys = KvTensorMaps::kKeys;
  static constexpr int kBoxes = Count / kBoxKeys;
  PendingSlot start;  // lane i holds the first needed key of TMA box i
  int first_key;

  PAGEDKV_DEVICE void look_up(const AttentionParams& p, const BlockTableRow& table_row, int first,
                              bool predicate) {
    const int lane_key = first + kBoxKeys * lane_index();
    first_key = first;
    start = table_row.look_up(
        p, max(lane_key, table_row.needed.begin),
        predicate & (lane_index() < kBoxes) & (table_row.needed.begin < lane_key + kBoxKeys));
  }

  template <int Channels, bool Values, int Rows>
  PAGEDKV_DEVICE void load(const AttentionParams& p, const BlockTableRow& table_row,
                           const CUtensorMap& map, const CacheView& cache, int head,
                           Tile<Rows> tile, Mbarrier& full, uint64_t policy) const {
    const Slot slot = start.get(p);
    const bool all_needed = table_row.needed.contains({first_key, first_key + Count});
    if (__builtin_expect(warp_any(!all_needed || slot.invalid), false)) {
      load_edge<Channels, Values>(p, table_row, {cache, head}, tile, full);
      return;
    }
    int blocks[kBoxes], tokens[kBoxes];
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      blocks[i] = __shfl_sync(kAllLanes, slot.block, i);
      tokens[i] = __shfl_sync(kAllLanes, slot.token, i);
    }
    if (!is_elected_lane()) return;
    full.arrive_expect_tx(2 * Count * Channels);
#pragma unroll
    for (int i = 0; i < kBoxes * Channels / kAtomChannels; ++i) {
      const int box = i / (Channels / kAtomChannels);
      const int atom = i % (Channels / kAtomChannels);
      tma_load(tile.from_row(kBoxKeys * box).base + atom * tile.kAtomBytes, map,
               {atom * kAtomChannels, tokens[box], head, blocks[box]}, full, policy);
    }
  }

  // Uses cp.async, because TMA would also load slots that no query needs, and those may hold NaN.
  template <int Channels, bool Values, int Rows>
  PAGEDKV_DEVICE void load_edge(const AttentionParams& p, const BlockTableRow& table_row,
                                KvSource source_head, Tile<Rows> tile, Mbarrier& full) const {
    const Slot lane_slot = start.get_checked(p);
#pragma unroll 1
    for (int row = 0; row < Count; row += 32) {
      const int box = (row + lane_index()) / kBoxKeys;
      const int key = first_key + row + lane_index();
      const int skipped = key - max(first_key + kBoxKeys * box, table_row.needed.begin);
      const Slot slot{__shfl_sync(kAllLanes, lane_slot.block, box),
                      __shfl_sync(kAllLanes, lane_slot.token, box) + skipped,
                      table_row.needed.contains(key),
                      bool(__shfl_sync(kAllLanes, lane_slot.invalid, box))};
      AsyncLoader<32, Channels>().start(p, source_head, Values ? slot.for_values() : slot,
                                        tile.from_row(row));
    }
    full.track_cp_async();
    // The consumers fence only where they expect cp.async, and they cannot predict an invalid
    // block.
    if (warp_any(lane_slot.invalid)) {
      cp_async_wait_all();
      fence_async_proxy_shared();
    }
    __syncwarp();
    full.arrive();
  }
};

}  // namespace pagedkv
