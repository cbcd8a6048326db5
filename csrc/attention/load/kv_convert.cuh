// Converting loads, which pass through registers: for low-precision caches, and for all caches
// before sm80, which has no cp.async. Lane i holds the slot of row i.
#pragma once

#include "attention/load/kv_async.cuh"
#include "cache/formats/dequantise.cuh"

namespace pagedkv {

// `start` loads rows to registers. `finish` dequantises or transposes them into shared memory.
template <class Element, Storage Kind, int Count, int Channels, bool Values>
class ConvertingLoader {
 public:
  template <int Rows>
  PAGEDKV_DEVICE void start(const AttentionParams&, KvSource source_head, Slot slot, Tile<Rows>) {
    start_scales(source_head, slot);
    start_rows(source_head, slot);
  }

  PAGEDKV_DEVICE void start_scales(KvSource source_head, Slot slot) {
    if constexpr (is_quantised(Kind)) {
      lane_scale_ = slot.invalid ? ~0u : 0;
      load_no_allocate(lane_scale_, source_head.scale(slot), slot.needed & !slot.invalid);
    }
  }

  PAGEDKV_DEVICE void start_rows(KvSource source_head, Slot slot) {
    // For integer formats, the scale alone makes a row zero or NaN.
    const bool invalid = !is_quantised(Kind) && __any_sync(kAllLanes, slot.invalid);
    needed_ = __ballot_sync(kAllLanes, slot.needed & !slot.invalid);
    const uint32_t readable = invalid ? 0 : needed_;
    const uint32_t filler = invalid ? ~0u : 0;
    const uint32_t fillers[] = {filler, filler, filler, filler};
#pragma unroll
    for (Chunk& chunk : chunks_) memcpy(&chunk, fillers, sizeof chunk);
    const char* row = source_head.row(slot);
    if constexpr (kMayBeTransposed) {
      if (source_head.cache.transposed()) {
        load_columns(source_head, row, readable);
        return;
      }
    }
    load_rows(source_head, row, readable);
  }

  template <int Rows>
  PAGEDKV_DEVICE void finish(const AttentionParams&, KvSource source_head, Tile<Rows> tile) {
    dispatch_format<Kind>(source_head.cache.format, [&](auto format) {
      constexpr Format kFormat = decltype(format)::value;
      if (kMayBeTransposed && source_head.cache.transposed()) {
        store_columns<kFormat>(tile);
      } else {
        store_rows<kFormat>(tile);
      }
    });
  }

 private:
  using Chunk = StoredChunk<Kind>;
  static constexpr bool kMayBeTransposed = Values && may_be_packed(Kind);
  static constexpr int kAtomCount = Channels / kAtomChannels;
  static constexpr int kChunks = Count / 4 * kAtomCount;
  // In transposed values a chunk is one channel of eight keys, and a lane loads pairs of channels.
  static constexpr int kKeyChunks = Count / 8;
  static constexpr int kPairsPerStep = 32 / kKeyChunks;

  PAGEDKV_DEVICE void load_rows(KvSource source_head, const char* lane_row, uint32_t readable) {
    const int lane = reread_lane_index();
    const int row = lane / 8;
    const int channel = lane % 8 * kChunk;
    readable >>= row;
    const uint64_t lane_offset = source_head.cache.channel_offset<Kind>(channel);
    const uint64_t atom_stride = source_head.cache.channel_offset<Kind>(kAtomChannels);
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const char* source = shuffle_pointer(lane_row, row + i) + lane_offset;
#pragma unroll
      for (int atom = 0; atom < kAtomCount; ++atom) {
        load_no_allocate(
            chunks_[i / 4 * kAtomCount + atom], source + atom * atom_stride,
            (readable >> i & 1) && atom * kAtomChannels + channel < source_head.channels);
      }
    }
  }

  PAGEDKV_DEVICE void load_columns(KvSource source_head, const char* lane_row, uint32_t readable) {
    const int lane = reread_lane_index();
    const int first_key = lane % kKeyChunks * 8;
    const int channel = lane / kKeyChunks * 2;
    readable = readable >> first_key & 0xff;
    const char* source =
        get_columns_address<sizeof(Chunk) / kChunk>(lane_row, first_key, readable) +
        channel * uint64_t{source_head.cache.vector_stride};
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int c = i / 2 * 2 * kPairsPerStep + i % 2;
      load_no_allocate(chunks_[i], source + c * uint64_t{source_head.cache.vector_stride},
                       readable && channel + c < source_head.channels);
    }
  }

  // Channels past a quantised head's dimension become its offset, which is harmless because the
  // queries are zero there.
  template <Format Stored, int Rows>
  PAGEDKV_DEVICE void store_rows(Tile<Rows> tile) {
    const int lane = reread_lane_index();
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const uint32_t scale =
          is_quantised(Kind) ? __shfl_sync(kAllLanes, lane_scale_, lane / 8 + i) : 0;
#pragma unroll
      for (int atom = 0; atom < kAtomCount; ++atom) {
        store_shared(tile.at(lane / 8, lane % 8, i, 8 * atom),
                     dequantise<Element, Stored>(chunks_[i / 4 * kAtomCount + atom], scale));
      }
    }
  }

  template <Format Stored, int Rows>
  PAGEDKV_DEVICE void store_columns(Tile<Rows> tile) {
    const int lane = reread_lane_index();
    const int first_key = lane % kKeyChunks * 8;
    const int pair = lane / kKeyChunks;
    const uint32_t needed = needed_ >> first_key;
#pragma unroll
    for (int i = 0; i < kChunks; i += 2) {
      uint32_t both[kChunk];
      dequantise_interleaved<Element, Stored>(both, chunks_[i], chunks_[i + 1]);
#pragma unroll
      for (int key = 0; key < 8; ++key) {
        store_shared(tile.at(first_key, pair / 4, key, i / 2 * kPairsPerStep / 4) + pair % 4 * 4,
                     needed >> key & 1 ? both[key] : 0);
      }
    }
  }

  Chunk chunks_[kChunks];
  uint32_t needed_, lane_scale_;
};

// For rows that do not fit the registers beside the output accumulators. `start` only prefetches
// them to L2, and `finish` converts them a range of channels at a time.
template <class Config, class Element, int Count, int Channels, bool Values>
class PrefetchingLoader {
 public:
  template <int Rows>
  PAGEDKV_DEVICE void start(const AttentionParams&, KvSource source_head, Slot slot, Tile<Rows>) {
    prefetch_row<Config, Channels>(source_head, slot);
    slot_ = slot;
  }

  template <int Rows>
  PAGEDKV_DEVICE void finish(const AttentionParams& p, KvSource source_head, Tile<Rows> tile) {
    // The producer warps of the wgmma kernel leave fewer registers.
    constexpr bool kUsesWgmma = Config::kTuning.uses_wgmma();
    constexpr bool kWideSteps = Channels % 128 == 0 &&
                                Count * get_element_bits(Config::kStorage) <= 128 &&
                                !(kUsesWgmma && Config::kFp8);
    constexpr int kPerStep = Config::kStorage == Storage::Int4 && !kUsesWgmma ? Channels
                             : kWideSteps                                     ? 128
                                                                              : 64;
    ConvertingLoader<Element, Config::kStorage, Count, kPerStep, Values> loader;
    loader.start_scales(source_head, slot_);
#pragma unroll 1
    for (int channel = 0; channel < Channels; channel += kPerStep) {
      const KvSource rest{
          source_head.cache,
          source_head.base + source_head.cache.channel_offset<Config::kStorage>(channel),
          source_head.channels - channel};
      loader.start_rows(rest, slot_);
      loader.finish(p, rest, from_channel(tile, channel));
    }
  }

 private:
  Slot slot_;
};

}  // namespace pagedkv
