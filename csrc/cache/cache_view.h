// The addressing of a KV cache, for every layout.
#pragma once

#include "cache/formats/traits.h"
#include "common/tensor_views.h"

namespace pagedkv {

// Channels are stored in contiguous vectors of `vector_width`: a whole row in the usual layouts, 16
// bytes in vLLM's packed keys, and one channel in its transposed values. In int8 and int4, the rows
// of one head of a block are followed by one word per row, with its scale and offset.
struct CacheView {
  char* data = nullptr;
  uint64_t head_stride = 0;
  uint32_t block_stride = 0;
  uint32_t token_stride = 0;
  uint32_t vector_stride = 0;
  uint32_t scales_offset = 0;
  int block_count = 0;
  int head_count = 0;
  int head_dim = 0;
  FastDivmod block_size, vector_width;
  Format format = Format::Plain;
  float uniform_scale = 1;
  FloatsView head_scales;

  PAGEDKV_HOST_DEVICE bool packed() const { return vector_width.value != head_dim; }
  PAGEDKV_HOST_DEVICE bool transposed() const { return vector_width.value == 1; }
  PAGEDKV_HOST_DEVICE char* head(uint32_t index) const { return data + index * head_stride; }
  PAGEDKV_HOST_DEVICE uint64_t slot_offset(uint32_t block, uint32_t token) const {
    return uint64_t{block} * block_stride + uint64_t{token} * token_stride;
  }
  template <Storage Kind>
  PAGEDKV_HOST_DEVICE uint64_t channel_offset(uint32_t channel) const {
    const uint32_t vector_index = may_be_packed(Kind) ? vector_width.divide(channel) : 0;
    return uint64_t{vector_index} * vector_stride +
           (channel - vector_index * vector_width.value) * get_element_bits(Kind) / 8;
  }
  PAGEDKV_HOST_DEVICE uint64_t scale_offset(uint32_t block, uint32_t token) const {
    return uint64_t{block} * block_stride + (scales_offset + 4 * token);
  }
  PAGEDKV_HOST_DEVICE float scale(int head) const {
    return head_scales ? head_scales.at(0, head) : uniform_scale;
  }
};

inline Storage get_storage(const CacheView& k, const CacheView& v) {
  const Storage storage = get_format_traits(k.format).storage;
  if (storage == Storage::Plain && (k.packed() || v.packed())) return Storage::Packed;
  return storage;
}

// In bytes.
inline int get_alignment(const CacheView& cache) {
  return get_format_traits(cache.format).alignment;
}

// The threads that handle one row of keys and values: a power of two if they reduce a common scale.
inline int get_lanes_per_row(const CacheView& k, const CacheView& v) {
  const int chunk_count = (k.head_dim > v.head_dim ? k.head_dim : v.head_dim) / kChunk;
  return is_quantised(get_storage(k, v)) ? 1 << FastDivmod(chunk_count).shift : chunk_count;
}

}  // namespace pagedkv
