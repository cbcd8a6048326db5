// The measured constants from which the schedulers estimate run times. They affect the speed and
// the order of the floating-point sums, but not the correctness of a result.
#pragma once

#include "arch/traits.h"

namespace pagedkv {

struct CostModel {
  // `select_decode_schedule`, in units of one warp's time for one KV tile. The H100 values were
  // fitted to the times of all candidates on 148 random batches.
  struct Decode {
    // A work tile's metadata, first loads and output.
    float work_tile;
    // The same, after a search for the sequence.
    float stream_k_work_tile;
    // One pass over some rows, at one level of the combine tree.
    float combine_pass;
    // Each split that a combine step reads.
    float combine_split;
    // One KV tile when all SMs compete for memory.
    float saturated_step;
    // The fraction of the critical path that adds to the time even then.
    float exposed_path;
    // The same for the work tiles' fixed costs.
    float exposed_overhead;
    // Moves a partition's other sequences from the longest to the mean.
    float mean_length_weight;
    // Extra traffic per doubling of a worker, if heads share cache lines.
    float cache_line_reread;
    // Scales the split count under batch invariance.
    float invariant_split_density;
  } decode;

  // scheduler/load_balance.cuh. Times are in microseconds of one SM.
  struct Balance {
    // 8 KiB of keys and values from DRAM.
    float read;
    // The same from L2.
    float reread;
    // The fixed cost of a decode work tile.
    float decode_work_tile;
    // The fixed cost of a prefill work tile.
    float prefill_work_tile;
    // The duration of the shortest one.
    float min_prefill_work_tile;
    // The grid-wide combine, which delays the whole call.
    float grid_combine;
    // The minimum duration of the prefill phase, which also delays the whole call.
    float min_prefill_phase;
    // Dequantising int4 takes as long as loading this many bits.
    int min_element_bits;
    // The fixed cost of a decode sequence, in KV tiles.
    float decode_overhead_tiles;
    // The same for each split under batch invariance.
    float invariant_overhead_tiles;
    // The maximum relative increase of a small decode CTA count.
    float small_decode_boost;
    // What an SM computes in the time that it needs to load one byte.
    float mma_flops_per_byte;
    // The same with wgmma.
    float wgmma_flops_per_byte;
    // The same when the producers dequantise.
    float converting_wgmma_flops_per_byte;
  } balance;

  // `PrefillSplit`, in units of the time for a KV tile of 128 keys.
  struct Prefill {
    // A work tile's queries, first loads and output.
    float work_tile;
    // Moving a full tile of partial results once.
    float partial_store;
    // Waiting for the other splits, or for the whole grid.
    float grid_barrier;
    // The cost factor of a prefix group that fills both warpgroups.
    float large_prefix_demand;
    // The same for one that fills only one.
    float small_prefix_demand;
    // The work tile length from which the unmasked wgmma loop is used.
    int min_unmasked_tiles;
  } prefill;

  // `select_mla_schedule`.
  struct Mla {
    // A work tile's queries, first loads and output, in KV tiles.
    int work_tile;
    // One level of the combine tree, in keys; starting one costs twice that.
    float combine_level;
    // Moving one partial row once, in keys.
    float partial_row;
    // The fraction of the SMs that reaches the memory or power limit.
    float saturating_fraction;
    // The fraction of the critical path that adds to the time even then.
    float exposed_path;
    // The length of a split per row, under batch invariance.
    int invariant_keys_per_row;
  } mla;

  // The low-latency decode kernel.
  struct LowLatency {
    // One level of the combine tree, in mainloop iterations.
    int combine_level_steps;
    // What one CTA reads within the persistent kernel's minimum duration.
    int short_table_keys;
  } low_latency;

  // The minimum savings for which a plan uses shared prefixes.
  struct Prefix {
    // The saving of one group, to justify its work tiles.
    int min_saved_keys;
    // The saving of all groups, to justify the grid-wide combine.
    float min_saved_bytes_per_cta;
  } prefix;
};

constexpr CostModel make_h100_cost_model() {
  CostModel model{};
  model.decode.work_tile = 2;
  model.decode.stream_k_work_tile = 3;
  model.decode.combine_pass = 1.75f;
  model.decode.combine_split = 0.1f;
  model.decode.saturated_step = 1.6f;
  model.decode.exposed_path = 0.25f;
  model.decode.exposed_overhead = 0.5f;
  model.decode.mean_length_weight = 0.8f;
  model.decode.cache_line_reread = 0.03f;
  model.decode.invariant_split_density = 0.06f;

  model.balance.read = 0.35f;
  model.balance.reread = 0.06f;
  model.balance.decode_work_tile = 0.5f;
  model.balance.prefill_work_tile = 1.5f;
  model.balance.min_prefill_work_tile = 4.6f;
  model.balance.grid_combine = 1.5f;
  model.balance.min_prefill_phase = 2;
  model.balance.min_element_bits = 7;
  model.balance.decode_overhead_tiles = 3;
  model.balance.invariant_overhead_tiles = 12;
  model.balance.small_decode_boost = 0.6f;
  model.balance.mma_flops_per_byte = 50;
  model.balance.wgmma_flops_per_byte = 110;
  model.balance.converting_wgmma_flops_per_byte = 85;

  model.prefill.work_tile = 1.5f;
  model.prefill.partial_store = 1;
  model.prefill.grid_barrier = 1.5f;
  model.prefill.large_prefix_demand = 1.4f;
  model.prefill.small_prefix_demand = 0.72f;
  model.prefill.min_unmasked_tiles = 6;

  model.mla.work_tile = 6;
  model.mla.combine_level = 16;
  model.mla.partial_row = 5;
  model.mla.saturating_fraction = 0.8f;
  model.mla.exposed_path = 0.2f;
  model.mla.invariant_keys_per_row = 68;

  model.low_latency.combine_level_steps = 2;
  model.low_latency.short_table_keys = 1024;

  model.prefix.min_saved_keys = 512;
  model.prefix.min_saved_bytes_per_cta = 256 * 1024;

  return model;
}

// Every architecture uses the values that were fitted on an H100. To tune one, add a function like
// the one above and return its result for that `arch`.
constexpr CostModel get_cost_model([[maybe_unused]] int arch) { return make_h100_cost_model(); }

}  // namespace pagedkv
