// The MLA mainloop on mma.sync, for sm80 and later without wgmma. A tile is 32 rows by 32 keys.
//
// Four of the 8 warps work on each M tile of 16 rows, and each holds a quarter of the query and
// output channels in registers. They sum their partial scores through shared memory, and then all
// compute the same softmax.
#pragma once

#include "attention/mainloop/mla/cta_state.cuh"

namespace pagedkv {

template <class Config>
class MlaMmaMainloop {
  using Element = typename Config::Element;
  using CtaState = MlaCtaState<Config>;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kSlices = Config::kSlices;
  static constexpr int kStages = Config::kStages;
  static constexpr int kChannels = CtaState::kChannels;
  static constexpr int kSteps = kMlaKeyDim / kSlices / 16;
  static_assert(Config::kRows == kKeys && kMlaRopeDim == 16 * kSlices);

 public:
  struct Arguments {
    Arguments(const AttentionParams&) {}
  };
  struct Shared {
    TileStorage<kKeys, kMlaKeyDim> stages[kStages];
    float4 scores[Config::kWarps / kSlices][kSlices][kKeys / 8][32];
    CtaState cta;
  };

  static PAGEDKV_DEVICE void prepare(const Arguments&, Shared&) {}

  static PAGEDKV_DEVICE void run(const AttentionParams& p, const MlaPartitions& partitions,
                                 const Arguments&, Shared& shared) {
    const int slice = warp_index() % kSlices;
    const int m_tile = warp_index() / kSlices;
    shared.cta.for_each_work_tile(
        [&](int work_index) { attend(p, partitions, shared, work_index, slice, m_tile); });
  }

 private:
  // The address of the 16 channels of one QK step: first the slice's value channels, and in the
  // last step its quarter of the RoPE channels.
  static PAGEDKV_DEVICE uint32_t get_step_address(Tile<kKeys> tile, int slice, int step,
                                                  int lane_row, int lane_chunk, int row) {
    return step < kSteps - 1
               ? from_channel(tile, kChannels * slice).at(lane_row, lane_chunk, row, 2 * step)
               : tile.at(lane_row, lane_chunk + 2 * slice, row, kMlaValueDim / kChunk);
  }

  // Every warp adds the four partial scores in the same order, so all get identical results.
  static PAGEDKV_DEVICE void compute_qk(float (&s)[kKeys / 8][4], const uint4 (&q)[kSteps],
                                        Tile<kKeys> keys, Shared& shared, int slice, int m_tile) {
    const int lane = lane_index();
    float local_scores[kKeys / 8][4] = {};
#pragma unroll
    for (int i = 0; i < kSteps * kKeys / 16; ++i) {
      const int step = i / (kKeys / 16);
      const int j = i % (kKeys / 16) * 2;
      const uint4 b = load_matrices<false>(
          get_step_address(keys, slice, step, lane % 8 + lane / 16 * 8, lane / 8 % 2, 8 * j));
      mma<Element>(local_scores[j], q[step], b.x, b.y);
      mma<Element>(local_scores[j + 1], q[step], b.z, b.w);
    }
    auto& partial_scores = shared.scores[m_tile];
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j)
      partial_scores[slice][j][lane] = {local_scores[j][0], local_scores[j][1], local_scores[j][2],
                                        local_scores[j][3]};
    make_barrier(MlaMmaBarrier::MTile0, 32 * kSlices, m_tile).sync();
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      float4 total = partial_scores[0][j][lane];
#pragma unroll
      for (int other = 1; other < kSlices; ++other)
        add_weighted(total, 1, partial_scores[other][j][lane]);
      s[j][0] = total.x;
      s[j][1] = total.y;
      s[j][2] = total.z;
      s[j][3] = total.w;
    }
  }

  static PAGEDKV_DEVICE void attend(const AttentionParams& p, const MlaPartitions& partitions,
                                    Shared& shared, int work_index, int slice, int m_tile) {
    const WarpTask& task = shared.cta.task(work_index);
    const WorkTile& work = task.work;
    const auto stage = [&](uint32_t pipeline_index) {
      return shared.stages[pipeline_index % kStages].tile();
    };
    // The warps of the second M tile load the keys, because with 16 rows or fewer they are idle.
    MlaKeyLoader<Config> kv_loader(p, task, 8 * slice);
    const auto load = [&](uint32_t pipeline_index) {
      if (m_tile == 1 && kv_loader.has_more()) {
        kv_loader.copy(kv_loader.pending.get_checked(p), stage(pipeline_index).from_row(8 * slice));
        kv_loader.advance();
      }
      cp_async_commit();
    };

    if (m_tile == 0) copy_queries<8, kMlaKeyDim>(p, work, stage(kStages - 1), 8 * slice);
#pragma unroll 1
    for (int pipeline_index = 0; pipeline_index < kStages - 1; ++pipeline_index)
      load(pipeline_index);
    shared.cta.find_work_tile(p, partitions, work_index + 1);
    if (m_tile == 0) cp_async_wait<0>();
    __syncthreads();
    uint4 q[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      q[step] =
          load_matrices<false>(get_step_address(stage(kStages - 1).from_row(16 * m_tile), slice,
                                                step, lane_index() % 16, lane_index() / 16, 0));
    }

    float out[1][kChannels / 8][4] = {};
    float s[1][kKeys / 8][4];
    OnlineSoftmax softmax[1];
    const bool has_rows = warp_any(16 * m_tile < work.row_count);
    const int first = warp_uniform(work.kv_tiles.begin);
    const int count = warp_uniform(work.kv_tiles.size());
#pragma unroll 1
    for (int pipeline_index = 0; pipeline_index < count; ++pipeline_index) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      load(pipeline_index + kStages - 1);
      if (!has_rows) continue;
      compute_qk(s[0], q, stage(pipeline_index), shared, slice, m_tile);
      const float factor =
          task.scores.apply(p, work, s, 16 * m_tile, (first + pipeline_index) * kKeys);
      OnlineSoftmax::apply_exp2(
          softmax, s, OnlineSoftmax::update_row_max<kLogitBias<Element>>(softmax, s, factor));
      OnlineSoftmax::rescale_output(softmax, out);
      accumulate_pv<Element>(out, s, from_channel(stage(pipeline_index), kChannels * slice));
    }
    shared.cta.run_epilogue(p, partitions, work_index, slice, m_tile, out[0], softmax[0],
                            stage(count));
  }
};

}  // namespace pagedkv
