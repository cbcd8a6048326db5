// The layouts of tiles in shared memory.
#pragma once

#include "common/tensor_views.h"

namespace pagedkv {

PAGEDKV_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// A tile of 16-bit rows is divided into swizzle atoms of 64 channels. Within an atom, the index of
// each 16-byte chunk is XORed with the row index. This is Hopper's 128-byte swizzle, and it avoids
// bank conflicts on earlier architectures too.
constexpr int kAtomChannels = 64;
constexpr int kAtomRowBytes = 128;

template <int Rows>
struct Tile {
  static constexpr int kAtomBytes = Rows * kAtomRowBytes;
  uint32_t base;

  // The lane-dependent row and chunk are separate from the unrolled ones, so that the latter become
  // immediate offsets. `lane_chunk` and `chunk` must have no bit in common, nor `lane_row` and
  // `row`.
  PAGEDKV_DEVICE uint32_t at(int lane_row, int lane_chunk, int row = 0, int chunk = 0) const {
    const uint32_t lane_offset = lane_row * kAtomRowBytes + ((lane_chunk ^ lane_row) & 7) * 16;
    return base + (lane_offset ^ ((chunk ^ row) & 7) * 16) + row * kAtomRowBytes +
           chunk / 8 * kAtomBytes;
  }
  // `row` is a multiple of 8.
  PAGEDKV_DEVICE Tile from_row(int row) const { return {base + row * kAtomRowBytes}; }
};

// `channel` is a multiple of kAtomChannels.
template <int Rows>
PAGEDKV_DEVICE Tile<Rows> from_channel(Tile<Rows> tile, uint32_t channel) {
  return {tile.base + channel / kAtomChannels * tile.kAtomBytes};
}

// Packed keys in their cache order: one 16-byte chunk of every row, then the next chunk. A copy is
// much slower if it scatters a cache line over several rows of banks. `Swizzled` avoids bank
// conflicts when four chunks are read at once.
template <int Rows, bool Swizzled = false>
struct ChunkTile {
  static constexpr int kChunkBytes = 16 * Rows;
  uint32_t base;

  // As in `Tile`. `row` is a multiple of 8.
  PAGEDKV_DEVICE uint32_t at(int lane_row, int lane_chunk, int row = 0, int chunk = 0) const {
    const auto flip = [](int chunk) { return Swizzled ? chunk % 4 * 32 : 0; };
    const uint32_t lane_offset = lane_chunk * kChunkBytes + (lane_row * 16 ^ flip(lane_chunk));
    return base + (lane_offset ^ flip(chunk)) + chunk * kChunkBytes + row * 16;
  }
  PAGEDKV_DEVICE ChunkTile from_row(int row) const { return {base + 16 * row}; }
};

// Transposed values: for every 16 keys, 32 bytes of each channel. The two chunks of 8 keys are
// swapped every four channels, which is Hopper's 32-byte swizzle.
template <int Channels>
struct ColumnTile {
  static constexpr int kChannelBytes = 32;
  static constexpr int kStepBytes = Channels * kChannelBytes;
  uint32_t base;

  // As in `Tile`. `channel` is a multiple of 8, and `key_chunk` is even.
  PAGEDKV_DEVICE uint32_t at(int lane_channel, int lane_key_chunk, int channel = 0,
                             int key_chunk = 0) const {
    const uint32_t lane_offset =
        base + lane_channel * kChannelBytes + lane_key_chunk / 2 * kStepBytes;
    return (lane_offset ^ ((lane_key_chunk ^ lane_channel / 4) & 1) * 16) +
           channel * kChannelBytes + key_chunk / 2 * kStepBytes;
  }
  // `key` is a multiple of 8, and of 16 if more than 8 keys follow.
  PAGEDKV_DEVICE ColumnTile from_row(uint32_t key) const {
    return {base + key / 16 * kStepBytes + key / 8 % 2 * 16};
  }
};

template <int Rows, int Channels>
struct alignas(8 * kAtomRowBytes) TileStorage {
  uint16_t elements[Rows * Channels];

  PAGEDKV_DEVICE Tile<Rows> tile() const { return {shared_address(elements)}; }
};

}  // namespace pagedkv
