// The layout of a plan's buffer.
#pragma once

#include <vector_types.h>

#include "attention/common/params.h"

namespace pagedkv {

// Shared prefixes are searched for only among the first kMaxPrefixSequences sequences, and only in
// decode sequences of up to kMaxPrefixQueries queries.
constexpr int kMaxPrefixSequences = 1024;
constexpr int kMaxPrefixQueries = 8;

// Cascade attention. Sequences whose block tables have a common prefix form a prefix group, whose
// leader is the first of them. Their query tokens are the group's members, and are consecutive in
// the plan's member list.
struct alignas(16) SharedPrefix {
  int key_count;  // the length of the prefix; 0 outside any group
  int first_member;
  int group_member_count;  // 0 except in the leader
  int first_token;         // at planning time: the member list holds absolute token indices
};

struct PlanLayout {
  int4* first;
  int sequence_count;

  PAGEDKV_HOST_DEVICE explicit PlanLayout(const AttentionParams& p)
      : first(reinterpret_cast<int4*>(p.plan)), sequence_count(p.sequence_count) {}

  // The metadata for which each sequence was planned.
  PAGEDKV_HOST_DEVICE int4* sequences() const { return first; }
  PAGEDKV_HOST_DEVICE int4* prefixes() const { return first + sequence_count; }
  PAGEDKV_HOST_DEVICE int4* schedule() const { return first + 2 * sequence_count; }
  // For each member: its token, its sequence, its group's leader and the prefix length.
  PAGEDKV_HOST_DEVICE int4* members() const { return schedule() + kScheduleVectors; }
  int get_size() const { return 4 * ((2 + kMaxPrefixQueries) * sequence_count + kScheduleVectors); }

  static constexpr int kScheduleVectors = 32;  // an upper bound on the size of `Schedule`
};

}  // namespace pagedkv
