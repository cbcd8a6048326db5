// The shared-memory mainloop on mma.sync, for sm70 and later and every cache format: QK GEMM,
// online softmax and PV GEMM on KV tiles of 16 to 96 keys.
//
// In decode, each warp runs it alone on 16 rows, with its own tiles. In prefill, the warps of a
// worker load each KV tile together, and each has one or two M tiles of 16 rows.
#pragma once

#include "attention/common/score_modifiers.cuh"
#include "attention/common/softmax.cuh"
#include "attention/common/warp_task.cuh"
#include "attention/load/kv_convert.cuh"
#include "attention/load/kv_packed.cuh"
#include "attention/load/query.cuh"

namespace pagedkv {

template <class Config, bool IsDecode>
struct SmemMainloop {
  static constexpr MainloopShape kShape = IsDecode ? Config::kDecode : Config::kPrefill;
  using Element = typename Config::Element;
  static constexpr int kKeyDim = Config::kKeyDim;
  static constexpr int kValueDim = Config::kValueDim;
  static constexpr int kWarps = kShape.warp_count;
  static constexpr int kMTiles = kShape.m_tile_count;
  static constexpr int kKeys = kShape.key_count;
  static constexpr int kPrefetchDistance = kShape.prefetch_distance;
  static constexpr int kWarpRows = 16 * kMTiles;
  static constexpr int kWarpKeys = kShape.keys_per_loader();
  static constexpr bool kConvertsLoads = Config::kTuning.converts_loads();
  static constexpr int kBuffers = kConvertsLoads ? 1 : (kPrefetchDistance + 1) / 2;
  // A single warp stores converted values only after it has used the keys, so they need one buffer.
  static constexpr bool kOneBuffer = kConvertsLoads && kWarps == 1;

  using PvElement = typename Config::PvElement;

  template <class Converted, int Channels, bool Values>
  using Loader = std::conditional_t<
      !kConvertsLoads, CpAsyncLoader<Config, kWarpKeys, Channels, Values, IsDecode>,
      std::conditional_t<
          Config::kTuning.prefetches_to_l2(),
          PrefetchingLoader<Config, Converted, kWarpKeys, Channels, Values>,
          ConvertingLoader<Converted, Config::kStorage, kWarpKeys, Channels, Values>>>;

  struct Tiles {
    TileStorage<kWarpRows * kWarps, kKeyDim> q;
    TileStorage<kKeys, kOneBuffer ? kKeyDim : kKeyDim + kValueDim> buffers[kBuffers];

    PAGEDKV_DEVICE KeyTile<Config, kKeys> keys(uint32_t pipeline_index) const {
      return {buffers[0].tile().base + pipeline_index % kBuffers * uint32_t(sizeof(buffers[0]))};
    }
    PAGEDKV_DEVICE ValueTile<Config, kKeys> values(uint32_t pipeline_index) const {
      return {keys(pipeline_index).base + (kOneBuffer ? 0 : 2 * kKeys * kKeyDim)};
    }
  };

  // Alternates between key and value tiles, `kPrefetchDistance` of them ahead of the GEMMs.
  struct KvLoader {
    const AttentionParams& p;
    const WarpTask& task;
    const Tiles& tiles;
    const int first_warp_key, step, cached_end;
    int tile;  // the next key tile to load
    uint32_t pipeline_index = 0;
    PendingSlot pending;
    Slot slot;
    Loader<Element, kKeyDim, false> key_loader;
    Loader<PvElement, kValueDim, true> value_loader;

    PAGEDKV_DEVICE KvLoader(const AttentionParams& p, const WarpTask& task, const Tiles& tiles,
                            int warp, Range range, int step)
        : p(p),
          task(task),
          tiles(tiles),
          first_warp_key(warp * kWarpKeys),
          step(step),
          cached_end(range.end),
          tile(range.begin),
          pending(look_up(tile)) {}

    // With two M tiles there are no registers to keep these two values, so they are recomputed.
    PAGEDKV_DEVICE int end() const { return kMTiles > 1 ? task.work.kv_tiles.end : cached_end; }
    PAGEDKV_DEVICE int get_first_row() const {
      if (kMTiles == 1) return first_warp_key;
      return uint32_t(prevent_hoisting(threadIdx.x)) / 32 % kWarps * kWarpKeys;
    }
    PAGEDKV_DEVICE KvSource keys() const { return {p.k, task.keys, p.k.head_dim}; }
    PAGEDKV_DEVICE KvSource values() const {
      return {
          p.v, task.values,
          p.v.head_dim - (Config::kTuning.has_two_value_passes() ? task.work.first_channel : 0)};
    }
    PAGEDKV_DEVICE bool is_loader_warp() const {
      return kWarps * kWarpKeys == kKeys || first_warp_key < kKeys;
    }
    PAGEDKV_DEVICE PendingSlot look_up(int tile_index) const {
      return task.table_row.look_up(
          p, tile_index * kKeys + get_first_row() + lane_index(),
          (lane_index() < kWarpKeys) & (tile_index < end()) & is_loader_warp());
    }
    PAGEDKV_DEVICE void start_keys() {
      slot = pending.get_checked(p);
      if ((kConvertsLoads || tile < end()) && is_loader_warp()) {
        key_loader.start(p, keys(), slot, tiles.keys(pipeline_index).from_row(get_first_row()));
      }
      if (!kConvertsLoads) cp_async_commit();
      slot = slot.for_values();
      if (kPrefetchDistance > 1) pending = look_up(tile + step);
    }
    PAGEDKV_DEVICE void start_values() {
      if ((kConvertsLoads || tile < end()) && is_loader_warp()) {
        value_loader.start(p, values(), slot,
                           tiles.values(pipeline_index).from_row(get_first_row()));
      }
      if (!kConvertsLoads) cp_async_commit();
      tile += step;
      ++pipeline_index;
      // Deferred to here, so that it holds no registers during the softmax, where pressure is
      // highest.
      if (kPrefetchDistance == 1) pending = look_up(tile);
    }
    template <class Loader, class Target, class Sync>
    PAGEDKV_DEVICE void finish(Loader& loader, KvSource from, Target target, Sync sync) {
      if (kOneBuffer) __syncwarp();
      if (is_loader_warp()) loader.finish(p, from, target.from_row(get_first_row()));
      if (!kConvertsLoads) cp_async_wait<kPrefetchDistance - 1>();
      sync();
    }
  };

  float out[kMTiles][kValueDim / 8][4] = {};
  OnlineSoftmax softmax[kMTiles];

  // Attends to every `step`th KV tile of `work`, after the first `skipped`. `sync` synchronises the
  // warps that use `tiles`.
  template <class Sync>
  PAGEDKV_DEVICE void run(const AttentionParams& p, const WarpTask& task, const Tiles& tiles,
                          int warp, int skipped, int step, Sync sync) {
    const WorkTile& work = task.work;
    const int first = warp_uniform(work.kv_tiles.begin + skipped);
    const int end = warp_uniform(work.kv_tiles.end);
    if (IsDecode && first >= end) return;
    const int first_row = warp * kWarpRows;
    KvLoader kv_loader(p, task, tiles, warp, {first, end}, step);
    copy_queries<kWarpRows, kKeyDim>(p, work, tiles.q.tile(), first_row);
    kv_loader.start_keys();
    if (kPrefetchDistance > 1) kv_loader.start_values();
    if (kPrefetchDistance > 2) kv_loader.start_keys();
    if (kConvertsLoads) cp_async_wait_all();
    if constexpr (has_hadamard_keys(Config::kStorage)) {
      transform_queries<Element, kKeyDim>(tiles.q.tile().from_row(first_row),
                                          warp_uniform(min(work.row_count - first_row, kWarpRows)));
    }

    uint32_t pipeline_index = 0;
#pragma unroll 1
    for (int tile = first; kMTiles > 1 ? warp_any(tile < kv_loader.end()) : tile < end;
         tile += step, ++pipeline_index) {
      const int first_key = tile * kKeys;
      const bool has_visible_keys =
          kWarps == 1 || warp_any(task.visible_keys.overlaps({first_key, first_key + kKeys}));

      kv_loader.finish(kv_loader.key_loader, kv_loader.keys(), tiles.keys(pipeline_index), sync);
      if (kPrefetchDistance % 2) {
        kv_loader.start_values();
      } else {
        kv_loader.start_keys();
      }
      // Initialised on both paths, or its registers would be live throughout the loop.
      float s[kMTiles][kKeys / 8][4] = {};
      if (has_visible_keys) {
        accumulate_qk<Element, kKeyDim - Config::kPadDim>(s, tiles.q.tile().from_row(first_row),
                                                          tiles.keys(pipeline_index));
      }

      kv_loader.finish(kv_loader.value_loader, kv_loader.values(), tiles.values(pipeline_index),
                       sync);
      if (kPrefetchDistance % 2) {
        kv_loader.start_keys();
      } else {
        kv_loader.start_values();
      }
      if (!has_visible_keys) continue;
      const float factor = OnlineSoftmax::update_row_max<kLogitBias<PvElement>>(
          softmax, s, task.scores.apply(p, work, s, first_row, first_key));
      // With no branch between them, the exponentials overlap the PV MMAs, but need more registers.
      constexpr bool kRegisterBound = kMTiles * (kValueDim + kKeys) / 2 > 176;
      if (kRegisterBound) OnlineSoftmax::apply_exp2(softmax, s, factor);
      if (!IsDecode || pipeline_index) OnlineSoftmax::rescale_output<Config::kPadDim>(softmax, out);
      if (!kRegisterBound) OnlineSoftmax::apply_exp2(softmax, s, factor);
      accumulate_pv<PvElement, Config::kPadDim>(out, s, tiles.values(pipeline_index));
    }
  }
};

}  // namespace pagedkv
