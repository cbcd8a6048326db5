// Translation of key positions to cache slots through the block table, with bounds checks.
#pragma once

#include "attention/common/sequence.cuh"

namespace pagedkv {

// The location of one key in the cache. `invalid` means that the block is outside the cache.
struct Slot {
  int block, token;
  bool needed, invalid;

  // The keys of an invalid block are read as NaN. Its values are read as zeros, so that rows that
  // do not attend to the block stay correct.
  PAGEDKV_DEVICE Slot for_values() const { return {block, token, needed && !invalid, false}; }
};

// A `Slot` whose block table entry may still be in flight.
struct PendingSlot {
  PendingIndex block;
  int token = -1;

  PAGEDKV_DEVICE Slot get(const AttentionParams& p) const {
    const int low = prevent_hoisting(block.low);
    const int high = prevent_hoisting(block.high);
    const bool needed = token >= 0;
    const uint64_t block_index = uint64_t{uint32_t(high)} << 32 | uint32_t(low);
    return {low, token, needed, bool(needed & (block_index >= uint32_t(p.k.block_count)))};
  }
  PAGEDKV_DEVICE Slot get_checked(const AttentionParams& p) const {
    const Slot slot = get(p);
    if (slot.invalid) p.error.report();
    return slot;
  }
};

// A sequence's row of the block table. Entries that no query needs are never read.
struct BlockTableRow {
  const char* entries;
  Range needed;
  int unpaged_start;

  PAGEDKV_DEVICE BlockTableRow(const AttentionParams& p, const Sequence& s)
      : entries(p.table.at(s.table_start) + uint64_t{p.table_row_stride} * uint32_t(s.index)),
        needed(s.get_visible_keys(p)),
        unpaged_start(p.paged ? 0 : s.table_start) {}

  PAGEDKV_DEVICE const char* entry(const AttentionParams& p, uint32_t page) const {
    return entries + uint64_t{p.table.stride} * page;
  }

  // Unpaged keys are stored in one block, so their page is 0.
  template <CacheLevel Cache = CacheLevel::L1>
  PAGEDKV_DEVICE PendingSlot look_up(const AttentionParams& p, int key, bool predicate) const {
    const int page = p.k.block_size.divide(key);
    predicate &= (needed.begin <= key) & (key < needed.end);
    PendingSlot slot;
    slot.token = predicate ? unpaged_start + key - page * p.k.block_size.value : -1;
    slot.block.fetch<Cache>(p.table, entry(p, page), predicate & p.paged);
    return slot;
  }
};

// Compares the first `page_count` entries of two tables, divided among the CTA's first
// `thread_count` threads. Returns the first difference in this thread's entries, or `page_count`.
PAGEDKV_DEVICE int find_first_difference(const AttentionParams& p, const BlockTableRow& a,
                                         const BlockTableRow& b, int page_count, int thread_count) {
  constexpr int kPerStep = 8;
  int found = page_count;
#pragma unroll 1
  for (int first = threadIdx.x; warp_any(first < found); first += kPerStep * thread_count) {
    PendingIndex left[kPerStep], right[kPerStep];
#pragma unroll
    for (int i = 0; i < kPerStep; ++i) {
      const int page = first + i * thread_count;
      left[i].fetch(p.table, a.entry(p, page), page < page_count);
      right[i].fetch(p.table, b.entry(p, page), page < page_count);
    }
#pragma unroll
    for (int i = 0; i < kPerStep; ++i) {
      if ((left[i].low ^ right[i].low) | (left[i].high ^ right[i].high))
        found = min(found, first + i * thread_count);
    }
  }
  return found;
}

}  // namespace pagedkv
