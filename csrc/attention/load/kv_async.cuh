// Copies 16-bit rows to a shared-memory tile with cp.async, one warp at a time. Lane i holds the
// address of row i, and eight lanes copy each row. Rows that are not needed become zeros, and the
// rows of an invalid slot NaN.
#pragma once

#include <type_traits>

#include "arch/copy.cuh"
#include "arch/warp.cuh"
#include "attention/common/block_table.cuh"
#include "attention/tuning/tile_config.h"

namespace pagedkv {

// A row address whose top bit, which no real address uses, marks the row as not needed.
struct PredicatedRow {
  const char* address;

  PAGEDKV_DEVICE PredicatedRow(const char* row, bool needed)
      : address(reinterpret_cast<const char*>(uint64_t(row) | uint64_t(!needed) << 63)) {}
  PAGEDKV_DEVICE PredicatedRow shuffle_from(int lane) const {
    return {shuffle_pointer(address, lane), true};
  }
  PAGEDKV_DEVICE bool needed() const { return int(uint64_t(address) >> 32) >= 0; }
};

template <int Count, int Channels, bool EvictFirst = false, int Rows>
PAGEDKV_DEVICE void copy_rows(Tile<Rows> tile, const char* lane_row, bool needed, int channels) {
  const int lane = reread_lane_index();
  const int row = lane / 8;
  const int chunk = lane % 8;
  const PredicatedRow lane_source(lane_row, needed);
  tile.base = copy_base<EvictFirst>(tile.base);
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    const PredicatedRow source = lane_source.shuffle_from(row + i);
#pragma unroll
    for (int c = 0; c < Channels; c += kAtomChannels) {
      copy_async<EvictFirst>(tile.at(row, chunk, i, c / kChunk),
                             source.address + 16 * chunk + 2 * c,
                             source.needed() & (c + kChunk * chunk < channels));
    }
  }
}

// The keys or the values of one head, starting at some channel.
struct KvSource {
  const CacheView& cache;
  const char* base;
  int channels;

  PAGEDKV_DEVICE KvSource(const CacheView& cache, const char* base, int channels)
      : cache(cache), base(base), channels(channels) {}
  PAGEDKV_DEVICE KvSource(const CacheView& cache, int head)
      : KvSource(cache, cache.head(head), cache.head_dim) {}
  PAGEDKV_DEVICE const char* row(Slot slot) const {
    return base + cache.slot_offset(slot.block, slot.token);
  }
  // The address of a quantised row's scale. `base` must be the head's first channel.
  PAGEDKV_DEVICE const char* scale(Slot slot) const {
    return base + cache.scale_offset(slot.block, slot.token);
  }
};

// Prefetches one key's row to L2, which is harmless even while another kernel writes it.
template <class Config, int Channels>
PAGEDKV_DEVICE void prefetch_row(KvSource source_head, Slot slot) {
  constexpr Tuning kTuning = Config::kTuning;
  const char* row = source_head.row(slot);
  // A packed head of a block is contiguous, so it can be prefetched as if it consisted of rows.
  if (may_be_packed(Config::kStorage) && source_head.cache.packed()) {
    row += slot.token * (kTuning.stored_bytes(source_head.cache.head_dim) -
                         int64_t{source_head.cache.token_stride});
  }
#pragma unroll
  for (int offset = 0; offset < kTuning.stored_bytes(Channels); offset += kCacheLine) {
    prefetch_to_l2(row + offset, slot.needed & !slot.invalid &
                                     (offset < kTuning.stored_bytes(source_head.channels)));
  }
  if (Config::kQuantised) prefetch_to_l2(source_head.scale(slot), slot.needed & !slot.invalid);
}

// The address of the transposed values of consecutive keys in one block. Only the lanes in the mask
// `needed` have a valid `lane_row`. If there are none, the result is merely aligned.
template <int Bytes>
PAGEDKV_DEVICE const char* get_columns_address(const char* lane_row, int first_key,
                                               uint32_t needed) {
  const int skipped = needed ? __ffs(needed) - 1 : 0;
  const uint64_t start = uint64_t(shuffle_pointer(lane_row, first_key + skipped)) - skipped * Bytes;
  return reinterpret_cast<const char*>(needed ? start : start & ~uint64_t{15});
}

struct AsyncLoaderBase {
  template <class Target>
  PAGEDKV_DEVICE void finish(const AttentionParams&, KvSource, Target) {}
};

// A loader's `start` issues the loads of a tile, and its `finish` completes them. This one copies
// straight to shared memory, so it has nothing to finish.
template <int Count, int Channels, bool EvictFirst = false>
struct AsyncLoader : AsyncLoaderBase {
  template <int Rows>
  PAGEDKV_DEVICE void start(const AttentionParams& p, KvSource source_head, Slot slot,
                            Tile<Rows> tile) {
    copy_rows<Count, Channels, EvictFirst>(tile, slot.invalid ? p.nan_row : source_head.row(slot),
                                           slot.needed, source_head.channels);
  }
};

}  // namespace pagedkv
