// Tile shapes and mainloop options, derived from the architecture, head dimensions and storage.
#pragma once

#include <algorithm>

#include "arch/traits.h"
#include "cache/cache_view.h"

namespace pagedkv {

constexpr int kLowLatencyWarps = 8;
// The low-latency kernel's shared memory has one word per warp, followed by their partial rows.
constexpr int kLowLatencyHeaderBytes = 128;
constexpr int kSequenceBytes = 48;  // sizeof(Sequence)
constexpr int kMlaKeyDim = 576;
constexpr int kMlaValueDim = 512;

// The channels that pad a value dimension to a power of two, which the combine step requires.
constexpr int get_pad_dim(int dim) { return (dim <= 64 ? 64 : dim <= 128 ? 128 : 256) - dim; }

// A CTA has `worker_count` sets of `warp_count` warps. Each set loads KV tiles of `key_count` keys
// together, and each warp has `m_tile_count` times 16 rows. Loads run `prefetch_distance` key or
// value tiles ahead. In decode a set is one warp, and the scheduler groups those into workers.
struct MainloopShape {
  int worker_count, warp_count, m_tile_count, key_count, prefetch_distance;

  constexpr int row_count() const { return 16 * m_tile_count * warp_count; }
  constexpr int keys_per_loader() const { return std::max(8, key_count / warp_count); }
};

struct Tuning {
  int arch;
  bool has_wgmma;
  int key_dim, value_dim;
  Storage storage;
  int pad_dim = 0;  // the trailing channels of `key_dim` and `value_dim` that are padding
  int element_bits = get_element_bits(storage);

  constexpr ArchTraits arch_traits() const { return get_arch_traits(arch); }
  constexpr bool uses_wgmma() const { return has_wgmma && key_dim <= 256; }
  // Whether loads pass through registers, and whether there are too few to hold a whole tile.
  constexpr bool converts_loads() const {
    return element_bits < 16 || !arch_traits().has_cp_async();
  }
  constexpr bool prefetches_to_l2() const { return converts_loads() && value_dim > 128; }
  constexpr bool keeps_packing() const { return storage == Storage::Packed && !converts_loads(); }
  constexpr bool has_two_value_passes() const { return key_dim > 256; }
  constexpr int stored_bytes(int channels) const { return channels * element_bits / 8; }
  // With programmatic dependent launch, scheduling overlaps the previous kernel.
  constexpr bool has_pdl() const { return arch_traits().has_pdl(); }
  constexpr int max_cached_sequences() const { return arch_traits().cached_sequence_count; }
  // Shared memory for tiles. The rest holds the cached sequences, the schedule and the mbarriers.
  constexpr int tile_budget() const {
    return arch_traits().shared_bytes() - kSequenceBytes * max_cached_sequences() -
           arch_traits().control_bytes;
  }
  constexpr int tile_bytes(int row_count, int keys) const {
    return 2 * (row_count * key_dim + keys * (key_dim + value_dim));
  }

  constexpr MainloopShape prefill_shape() const {
    if (uses_wgmma()) return {1, 8, 1, value_dim <= 128 ? 128 : 64, 3};
    // Fastest first: two M tiles halve the shared-memory reads, and two workers hide each other's
    // stalls.
    constexpr MainloopShape kChoices[] = {{2, 4, 2, 96, 1}, {2, 4, 2, 64, 1}, {2, 4, 2, 32, 1},
                                          {1, 8, 2, 32, 1}, {1, 8, 1, 64, 1}, {1, 8, 1, 32, 1},
                                          {1, 4, 1, 32, 1}, {1, 4, 1, 16, 1}};
    // The register budget for accumulators and scores. With more, some toolkit spills in the
    // mainloop.
    const bool has_more_registers =
        (arch == 80 || (arch == 90 && !keeps_packing())) && key_dim == value_dim;
    const int max_registers = converts_loads() ? 144 : has_more_registers ? 192 : 160;
    for (const MainloopShape& shape : kChoices) {
      const int registers = shape.m_tile_count * (value_dim + shape.key_count) / 2;
      const bool loadable = !keeps_packing() || 32 % shape.keys_per_loader() == 0;
      if (loadable && registers <= max_registers &&
          shape.worker_count * tile_bytes(shape.row_count(), shape.key_count) <= tile_budget()) {
        return shape;
      }
    }
    return {1, 2, 1, 16, 1};
  }

  // Whether decode keeps low-precision tiles unconverted in shared memory. Dequantised, they would
  // need two or four times the bandwidth.
  constexpr bool has_multistage_loader() const {
    return has_low_latency_decode() && converts_loads();
  }
  constexpr int raw_tile_bytes(int keys) const {
    return 2 * keys * (stored_bytes(key_dim) + (is_quantised(storage) ? 4 : 0));
  }
  constexpr int multistage_stage_count() const {
    const int bytes = raw_tile_bytes(decode_shape().key_count);
    return !has_multistage_loader()                                                        ? 0
           : 3 * bytes <= std::min(tile_budget() / decode_shape().worker_count, 17 * 1024) ? 3
                                                                                           : 2;
  }
  constexpr int multistage_bytes() const {
    return multistage_stage_count() * raw_tile_bytes(decode_shape().key_count);
  }

  // Each warp has its own tiles, and keeps about 8 KiB of loads in flight.
  constexpr MainloopShape decode_shape() const {
    const bool fits = !has_multistage_loader() || 16 * raw_tile_bytes(32) <= tile_budget();
    const int keys = key_dim <= 128 && stored_bytes(key_dim) <= 128 && fits ? 32 : 16;
    // More warps hide more latency than more buffers per warp do.
    const auto fit = [&](int warp_count, int buffers) {
      return warp_count * tile_bytes(16, buffers * keys) <= tile_budget();
    };
    const bool fits_two_buffers =
        arch_traits().has_cp_async() && fit(2, 2) && fit(8, 1) == fit(8, 2);
    const int prefetch_distance =
        converts_loads() ? (key_dim == 192 ? 1 : 2) : (fits_two_buffers ? 3 : 1);
    const int tiles = converts_loads() ? 2 * (16 + keys) * key_dim
                                       : tile_bytes(16, keys * (prefetch_distance + 1) / 2);
    const int bytes = std::max(tiles, 1024 * ceil_div(16 * 4 * (value_dim + 8), 1024));
    int warp_count = compute_warp_count();
    while (warp_count * bytes > tile_budget()) warp_count /= 2;
    return {warp_count, 1, 1, keys, prefetch_distance};
  }

  constexpr int compute_warp_count() const {
    return prefill_shape().worker_count * prefill_shape().warp_count;
  }
  constexpr int producer_warp_count() const { return !uses_wgmma() ? 0 : converts_loads() ? 8 : 4; }
  constexpr int thread_count() const { return 32 * (compute_warp_count() + producer_warp_count()); }

  constexpr bool has_low_latency_decode() const {
    return arch >= 80 && key_dim <= 128 && !pad_dim && storage != Storage::Packed;
  }

  constexpr bool has_mla() const {
    return arch >= 80 && key_dim == kMlaKeyDim && storage == Storage::Plain;
  }

  // Up to this many rows, rereading the keys from L2 for every 16 rows beats the prefill mainloop.
  constexpr int max_decode_rows() const { return uses_wgmma() ? 16 : converts_loads() ? 64 : 32; }

  // Up to this many rows it can, on short sequences. The cost model decides for each batch.
  constexpr int max_optional_decode_rows() const { return uses_wgmma() ? 128 : max_decode_rows(); }
};

}  // namespace pagedkv
