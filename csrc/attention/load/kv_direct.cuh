// Loads keys and values from global memory straight to MMA registers, which has the lowest latency.
// The head dimension must be the kernel's, and the block size a multiple of 16, so that each group
// of 16 keys has one block table entry.
#pragma once

#include "attention/common/work_tile.cuh"
#include "attention/load/kv_async.cuh"
#include "attention/load/kv_fragments.cuh"

namespace pagedkv {

// The first slot of each group of 16 keys in a tile.
template <class Config, int Keys>
struct KeyGroups {
  PendingSlot starts[Keys / 16];

  template <CacheLevel Cache = CacheLevel::L1>
  PAGEDKV_DEVICE void look_up(const AttentionParams& p, BlockTableRow table_row, int tile,
                              int end) {
    if (table_row.needed.begin < table_row.needed.end) table_row.needed.begin &= ~15;
#pragma unroll
    for (int i = 0; i < Keys / 16; ++i)
      starts[i] = table_row.look_up<Cache>(p, tile * Keys + 16 * i, tile < end);
  }

  // Prefetches the tile to L2. Lanes 0 to 15 take a key each, and the others its value.
  PAGEDKV_DEVICE void prefetch(const AttentionParams& p, int kv_head) const {
    constexpr int kRowBytes = Config::kTuning.stored_bytes(Config::kKeyDim);
    const bool values = lane_index() >= 16;
    const char* base = values ? p.v.head(kv_head) : p.k.head(kv_head);
    const uint32_t block_stride = values ? p.v.block_stride : p.k.block_stride;
    const uint32_t token_stride = values ? p.v.token_stride : p.k.token_stride;
#pragma unroll
    for (const PendingSlot& start : starts) {
      const Slot slot = start.get(p);
      const uint32_t token = slot.token + lane_index() % 16;
      const char* block = base + uint64_t{block_stride} * uint32_t(slot.block);
      const char* row = block + uint64_t{token_stride} * token;
#pragma unroll
      for (int offset = 0; offset < kRowBytes; offset += kCacheLine)
        prefetch_to_l2(row + offset, slot.needed & !slot.invalid);
      if (Config::kQuantised)
        prefetch_to_l2(block + (p.k.scales_offset + 4 * token), slot.needed & !slot.invalid);
    }
  }
};

// The KV loader for every `step`th tile of `work`. `key_groups` are those of the first tile.
template <class Config, int Keys>
class DirectKvLoader : public LaneTile<Config, Keys> {
  using Fragments = LaneTile<Config, Keys>;

 public:
  static constexpr bool kFullHeads = true;
  bool invalid = false;

  PAGEDKV_DEVICE DirectKvLoader(const AttentionParams& p, const WorkTile& work, int step,
                                KeyGroups<Config, Keys> key_groups)
      : p_(p),
        keys_(p.k, work.kv_head),
        values_(p.v, work.kv_head),
        table_row_(p, work.seq),
        step_(step),
        end_(warp_uniform(work.kv_tiles.end)),
        key_groups_(key_groups) {}

  template <class Overlapped>
  PAGEDKV_DEVICE void start(int first, Overlapped overlapped) {
    load_keys();
    overlapped();
    load_values();
    key_groups_.look_up(p_, table_row_, first + step_, end_);
  }
  PAGEDKV_DEVICE void before_keys(int) {}
  PAGEDKV_DEVICE void after_keys(int tile) {
    if (tile + step_ >= end_) return;
    load_keys();
    key_groups_.look_up(p_, table_row_, tile + 2 * step_, end_);
  }
  PAGEDKV_DEVICE const Fragments& values(int tile) {
    const Range keys{tile * Keys, (tile + 1) * Keys};
    if (__builtin_expect(!warp_any(!table_row_.needed.contains(keys)), true)) return *this;
#pragma unroll
    for (int i = 0; i < Keys / 4; ++i) {
      if (table_row_.needed.contains(keys.begin + Fragments::first_value() +
                                     Fragments::value_step(i)))
        continue;
      if (Config::kQuantised) {
        this->v[i].scale = 0;
      } else {
        this->v[i] = {};
      }
    }
    return *this;
  }
  PAGEDKV_DEVICE void before_next_tile() { load_values(); }

 private:
  template <class Row>
  static PAGEDKV_DEVICE void load(Row& row, const CacheView& cache, const char* first, int step) {
    // Quantised rows are contiguous, so their stride becomes an immediate offset.
    const char* lane_source = Config::kQuantised
                                  ? first + step * Config::kTuning.stored_bytes(Config::kKeyDim)
                                  : prevent_hoisting(first + cache.slot_offset(0, step));
    row.load([&](int byte) { return load_evict_first<typename Row::Vector>(lane_source + byte); });
  }

  // Block 0 replaces a block that is not needed or invalid. Its keys are then masked, or the rows
  // become NaN.
  PAGEDKV_DEVICE void load_keys() {
    const char* lane_source = keys_.row({0, Fragments::first_key()}) + Fragments::key_byte();
#pragma unroll
    for (int key_group = 0; key_group < Keys / 16; ++key_group) {
      Slot& slot = slots_[key_group];
      slot = key_groups_.starts[key_group].get(p_);
      invalid |= slot.invalid;
      if (slot.invalid || !slot.needed) {
        slot.token = 0;
        slot.block = 0;
      }
      const char* first = prevent_hoisting(lane_source + p_.k.slot_offset(slot.block, slot.token));
      const char* scales = keys_.scale({slot.block, slot.token + Fragments::first_key()});
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load(this->k[2 * key_group + i], p_.k, first, 8 * i);
        if (Config::kQuantised)
          this->k[2 * key_group + i].scale = load_evict_first<uint32_t>(scales + 32 * i);
      }
    }
  }

  PAGEDKV_DEVICE void load_values() {
    const char* lane_source = values_.row({0, Fragments::first_value()}) + Fragments::value_byte();
#pragma unroll
    for (int key_group = 0; key_group < Keys / 16; ++key_group) {
      const Slot slot = slots_[key_group];
      const char* first = prevent_hoisting(lane_source + p_.v.slot_offset(slot.block, slot.token));
      const char* scales = values_.scale({slot.block, slot.token + Fragments::first_value()});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load(this->v[4 * key_group + i], p_.v, first, Fragments::value_step(i));
        if (!Config::kQuantised || i % 2) continue;
        const uint2 both = load_evict_first<uint2>(scales + 4 * Fragments::value_step(i));
        this->v[4 * key_group + i].scale = both.x;
        this->v[4 * key_group + i + 1].scale = both.y;
      }
    }
  }

  const AttentionParams& p_;
  const KvSource keys_, values_;
  const BlockTableRow table_row_;
  const int step_, end_;
  KeyGroups<Config, Keys> key_groups_;
  Slot slots_[Keys / 16];
};

}  // namespace pagedkv
