// Loads and validates the metadata of one sequence: its query rows and its range of keys.
#pragma once

#include "arch/index_load.cuh"
#include "arch/warp.cuh"
#include "attention/common/plan_layout.h"
#include "cache/fp8_scales.cuh"

namespace pagedkv {

struct Range {
  int begin, end;

  PAGEDKV_DEVICE int size() const { return max(end - begin, 0); }
  PAGEDKV_DEVICE bool contains(int i) const { return begin <= i && i < end; }
  PAGEDKV_DEVICE bool contains(Range other) const {
    return begin <= other.begin && other.end <= end;
  }
  PAGEDKV_DEVICE bool overlaps(Range other) const { return begin < other.end && other.begin < end; }

  // The KV tiles that cover this range of keys. An empty range still gets one tile, so that its
  // rows are written.
  template <int Keys>
  PAGEDKV_DEVICE Range get_tiles() const {
    if (begin >= end) return {0, 1};
    return {int(uint32_t(begin) / Keys), int(ceil_div<uint32_t>(end, Keys))};
  }
};

struct alignas(16) Sequence {
  static constexpr int kInvalidRows = 1;     // this sequence's rows become NaN
  static constexpr int kInvalidOffsets = 2;  // no row can be assigned to a sequence

  int index, first_token, query_count;
  int position;     // of the first query
  Range keys;       // empty if `is_invalid()`
  int table_start;  // in a 1-D table, or among unpaged keys
  int errors;
  int length;  // as given, or -1 if the table cannot hold it
  // With a shared prefix: 1 + the index of its first member, and the count from `SharedPrefix`.
  int member, group_member_count;
  int is_prefix_group;  // this stands for a whole prefix group, and its tokens index the member
                        // list

  PAGEDKV_DEVICE bool is_invalid() const { return errors & kInvalidRows; }
  PAGEDKV_DEVICE bool operator!=(const Sequence& other) const {
    return (first_token ^ other.first_token) | (query_count ^ other.query_count) |
           (position ^ other.position) | (keys.begin ^ other.keys.begin) |
           (keys.end ^ other.keys.end) | (table_start ^ other.table_start) |
           (errors ^ other.errors) | (length ^ other.length) | (member ^ other.member) |
           (group_member_count ^ other.group_member_count);
  }
  // Returns the fields of another lane's sequence that the mainloops need.
  PAGEDKV_DEVICE Sequence shuffle_from(int lane) const {
    const auto shuffle = [&](int x) { return __shfl_sync(kAllLanes, x, lane); };
    return {shuffle(index),
            shuffle(first_token),
            shuffle(query_count),
            shuffle(position),
            {shuffle(keys.begin), shuffle(keys.end)},
            shuffle(table_start),
            shuffle(errors)};
  }

  PAGEDKV_DEVICE int row_count(const AttentionParams& p) const {
    return query_count * p.gqa_group_size.value;
  }

  // For a group's leader, returns the pseudo-sequence in which all members attend to the prefix.
  PAGEDKV_DEVICE Sequence get_prefix_group_or_self() const {
    if (!group_member_count) return *this;
    return {index,
            member - 1,
            group_member_count,
            keys.begin,
            {0, keys.begin},
            table_start,
            0,
            length,
            member,
            0,
            true};
  }

  // The keys to which any query in [first, last] attends. With the two arguments swapped, the keys
  // to which all of them attend.
  PAGEDKV_DEVICE Range get_visible_keys(const AttentionParams& p, int first, int last) const {
    return {max(keys.begin, position + first - p.window_left),
            min(keys.end, position + last + p.window_right + 1)};
  }
  PAGEDKV_DEVICE Range get_visible_keys(const AttentionParams& p) const {
    return get_visible_keys(p, 0, query_count - 1);
  }
};

template <CacheLevel Cache>
PAGEDKV_DEVICE Sequence load_sequence(const AttentionParams& p, int index) {
  // The common loads are issued together, because their latency dominates a small call.
  const bool has_open_end = p.form == MetadataForm::OpenOffsets && index + 1 == p.sequence_count;
  PendingIndex pending_length, first{index}, end{has_open_end ? p.token_count : index + 1};
  int4 planned{};
  pending_length.fetch<Cache>(p.seq_lens, p.seq_lens.at(index), p.paged);
  first.fetch<Cache>(p.cu_seqlens_q, p.cu_seqlens_q.at(index), bool(p.cu_seqlens_q));
  end.fetch<Cache>(p.cu_seqlens_q, p.cu_seqlens_q.at(index + 1), p.cu_seqlens_q && !has_open_end);
  if (p.plan) planned = load_vector<Cache>(PlanLayout(p).sequences() + index);

  Sequence s{};
  int entries = p.table_width;
  int offset = 0;
  if (p.has_optional_metadata) {
    PendingIndex from, to{entries}, position, start, next_length;
    from.fetch<Cache>(p.table_offsets, p.table_offsets.at(index), bool(p.table_offsets));
    to.fetch<Cache>(p.table_offsets, p.table_offsets.at(index + 1),
                    p.table_offsets && !has_open_end);
    position.fetch<Cache>(p.q_offsets, p.q_offsets.at(index), bool(p.q_offsets));
    start.fetch<Cache>(p.kv_starts, p.kv_starts.at(index), bool(p.kv_starts));
    next_length.fetch<Cache>(p.seq_lens, p.seq_lens.at(index + 1),
                             p.form == MetadataForm::KeyOffsets);
    const Range table_range{from.value(p.table_offsets), to.value(p.table_offsets)};
    entries = table_range.begin <= table_range.end && Range{0, entries}.contains(table_range)
                  ? table_range.end - table_range.begin
                  : -1;
    s.table_start = table_range.begin;
    offset = min(max(position.value(p.q_offsets), -kMaxLength), kMaxLength);
    s.keys.begin = min(max(start.value(p.kv_starts), 0), kMaxLength);
    if (p.form == MetadataForm::EarlierLengths || p.form == MetadataForm::KeyOffsets) {
      const int64_t original_length = pending_length.get_int64(p.seq_lens);
      const int64_t next = next_length.get_int64(p.seq_lens);
      const uint64_t query_count = end.get_int64(p.cu_seqlens_q) - first.get_int64(p.cu_seqlens_q);
      const uint64_t keys = p.form == MetadataForm::KeyOffsets ? next - uint64_t(original_length)
                                                               : original_length + query_count;
      pending_length = {
          (original_length | next) < 0 || keys > kMaxLength ? kMaxLength + 1 : int(keys), 0};
    }
  }

  const Range tokens{first.value(p.cu_seqlens_q), end.value(p.cu_seqlens_q)};
  bool in_order = tokens.begin <= tokens.end && Range{0, p.token_count}.contains(tokens);
  const int length = p.paged ? pending_length.value(p.seq_lens) : entries;
  const bool fits =
      (uint32_t(length) <= kMaxLength) & (length <= int64_t{entries} * p.k.block_size.value);
  s.index = index;
  s.first_token = tokens.begin;
  s.query_count = in_order ? tokens.end - tokens.begin : 0;
  s.length = fits ? length : -1;
  s.keys.end = s.length;
  s.position = p.q_offsets ? offset : s.keys.end - s.query_count;

  bool invalid = false;
  if (p.planning) {
    // The schedule must match the plan's record, even if the metadata has changed since.
    in_order = planned.y >= 0;
    s.query_count = max(planned.y, 0);
    s.position = planned.z;
    s.keys = {planned.w, planned.x};
    s.length = planned.x;
  } else if (p.plan) {
    const int planned_queries = in_order ? s.query_count : -1;
    invalid = (s.keys.end != planned.x) | (planned_queries != planned.y) |
              (s.position != planned.z) | (s.keys.begin != planned.w);
  }
  invalid |= s.length < 0 && s.query_count > 0;
  // A tree mask replaces the causal mask, so the host has removed the window's right limit.
  if (__builtin_expect(bool(p.tree_mask), false)) {
    invalid |= s.query_count > kMaxTreeQueries;
    s.keys.end = min(s.keys.end, s.position + s.query_count);
  }
  if (invalid) s.keys = {0, 0};
  s.errors = (invalid ? Sequence::kInvalidRows : 0) | (in_order ? 0 : Sequence::kInvalidOffsets);
  return s;
}

template <Storage Kind>
PAGEDKV_DEVICE Fp8Scales load_scales(const AttentionParams& p, int kv_head) {
  const bool appends_keys_only = p.k_new.data && !p.v_new.data;
  return load_scales<Kind>(p.k, p.v, kv_head, appends_keys_only, p.error);
}

}  // namespace pagedkv
