// Low-precision rows in shared memory, unconverted. Their reader dequantises them.
#pragma once

#include "attention/load/kv_async.cuh"

namespace pagedkv {

// `Count` rows, followed by their scales. `Swizzle::get_mask(row)` flips some of bits 4 to 6 of a
// byte offset, to avoid the reader's bank conflicts. It must be linear in the bits of `row`.
template <class Config, int Count, class Swizzle>
struct RawRows {
  static constexpr int kRowBytes = Config::kTuning.stored_bytes(Config::kKeyDim);
  static constexpr int kBytes = Count * (kRowBytes + (Config::kQuantised ? 4 : 0));
  uint32_t base;

  // As in `Tile`, the lane-dependent terms and the constants must have no bit in common.
  PAGEDKV_DEVICE uint32_t at(int lane_row, int lane_byte, int row = 0, int byte = 0) const {
    const uint32_t lane_offset = (lane_row * kRowBytes + lane_byte) ^ Swizzle::get_mask(lane_row);
    const uint32_t rest = (row * kRowBytes + byte) ^ Swizzle::get_mask(row);
    return base + (lane_offset ^ rest % kCacheLine) + rest / kCacheLine * kCacheLine;
  }
  PAGEDKV_DEVICE uint32_t scale(int row) const { return base + Count * kRowBytes + 4 * row; }

  // Lane i holds the slot of row i. Rows that are not needed become zeros, and invalid ones NaN.
  template <bool EvictFirst>
  PAGEDKV_DEVICE void start_copy(const AttentionParams& p, KvSource source_head, Slot slot) const {
    constexpr int kLanes = kRowBytes / 16;
    const int row = lane_index() / kLanes;
    const int byte = lane_index() % kLanes * 16;
    const bool in_bounds = 8 * byte < get_element_bits(Config::kStorage) * source_head.channels;
    const RawRows target{copy_base<EvictFirst>(base)};
    const PredicatedRow lane_source(slot.invalid ? p.nan_row : source_head.row(slot), slot.needed);
#pragma unroll
    for (int i = 0; i < Count; i += 32 / kLanes) {
      const PredicatedRow source = lane_source.shuffle_from(row + i);
      copy_async<EvictFirst>(target.at(row, byte, i), source.address + byte,
                             source.needed() & in_bounds);
    }
    if (Config::kQuantised && lane_index() < Count)
      copy_word_async(scale(lane_index()), slot.invalid ? p.nan_row : source_head.scale(slot),
                      slot.needed);
  }

  // The fast path, for full-width rows that are all needed and in one block. The arguments are
  // warp-uniform.
  PAGEDKV_DEVICE void start_copy(const char* first, uint32_t stride, uint32_t to_scales) const {
    constexpr int kLanes = kRowBytes / 16;
    const int row = lane_index() / kLanes;
    const int byte = lane_index() % kLanes * 16;
    const uint64_t step = Config::kQuantised ? kRowBytes : stride;
    const char* lane_source = prevent_hoisting(first + (row * step + byte));
#pragma unroll
    for (int i = 0; i < Count; i += 32 / kLanes)
      copy_async<false>(at(row, byte, i), lane_source + i * step, true);
    if (Config::kQuantised && lane_index() < Count)
      copy_word_async(scale(lane_index()), first + (to_scales + 4 * lane_index()), true);
  }
};

}  // namespace pagedkv
