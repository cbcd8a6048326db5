// The layouts of the global memory that attention uses besides its tensors: the persistent
// workspace of a stream, and the scratch buffer of a call.
#pragma once

#include <algorithm>
#include <cstddef>

#include "attention/common/kernel_entry.h"

namespace pagedkv {

// The workspace: | row of NaN | phase word | counter bank 0 | counter bank 1 |
struct WorkspaceLayout {
  // Offsets within a bank, in 32-bit counters. Each use starts on a new cache line.
  static constexpr int kAppend = 0;
  static constexpr int kGridBarrier = 32;  // a line of counts and a line of timed-out bits
  static constexpr int kPrefillQueue = 96;
  // The prefix finder is a separate launch, which has no queue.
  static constexpr int kPrefixArrivals = kPrefillQueue;
  // The split counters of decode, followed by those of prefill.
  static constexpr int kSplits = 128;
  static constexpr int kDecodeSplitsPerCta = 8;
  // An upper bound for every kernel. Batch-invariant decode needs the most.
  static constexpr int kSplitsPerCta = 2 * kMaxInvariantSplits;

  // Offsets within the workspace, in bytes.
  static constexpr size_t kNanRowBytes = 2048;
  static constexpr size_t kPhaseOffset = kNanRowBytes;
  static constexpr size_t kBanksOffset = kPhaseOffset + 128;

  int cta_count;

  // In counters.
  constexpr int bank_size() const { return kSplits + kSplitsPerCta * cta_count; }
  constexpr size_t total_bytes() const { return kBanksOffset + 2 * sizeof(uint32_t) * bank_size(); }
};

// The scratch buffer of the persistent kernel is an array of `PartialRow`:
//
// | decode slots | prefill slots | one WorkTile per prefill slot | prefix rows | suffix rows |
//
// A slot holds the rows of one split. The low-latency kernel uses the same buffer for one slot per
// CTA, and the MLA kernel as `MlaCtaState::scratch_bytes` describes.
//
// Sets the offsets in `p` for the work that the call may have, and returns the size in rows.
inline int lay_out_scratch(AttentionParams& p, const Instance& instance) {
  const int sequence_rows = p.get_max_rows();
  const int group_rows = p.max_prefix_members * p.gqa_group_size.value;
  p.may_have_prefill = sequence_rows > p.max_decode_rows || group_rows;
  const int decode_slots = p.max_invariant_splits ? 2 * p.cta_count * p.max_invariant_splits
                                                  : instance.decode_slots(p.cta_count);
  p.first_prefill_partial = decode_slots * std::min(sequence_rows, 16);
  p.prefill_slot_rows = p.may_have_prefill && !p.max_invariant_splits
                            ? std::min(std::max(sequence_rows, group_rows),
                                       instance.tuning.prefill_shape().row_count())
                            : 0;
  const int prefill_slots = p.prefill_slot_rows ? instance.prefill_slots(p.cta_count) : 0;
  p.first_work_tile_row = p.first_prefill_partial + prefill_slots * p.prefill_slot_rows;
  p.first_cascade_row = p.first_work_tile_row + prefill_slots;
  return std::max(p.first_cascade_row + 2 * p.k.head_count * group_rows,
                  p.partition_count * p.k.head_count * p.low_latency_slot_rows);
}

}  // namespace pagedkv
