// The register mainloop on mma.sync, for decode on sm80 and later with head dimensions up to 128.
// One warp processes 16 rows against KV tiles of 16 or 32 keys.
//
// The keys and values reach the registers in the cache's format (load/kv_fragments.cuh), and are
// dequantised there, never in shared memory. It has half the instructions of `SmemMainloop`.
#pragma once

#include "attention/common/score_modifiers.cuh"
#include "attention/epilogue/partial.cuh"
#include "attention/load/kv_fragments.cuh"
#include "attention/load/query.cuh"

namespace pagedkv {

// The KV loader is a `DirectKvLoader` or a `MultistageKvLoader`. After `start`, each iteration
// calls its `before_keys`, `after_keys`, `values` and `before_next_tile`, so that each loader can
// issue loads and wait for them where its latency is best hidden.
template <class Config, int Keys>
class RegisterMainloop {
 public:
  static constexpr int kDim = Config::kKeyDim;

  // Attends to every `step`th KV tile of `work`, starting at tile `first`.
  template <class KvLoader, class GetScores>
  PAGEDKV_DEVICE void run(const AttentionParams& p, const WorkTile& work, GetScores get_scores,
                          int first, int step, KvLoader kv_loader) {
    if (warp_any(first >= work.kv_tiles.end)) return;
    dispatch_format<Config::kStorage>(p.k.format, [&](auto format) __attribute__((always_inline)) {
      run_with_format<decltype(format)::value>(p, work, get_scores, first, step, kv_loader);
    });
  }

  PAGEDKV_DEVICE void store_partial(PartialRow<kDim>* rows, const WorkTile& work) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (8 * h >= work.row_count) break;
      const float sum = softmax_[0].get_row_sum(h, invalid_ || work.seq.is_invalid());
      if (Fragment::row(h) >= work.row_count) continue;
      PartialRow<kDim>& row = rows[Fragment::row(h)];
      // Fragment 8 * n + i holds channel i of chunk n of each of a value row's eight lanes.
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        const int j = i / 4 * 8 + i % 2 * 4;
        const int column = i / 2 % 2;
        const int e = 2 * h + column;
        *reinterpret_cast<float4*>(
            row.values +
            kChunk * Fragments::Value::get_chunk_index(j / 8, Fragment::channel(0) + column) +
            j % 8) = {out_[0][j][e], out_[0][j + 1][e], out_[0][j + 2][e], out_[0][j + 3][e]};
      }
      if (Fragment::channel(0) == 0)
        *reinterpret_cast<float2*>(&row.row_max) = {softmax_[0].row_max[h], sum};
    }
  }

 private:
  using Element = typename Config::Element;
  using PvElement = typename Config::PvElement;
  using Fragments = LaneTile<Config, Keys>;

  template <Format Stored, class KvLoader, class GetScores>
  PAGEDKV_DEVICE void run_with_format(const AttentionParams& p, const WorkTile& work,
                                      GetScores get_scores, int first, int step,
                                      KvLoader& kv_loader) {
    const int end = warp_uniform(work.kv_tiles.end);
    uint4 q[kDim / 16];
    kv_loader.start(first, [&] { load_queries<KvLoader::kFullHeads>(p, work, q); });
    const ScoreModifier& scores = get_scores();  // overlaps the first loads
    if constexpr (has_hadamard_keys(Config::kStorage)) {
#pragma unroll
      for (int atom = 0; atom < kDim / kAtomChannels; ++atom)
        transform_query_operands<Element>(q + 4 * atom);
    }
#pragma unroll 1
    for (int tile = first;; tile += step) {
      float s[1][Keys / 8][4];
      kv_loader.before_keys(tile);
      compute_qk<Stored>(s[0], q, kv_loader);
      kv_loader.after_keys(tile);
      const float factor = OnlineSoftmax::update_row_max<kLogitBias<PvElement>>(
          softmax_, s, scores.apply(p, work, s, 0, tile * Keys));
      if (tile != first) OnlineSoftmax::rescale_output(softmax_, out_);
      OnlineSoftmax::apply_exp2(softmax_, s, factor);
      accumulate_pv<Stored>(s[0], kv_loader.values(tile));
      if (tile + step >= end) break;
      kv_loader.before_next_tile();
    }
    invalid_ = kv_loader.invalid;
    if (invalid_) p.error.report();
  }

  // Loads the queries as A operands. Masking the padding rows also makes the compiler interleave
  // the two halves once, here, and not before each MMA.
  template <bool FullHeads>
  static PAGEDKV_DEVICE void load_queries(const AttentionParams& p, const WorkTile& work,
                                          uint4 (&q)[kDim / 16]) {
    const int lane_chunk = Fragments::Key::get_chunk_index(0, lane_index() % 4);
    const RowId row_ids[] = {work.get_row_id(p, Fragment::row(0)),
                             work.get_row_id(p, Fragment::row(1))};
    const uint4* upper =
        reinterpret_cast<const uint4*>(p.q.row(row_ids[0].token, row_ids[0].head)) + lane_chunk;
    const uint4* lower =
        reinterpret_cast<const uint4*>(p.q.row(row_ids[1].token, row_ids[1].head)) + lane_chunk;
    const uint32_t m = prevent_hoisting(-(Fragment::row(0) < work.row_count));
    const uint32_t n = prevent_hoisting(-(Fragment::row(1) < work.row_count));
#pragma unroll
    for (int j = 0; j < kDim / 32; ++j) {
      const int chunk = Fragments::Key::get_chunk_index(j, 0);
      uint4 a{}, b{};
      if (FullHeads || kChunk * (lane_chunk + chunk) < p.k.head_dim) {
        a = upper[chunk];
        b = lower[chunk];
      }
      q[2 * j] = {a.x & m, b.x & n, a.y & m, b.y & n};
      q[2 * j + 1] = {a.z & m, b.z & n, a.w & m, b.w & n};
    }
  }

  template <Format Stored>
  static PAGEDKV_DEVICE void compute_qk(float (&s)[Keys / 8][4], const uint4 (&q)[kDim / 16],
                                        const Fragments& fragments) {
    // Two accumulators per fragment halve the MMA dependency chain. That is unnecessary if
    // dequantisation fills its stalls.
    constexpr int kSums = Keys == 16 || !Config::kTuning.converts_loads() ? 2 : 1;
    float sums[kSums][Keys / 8][4] = {};
#pragma unroll
    for (int i = 0; i < Keys / 8 * kDim / 32; ++i) {
      const int n = i % (Keys / 8);
      const int j = i / (Keys / 8);
      const uint4 b = dequantise<Element, Stored>(fragments.k[n].chunks[j], fragments.k[n].scale);
      mma<Element>(sums[0][n], q[2 * j], b.x, b.y);
      mma<Element>(sums[kSums - 1][n], q[2 * j + 1], b.z, b.w);
    }
#pragma unroll
    for (int i = 0; i < Keys / 2; ++i) {
      s[i / 4][i % 4] = sums[0][i / 4][i % 4];
      if (kSums == 2) s[i / 4][i % 4] += sums[kSums - 1][i / 4][i % 4];
    }
  }

  template <Format Stored>
  PAGEDKV_DEVICE void accumulate_pv(const float (&probs)[Keys / 8][4], const Fragments& fragments) {
#pragma unroll
    for (int i = 0; i < Keys / 16 * kDim / 64; ++i) {
      const int key_group = i / (kDim / 64);
      const int atom = i % (kDim / 64);
      const uint4 a = make_a_operand<PvElement>(probs[2 * key_group], probs[2 * key_group + 1]);
      uint32_t pairs[2][kChunk];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto& even = fragments.v[4 * key_group + 2 * half];
        const auto& odd = fragments.v[4 * key_group + 2 * half + 1];
        dequantise_interleaved<PvElement, Stored>(pairs[half], even.chunks[atom], odd.chunks[atom],
                                                  {even.scale, odd.scale});
      }
#pragma unroll
      for (int c = 0; c < kChunk; ++c)
        mma<PvElement>(out_[0][8 * atom + c], a, pairs[0][c], pairs[1][c]);
    }
  }

  template <Format Stored>
  PAGEDKV_DEVICE void accumulate_pv(const float (&probs)[Keys / 8][4],
                                    const LaneColumns<Config, Keys>& fragments) {
#pragma unroll
    for (int key_group = 0; key_group < Keys / 16; ++key_group) {
      uint4 a = make_a_operand<PvElement>(probs[2 * key_group], probs[2 * key_group + 1]);
      shuffle_adjacent_pairs(a.x, a.z);
      shuffle_adjacent_pairs(a.y, a.w);
#pragma unroll
      for (int j = 0; j < kDim / 8; j += 2) {
        const uint4 b = dequantise<PvElement, Stored>(
            uint2{fragments.words[key_group][j], fragments.words[key_group][j + 1]}, 0);
        mma<PvElement>(out_[0][j], a, b.x, b.y);
        mma<PvElement>(out_[0][j + 1], a, b.z, b.w);
      }
    }
  }

  // Lane t of a row's four holds probability pairs t and t + 4, and receives pairs 2t and 2t + 1.
  static PAGEDKV_DEVICE void shuffle_adjacent_pairs(uint32_t& low, uint32_t& high) {
    const int lane = lane_index();
    const int source = lane % 2 * 2 + lane / 2 % 2;
    const uint32_t first = __shfl_sync(kAllLanes, lane % 2 ? high : low, source, 4);
    const uint32_t second = __shfl_sync(kAllLanes, lane % 2 ? low : high, source ^ 1, 4);
    low = lane & 2 ? second : first;
    high = lane & 2 ? first : second;
  }

  float out_[1][kDim / 8][4] = {};
  OnlineSoftmax softmax_[1];
  bool invalid_ = false;
};

}  // namespace pagedkv
