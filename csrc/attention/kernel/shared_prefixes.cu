// The second kernel of `plan`, for all architectures: finds groups of sequences whose block tables
// have a common prefix, for cascade attention.
//
// Thread s of every CTA handles sequence s. All CTAs propose the same groups from a few probes of
// each table. They divide the exact comparisons, and the last CTA to finish writes the groups.
#include "arch/barrier.cuh"
#include "attention/common/block_table.cuh"
#include "attention/common/counters.cuh"
#include "attention/kernel/shared_prefixes.h"
#include "attention/tuning/cost_model.h"

namespace pagedkv {
namespace {

// Tables are probed at 2, 3, 4, 6, 8, 12... times this many keys.
constexpr int kDepthUnit = 64;
constexpr int kDepths = 22;

PAGEDKV_DEVICE int get_probe_depth(int i) { return (2 + i % 2) << i / 2; }

constexpr CostModel::Prefix kCosts = get_cost_model(kCompiledArch).prefix;
constexpr int kMinSavedKeys = kCosts.min_saved_keys;
constexpr float kMinSavedBytesPerCta = kCosts.min_saved_bytes_per_cta;

// Counts the threads that pass the same key. The whole CTA calls each method.
struct CountingHashTable {
  static constexpr int kBits = 11;
  static constexpr int kSlots = 1 << kBits;
  static_assert(kSlots >= 2 * kMaxPrefixSequences);

  struct Result {
    int count, first;
  };

  int keys[kSlots], counts[kSlots], firsts[kSlots];

  PAGEDKV_DEVICE void clear() {
    for (int i = threadIdx.x; i < kSlots; i += blockDim.x) {
      keys[i] = -1;
      counts[i] = 0;
      firsts[i] = kMaxPrefixSequences;
    }
    __syncthreads();
  }

  // Negative keys are not counted. The table is empty again after the CTA's next barrier.
  PAGEDKV_DEVICE Result count_equal(int key) {
    const uint32_t matches = __match_any_sync(kAllLanes, key);
    const int first_peer = __ffs(matches) - 1;
    const bool is_first_peer = key >= 0 && lane_index() == first_peer;
    int slot = uint32_t(key) * 0x9e3779b1 >> (32 - kBits);
    if (is_first_peer) {
      int stored = atomicCAS(keys + slot, -1, key);
      while (stored != -1 && stored != key) {
        slot = (slot + 1) % kSlots;
        stored = atomicCAS(keys + slot, -1, key);
      }
      atomicAdd(counts + slot, __popc(matches));
      atomicMin(firsts + slot, threadIdx.x);
    }
    slot = __shfl_sync(kAllLanes, slot, first_peer);
    __syncthreads();
    const Result result = key >= 0 ? Result{counts[slot], firsts[slot]} : Result{0, -1};
    __syncthreads();
    if (is_first_peer && result.first == threadIdx.x) {
      keys[slot] = -1;
      counts[slot] = 0;
      firsts[slot] = kMaxPrefixSequences;
    }
    return result;
  }
};

struct Candidate {
  int table_start;
  int page_count;  // pages that are fully visible to all its queries
  int leader;      // or -1
};

struct Memory {
  CountingHashTable hash_table;
  Candidate candidates[kMaxPrefixSequences];
  int common;
  Counters counters;
  // Indexed by the leader.
  int group_pages[kMaxPrefixSequences], group_member_counts[kMaxPrefixSequences];
};

PAGEDKV_DEVICE int get_sharable_pages(const AttentionParams& p, const Sequence& seq) {
  // A group's members are treated as consecutive queries, and the window must hide no key from any.
  const bool attends_to_all =
      seq.keys.begin == 0 && seq.position + p.max_prefix_members <= p.window_left;
  const bool is_decode = seq.query_count > 0 && seq.query_count <= kMaxPrefixQueries &&
                         seq.row_count(p) <= p.max_decode_rows;
  return attends_to_all && is_decode
             ? p.k.block_size.divide(max(min(seq.position, seq.keys.end), 0))
             : 0;
}

struct Proposal {
  int leader, page_count;
};

// Each sequence selects the probe depth at which a shared prefix would save it the most reads.
PAGEDKV_DEVICE Proposal propose_group(const AttentionParams& p, const Sequence& seq, int page_count,
                                      CountingHashTable& hash_table) {
  const auto get_probe_pages = [&](int i) {
    return p.k.block_size.divide(kDepthUnit * get_probe_depth(i) - 1) + 1;
  };
  const BlockTableRow table(p, seq);
  const auto probe = [&](int i) {
    PendingIndex entry{-1, -1};
    entry.fetch(p.table, table.entry(p, get_probe_pages(i) - 1), get_probe_pages(i) <= page_count);
    return entry;
  };
  // Most batches have no common prefix, and return here.
  const PendingIndex shallowest = probe(0);
  hash_table.clear();
  if (!__syncthreads_or(hash_table.count_equal(shallowest.low).count > 1)) return {-1, 0};

  PendingIndex probes[kDepths];
#pragma unroll
  for (int i = 0; i < kDepths; ++i) probes[i] = probe(i);
  float max_saved = 0;
  int choice = -1;
#pragma unroll
  for (int i = 0; i < kDepths; ++i) {
    const CountingHashTable::Result matches = hash_table.count_equal(probes[i].low);
    if (!__syncthreads_or(matches.count > 1)) break;
    const float saved = matches.count > 1 ? (1 - 1.f / matches.count) * get_probe_pages(i) : 0;
    if (saved > max_saved) {
      max_saved = saved;
      choice = matches.first * kDepths + i;
    }
  }
  const CountingHashTable::Result group = hash_table.count_equal(choice);
  return group.count > 1 ? Proposal{group.first, get_probe_pages(choice % kDepths)}
                         : Proposal{-1, 0};
}

// The number of pages that a candidate has in common with its leader. It is stored in the member
// list, which is unused until `write_groups` has read these.
PAGEDKV_DEVICE int* get_common_pages(const AttentionParams& p, int index) {
  return &PlanLayout(p).members()[index].x;
}

PAGEDKV_DEVICE void compare_tables(const AttentionParams& p, int candidates, Memory& memory) {
  const auto table = [&](int index) {
    Sequence seq{index};
    seq.table_start = memory.candidates[index].table_start;
    return BlockTableRow(p, seq);
  };
  for (int index = blockIdx.x; index < candidates; index += gridDim.x) {
    const Candidate candidate = memory.candidates[index];
    if (candidate.leader < 0) continue;
    const int page_count =
        min(candidate.page_count, memory.candidates[candidate.leader].page_count);
    if (threadIdx.x == 0) memory.common = page_count;
    const int found =
        find_first_difference(p, table(index), table(candidate.leader), page_count, blockDim.x);
    __syncthreads();
    if (found < page_count) atomicMin(&memory.common, found);
    __syncthreads();
    if (threadIdx.x == 0) *get_common_pages(p, index) = memory.common;
  }
}

// Returns the exclusive prefix sum of `x` over the CTA, and the total.
PAGEDKV_DEVICE int2 scan_cta(int x) {
  __shared__ int warp_sums[32];
  const int inclusive_sum = warp_inclusive_scan(x);
  const int warp = threadIdx.x / 32;
  __syncthreads();
  if (lane_index() == 31) warp_sums[warp] = inclusive_sum;
  __syncthreads();
  const int lane_sum = lane_index() < blockDim.x / 32 ? warp_sums[lane_index()] : 0;
  return {warp_sum(lane_index() < warp ? lane_sum : 0) + inclusive_sum - x, warp_sum(lane_sum)};
}

PAGEDKV_DEVICE void write_groups(const AttentionParams& p, const Sequence& seq, Proposal proposal,
                                 Memory& memory) {
  const PlanLayout plan(p);
  const int thread = threadIdx.x;
  const int leader = max(proposal.leader, 0);
  // Tables may be equal at the probes and differ at an earlier entry.
  int common = -1;
  if (proposal.leader >= 0) {
    // If the metadata changed during this kernel, another CTA may have compared other tables.
    // Attention checks that a group's tables agree, but relies on these bounds.
    common = min(memory.candidates[thread].page_count, memory.candidates[leader].page_count);
    if (thread != leader) common = min(common, __ldcg(get_common_pages(p, thread)));
  }
  const bool matches = common >= proposal.page_count;
  memory.group_pages[thread] = INT32_MAX;
  memory.group_member_counts[thread] = 0;
  __syncthreads();
  if (matches) atomicMin(memory.group_pages + leader, common);

  // Warps claim their member offsets one after another, so that the order is deterministic.
  int member_offset = 0;
  int query_count = 0;
  const uint32_t peers = __match_any_sync(kAllLanes, matches ? leader : -1);
#pragma unroll
  for (int bit = 1; bit <= kMaxPrefixQueries; bit *= 2) {
    const uint32_t with_bit = __ballot_sync(kAllLanes, seq.query_count & bit) & peers;
    member_offset += bit * __popc(with_bit & ((1u << lane_index()) - 1));
    query_count += bit * __popc(with_bit);
  }
  const int first_peer = __ffs(peers) - 1;
  int before = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) {
    if (matches && thread == 32 * warp + first_peer)
      before = atomicAdd(memory.group_member_counts + leader, query_count);
    __syncthreads();
  }
  member_offset += __shfl_sync(kAllLanes, before, first_peer);

  const int count = memory.hash_table.count_equal(matches ? leader : -1).count;
  const int keys = matches ? memory.group_pages[leader] * p.k.block_size.value : 0;
  const bool is_worthwhile = float(keys) * (count - 1) >= kMinSavedKeys;
  const bool is_leader = is_worthwhile && thread == leader;
  const int saved = scan_cta(is_worthwhile && !is_leader ? min(keys, 1 << 20) : 0).y;
  const bool uses_prefix =
      is_worthwhile && saved * p.bytes_per_key >= kMinSavedBytesPerCta * p.cta_count;
  const int members = is_leader ? memory.group_member_counts[thread] : 0;
  memory.group_member_counts[thread] = scan_cta(members).x;
  __syncthreads();
  const int first_member = memory.group_member_counts[leader] + member_offset;
  if (uses_prefix) plan.prefixes()[thread] = {keys, first_member, members, seq.first_token};
  for (int query = 0; uses_prefix && query < seq.query_count; ++query)
    plan.members()[first_member + query] = {seq.first_token + query, thread, leader, keys};
}

__global__ __launch_bounds__(kMaxPrefixSequences) void shared_prefix_kernel(
    const __grid_constant__ AttentionParams p) {
  __shared__ Memory memory;
  const int thread = threadIdx.x;
  const int candidates = min(p.sequence_count, kMaxPrefixSequences);
  pdl_wait();
  if (warp_index() == blockDim.x / 32 - 1) memory.counters.acquire(p);
  const Sequence seq = load_sequence<CacheLevel::L1>(p, min(thread, p.sequence_count - 1));
  // With decreasing offsets, there could be more members than tokens.
  const bool usable = !__syncthreads_or(seq.errors >= Sequence::kInvalidOffsets);
  const int page_count = thread < candidates && usable ? get_sharable_pages(p, seq) : 0;
  const Proposal proposal = propose_group(p, seq, page_count, memory.hash_table);
  memory.candidates[thread] = {seq.table_start, page_count, proposal.leader};
  if (!__syncthreads_or(proposal.leader >= 0)) return;
  compare_tables(p, candidates, memory);
  if (!__syncthreads_or(thread == 0 && arrive_last(memory.counters.prefix_arrivals(p), gridDim.x)))
    return;
  write_groups(p, seq, proposal, memory);
}

}  // namespace

PrefixFinder::PrefixFinder(int device) : kernel_(device, shared_prefix_kernel) {}

void PrefixFinder::launch(const AttentionParams& p, cudaStream_t stream) const {
  const int candidates = std::min(p.sequence_count, kMaxPrefixSequences);
  // As in attention, a sequence that no longer matches the plan's record is then invalid, and joins
  // no group.
  AttentionParams validating = p;
  validating.planning = false;
  kernel_.launch(std::min(candidates, p.cta_count), std::max(256, 32 * ceil_div(candidates, 32)),
                 stream, validating);
}

}  // namespace pagedkv
