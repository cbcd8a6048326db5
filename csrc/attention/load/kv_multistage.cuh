// A multistage cp.async pipeline of unconverted KV tiles, for low-precision decode with any block
// size. Prefetching to registers would not work: all such loads signal one scoreboard, so waiting
// for a tile would also wait for the next one.
#pragma once

#include "attention/common/work_tile.cuh"
#include "attention/load/kv_raw.cuh"
#include "attention/load/kv_raw_packed.cuh"

namespace pagedkv {

// The KV loader for every `step`th tile of `work`.
template <class Config, bool Packed>
class MultistageKvLoader : public LaneTile<Config, Config::kDecode.key_count> {
  static constexpr int kKeys = Config::kDecode.key_count;
  static constexpr int kStages = Config::kTuning.multistage_stage_count();
  using Fragments = LaneTile<Config, kKeys>;

  // Both swizzles keep the lanes of one read on different banks.
  struct KeySwizzle {
    static PAGEDKV_DEVICE int get_mask(int row) {
      constexpr int kRead = 4 * sizeof(typename Fragments::Key::Vector);
      constexpr int kRow = Config::kTuning.stored_bytes(Config::kKeyDim);
      return kRead == kRow ? 0 : row / (kRow < kCacheLine ? kCacheLine / kRow : 1) % 2 * kRead;
    }
  };
  struct ValueSwizzle {
    static PAGEDKV_DEVICE int get_mask(int row) { return (row & 6) * 16; }
  };
  using Keys =
      std::conditional_t<Packed, RawPackedKeys<Config, kKeys>, RawRows<Config, kKeys, KeySwizzle>>;
  using Values = std::conditional_t<Packed, RawPackedValues<Config, kKeys>,
                                    RawRows<Config, kKeys, ValueSwizzle>>;

  static_assert(kStages * (Keys::kBytes + Values::kBytes) == Config::kTuning.multistage_bytes());

 public:
  static constexpr bool kFullHeads = false;
  static constexpr bool invalid = false;  // an invalid block is read as NaN instead

  PAGEDKV_DEVICE MultistageKvLoader(const AttentionParams& p, const WorkTile& work,
                                    const BlockTableRow& table_row, int step, uint32_t memory)
      : p_(p),
        keys_(p.k, work.kv_head),
        values_(p.v, work.kv_head),
        table_row_(table_row),
        step_(step),
        end_(warp_uniform(work.kv_tiles.end)),
        memory_(memory) {}

  template <class Overlapped>
  PAGEDKV_DEVICE void start(int first, Overlapped overlapped) {
    PendingSlot slots[kStages];
#pragma unroll
    for (int i = 0; i < kStages; ++i) slots[i] = look_up(first + i * step_);
    overlapped();
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) start_copy(first + i * step_, slots[i]);
    pending_ = slots[kStages - 1];
  }

  PAGEDKV_DEVICE void before_keys(int tile) {
    __syncwarp();
    start_copy(tile + (kStages - 1) * step_, pending_);
    pending_ = look_up(tile + kStages * step_);
    cp_async_wait<kStages - 1>();
    __syncwarp();
    const Keys rows{memory_ + stage_};
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      this->k[i].load([&](int byte) {
        return load_shared<typename Fragments::Key::Vector>(
            rows.at(Fragments::first_key(), Fragments::key_byte(), 8 * i, byte));
      });
      if constexpr (Config::kQuantised)
        this->k[i].scale = load_shared<uint32_t>(rows.scale(Fragments::first_key() + 8 * i));
    }
  }
  PAGEDKV_DEVICE void after_keys(int) {}
  PAGEDKV_DEVICE const auto& values(int tile) {
    const Values stored{memory_ + stage_ + Keys::kBytes};
    if constexpr (Packed) {
      stored.read(columns_,
                  {table_row_.needed.begin - tile * kKeys, table_row_.needed.end - tile * kKeys});
      return columns_;
    } else {
      read_values(stored);
      return static_cast<const Fragments&>(*this);
    }
  }
  PAGEDKV_DEVICE void before_next_tile() {}

 private:
  PAGEDKV_DEVICE void read_values(Values rows) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int step = Fragments::value_step(i);
      this->v[i].load([&](int byte) {
        return load_shared<typename Fragments::Value::Vector>(
            rows.at(Fragments::first_value(), Fragments::value_byte(), step, byte));
      });
      if (!Config::kQuantised || i % 2) continue;
      const uint2 both = load_shared<uint2>(rows.scale(Fragments::first_value() + step));
      this->v[i].scale = both.x;
      this->v[i + 1].scale = both.y;
    }
  }

  PAGEDKV_DEVICE PendingSlot look_up(int tile) const {
    return table_row_.look_up(p_, tile * kKeys + lane_index(),
                              (lane_index() < kKeys) & (tile < end_));
  }

  // Fills the current stage and advances `stage_`, which then refers to the oldest tile.
  PAGEDKV_DEVICE void start_copy(int tile, PendingSlot pending) {
    if (tile < end_) {
      const Slot slot = pending.get_checked(p_);
      Keys{memory_ + stage_}.template start_copy<true>(p_, keys_, slot);
      Values{memory_ + stage_ + Keys::kBytes}.template start_copy<true>(p_, values_,
                                                                        slot.for_values());
    }
    cp_async_commit();
    stage_ += Keys::kBytes + Values::kBytes;
    if (stage_ == Config::kTuning.multistage_bytes()) stage_ = 0;
  }

  const AttentionParams& p_;
  const KvSource keys_, values_;
  const BlockTableRow& table_row_;
  const int step_, end_;
  const uint32_t memory_;
  uint32_t stage_ = 0;
  PendingSlot pending_;
  LaneColumns<Config, kKeys> columns_;
};

}  // namespace pagedkv
