// The consumer side of the sm90a prefill mainloop. Each of two warpgroups has 64 rows, against KV
// tiles of 128 or 64 keys. They ping-pong on the tensor cores, so that the softmax of one overlaps
// the GEMMs of the other.
#pragma once

#include "attention/common/score_modifiers.cuh"
#include "attention/epilogue/prefill.cuh"
#include "attention/load/query.cuh"
#include "attention/mainloop/sm90/pipeline.cuh"
#include "attention/scheduler/batch.cuh"
#include "attention/tuning/cost_model.h"

namespace pagedkv {

template <class Config>
class Consumer {
  using Element = typename Config::Element;
  using PvElement = typename Config::PvElement;
  using Resources = WgmmaResources<Config>;
  using Shared = typename Resources::Shared;
  using Control = typename Resources::Control;
  static constexpr int kKeyDim = Resources::kKeyDim;
  static constexpr int kValueDim = Resources::kValueDim;
  static constexpr int kKeys = Resources::kKeys;
  static constexpr int kMinUnmaskedTiles =
      get_cost_model(Config::kTuning.arch).prefill.min_unmasked_tiles;

 public:
  PAGEDKV_DEVICE Consumer(const AttentionParams& p, const Counters& counters, bool use_tma,
                          Shared& shared, Control& control)
      : p_(p),
        counters_(counters),
        shared_(shared),
        control_(control),
        use_tma_(use_tma || Resources::kConvertsLoads),
        warp_(warp_index()) {}

  PAGEDKV_DEVICE void run() {
    load_first_queries();
    if (warpgroup() == 1) Resources::ping_pong_barrier(0).arrive();
#pragma unroll 1
    while (true) {
      control_.work_tiles.wait(work_index_);
      if (warp_any(work(work_index_).row_count == 0)) break;
      if (warp_any(work(work_index_).row_count > 64 * warpgroup())) {
        attend();
      } else {
        skip_work_tile();
      }
      const uint32_t finished_index = work_index_;
      ++work_index_;
      control_.work_tiles.release(finished_index);
    }
    if (warpgroup() == 0) Resources::ping_pong_barrier(0).sync();
  }

 private:
  PAGEDKV_DEVICE int warpgroup() const { return warp_ / 4; }
  PAGEDKV_DEVICE const WorkTile& work(uint32_t work_index) const {
    return control_.work[work_index % Resources::kWorkStages];
  }
  PAGEDKV_DEVICE Tile<Resources::kRows> queries(uint32_t work_index) const {
    return shared_.q[work_index % Resources::kQueryStages].tile();
  }

  // The consumers are idle at this point, and eight warps load faster than the one query producer.
  PAGEDKV_DEVICE void load_first_queries() {
    control_.work_tiles.wait(0);
    if (warp_any(work(0).row_count == 0 || work(0).seq.is_prefix_group)) return;
    copy_queries<16, kKeyDim>(p_, work(0), queries(0), 16 * warp_);
    cp_async_wait_all();
    fence_async_proxy_shared();
    Scheduler<Config>::barrier().sync();
  }

  // Releases the stages of a work tile that has no rows for this warpgroup.
  PAGEDKV_DEVICE void skip_work_tile() {
    control_.q.wait(work_index_);
    control_.q.release(work_index_);
#pragma unroll 1
    for (const uint32_t end = pipeline_index_ + warp_uniform(work(work_index_).kv_tiles.size());
         pipeline_index_ != end; ++pipeline_index_) {
      control_.k.wait(pipeline_index_);
      __syncwarp();
      control_.k.release(pipeline_index_);
      control_.v.wait(pipeline_index_);
      __syncwarp();
      control_.v.release(pipeline_index_);
    }
  }

  PAGEDKV_DEVICE ScoreModifier begin_work_tile() {
    const WorkTile& current = work(work_index_);
    first_key_ = warp_uniform(current.kv_tiles.begin) * kKeys;
    end_key_ = warp_uniform(current.kv_tiles.end) * kKeys;
    needed_ = current.seq.get_visible_keys(p_);
    // Covers the whole warpgroup, because all its warps must issue the same wgmma instructions.
    const ScoreModifier scores(p_, current, 64 * warpgroup(), 64,
                               load_key_scale<Config>(p_, current));
    unmodified_ = {scores.unmodified_keys().begin, min(scores.unmodified_keys().end, end_key_)};
    // On a short work tile, the unmasked loop costs more in instruction cache misses than it saves.
    if (end_key_ - first_key_ < kMinUnmaskedTiles * kKeys) unmodified_ = {0, 0};
    control_.q.wait(work_index_);
    if constexpr (has_hadamard_keys(Config::kStorage)) transform_warp_queries();
    wait_for_keys(true);
    return scores;
  }

  PAGEDKV_DEVICE void transform_warp_queries() {
    const Tile<Resources::kRows> warp_queries =
        queries(work_index_).from_row(prevent_hoisting(16 * warp_));
    const int lane = lane_index();
#pragma unroll 1
    for (int atom = 0; atom < kKeyDim / kAtomChannels; ++atom) {
      const Tile<Resources::kRows> tile = from_channel(warp_queries, atom * kAtomChannels);
      uint4 q[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        q[i] = load_matrices<false>(tile.at(lane % 16, lane / 16, 0, 2 * i));
      transform_query_operands<Element>(q);
#pragma unroll
      for (int i = 0; i < 4; ++i) store_matrices(tile.at(lane % 16, lane / 16, 0, 2 * i), q[i]);
    }
    fence_async_proxy_shared();
    Resources::warpgroup_barrier(warpgroup()).sync();
  }

  // Data from cp.async needs a proxy fence before wgmma reads it. Data from TMA does not, and
  // converting producers have already fenced.
  PAGEDKV_DEVICE bool uses_cp_async() const {
    return !Resources::kConvertsLoads &&
           warp_any(!use_tma_ || !needed_.contains({first_key_, first_key_ + kKeys}));
  }
  PAGEDKV_DEVICE void wait_for_keys(bool with_queries = false) {
    control_.k.wait(pipeline_index_);
    if (with_queries || uses_cp_async()) fence_async_proxy_shared();
  }

  // Whether the next work tile's first QK GEMM can overlap this one's last PV GEMM.
  PAGEDKV_DEVICE bool can_chain(bool ping_pong) {
    if (Resources::kQueryStages == 1 || warp_any(!writes_output_directly(work(work_index_))))
      return false;
    control_.work_tiles.wait(work_index_ + 1);
    const int rows = work(work_index_ + 1).row_count;
    return warp_any(rows > 0 && (rows > 64) == ping_pong);
  }

  // Processes the current work tile and those chained to it. Each iteration issues the QK GEMM of
  // one KV tile and the PV GEMM of the previous one, and then computes the softmax.
  PAGEDKV_DEVICE void attend() {
    const bool ping_pong = warp_any(work(work_index_).row_count > 64);
    float s[1][kKeys / 8][4];
    float out[1][kValueDim / 8][4] = {};
    uint4 probs[kKeys / 16];
    OnlineSoftmax softmax[1];
    ScoreModifier scores = begin_work_tile();
    bool values_use_cp_async;

    const auto issue_qk = [&] {
      issue_qk_gemm<Element, kKeyDim - Config::kPadDim>(
          s[0], warp_uniform(queries(work_index_).from_row(64 * warpgroup())),
          warp_uniform(shared_.keys(pipeline_index_)));
    };
    const auto issue_previous_pv = [&] {
      control_.v.wait(pipeline_index_ - 1);
      if (values_use_cp_async) fence_async_proxy_shared();
      issue_pv_gemm<PvElement, Config::kPadDim>(out[0], probs,
                                                warp_uniform(shared_.values(pipeline_index_ - 1)));
    };
    const auto issue_gemms = [&] {
      if (ping_pong) Resources::ping_pong_barrier(warpgroup()).sync();
      issue_qk();
      issue_previous_pv();
      if (ping_pong) Resources::ping_pong_barrier(1 - warpgroup()).arrive();
      wgmma_wait<1>(s[0]);
      control_.k.release(pipeline_index_);
    };
    const auto wait_previous_pv = [&] {
      wgmma_wait<0, Config::kPadDim>(out[0]);
      control_.v.release(pipeline_index_ - 1);
    };
    const auto apply_softmax = [&] {
      const float factor = scores.apply(p_, work(work_index_), s, 16 * warp_, first_key_);
      OnlineSoftmax::apply_exp2(
          softmax, s, OnlineSoftmax::update_row_max_lazily<PvElement>(softmax, s, factor));
      values_use_cp_async = uses_cp_async();
      first_key_ += kKeys;
    };
    const auto convert_probs = [&] {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i)
        probs[i] = make_a_operand<PvElement>(s[0][2 * i], s[0][2 * i + 1]);
      ++pipeline_index_;
    };

    issue_qk();
    wgmma_wait<0>(s[0]);
    control_.k.release(pipeline_index_);
    apply_softmax();
    convert_probs();
#pragma unroll 1
    for (;;) {
      // Most tiles need no mask or modifier, and run in this minimal loop.
#pragma unroll 1
      for (const int last = first_key_ >= unmodified_.begin ? unmodified_.end - kKeys : -1;
           warp_any(first_key_ <= last); first_key_ += kKeys, ++pipeline_index_) {
        control_.k.wait(pipeline_index_);
        if (!use_tma_) fence_async_proxy_shared();
        issue_gemms();
        wait_previous_pv();
        OnlineSoftmax::step_with_lazy_rescale<PvElement, Config::kPadDim>(
            softmax, s, scores.scale(), probs, out);
        values_use_cp_async = !use_tma_;
      }
      const bool chained = warp_any(first_key_ >= end_key_);
      const OnlineSoftmax finished_softmax = softmax[0];
      if (chained) {
        control_.q.release(work_index_);
        if (!can_chain(ping_pong)) break;
        ++work_index_;
        scores = begin_work_tile();
        softmax[0] = {};
      } else {
        wait_for_keys();
      }
      issue_gemms();
      apply_softmax();
      // This wait returns at once, because the sums are never negative. But ptxas cannot know that,
      // so it must keep all exponentials before the wait, where they overlap the PV GEMM. With a
      // value dimension of 64 that GEMM is too short to benefit.
      if (kValueDim > 64)
        control_.v.wait(pipeline_index_ - 1 +
                        (softmax[0].lane_sum[0] + softmax[0].lane_sum[1] < 0));
      wait_previous_pv();
      convert_probs();
      if (Resources::kQueryStages > 1 && chained) {
        store_rows<Config>(p_, work(work_index_ - 1), prevent_hoisting(16 * warp_), out[0],
                           finished_softmax);
        control_.work_tiles.release(work_index_ - 1);
        for_each_element(out, [](float& x, int, int) { x = 0; });
      } else {
        OnlineSoftmax::rescale_output<Config::kPadDim>(softmax, out);
      }
    }
    issue_previous_pv();
    wait_previous_pv();
    run_prefill_epilogue<Config>(p_, work(work_index_), counters_, warp_, out, softmax);
  }

  const AttentionParams& p_;
  const Counters& counters_;
  Shared& shared_;
  Control& control_;
  const bool use_tma_;
  const int warp_;
  uint32_t work_index_ = 0;
  uint32_t pipeline_index_ = 0;
  int first_key_, end_key_;
  Range needed_, unmodified_;
};

}  // namespace pagedkv
