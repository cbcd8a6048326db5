// Load balancing between decode and prefill: which path takes the sequences that fit either, and
// how many CTAs each path gets.
#pragma once

#include "attention/scheduler/decode_partition.cuh"
#include "attention/tuning/cost_model.h"

namespace pagedkv {

// Whether rereading the keys from L2 for every 16 rows is faster than sending the `optional_count`
// sequences to the prefill queue.
template <class Config>
PAGEDKV_DEVICE bool is_decode_path_faster(const AttentionParams& p, DecodeTotals totals,
                                          int optional_count) {
  constexpr CostModel::Balance kCosts = get_cost_model(Config::kTuning.arch).balance;
  // The size of a KV tile, in units of 8 KiB.
  constexpr float kTile = Config::kTuning.stored_bytes(Config::kKeyDim + Config::kValueDim) *
                          Config::kDecode.key_count / 8192.f;
  constexpr float kRead = kCosts.read * kTile;
  constexpr float kReadAgain = kCosts.reread * kTile;
  const float passes = ceil_div<uint32_t>(totals.max_rows, 16);
  const float reading = kRead * totals.tile_count;
  const float decode_time =
      reading + passes * (kCosts.decode_work_tile * totals.count + kReadAgain * totals.tile_count);
  const float prefill_time = fmaxf(reading + kCosts.prefill_work_tile * optional_count,
                                   kCosts.min_prefill_work_tile * optional_count) +
                             kCosts.decode_work_tile * (totals.count - optional_count);
  const bool is_split = 4 * p.k.head_count * float(optional_count) < p.cta_count;
  return decode_time * p.k.head_count <=
         fmaxf(prefill_time * p.k.head_count + (is_split ? kCosts.grid_combine * p.cta_count : 0),
               kCosts.min_prefill_phase * p.cta_count);
}

// Decode and prefill get CTAs in proportion to their cost, so that memory traffic and computation
// overlap. The decode CTAs continue with the prefill queue afterwards.
template <class Config>
PAGEDKV_DEVICE int get_decode_cta_count(const AttentionParams& p, DecodeTotals decode,
                                        float prefill_cost, bool has_prefix_groups) {
  constexpr CostModel::Balance kCosts = get_cost_model(Config::kTuning.arch).balance;
  constexpr int kMinBits = kCosts.min_element_bits;
  constexpr float kFlopsPerByte = !Config::kTuning.uses_wgmma() ? kCosts.mma_flops_per_byte
                                  : Config::kTuning.converts_loads()
                                      ? kCosts.converting_wgmma_flops_per_byte
                                      : kCosts.wgmma_flops_per_byte;
  constexpr float kOverheadTiles = kCosts.decode_overhead_tiles;
  constexpr float kInvariantOverheadTiles = kCosts.invariant_overhead_tiles;
  constexpr float kBytes = std::max(get_element_bits(Config::kStorage), kMinBits) / 8.f;
  constexpr float kTileCost = kFlopsPerByte * kBytes * Config::kDecode.key_count /
                              (2 * Config::kPrefill.row_count() * Config::kPrefill.key_count);
  const float cost =
      kTileCost *
      (decode.tile_count +
       (p.max_invariant_splits ? kInvariantOverheadTiles : kOverheadTiles) * decode.count) *
      p.k.head_count * p.value_pass_count * ceil_div(decode.max_rows, Config::kDecode.row_count());
  // Surplus decode CTAs only reach the prefill queue sooner, but a shortage cannot be made up. So a
  // small fraction is increased, except with prefix groups, whose few work tiles are all claimed at
  // the start.
  const float fraction = cost * fast_reciprocal(cost + prefill_cost);
  const float rest = has_prefix_groups ? 0 : 1 - fraction;
  const float cta_count =
      p.cta_count * fraction * (1 + kCosts.small_decode_boost * rest * rest * rest);
  return max(1, min(int(cost < prefill_cost ? ceilf(cta_count) : cta_count), p.cta_count - 1));
}

}  // namespace pagedkv
