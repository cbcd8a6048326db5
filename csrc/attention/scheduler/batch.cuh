// The batch-level scheduler of the persistent kernel. Every CTA computes the same schedule from the
// sequence lengths, or loads it from a plan.
#pragma once

#include "arch/barrier.cuh"
#include "attention/common/counters.cuh"
#include "attention/common/named_barriers.cuh"
#include "attention/scheduler/load_balance.cuh"
#include "attention/scheduler/schedule.cuh"
#include "attention/tuning/tile_config.h"

namespace pagedkv {

// A CTA's schedule and its cache of the first sequences, in shared memory. Methods that modify it
// are called by all compute warps together.
template <class Config>
struct Scheduler {
  static constexpr int kThreads = 32 * Config::kWarps;
  static constexpr int kMaxCachedSequences = Config::kTuning.max_cached_sequences();
  static constexpr CacheLevel kCache = Config::kTuning.has_pdl() ? CacheLevel::L2 : CacheLevel::L1;
  static constexpr int kMaxTiles = 1 << 30;
  static constexpr bool kHasOptionalRows = Config::kTuning.uses_wgmma();

  Schedule schedule;
  int warp_errors[Config::kWarps];
  bool speculation_is_valid, uses_prefixes;
  Counters counters;
  Sequence cached_sequences[kMaxCachedSequences];

  static PAGEDKV_DEVICE NamedBarrier barrier() {
    return make_barrier(CommonBarrier::Cta, kThreads);
  }
  static PAGEDKV_DEVICE int sequences_per_warp(const AttentionParams& p) {
    return 32 * ceil_div<uint32_t>(p.sequence_count, kThreads);
  }

  // Whether `sequence` reads global memory again. If another stream changes the metadata meanwhile,
  // two reads can disagree, so work tiles derived from them need a bounds check.
  static PAGEDKV_DEVICE bool reloads_sequences(const AttentionParams& p) {
    return p.sequence_count > kMaxCachedSequences;
  }

  PAGEDKV_DEVICE Sequence sequence(const AttentionParams& p, int index) const {
    if (__builtin_expect(index < kMaxCachedSequences, true)) return cached_sequences[index];
    return load<CacheLevel::L1>(p, index, uses_prefixes);  // such a batch is not speculated
  }

  // Returns the summary, which the decode phase needs at once. Its copy in `schedule` is valid only
  // after a barrier. A stale plan is ignored entirely, so that unchanged sequences stay correct.
  PAGEDKV_DEVICE ScheduleSummary compute_schedule(const AttentionParams& p) {
    bool with_prefixes = may_use_prefixes(p);
    if (p.plan && !p.planning) {
      const bool has_vector = threadIdx.x < kScheduleVectors;
      const int4 vector = has_vector ? __ldcg(get_plan_vector(p)) : int4{};
      const int errors = cache_sequences(p, with_prefixes, [](const Sequence&) {});
      if (has_vector) *get_local_vector() = vector;
      const bool stale = barrier().sync_any(errors);
      const ScheduleSummary summary = schedule.summary;
      // A call may be unable to use the plan's prefix groups.
      if (warp_any(!stale && (with_prefixes || !summary.member_count))) return summary;
      with_prefixes = false;
      barrier().sync();
    }
#pragma unroll 1
    for (int max_decode_rows = p.max_optional_decode_rows;; max_decode_rows = p.max_decode_rows) {
      WarpTotals totals{};
      const int warp = warp_index();
      const int errors = warp_max(cache_sequences(p, with_prefixes, [&](const Sequence& seq) {
        add_to_totals(p, seq, max_decode_rows, totals);
      }));
      if (lane_index() == 0) {
        schedule.warp_totals[warp] = totals;
        warp_errors[warp] = errors;
      }
      barrier().sync();
      if (!kHasOptionalRows || max_decode_rows == p.max_decode_rows || decodes_optional_rows(p))
        break;
      barrier().sync();
    }
    return assign_ctas(p);
  }

  // Whether a schedule computed before `pdl_wait` can be validated afterwards.
  static PAGEDKV_DEVICE bool can_speculate(const AttentionParams& p) {
    return Config::kTuning.has_pdl() && p.sequence_count <= min(kThreads, kMaxCachedSequences) &&
           !p.planning;
  }

  // Whether everything that `compute_schedule` read is unchanged.
  PAGEDKV_DEVICE bool validate_speculation(const AttentionParams& p) {
    bool changed = false;
    if (warp_any(threadIdx.x / 32 * 32 < p.sequence_count)) {
      const bool has_vector = p.plan && threadIdx.x < kScheduleVectors;
      const int4 current = has_vector ? __ldcg(get_plan_vector(p)) : int4{};
      const int index = min(threadIdx.x, p.sequence_count - 1);
      changed |= load(p, index, may_use_prefixes(p)) != cached_sequences[index];
      const int4 previous = has_vector ? *get_local_vector() : int4{};
      changed |= (current.x ^ previous.x) | (current.y ^ previous.y) | (current.z ^ previous.z) |
                 (current.w ^ previous.w);
    }
    return !warp_any(barrier().sync_any(changed));
  }

  PAGEDKV_DEVICE void save_plan(const AttentionParams& p) {
    barrier().sync();
    if (threadIdx.x < kScheduleVectors) *get_plan_vector(p) = *get_local_vector();
    // The next kernel may read the plan as soon as this CTA has exited.
    __threadfence();
  }

  // The state of `find`, which locates a sequence by a position in the prefix sum of the sequences'
  // sizes. Successive positions must not decrease.
  struct Cursor {
    int first, before;  // the first of 32 sequences, and the total size of all before it
  };
  struct Found {
    int index, start, size;
  };

  // A whole warp calls this. In lane w, `warp_size_sum` is the total size of the sequences that
  // warp w scanned. The returned index is -1 past the end.
  template <class GetSize>
  PAGEDKV_DEVICE Found find(const AttentionParams& p, Cursor& cursor, int position,
                            int warp_size_sum, GetSize get_size) const {
    const int warp_inclusive_sum = warp_inclusive_scan<8>(warp_size_sum);
    const int warp = find_first_lane(warp_inclusive_sum > position);
    const int warp_begin = __shfl_sync(kAllLanes, warp_inclusive_sum - warp_size_sum, warp);
    if (warp * sequences_per_warp(p) > cursor.first)
      cursor = {warp * sequences_per_warp(p), warp_begin};
#pragma unroll 1
    for (; warp_any(cursor.first < p.sequence_count); cursor.first += 32) {
      const int lane_value = get_size(get_sequence_or_empty(p, cursor.first + lane_index()));
      const int inclusive_sum = cursor.before + warp_inclusive_scan(lane_value);
      const int lane = find_first_lane(inclusive_sum > position);
      if (lane >= 0)
        return {cursor.first + lane, __shfl_sync(kAllLanes, inclusive_sum - lane_value, lane),
                __shfl_sync(kAllLanes, lane_value, lane)};
      cursor.before = __shfl_sync(kAllLanes, inclusive_sum, 31);
    }
    return {-1, 0, 0};
  }

  PAGEDKV_DEVICE WarpTotals load_warp_totals() const {
    // Otherwise the address stays in a register throughout the mainloops.
    const int lane = reread_lane_index();
    return lane < Config::kWarps ? schedule.warp_totals[lane] : WarpTotals{};
  }

 private:
  static_assert(sizeof(Sequence) == kSequenceBytes);
  static_assert(kScheduleVectors <= PlanLayout::kScheduleVectors);

  static PAGEDKV_DEVICE bool may_use_prefixes(const AttentionParams& p) {
    return p.max_prefix_members;
  }

  // With `uses_prefixes`, a sequence in a prefix group keeps only the keys after the prefix.
  template <CacheLevel Cache = kCache>
  static PAGEDKV_DEVICE Sequence load(const AttentionParams& p, int index, bool uses_prefixes) {
    const int4 vector =
        uses_prefixes ? load_vector<Cache>(PlanLayout(p).prefixes() + index) : int4{};
    const SharedPrefix prefix{vector.x, vector.y, vector.z, vector.w};
    Sequence seq = load_sequence<Cache>(p, index);
    if (prefix.key_count && !p.planning && (seq.errors || seq.first_token != prefix.first_token)) {
      // `compute_schedule` then retries without prefix groups, where a sequence that only moved is
      // valid.
      seq.errors |= Sequence::kInvalidRows;
    } else if (prefix.key_count) {
      seq.keys.begin = prefix.key_count;
      seq.member = prefix.first_member + 1;
      seq.group_member_count = prefix.group_member_count;
    }
    return seq;
  }

  PAGEDKV_DEVICE int4* get_local_vector() {
    return reinterpret_cast<int4*>(&schedule) + threadIdx.x;
  }
  static PAGEDKV_DEVICE int4* get_plan_vector(const AttentionParams& p) {
    return PlanLayout(p).schedule() + threadIdx.x;
  }

  PAGEDKV_DEVICE Sequence get_sequence_or_empty(const AttentionParams& p, int index) const {
    Sequence seq = sequence(p, min(index, p.sequence_count - 1));
    if (index >= p.sequence_count) {
      seq.group_member_count = 0;
      seq.query_count = 0;
    }
    return seq;
  }

  // Calls `visit(index)` for the sequences that this warp scans, 32 at a time, one per lane.
  template <class Visit>
  static PAGEDKV_DEVICE void for_each_warp_sequence(const AttentionParams& p, Visit visit) {
    const int begin = warp_index() * sequences_per_warp(p);
    const int end = min(begin + sequences_per_warp(p), p.sequence_count);
#pragma unroll 1
    for (int first = begin; first < end; first += 32) visit(first + lane_index());
  }

  // Loads and caches this warp's sequences, passes each to `visit`, and returns the lane's errors.
  template <class Visit>
  PAGEDKV_DEVICE int cache_sequences(const AttentionParams& p, bool with_prefixes, Visit visit) {
    int errors = 0;
    for_each_warp_sequence(p, [&](int index) {
      Sequence seq = load(p, min(index, p.sequence_count - 1), with_prefixes);
      if (index >= p.sequence_count) {
        seq.group_member_count = 0;
        seq.query_count = 0;
      }
      if (index < kMaxCachedSequences) cached_sequences[index] = seq;
      errors |= seq.errors;
      visit(seq);
    });
    if (threadIdx.x == 0) uses_prefixes = with_prefixes;
    return errors;
  }

  static PAGEDKV_DEVICE void add_to_totals(const AttentionParams& p, const Sequence& seq,
                                           int max_decode_rows, WarpTotals& totals) {
    const int tile_count = get_decode_kv_tiles<Config>(p, seq, max_decode_rows).size();
    totals.decode.tile_count =
        min(uint32_t(totals.decode.tile_count) + warp_sum(tile_count), kMaxTiles);
    totals.decode.count += warp_sum(get_min_splits<Config>(p, tile_count));
    totals.decode.max_tiles = max(totals.decode.max_tiles, warp_max(tile_count));
    totals.decode.max_rows =
        max(totals.decode.max_rows, warp_max(tile_count ? seq.row_count(p) : 0));
    if (kHasOptionalRows) {
      const uint32_t optional_mask =
          __ballot_sync(kAllLanes, tile_count && seq.row_count(p) > p.max_decode_rows);
      totals.optional_count = min(totals.optional_count + __popc(optional_mask), UINT16_MAX);
    }
    const bool is_prefill = is_prefill_work(p, seq, max_decode_rows);
    if (__any_sync(kAllLanes, is_prefill)) {
      const PrefillSplit<Config> split(p, seq.get_prefix_group_or_self());
      totals.prefill_cost += warp_sum(is_prefill ? split.get_cost() : 0.f);
      totals.prefill_demand += warp_sum(is_prefill ? split.get_demand() : 0.f);
      totals.member_count += warp_sum(seq.group_member_count);
    }
  }

  PAGEDKV_DEVICE bool decodes_optional_rows(const AttentionParams& p) const {
    const WarpTotals lane_value = load_warp_totals();
    return warp_any(is_decode_path_faster<Config>(p, lane_value.decode.reduce_over_warp(),
                                                  warp_sum(lane_value.optional_count)));
  }

  PAGEDKV_DEVICE ScheduleSummary assign_ctas(const AttentionParams& p) {
    const bool has_totals = lane_index() < Config::kWarps;
    const DecodeTotals lane_value =
        has_totals ? schedule.warp_totals[lane_index()].decode : DecodeTotals{};
    const float local_cost = has_totals ? schedule.warp_totals[lane_index()].prefill_cost : 0;
    const DecodeTotals decode = lane_value.reduce_over_warp();
    ScheduleSummary summary{};
    summary.errors = warp_max(has_totals ? warp_errors[lane_index()] : 0);
    // Beyond this the sums would overflow.
    if (warp_sum(lane_value.tile_count / 8) >= kMaxTiles / 8)
      summary.errors = Sequence::kInvalidOffsets;
    const bool usable = summary.errors < Sequence::kInvalidOffsets;

    int decode_cta_count = decode.count && usable ? p.cta_count : 0;
    if (warp_any(local_cost > 0 && usable)) {
      const float cost = warp_sum(local_cost);
      summary.member_count = warp_sum(load_warp_totals().member_count);
      if (decode.count) {
        decode_cta_count = get_decode_cta_count<Config>(
            p, decode, warp_sum(load_warp_totals().prefill_demand), summary.member_count);
      }
      summary.prefill_cost_per_worker =
          cost *
          fast_reciprocal(max(1, p.cta_count - decode_cta_count) * Config::kPrefill.worker_count);
      summary.needs_grid_combine =
          barrier().sync_any(count_work_tiles(p, summary.prefill_cost_per_worker, decode.max_rows));
      // CTAs for which the prefill queue has no work tile.
      const int idle = p.cta_count - ceil_div(warp_sum(load_warp_totals().work_tile_count()),
                                              Config::kPrefill.worker_count);
      if (decode.count) decode_cta_count = max(decode_cta_count, idle);
    }
    summary.decode = select_decode_schedule<Config>(p, decode, decode_cta_count);
    if (threadIdx.x == 0) schedule.summary = summary;
    return summary;
  }

  // Returns whether any of this thread's sequences needs the grid-wide combine.
  PAGEDKV_DEVICE bool count_work_tiles(const AttentionParams& p, float cost_per_worker,
                                       int max_decode_rows) {
    bool needs_grid_combine = false;
    int priority_tile_count = 0;  // lane r counts priority r
    for_each_warp_sequence(p, [&](int index) {
      const Sequence seq = get_sequence_or_empty(p, index);
      const bool is_prefill = is_prefill_work(p, seq, max_decode_rows);
      if (!__any_sync(kAllLanes, is_prefill)) return;
      const PrefillSplit<Config> split(p, seq.get_prefix_group_or_self());
      const int split_count = is_prefill ? split.get_split_count(p, cost_per_worker) : 0;
      needs_grid_combine |= is_prefill && split.uses_grid_combine(split_count);
#pragma unroll
      for (int priority = 0; priority < kPriorityCount; ++priority) {
        const int sum = warp_sum(split.count_work_tiles(priority, cost_per_worker, split_count));
        if (lane_index() == priority) priority_tile_count += sum;
      }
    });
    const int warp = warp_index();
    if (lane_index() < kPriorityCount)
      schedule.warp_totals[warp].work_tile_counts[lane_index()] = priority_tile_count;
    return needs_grid_combine;
  }
};

}  // namespace pagedkv
