// Writes or reads one thread's chunk of a cache row, converting to or from the cache's format.
#pragma once

#include "cache/cache_view.h"
#include "cache/formats/dequantise.cuh"
#include "cache/formats/hadamard.cuh"
#include "cache/fp8_scales.cuh"

namespace pagedkv {

// With an integer format, whole warps must call `write` and `read`, because a row's lanes
// cooperate.
template <class Element, Storage Kind>
struct RowChunk {
  int head, channel;
  int lane_count;  // per row: see `get_lanes_per_row`

  PAGEDKV_DEVICE bool exists(const CacheView& cache) const { return channel < cache.head_dim; }
  PAGEDKV_DEVICE uint4& get_reference(RowsView rows, int token) const {
    return *reinterpret_cast<uint4*>(rows.row(token, head) + 2 * channel);
  }

  template <bool Keys>
  PAGEDKV_DEVICE void write(const CacheView& cache, float fp8_scale, int block, int token,
                            uint4 chunk, bool predicate) const {
    predicate &= exists(cache);
    if constexpr (is_quantised(Kind)) {
      float x[kChunk];
      unpack_chunk<Element>(x, chunk);
      if constexpr (Keys && has_hadamard_keys(Kind)) apply_hadamard(x);
      const Quantised stored = Quantised::quantise(x, exists(cache), lane_count);
      if (predicate) store(cache, block, token, stored.codes);
      if (predicate && channel == 0) scale(cache, block, token) = stored.scale_and_offset;
    } else if constexpr (Kind == Storage::Fp8) {
      if (predicate)
        store(cache, block, token, encode_fp8<Element>(chunk, cache.format, fp8_scale));
    } else {
      if (predicate) store(cache, block, token, chunk);
    }
  }

  // Returns zeros if `predicate` is false.
  template <bool Keys>
  PAGEDKV_DEVICE uint4 read(const CacheView& cache, float fp8_scale, int block, int token,
                            bool predicate) const {
    predicate &= exists(cache);
    const Chunk stored = predicate ? load(cache, block, token) : Chunk{};
    if constexpr (is_quantised(Kind)) {
      float x[kChunk];
      Quantised{stored, predicate ? scale(cache, block, token) : 0}.dequantise(x);
      if constexpr (Keys && has_hadamard_keys(Kind)) apply_hadamard(x);
      return pack_chunk<Element>(x);
    } else if constexpr (Kind == Storage::Fp8) {
      return predicate ? decode_fp8<Element>(stored, cache.format, fp8_scale) : uint4{};
    } else {
      return stored;
    }
  }

 private:
  using Chunk = StoredChunk<Kind>;
  using Quantised = QuantisedChunk<get_first_format(Kind)>;
  // In a transposed cache the channels of a chunk are strided, and are accessed one `Word` at a
  // time.
  using Word = std::conditional_t<Kind == Storage::Fp8, uint8_t, uint16_t>;

  static PAGEDKV_DEVICE bool transposed(const CacheView& cache) {
    return may_be_packed(Kind) && cache.transposed();
  }
  PAGEDKV_DEVICE char* address(const CacheView& cache, int block, int token) const {
    return cache.head(head) + cache.slot_offset(block, token) + cache.channel_offset<Kind>(channel);
  }
  PAGEDKV_DEVICE uint32_t& scale(const CacheView& cache, int block, int token) const {
    return *reinterpret_cast<uint32_t*>(cache.head(head) + cache.scale_offset(block, token));
  }

  PAGEDKV_DEVICE void store(const CacheView& cache, int block, int token, Chunk chunk) const {
    char* const first = address(cache, block, token);
    if (!transposed(cache)) {
      *reinterpret_cast<Chunk*>(first) = chunk;
      return;
    }
    Word words[kChunk];
    memcpy(words, &chunk, sizeof chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      *reinterpret_cast<Word*>(first + uint64_t{cache.vector_stride} * i) = words[i];
  }

  PAGEDKV_DEVICE Chunk load(const CacheView& cache, int block, int token) const {
    const char* const first = address(cache, block, token);
    if (!transposed(cache)) return *reinterpret_cast<const Chunk*>(first);
    Word words[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      words[i] = *reinterpret_cast<const Word*>(first + uint64_t{cache.vector_stride} * i);
    Chunk chunk;
    memcpy(&chunk, words, sizeof chunk);
    return chunk;
  }
};

}  // namespace pagedkv
