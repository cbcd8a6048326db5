// Unconverted fp8 tiles in vLLM's packed layout, for the multistage pipeline. The block size must
// be a multiple of 16.
#pragma once

#include "arch/mma.cuh"
#include "attention/load/kv_fragments.cuh"
#include "attention/load/kv_packed.cuh"

namespace pagedkv {

// Has the interface of `RawRows`.
template <class Config, int Count>
struct RawPackedKeys {
  static constexpr int kBytes = Count * Config::kKeyDim;
  uint32_t base;

  PAGEDKV_DEVICE uint32_t at(int lane_row, int lane_byte, int row, int byte) const {
    return ChunkTile<Count, true>{base}.at(lane_row, lane_byte / 16, row, byte / 16);
  }
  template <bool EvictFirst>
  PAGEDKV_DEVICE void start_copy(const AttentionParams& p, KvSource source_head, Slot slot) const {
    PackedKeyLoader<Count, Config::kKeyDim, EvictFirst, 16>().start(p, source_head, slot,
                                                                    ChunkTile<Count, true>{base});
  }
};

// For each group of 16 keys, 16 bytes of every channel.
template <class Config, int Count>
struct RawPackedValues {
  static constexpr int kDim = Config::kValueDim;
  static constexpr int kBytes = Count * kDim;
  using Value = LaneRow<Config, 8>;
  uint32_t base;

  template <bool EvictFirst>
  PAGEDKV_DEVICE void start_copy(const AttentionParams&, KvSource source_head, Slot slot) const {
    const uint32_t all_needed = __ballot_sync(kAllLanes, slot.needed);
    const uint32_t target = copy_base<EvictFirst>(base);
    const uint64_t stride = source_head.cache.vector_stride;
#pragma unroll
    for (int key_group = 0; key_group < Count / 16; ++key_group) {
      const uint32_t needed = all_needed >> 16 * key_group & 0xffff;
      const char* source = get_columns_address<1>(source_head.row(slot), 16 * key_group, needed) +
                           stride * lane_index();
#pragma unroll
      for (int first = 0; first < kDim; first += 32) {
        const int channel = first + lane_index();
        copy_async<EvictFirst>(target + offset(key_group, channel), source + stride * first,
                               needed && channel < source_head.channels);
      }
    }
  }

  // Keys outside `needed`, which is relative to the tile's first key, become zeros.
  PAGEDKV_DEVICE void read(LaneColumns<Config, Count>& fragments, Range needed) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < Count / 16 * kDim / 32; ++i) {
      const int key_group = i / (kDim / 32);
      const int first = i % (kDim / 32) * 4;
      const int channel =
          kChunk * Value::get_chunk_index(first / 8, lane % 8) + first % 8 + lane / 8;
      const uint4 x = load_matrices<false>(base + offset(key_group, channel));
      memcpy(fragments.words[key_group] + first, &x, sizeof x);
    }
    if (__builtin_expect(warp_any(needed.contains({0, Count})), true)) return;
#pragma unroll
    for (int key_group = 0; key_group < Count / 16; ++key_group) {
      uint32_t mask = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        mask |= needed.contains(16 * key_group + lane % 4 * 4 + i) * 0xffu << 8 * i;
#pragma unroll
      for (uint32_t& word : fragments.words[key_group]) word &= mask;
    }
  }

 private:
  // The swizzle puts the eight channels of one ldmatrix matrix on different banks.
  static PAGEDKV_DEVICE uint32_t offset(int key_group, uint32_t channel) {
    return 16 * (key_group * kDim + (channel ^ channel / (kChunk * Value::kChunksPerLoad) % 8));
  }
};

}  // namespace pagedkv
