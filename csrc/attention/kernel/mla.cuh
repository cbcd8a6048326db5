// The kernel for multi-head latent attention (MLA), for sm80 and later and 16-bit caches. The
// values are the first 512 of the keys' 576 channels, so one load supplies both GEMMs.
//
// It is persistent, with stream-K scheduling. A CTA processes tiles of 64 rows by 48 keys with 12
// warps (wgmma), or 32 rows by 32 keys with 8 warps (mma.sync). The phases are: schedule, append,
// padding, and then the mainloop and epilogue of each work tile.
#pragma once

#include "attention/common/kernel_entry.h"
#include "attention/kernel/append.cuh"
#include "attention/mainloop/mla/mma_sm80.cuh"
#if PAGEDKV_WGMMA
#include "attention/mainloop/mla/wgmma_sm90.cuh"
#endif

namespace pagedkv {

template <class Config>
class MlaWgmmaMainloop;

// A CTA has `kRows` rows, and its warps divide the output channels into `kSlices` slices.
template <class Instance>
struct MlaConfig {
  using Element = typename Instance::Element;
  static constexpr Tuning kTuning = Instance::kTuning;
  static constexpr bool kUsesWgmma = kTuning.has_wgmma;
  static constexpr bool kFp8 = false;
  static constexpr bool kQuantised = false;
  static constexpr Storage kStorage = Storage::Plain;
  static constexpr int kValueDim = kMlaValueDim;
  static constexpr int kRows = kUsesWgmma ? 64 : 32;
  static constexpr int kKeys = kUsesWgmma ? 48 : 32;
  static constexpr int kSlices = kUsesWgmma ? 2 : 4;
  static constexpr int kWarps = kUsesWgmma ? 12 : 8;
  static constexpr int kSchedulerWarp = kUsesWgmma ? 8 : 0;  // finds the next work tile
  static constexpr int kSharedBytes = kTuning.arch_traits().shared_bytes();
  static constexpr int kStages = kSharedBytes < get_arch_traits(80).shared_bytes() ? 2 : 4;
  using Mainloop =
      std::conditional_t<kUsesWgmma, MlaWgmmaMainloop<MlaConfig>, MlaMmaMainloop<MlaConfig>>;
};

template <class Config>
__global__ __launch_bounds__(32 * Config::kWarps, 1) void mla_attention_kernel(
    const __grid_constant__ AttentionParams p, const __grid_constant__ MlaPartitions partitions,
    const __grid_constant__ typename Config::Mainloop::Arguments arguments) {
  using Mainloop = typename Config::Mainloop;
  static_assert(sizeof(typename Mainloop::Shared) <= Config::kSharedBytes);
  static_assert(sizeof(Mainloop::Shared::stages) >=
                MlaTileScheduler<Config>::kMaxCachedSequences * sizeof(Sequence));
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename Mainloop::Shared*>(memory);
  Mainloop::prepare(arguments, shared);
  Sequence* const cached_sequences = reinterpret_cast<Sequence*>(shared.stages);
  const auto sequence = [&](int index) {
    return MlaTileScheduler<Config>::sequence(p, index, cached_sequences);
  };
  const int errors = shared.cta.begin(p, partitions, cached_sequences);
  if (errors && threadIdx.x == 0) p.error.report();
  if (p.k_new.data && warp_any(errors < Sequence::kInvalidOffsets))
    append_cooperatively<Config>(p, shared.cta.counters, shared.cta.barrier(),
                                 shared.cta.broadcast_slot, sequence);
  if (p.cu_seqlens_q || warp_any(errors)) {
    const Sequence last = sequence(p.sequence_count - 1);
    const Range used{warp_uniform(cached_sequences[0].first_token),
                     warp_uniform(last.first_token + last.query_count)};
    fill_unused_rows<Config>(p, used, errors);
  }
  Mainloop::run(p, partitions, arguments, shared);
}

template <class Instance>
MlaKernelEntry make_mla_entry() {
  if constexpr (Instance::kTuning.has_mla()) {
    using Config = MlaConfig<Instance>;
    return {reinterpret_cast<const void*>(mla_attention_kernel<Config>),
            sizeof(typename Config::Mainloop::Shared),
            [](const AttentionParams& p) {
              return MlaCtaState<Config>::scratch_bytes(MlaPartitions(p, Config::kRows));
            },
            [](const Kernel& kernel, const AttentionParams& p, cudaStream_t stream) {
              const MlaPartitions partitions(p, Config::kRows);
              kernel.launch(partitions.cta_count(), 32 * Config::kWarps, stream, p, partitions,
                            typename Config::Mainloop::Arguments(p));
            }};
  }
  return {};
}

}  // namespace pagedkv
