// Stores accumulators: normalised to `out` and `lse`, or unnormalised as split-KV partial results.
#pragma once

#include "attention/common/work_tile.cuh"
#include "attention/epilogue/partial.cuh"

namespace pagedkv {

PAGEDKV_DEVICE float load_sink(const AttentionParams& p, RowId row) {
  return p.sinks ? p.sinks.at(0, row.head) * kLog2E : -infinity();
}

// Writes the LSE if `is_leader`, and returns the factor that normalises the row.
PAGEDKV_DEVICE float finalise_row(const AttentionParams& p, RowId row, Normaliser normaliser,
                                  bool is_leader) {
  if (p.lse && is_leader) p.lse[uint32_t(row.token * p.q_heads + row.head)] = normaliser.lse;
  return normaliser.factor;
}

template <class Config>
PAGEDKV_DEVICE float load_value_scale(const AttentionParams& p, const WorkTile& work) {
  return Config::kFp8 ? p.v.scale(work.kv_head) : 1;
}

// With a shared prefix, a row has two partial results, which the grid-wide combine merges: one over
// the group's prefix and one over the rest of the sequence, the suffix.
template <class Config>
PAGEDKV_DEVICE PartialRow<Config::kValueDim>* get_cascade_rows(const AttentionParams& p,
                                                               int is_suffix, int kv_head,
                                                               int member) {
  const uint32_t row = ((is_suffix * p.k.head_count + kv_head) * p.max_prefix_members + member) *
                       p.gqa_group_size.value;
  return reinterpret_cast<PartialRow<Config::kValueDim>*>(p.partials) + (p.first_cascade_row + row);
}

// Where the rows from `row` on go once all splits are combined. Null means the output tensor.
template <class Config>
PAGEDKV_DEVICE PartialRow<Config::kValueDim>* get_combine_target(const AttentionParams& p,
                                                                 const WorkTile& work, int row) {
  if (!warp_any(work.seq.member)) return nullptr;
  return get_cascade_rows<Config>(p, !work.seq.is_prefix_group, work.kv_head, work.seq.member - 1) +
         work.first_row + row;
}

// The whole grid writes zeros to the rows of the padding tokens, those outside `used`. If the
// offsets are invalid, it writes NaN to every row.
template <class Config>
PAGEDKV_DEVICE void fill_unused_rows(const AttentionParams& p, Range used, int errors) {
  const bool usable = warp_any(errors < Sequence::kInvalidOffsets);
  const float sum = usable ? 0 : not_a_number();
  used.end =
      min(used.end, p.token_count);  // the last sequence may have changed since it was checked
  if (!usable) used = {0, 0};
#pragma unroll 1
  for (uint32_t row = blockIdx.x * Config::kWarps + warp_index();
       row < (p.token_count - used.size()) * p.q_heads; row += gridDim.x * Config::kWarps) {
    const int unused_index = row / p.q_heads;
    const RowId row_id{unused_index < used.begin ? unused_index : unused_index + used.size(),
                       int(row % p.q_heads)};
    const float factor =
        finalise_row(p, row_id, {kInitialRowMax, sum, load_sink(p, row_id)}, lane_index() == 0);
#pragma unroll
    for (int channel = 0; channel < 2 * Config::kValueDim; channel += 4 * 32) {
      if (channel + 4 * lane_index() >= p.v.head_dim) continue;
      store_four<typename Config::Element>(p.out.row(row_id.token, row_id.head),
                                           channel + 4 * lane_index(), {}, factor);
    }
  }
}

// Stores the first `count` of a warp's 16 rows as partial results.
template <int Channels, int Chunks>
PAGEDKV_DEVICE void store_partial_rows(PartialRow<Channels>* rows, int count,
                                       const float (&out)[Chunks][4], const OnlineSoftmax& softmax,
                                       bool invalid, int first_channel = 0) {
  const float sums[] = {softmax.get_row_sum(0, invalid), softmax.get_row_sum(1, invalid)};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    if (Fragment::row(h) >= count) continue;
    auto& row = rows[Fragment::row(h)];
#pragma unroll
    for (int j = 0; j < Chunks; ++j) {
      *reinterpret_cast<float2*>(row.values + first_channel + Fragment::channel(j)) = {
          out[j][2 * h], out[j][2 * h + 1]};
    }
    if (first_channel + Fragment::channel(0) == 0) {
      *reinterpret_cast<float2*>(&row.row_max) = {softmax.row_max[h], sums[h]};
    }
  }
}

// Writes the LSEs of a warp's 16 finished rows, and sets `factors` for the lane's two rows.
template <class Config>
PAGEDKV_DEVICE void finalise_rows(float (&factors)[2], const AttentionParams& p,
                                  const WorkTile& work, int first_row,
                                  const OnlineSoftmax& softmax) {
#pragma unroll
  for (int h = 0; h < 2; ++h) factors[h] = softmax.get_row_sum(h, work.seq.is_invalid());
  const bool plain = !p.sinks && !p.lse;
#pragma unroll
  for (int h = 0; h < 2 && !plain; ++h) {
    const int row = first_row + Fragment::row(h);
    const RowId row_id = work.get_row_id(p, row);
    factors[h] =
        finalise_row(p, row_id, {softmax.row_max[h], factors[h], load_sink(p, row_id)},
                     Fragment::channel(0) + work.first_channel == 0 && row < work.row_count);
  }
#pragma unroll
  for (float& factor : factors)
    factor = load_value_scale<Config>(p, work) * (plain ? Normaliser(0, factor).factor : factor);
}

// Stores a warp's 16 finished rows without shared memory. Pairs of lanes exchange halves of two
// fragments, so that the four lanes of a row write a whole 32-byte sector.
template <class Config, int Chunks>
PAGEDKV_DEVICE void store_rows(const AttentionParams& p, const WorkTile& work, int first_row,
                               const float (&out)[Chunks][4], const OnlineSoftmax& softmax) {
  float factors[2];
  finalise_rows<Config>(factors, p, work, first_row, softmax);
  const int lane = reread_lane_index();
  const int channel = lane % 2 * 8 + (lane & 2) * 2;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first_row + Fragment::row(h, lane);
    const RowId row_id = work.get_row_id(p, row);
    const char* target = p.out.row(row_id.token, row_id.head) + 2 * channel;
    const int channels = row < work.row_count ? p.v.head_dim - channel : 0;
    const auto pair = [&](int j) {
      return Config::Element::pack(out[j][2 * h] * factors[h], out[j][2 * h + 1] * factors[h]);
    };
#pragma unroll
    for (int j = 0; j < Chunks - Config::kPadDim / 8; j += 2) {
      const uint32_t even = pair(j);
      const uint32_t odd = pair(j + 1);
      const uint32_t other = __shfl_xor_sync(kAllLanes, lane % 2 ? even : odd, 1);
      store_global(target + 16 * j, lane % 2 ? uint2{other, odd} : uint2{even, other},
                   8 * j < channels);
    }
  }
}

// The same through `staging`, which gives stores of whole cache lines for any fragment layout.
template <class Config, int Chunks, int Rows>
PAGEDKV_DEVICE void store_rows(const AttentionParams& p, const WorkTile& work, int first_row,
                               const float (&out)[Chunks][4], const OnlineSoftmax& softmax,
                               Tile<Rows> staging) {
  const int lane = lane_index();
  const int lane_channel = Fragment::channel(0);
  staging = staging.from_row(first_row);
  __syncwarp();
  float factors[2];
  finalise_rows<Config>(factors, p, work, first_row, softmax);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float factor = factors[h];
#pragma unroll
    for (int j = 0; j < Chunks; ++j) {
      const int offset = Fragment::channel(j) - lane_channel;
      store_shared(staging.at(Fragment::row(h), lane_channel / kChunk, 0, offset / kChunk) +
                       lane_channel % kChunk * 2 + offset % kChunk * 2,
                   Config::Element::pack(out[j][2 * h] * factor, out[j][2 * h + 1] * factor));
    }
  }
  __syncwarp();
  const RowId row_id = work.get_row_id(p, first_row + lane);
  const char* lane_row = p.out.row(row_id.token, row_id.head);
  const int channel = work.first_channel + lane % 8 * kChunk;
  const int rows = work.row_count - first_row;
  uint4 chunks[4][Chunks / 8];
#pragma unroll
  for (int i = 0; i < Chunks / 2; ++i) {
    chunks[i % 4][i / 4] = load_shared(staging.at(lane / 8, lane % 8, i % 4 * 4, i / 4 * 8));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const char* target = shuffle_pointer(lane_row, lane / 8 + 4 * i) + 2 * channel;
#pragma unroll
    for (int j = 0; j < Chunks / 8; ++j) {
      store_global(target + 2 * kAtomChannels * j, chunks[i][j],
                   (lane / 8 + 4 * i < rows) & (channel + kAtomChannels * j < p.v.head_dim));
    }
  }
}

// Writes a combined row's LSE and output.
template <class Config, class Combined>
PAGEDKV_DEVICE void store_combined(const AttentionParams& p, const WorkTile& work, RowId row_id,
                                   float sink, const Combined& combined, bool predicate) {
  const bool is_leader = Combined::channel(0) + work.first_channel == 0 && predicate;
  const float factor =
      load_value_scale<Config>(p, work) *
      finalise_row(p, row_id, {combined.row_max, combined.row_sum, sink}, is_leader);
#pragma unroll
  for (int w = 0; w < Combined::kWidth; ++w) {
    const int channel = work.first_channel + Combined::channel(w);
    if (channel < p.v.head_dim && predicate) {
      store_four<typename Config::Element>(p.out.row(row_id.token, row_id.head), channel,
                                           combined.values[w], factor);
    }
  }
}

}  // namespace pagedkv
