// The append phase: writes `k_new` and `v_new` to the cache inside an attention kernel, on all
// architectures. Each thread writes one chunk of 8 channels of a key and of a value at a time.
#pragma once

#include "arch/grid_barrier.cuh"
#include "attention/common/block_table.cuh"
#include "attention/common/counters.cuh"
#include "cache/row_io.cuh"

namespace pagedkv {

struct Heads {
  int first;
  FastDivmod count;
};

// Whole warps call this, as `thread_count` threads in all. `cu_seqlens_q` must be non-decreasing.
template <class Config, class SequenceAt>
PAGEDKV_DEVICE void append_rows(const AttentionParams& p, Heads heads, int thread_index,
                                int thread_count, SequenceAt sequence_at) {
  const int lane_count = p.new_row_lanes.value;
  const int total_chunks = p.token_count * heads.count.value * lane_count;
#pragma unroll 1
  for (int index = thread_index; warp_any(index < total_chunks); index += thread_count) {
    const int row = p.new_row_lanes.divide(index);
    const int token = heads.count.divide(row);
    const RowChunk<typename Config::Element, Config::kStorage> chunk{
        heads.first + row - token * heads.count.value, (index - row * lane_count) * kChunk,
        lane_count};
    const bool in_bounds = index < total_chunks;
    const bool has_values = p.v_new.data;
    uint4 k{}, v{};
    if (in_bounds && chunk.exists(p.k)) k = chunk.get_reference(p.k_new, token);
    if (in_bounds && chunk.exists(p.v) && has_values) v = chunk.get_reference(p.v_new, token);

    // Binary search for the last sequence that begins at or before `token`.
    int found = p.cu_seqlens_q ? 0 : min(token, p.sequence_count - 1);
#pragma unroll 1
    for (int remaining = p.cu_seqlens_q ? p.sequence_count : 1; remaining > 1;
         remaining -= remaining / 2) {
      if (sequence_at(found + remaining / 2).first_token <= token) found += remaining / 2;
    }
    const Sequence seq = sequence_at(found);
    const int query = token - seq.first_token;
    BlockTableRow table_row(p, seq);
    table_row.needed = {0, seq.length};
    const Slot slot =
        table_row.look_up(p, seq.length - seq.query_count + query, in_bounds & (query >= 0))
            .get_checked(p)
            .for_values();
    const Fp8Scales scales = load_scales<Config::kStorage>(p, chunk.head);
    chunk.template write<true>(p.k, scales.k, slot.block, slot.token, k, slot.needed);
    chunk.template write<false>(p.v, scales.v, slot.block, slot.token, v, slot.needed & has_values);
    __syncwarp();
  }
}

// Divides the writes among all CTAs, and returns when all are done, because a sequence may attend
// to slots that another sequence appends.
template <class Config, class SequenceAt>
PAGEDKV_DEVICE void append_cooperatively(const AttentionParams& p, const Counters& counters,
                                         NamedBarrier barrier, int& broadcast_slot,
                                         SequenceAt sequence_at) {
  run_grid_tasks(counters.append(p), barrier, broadcast_slot, [&](int chunk_index) {
    append_rows<Config>(p, {0, p.kv_heads}, chunk_index * barrier.thread_count + threadIdx.x,
                        gridDim.x * barrier.thread_count, sequence_at);
  });
  fence_async_proxy_global();
}

}  // namespace pagedkv
