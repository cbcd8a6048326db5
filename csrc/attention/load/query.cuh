// Loads queries to shared memory, and applies the Hadamard transform that int4 keys require.
#pragma once

#include "arch/mma.cuh"
#include "attention/common/work_tile.cuh"
#include "attention/load/kv_async.cuh"
#include "cache/formats/hadamard.cuh"
#include "cache/formats/integer.cuh"

namespace pagedkv {

template <int Count, int Channels, int Rows>
PAGEDKV_DEVICE void copy_queries(const AttentionParams& p, const WorkTile& work, Tile<Rows> tile,
                                 int first_row) {
  const int row = first_row + lane_index();
  RowId row_id = work.get_row_id(p, row);
  if (work.seq.is_prefix_group) row_id.token = __ldcg(PlanLayout(p).members() + row_id.token).x;
  copy_rows<Count, Channels>(tile.from_row(first_row), p.q.row(row_id.token, row_id.head),
                             row < work.row_count, p.k.head_dim);
}

// The transform can overflow fp16. Infinity is turned into NaN, because infinite scores would drop
// keys silently.
template <class Element>
PAGEDKV_DEVICE uint4 pack_transformed_chunk(const float* x) {
  const uint4 chunk = pack_chunk<Element>(x);
  if (Element::kType != ElementType::Half) return chunk;
  const auto poison = [](uint32_t pair) { return Half::multiply_add(pair, 0, pair); };
  return {poison(chunk.x), poison(chunk.y), poison(chunk.z), poison(chunk.w)};
}

// Transforms the first `count` rows in place. Each lane takes the chunks that it copied.
template <class Element, int Channels, int Rows>
PAGEDKV_DEVICE void transform_queries(Tile<Rows> tile, int count) {
#pragma unroll 1
  for (int first = 0; first < count; first += 4) {
#pragma unroll 2
    for (int chunk = 0; chunk < Channels / kChunk; chunk += 8) {
      const uint32_t address = tile.at(first + lane_index() / 8, lane_index() % 8, 0, chunk);
      float x[kChunk];
      unpack_chunk<Element>(x, load_shared(address));
      apply_hadamard(x);
      store_shared(address, pack_transformed_chunk<Element>(x));
    }
  }
}

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 750
// Transforms 64 channels held as A operands, in a quarter of the instructions: one MMA does four of
// the six butterfly stages. The channels may be in any order that permutes the bits of their
// indices.
template <class Element>
PAGEDKV_DEVICE void transform_query_operands(uint4* q) {
  const int column = lane_index() / 4;
  const float even = __popc(Fragment::key(0) & column) % 2 ? -0.125f : 0.125f;
  const uint32_t signs = Element::pack(even, column % 2 ? -even : even);
  float x[32];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float sums[4] = {};
    mma<Element>(sums, q[i / 2], signs, i % 2 ? signs ^ 0x80008000 : signs);
#pragma unroll
    for (int e = 0; e < 4; ++e) x[4 * i + e] = sums[e];
  }
  apply_butterflies<4, 8>(x);
#pragma unroll
  for (int i = 0; i < 4; ++i) q[i] = pack_transformed_chunk<Element>(x + 8 * i);
}
#endif

}  // namespace pagedkv
