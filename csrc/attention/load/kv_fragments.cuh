// The register fragments in which a lane holds a KV tile, still in the cache's format.
//
// A dot product does not depend on the order of its terms, so a lane loads eight adjacent channels
// at a time, and the queries are permuted to match. The output channels are permuted too.
#pragma once

#include "cache/formats/dequantise.cuh"

namespace pagedkv {

// One lane's chunks of a row that is divided among `Lanes` lanes. Low-precision chunks load in
// pairs.
template <class Config, int Lanes>
struct LaneRow {
  using Chunk = StoredChunk<Config::kStorage>;
  static constexpr int kCount = Config::kKeyDim / kChunk / Lanes;
  static constexpr int kChunksPerLoad = sizeof(Chunk) < 16 && kCount > 1 ? 2 : 1;
  using Vector = std::conditional_t<kChunksPerLoad == 1, Chunk,
                                    std::conditional_t<sizeof(Chunk) == 4, uint2, uint4>>;

  Chunk chunks[kCount];
  uint32_t scale;

  static PAGEDKV_DEVICE int get_chunk_index(int i, int lane) {
    return (i / kChunksPerLoad * Lanes + lane) * kChunksPerLoad + i % kChunksPerLoad;
  }
  // `load_vector_at` takes a byte offset from the lane's first vector.
  template <class LoadVector>
  PAGEDKV_DEVICE void load(LoadVector load_vector_at) {
#pragma unroll
    for (int i = 0; i < kCount; i += kChunksPerLoad) {
      const Vector vector = load_vector_at(get_chunk_index(i, 0) * int(sizeof(Chunk)));
      memcpy(chunks + i, &vector, sizeof vector);
    }
  }
};

// Of each group of 16 keys, a lane holds chunks of two keys and of four values.
template <class Config, int Keys>
struct LaneTile {
  using Key = LaneRow<Config, 4>;
  using Value = LaneRow<Config, 8>;

  Key k[Keys / 8];
  Value v[Keys / 4];

  static PAGEDKV_DEVICE int first_key() { return lane_index() / 4; }
  static PAGEDKV_DEVICE int first_value() { return lane_index() % 4 * 2; }
  static PAGEDKV_DEVICE int key_byte() { return lane_index() % 4 * sizeof(typename Key::Vector); }
  static PAGEDKV_DEVICE int value_byte() {
    return lane_index() / 4 * sizeof(typename Value::Vector);
  }
  // The row of `v[i]`, relative to `first_value()`.
  static PAGEDKV_DEVICE int value_step(int i) { return i % 2 + i / 2 * 8; }
};

// Transposed fp8 values: of each group of 16 keys, a lane holds four adjacent keys per fragment.
template <class Config, int Keys>
struct LaneColumns {
  uint32_t words[Keys / 16][Config::kValueDim / 8];
};

}  // namespace pagedkv
