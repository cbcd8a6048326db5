// The parameters of the attention kernels. The order of the fields affects the generated code.
#pragma once

#include <numeric>

#include "cache/cache_view.h"

namespace pagedkv {

// Lengths and positions stay below this, and windows below twice it, so that their sums fit int32.
constexpr int kMaxLength = 1 << 29;

// A tree mask has a bit for each query of a sequence.
constexpr int kMaxTreeQueries = 64;

// The maximum number of KV splits of a sequence with batch invariance.
constexpr int kMaxInvariantSplits = 32;

// See `metadata_form` of the Python `AttentionSpec`.
enum class MetadataForm { Plain, EarlierLengths, KeyOffsets, OpenOffsets };

// A permutation that gives adjacent CTAs distant ranks. Adjacent CTAs often run in one cluster of
// SMs, whose path to memory cannot supply all of them at full bandwidth.
struct CtaOrder {
  FastDivmod cta_count;
  int step = 1;

  CtaOrder() = default;
  explicit CtaOrder(int count) : cta_count(count), step(count * 3 / 8) {
    while (std::gcd(step, count) != 1) ++step;
  }
  PAGEDKV_HOST_DEVICE int permute(int cta_index) const {
    return cta_index * step - cta_count.divide(cta_index * step) * cta_count.value;
  }
};

struct AttentionParams {
  // The batch. Unpaged keys have no table: the cache is one block, and `table_offsets` divides it
  // into sequences.
  IndexView seq_lens, cu_seqlens_q, table, table_offsets, q_offsets, kv_starts, tree_mask;
  uint32_t table_row_stride = 0;
  // The length of a table row, the length of a 1-D table, or the number of unpaged keys.
  int table_width = 0;
  int sequence_count = 0;
  int token_count = 0;
  int q_heads = 0;
  FastDivmod gqa_group_size;  // query heads per KV head
  int value_pass_count = 1;   // 2 if the values are wider than the kernel's value dimension
  int window_left = 0;
  int window_right = 0;

  // Scheduling inputs, which dispatch.cpp derives from the signature and the GPU.
  int cta_count = 0;  // one CTA per SM
  CtaOrder cta_order;
  int paged = 0;
  int has_optional_metadata = 0;
  int may_have_prefill = 0;
  int planning = 0;
  MetadataForm form = MetadataForm::Plain;
  int* plan = nullptr;
  // Whether K and V rows are contiguous and aligned to 16 bytes, as cp.async requires.
  int can_copy_raw_rows = 0;
  // The same for the packed layout, whose blocks must also hold whole groups of 16 keys.
  int can_copy_raw_packed = 0;
  int heads_share_cache_line = 0;
  int max_decode_rows = 0;
  // Sequences of up to this many rows also take the decode path, if the cost model prefers it.
  int max_optional_decode_rows = 0;
  int max_invariant_splits = 0;  // 0 without batch invariance
  int max_prefix_members = 0;    // query tokens that may use a shared prefix; 0 disables them
  float bytes_per_key = 0;       // a key and its value, over all heads
  FastDivmod kv_heads;
  int partition_count = 0;
  int low_latency_slot_rows = 0;  // 0 unless the low-latency decode kernel is used

  // The tensors, and the score modifiers.
  RowsView q, out, k_new, v_new;
  FastDivmod new_row_lanes;
  CacheView k, v;
  float* lse = nullptr;
  float scale = 1;
  float softcap = 0;
  FloatsView alibi_slopes, sinks;

  // The per-call scratch buffer for split-KV partial results. See workspace_layout.h.
  float* partials = nullptr;
  int partial_row_count = 0;
  int prefill_slot_rows = 0;
  int first_prefill_partial = 0;
  int first_work_tile_row = 0;
  int first_cascade_row = 0;

  // See counters.cuh.
  uint32_t* counter_phase = nullptr;
  uint32_t* counters = nullptr;
  uint32_t bank_size = 0;

  const char* nan_row = nullptr;  // read in place of a block outside the cache
  int l2_budget_bytes = 0;  // the bytes of keys and values that concurrent work tiles should fit
  ErrorFlag error;

  // The maximum number of rows that one sequence can have.
  int get_max_rows() const { return (cu_seqlens_q ? token_count : 1) * gqa_group_size.value; }
};

}  // namespace pagedkv
