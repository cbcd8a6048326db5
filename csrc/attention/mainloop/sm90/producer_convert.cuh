// The sm90a producer for low-precision caches, which dequantises KV tiles into shared memory. The
// subtiles of a tile's keys and then of its values go to the six loader warps in round-robin order.
#pragma once

#include "attention/load/kv_convert.cuh"
#include "attention/load/kv_raw.cuh"
#include "attention/mainloop/sm90/pipeline.cuh"

namespace pagedkv {

template <class Config>
class ConvertingProducer {
  using Resources = WgmmaResources<Config>;
  using Element = typename Config::Element;
  using PvElement = typename Config::PvElement;
  static constexpr int kSubtiles = Resources::kSubtiles;
  static constexpr int kCount = Resources::kKeys / kSubtiles;
  static constexpr int kStep = Resources::kLoaders;
  static constexpr int kDim = Resources::kKeyDim;
  static_assert(kSubtiles >= kStep, "a loader must observe every phase of an mbarrier");

 public:
  PAGEDKV_DEVICE ConvertingProducer(const AttentionParams& p, int loader,
                                    typename Resources::Shared& shared,
                                    typename Resources::Control& control)
      : p_(p), shared_(shared), control_(control), loader_(loader), subtile_(loader) {}

  PAGEDKV_DEVICE void run() {
    control_.for_each_work_tile([&](const WorkTile& work, uint32_t) __attribute__((always_inline)) {
      const uint32_t first_pipeline_index = end_ / (2 * kSubtiles);
      const uint32_t tile_count = warp_uniform(work.kv_tiles.size());
      end_ += 2 * kSubtiles * tile_count;
      nearly_last_ = end_ - 2 * kSubtiles * min(tile_count, 2);
      const WorkState state{BlockTableRow(p_, work.seq),
                            warp_uniform(work.kv_tiles.begin - first_pipeline_index),
                            warp_uniform(work.kv_head)};
      if (Config::kQuantised || p_.can_copy_raw_rows) {
        load_via_shared(state);
        return;
      }
      if constexpr (!Config::kQuantised) load_via_registers(state);
    });
  }

 private:
  struct WorkState {
    BlockTableRow table_row;
    int tile_offset, head;
  };
  // Avoids bank conflicts when each lane reads a segment of one row.
  struct Swizzle {
    static PAGEDKV_DEVICE int get_mask(int row) {
      constexpr int kBytes = Rows::kRowBytes < kCacheLine ? Rows::kRowBytes : kCacheLine;
      return row / (kCacheLine / kBytes) * 16 % kBytes;
    }
  };
  using Rows = RawRows<Config, kCount, Swizzle>;

  static PAGEDKV_DEVICE bool has_values(uint32_t subtile) { return subtile / kSubtiles % 2; }

  static PAGEDKV_DEVICE int first_key(const WorkState& state, uint32_t subtile) {
    return (state.tile_offset + subtile / (2 * kSubtiles)) * Resources::kKeys +
           subtile % kSubtiles * kCount;
  }
  PAGEDKV_DEVICE KvSource get_source(const WorkState& state, uint32_t subtile) const {
    return {has_values(subtile) ? p_.v : p_.k, state.head};
  }
  PAGEDKV_DEVICE PendingSlot look_up(const WorkState& state, uint32_t subtile) const {
    return state.table_row.look_up(p_, first_key(state, subtile) + lane_index(),
                                   (lane_index() < kCount) & (subtile < end_));
  }

  // Lane i holds the address of this warp's `i`th next subtile, if that is contiguous in one block.
  struct SubtileAddresses {
    const char* first;
    uint32_t to_scales, contiguous;  // `contiguous` has one bit per lane
  };
  PAGEDKV_DEVICE SubtileAddresses find_addresses(const WorkState& state, uint32_t subtile) const {
    subtile += kStep * lane_index();
    const int key = first_key(state, subtile);
    const KvSource source_head = get_source(state, subtile);
    const Slot slot = state.table_row.look_up(p_, key, subtile < end_).get(p_);
    const bool contiguous =
        slot.needed & !slot.invalid & (key + kCount <= state.table_row.needed.end) &
        (slot.token + kCount <= p_.k.block_size.value) & (source_head.channels == kDim);
    return {source_head.row(slot), uint32_t(source_head.scale(slot) - source_head.row(slot)),
            __ballot_sync(kAllLanes, contiguous)};
  }

  // Acquires the stage of the current subtile, fills it with `write`, and commits it.
  template <class Write>
  PAGEDKV_DEVICE void produce(bool values, Write write) {
    const uint32_t pipeline_index = subtile_ / (2 * kSubtiles);
    if (subtile_ == nearly_last_) control_.nearly_loaded.arrive();
    Mbarrier& full = (values ? control_.v : control_.k).acquire(pipeline_index);
    write((values ? shared_.values(pipeline_index) : shared_.keys(pipeline_index))
              .from_row(subtile_ % kSubtiles * kCount));
    fence_async_proxy_shared();
    full.arrive(true);
  }

  // For packed or unaligned fp8. The loader warps hide each other's memory latency.
  PAGEDKV_DEVICE void load_via_registers(const WorkState& state) {
    const auto load_subtile = [&](auto loader, bool values, KvSource source_head, Slot slot) {
      loader.start_rows(source_head, slot);
      produce(values, [&](auto tile) { loader.finish(p_, source_head, tile); });
    };
    PendingSlot next = look_up(state, subtile_);
#pragma unroll 1
    for (; subtile_ < end_; subtile_ += kStep) {
      const Slot slot = next.get_checked(p_);
      next = look_up(state, subtile_ + kStep);
      if (has_values(subtile_)) {
        load_subtile(ConvertingLoader<PvElement, Config::kStorage, kCount, kDim, true>{}, true,
                     {p_.v, state.head}, slot.for_values());
      } else {
        load_subtile(ConvertingLoader<Element, Config::kStorage, kCount, kDim, false>{}, false,
                     {p_.k, state.head}, slot);
      }
    }
  }

  // Copies the next subtile to shared memory while it dequantises this one. Both buffers are
  // aligned, so the addresses of a lane's chunks differ only by an XOR.
  PAGEDKV_DEVICE void load_via_shared(const WorkState& state) {
    using Chunk = StoredChunk<Config::kStorage>;
    constexpr int kChunks = kDim / kChunk / (32 / kCount);
    constexpr int kBytes = kChunks * sizeof(Chunk);
    const Rows rows{shared_address(shared_.raw_subtiles[loader_])};
    const int row = lane_index() % kCount;
    const int row_segment = lane_index() / kCount;
    SubtileAddresses addresses;
    uint32_t lane = 0;
    const auto fetch = [&](uint32_t subtile) {
      if (subtile >= end_) return;
      if (lane == 0) addresses = find_addresses(state, subtile);
      if (__builtin_expect(addresses.contiguous >> lane & 1, true)) {
        rows.start_copy(shuffle_pointer(addresses.first, lane),
                        get_source(state, subtile).cache.token_stride,
                        __shfl_sync(kAllLanes, addresses.to_scales, lane));
      } else {
        const Slot slot = look_up(state, subtile).get_checked(p_);
        rows.template start_copy<false>(p_, get_source(state, subtile),
                                        has_values(subtile) ? slot.for_values() : slot);
      }
      cp_async_commit();
      lane = (lane + 1) % 32;
    };
    fetch(subtile_);
#pragma unroll 1
    for (; subtile_ < end_; subtile_ += kStep) {
      cp_async_wait<0>();
      __syncwarp();
      Chunk chunks[kChunks];
      const uint32_t stored = prevent_hoisting(rows.at(row, row_segment * kBytes));
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += 16) {
        const uint4 loaded = load_shared(stored ^ byte);
        memcpy(chunks + byte / sizeof(Chunk), &loaded, sizeof loaded);
      }
      const uint32_t scale = Config::kQuantised ? load_shared<uint32_t>(rows.scale(row)) : 0;
      __syncwarp();
      fetch(subtile_ + kStep);
      const bool values = has_values(subtile_);
      produce(values, [&](auto tile) {
        const uint32_t lane_target = prevent_hoisting(tile.at(row, row_segment * kChunks % 8) +
                                                      row_segment * kChunks / 8 * tile.kAtomBytes);
        const auto dequantise_to = [&](auto element) {
          dispatch_format<Config::kStorage>(p_.k.format, [&](auto format) {
#pragma unroll
            for (int i = 0; i < kChunks; ++i) {
              store_shared(
                  lane_target ^ 16 * i,
                  dequantise<decltype(element), decltype(format)::value>(chunks[i], scale));
            }
          });
        };
        if (values || std::is_same_v<Element, PvElement>) {
          dequantise_to(PvElement{});
        } else {
          dequantise_to(Element{});
        }
      });
    }
  }

  const AttentionParams& p_;
  typename Resources::Shared& shared_;
  typename Resources::Control& control_;
  const int loader_;
  uint32_t subtile_;
  uint32_t end_ = 0;
  uint32_t nearly_last_;
};

}  // namespace pagedkv
