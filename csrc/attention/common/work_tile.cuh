// The work tile: the unit of work that the schedulers hand to a mainloop.
#pragma once

#include "attention/common/sequence.cuh"

namespace pagedkv {

struct RowId {
  int token, head;
};

// A range of rows of one sequence and KV head, times a range of KV tiles. The rows of a sequence
// are its (query token, head within the GQA group) pairs.
struct WorkTile {
  Sequence seq;
  int kv_head, first_channel;
  int first_row, row_count;
  Range kv_tiles;
  int split_index, split_count;  // split-KV
  int first_slot;                // the scratch slot of split 0's partial result
  int uses_grid_combine;         // the whole grid combines the splits at the end of the kernel

  // A head pass is a KV head and, if the values need two passes, one half of their channels.
  template <class Config>
  PAGEDKV_DEVICE void set_head_pass(const AttentionParams& p, int head_pass) {
    const bool has_two_passes = Config::kTuning.has_two_value_passes() && p.value_pass_count == 2;
    kv_head = has_two_passes ? head_pass / 2 : head_pass;
    first_channel = has_two_passes ? head_pass % 2 * Config::kValueDim : 0;
  }
  // Rows past the end repeat the last row, so that only the final store needs a bounds check.
  PAGEDKV_DEVICE int get_query_index(const AttentionParams& p, int row) const {
    return p.gqa_group_size.divide(first_row + min(row, row_count - 1));
  }
  PAGEDKV_DEVICE RowId get_row_id(const AttentionParams& p, int row) const {
    const int query_index = get_query_index(p, row);
    return {seq.first_token + query_index,
            (kv_head - query_index) * p.gqa_group_size.value + first_row + min(row, row_count - 1)};
  }
};

}  // namespace pagedkv
