// Loaders for vLLM's packed layout, from sm80. Both GEMMs accept that layout as it is stored, so it
// is copied with cp.async like any 16-bit row. As in kv_async.cuh, lane i holds the slot of key i.
#pragma once

#include "attention/load/kv_async.cuh"

namespace pagedkv {

// The same 16-byte chunk of consecutive keys is contiguous, so consecutive lanes take those keys.
template <int Count, int Channels, bool EvictFirst, int ChunkChannels = kChunk>
struct PackedKeyLoader : AsyncLoaderBase {
  template <class Target>
  PAGEDKV_DEVICE void start(const AttentionParams& p, KvSource source_head, Slot slot,
                            Target tile) {
    const int lane = reread_lane_index();
    const int row = lane % Count;
    const int chunk = lane / Count;
    PredicatedRow lane_source(slot.invalid ? p.nan_row : source_head.row(slot), slot.needed);
    if (Count < 32) lane_source = lane_source.shuffle_from(row);
    const uint32_t stride = lane_source.address == p.nan_row ? 0 : source_head.cache.vector_stride;
    const char* source = lane_source.address + uint64_t{stride} * chunk;
    const int chunks =
        lane_source.needed() ? uint32_t(source_head.channels) / ChunkChannels - chunk : 0;
    tile.base = copy_base<EvictFirst>(tile.base);
#pragma unroll
    for (int i = 0; i < Channels / ChunkChannels; i += 32 / Count)
      copy_async<EvictFirst>(tile.at(row, chunk, 0, i), source + uint64_t{stride} * i, i < chunks);
  }
};

// A lane copies one chunk of 8 keys, which is 16 bytes of each channel.
template <int Count, int Channels, bool EvictFirst>
struct PackedValueLoader : AsyncLoaderBase {
  PAGEDKV_DEVICE void start(const AttentionParams&, KvSource source_head, Slot slot,
                            ColumnTile<Channels> tile) {
    // Eight lanes fill one row of banks, so they must stay within 16 keys.
    constexpr int kPerStep = 256 / Count;
    constexpr int kPair = Count > 8 ? 2 : 1;
    const int lane = reread_lane_index();
    const int channel = lane / kPair % kPerStep;
    const int key_chunk = lane % kPair + lane / (kPair * kPerStep) * 2;
    const uint32_t needed = __ballot_sync(kAllLanes, slot.needed) >> 8 * key_chunk & 0xff;
    const uint64_t stride = source_head.cache.vector_stride;
    const char* source =
        get_columns_address<2>(source_head.row(slot), 8 * key_chunk, needed) + stride * channel;
    tile.base = copy_base<EvictFirst>(tile.base);
    // cp.async can zero-fill only the end of a chunk, but a sliding window may mask its first keys.
    // Such a chunk is masked in registers.
    if (__builtin_expect(warp_any(needed & (needed + 1)), false)) {
      const auto mask = [&](int pair) {
        return (needed >> 2 * pair & 1) * 0xffff | (needed >> 2 * pair & 2) * 0x7fff8000;
      };
#pragma unroll 1
      for (int first = 0; first < Channels; first += 2 * kPerStep) {
        uint4 x[2] = {};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int step = first + i * kPerStep;
          load_no_allocate(x[i], source + stride * step,
                           needed && channel + step < source_head.channels);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          store_shared(tile.at(channel, key_chunk, first + i * kPerStep),
                       {x[i].x & mask(0), x[i].y & mask(1), x[i].z & mask(2), x[i].w & mask(3)});
        }
      }
      return;
    }
    const int bytes = 2 * __popc(needed);
#pragma unroll
    for (int step = 0; step < Channels; step += kPerStep) {
      copy_partial_async<EvictFirst>(tile.at(channel, key_chunk, step), source + stride * step,
                                     channel + step < source_head.channels ? bytes : 0);
    }
  }
};

// The shared-memory layouts of an instance's keys and values.
template <class Config, int Keys>
using KeyTile = std::conditional_t<Config::kTuning.keeps_packing(), ChunkTile<Keys>, Tile<Keys>>;
template <class Config, int Keys>
using ValueTile =
    std::conditional_t<Config::kTuning.keeps_packing(), ColumnTile<Config::kValueDim>, Tile<Keys>>;

// The loader for keys or values that need no conversion.
template <class Config, int Count, int Channels, bool Values, bool EvictFirst = false>
using CpAsyncLoader =
    std::conditional_t<!Config::kTuning.keeps_packing(), AsyncLoader<Count, Channels, EvictFirst>,
                       std::conditional_t<Values, PackedValueLoader<Count, Channels, EvictFirst>,
                                          PackedKeyLoader<Count, Channels, EvictFirst>>>;

}  // namespace pagedkv
