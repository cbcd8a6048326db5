#include "attention/dispatch.h"
#include "attention/common/workspace_layout.h"
#include "attention/tuning/cost_model.h"
#include "attention/workspace.h"

#include <tuple>

namespace pagedkv {
namespace {

std::vector<Instance>& get_registry() {
  static std::vector<Instance> all;
  return all;
}

// SASS runs on later GPUs of its major version, PTX on all later GPUs, and sm90a only on sm90.
bool runs_on(const Instance& instance, int arch) {
  const Tuning& built = instance.tuning;
  if (built.has_wgmma) return arch == built.arch;
  return built.arch <= arch && (instance.has_ptx || built.arch / 10 == arch / 10);
}

// Of the instances that the GPU can run and that fit the call, returns the one for the newest
// architecture with the smallest head dimensions.
const Instance& select_instance(int device, ElementType element, const AttentionParams& p) {
  const Storage storage = get_storage(p.k, p.v);
  const Device& properties = Device::get(device);
  const auto get_preference = [](const Tuning& t) {
    return std::make_tuple(t.arch, t.has_wgmma, -t.key_dim, -t.value_dim, t.pad_dim);
  };
  const Instance* best = nullptr;
  bool any_runs = false;
  bool any_of_type = false;
  bool any_too_large = false;
  for (const Instance& instance : get_instances()) {
    const Tuning& t = instance.tuning;
    if (!runs_on(instance, properties.arch)) continue;
    any_runs = true;
    if (instance.element != element) continue;
    any_of_type = true;
    const int value_dim = t.has_two_value_passes() ? 2 * t.value_dim : t.value_dim;
    if (t.storage != storage || t.key_dim - t.pad_dim < p.k.head_dim ||
        value_dim - t.pad_dim < p.v.head_dim)
      continue;
    if (instance.shared_bytes > properties.shared_bytes) {
      any_too_large = true;
    } else if (!best || get_preference(t) > get_preference(best->tuning)) {
      best = &instance;
    }
  }
  if (best) return *best;
  if (!any_runs || any_too_large) throw MissingKernels();
  if (!any_of_type && element == ElementType::BFloat16) {
    throw Unsupported(
        "bfloat16 attention needs kernels for sm80 or later: use fp16 (torch.float16)");
  }
  throw Unsupported("no kernel for head_dim=" + std::to_string(p.k.head_dim) +
                    ", v_head_dim=" + std::to_string(p.v.head_dim) +
                    ": the kernels read heads of up to 256 from a packed 16-bit cache; other "
                    "caches support head_dim <= 576 and v_head_dim <= 512");
}

// Turns one-token blocks into a single block, so that one TMA load can cover many tokens.
void flatten_blocks(CacheView& cache) {
  cache.block_size = FastDivmod(std::max(cache.block_count, 1));
  cache.token_stride = cache.block_stride;
  cache.block_count = 1;
}

// Derives the parameters that follow from the arguments alone, whichever kernel runs.
void resolve_signature(AttentionParams& p) {
  p.gqa_group_size = FastDivmod(p.q_heads / p.k.head_count);
  if (!p.table) {
    p.table_width = p.k.block_count;
    flatten_blocks(p.k);
    flatten_blocks(p.v);
  }
  // A tree mask replaces the causal mask.
  if (p.tree_mask) p.window_right = 2 * kMaxLength;
}

// Whether all strides allow 16-byte copies. An fp8 cache is only required to be aligned to 8 bytes.
bool is_aligned(const CacheView& cache) {
  const uint64_t offsets = uint64_t(cache.data) | cache.block_stride | cache.head_stride |
                           (cache.transposed() ? cache.block_size.value : cache.token_stride);
  return offsets % 16 == 0 && (get_alignment(cache) == 16 || cache.vector_stride % 16 == 0);
}

bool has_aligned_rows(const CacheView& cache) { return !cache.packed() && is_aligned(cache); }

bool can_use_direct_loader(const CacheView& cache, int dim) {
  return has_aligned_rows(cache) && cache.head_dim == dim && cache.block_count > 0 &&
         cache.block_size.value % 16 == 0;
}

// The low-latency kernel is for decode batches that leave SMs idle. Either a sequence with nearly
// all the keys still gets half of the SMs, or the block table is too narrow for that to matter.
// With cu_seqlens_q a sequence may have several queries, which then take extra passes.
bool can_use_low_latency_decode(const AttentionParams& p, const Tuning& tuning) {
  const int dim = tuning.key_dim;
  const int short_table_keys = get_cost_model(tuning.arch).low_latency.short_table_keys;
  const bool decode =
      p.token_count <= p.sequence_count || p.token_count * p.gqa_group_size.value <= 16;
  const bool short_table = int64_t{p.table_width} * p.k.block_size.value <= short_table_keys;
  return decode && p.paged && p.gqa_group_size.value <= 16 && p.sequence_count <= 32 &&
         p.sequence_count <= (short_table ? p.partition_count : (p.partition_count + 1) / 2) &&
         can_use_direct_loader(p.k, dim) && can_use_direct_loader(p.v, dim);
}

// Whether the strides allow the values to be a view of the keys. `uses_mla` compares the addresses.
bool can_use_mla_kernel(const AttentionParams& p) {
  const CacheView& k = p.k;
  const CacheView& v = p.v;
  return k.head_dim == kMlaKeyDim && v.head_dim == kMlaValueDim &&
         k.block_stride == v.block_stride && k.token_stride == v.token_stride &&
         k.head_stride == v.head_stride;
}

}  // namespace

bool add_instance(const Instance& instance) {
  get_registry().push_back(instance);
  return true;
}

const std::vector<Instance>& get_instances() { return get_registry(); }

Attention::Attention(int device, ElementType element, const AttentionParams& signature,
                     bool batch_invariant)
    : instance_(select_instance(device, element, signature)),
      kernel_(device, instance_.function, instance_.shared_bytes),
      plan_recorder_(device),
      params_(signature) {
  const Device& properties = Device::get(device);
  const Tuning& tuning = instance_.tuning;
  AttentionParams& p = params_;
  resolve_signature(p);
  p.value_pass_count = ceil_div(p.v.head_dim, tuning.value_dim);
  p.paged = bool(p.seq_lens);
  p.has_optional_metadata =
      p.table_offsets || p.q_offsets || p.kv_starts || p.form != MetadataForm::Plain;
  p.cta_count = properties.sm_count;
  p.bank_size = WorkspaceLayout{properties.sm_count}.bank_size();
  p.cta_order = CtaOrder(p.cta_count);
  p.l2_budget_bytes = properties.l2_bytes / 3;
  p.kv_heads = FastDivmod(p.k.head_count);
  p.partition_count = p.cta_count / p.k.head_count;
  p.bytes_per_key = p.k.head_count * tuning.stored_bytes(p.k.head_dim + p.v.head_dim);
  p.heads_share_cache_line = p.k.head_stride < p.k.token_stride && p.k.head_stride % 128;
  p.max_decode_rows = tuning.max_decode_rows();
  p.new_row_lanes = FastDivmod(get_lanes_per_row(p.k, p.v));
  if (p.k_new.data && int64_t{p.token_count} * p.k.head_count * p.new_row_lanes.value > 1 << 30)
    throw Unsupported("k_new must have at most 2^32 elements");

  if (instance_.mla.function && can_use_mla_kernel(p))
    mla_.emplace(device, instance_.mla.function, instance_.mla.shared_bytes);
  if (batch_invariant) {
    // Batch invariance never splits prefill work, so one query token must take the decode path.
    p.max_decode_rows = std::max(p.max_decode_rows, p.gqa_group_size.value);
    p.max_invariant_splits = std::clamp(p.partition_count, 1, kMaxInvariantSplits);
  } else if (instance_.low_latency_decode && can_use_low_latency_decode(p, tuning)) {
    p.low_latency_slot_rows = p.get_max_rows();
    low_latency_decode_.emplace(device, instance_.low_latency_decode,
                                kLowLatencyHeaderBytes + kLowLatencyWarps *
                                                             std::min(p.get_max_rows(), 16) *
                                                             instance_.partial_row_bytes);
  } else if (p.paged && p.sequence_count > 1 && !p.alibi_slopes && p.value_pass_count == 1) {
    max_prefix_members_ = std::min(
        p.token_count, std::min(p.sequence_count, kMaxPrefixSequences) *
                           std::min(kMaxPrefixQueries, p.max_decode_rows / p.gqa_group_size.value));
    if (max_prefix_members_) prefix_finder_.emplace(device);
  }
  // A rejected attempt costs a second schedule, so only batches that resemble speculative
  // verification try the decode path for their longer queries.
  const int mean_rows = p.token_count * p.gqa_group_size.value / p.sequence_count;
  const int optional_rows = tuning.max_optional_decode_rows();
  const bool try_decode_path =
      !batch_invariant && p.max_decode_rows < mean_rows && mean_rows <= optional_rows;
  p.max_optional_decode_rows = try_decode_path ? optional_rows : p.max_decode_rows;
}

int64_t Attention::scratch_bytes(bool planned) const {
  AttentionParams p = params_;
  p.max_prefix_members = planned ? max_prefix_members_ : 0;
  return std::max(int64_t{lay_out_scratch(p, instance_)} * instance_.partial_row_bytes,
                  mla_ ? instance_.mla.scratch_bytes(p) : 0);
}

bool Attention::uses_mla(const AttentionParams& params) const {
  return mla_ && params.k.data == params.v.data;
}

bool Attention::uses_low_latency_decode(const AttentionParams& params) const {
  return low_latency_decode_ && has_aligned_rows(params.k) && has_aligned_rows(params.v);
}

void Attention::launch(AttentionParams& p, cudaStream_t stream) const {
  const DeviceGuard guard(kernel_.device());
  const Workspace& workspace = Workspace::get(kernel_.device(), stream);
  p.counter_phase = workspace.counter_phase;
  p.counters = workspace.counters;
  p.nan_row = workspace.nan_row;
  if (!p.planning && uses_mla(p)) {
    instance_.mla.launch(*mla_, p, stream);
    return;
  }
  if (!p.planning && uses_low_latency_decode(p)) {
    low_latency_decode_->launch(p.partition_count * p.k.head_count, 32 * kLowLatencyWarps, stream,
                                p);
    return;
  }
  p.can_copy_raw_rows = has_aligned_rows(p.k) && has_aligned_rows(p.v);
  p.can_copy_raw_packed = p.k.packed() && is_aligned(p.k) && is_aligned(p.v);
  p.max_prefix_members = p.plan ? max_prefix_members_ : 0;
  p.partial_row_count = lay_out_scratch(p, instance_);
  if (p.planning) plan_recorder_.launch(p, stream);
  if (p.planning && prefix_finder_) prefix_finder_->launch(p, stream);
  instance_.launch(kernel_, p, stream);
}

}  // namespace pagedkv
