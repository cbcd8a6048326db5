// One instance of the attention kernels. The build compiles this file once for each architecture,
// element type and row of the instance table in CMakeLists.txt.
#include "attention/common/kernel_entry.h"
#include "attention/kernel/low_latency_decode.cuh"
#include "attention/kernel/mla.cuh"
#include "attention/kernel/persistent.cuh"

#if PAGEDKV_WGMMA
#include "attention/kernel/prefill_sm90.cuh"
#endif
#include "attention/kernel/prefill_mma.cuh"

namespace pagedkv {

template <class Config>
struct WgmmaPrefillPhase;

namespace {

struct Config {
  using Element = PAGEDKV_ELEMENT;
  static constexpr int kPadDim = get_pad_dim(PAGEDKV_VALUE_DIM);
  static constexpr int kKeyDim = PAGEDKV_KEY_DIM + kPadDim;
  static constexpr int kValueDim = PAGEDKV_VALUE_DIM + kPadDim;
  static constexpr Tuning kTuning{
      PAGEDKV_ARCH, PAGEDKV_WGMMA, kKeyDim, kValueDim, Storage::PAGEDKV_STORAGE, kPadDim};
  static constexpr MainloopShape kDecode = kTuning.decode_shape();
  static constexpr MainloopShape kPrefill = kTuning.prefill_shape();
  static constexpr int kThreads = kTuning.thread_count();
  static constexpr int kWarps = kTuning.compute_warp_count();
  static constexpr Storage kStorage = kTuning.storage;
  static constexpr bool kFp8 = kStorage == Storage::Fp8;
  static constexpr bool kQuantised = is_quantised(kStorage);
  // The operand type of the PV GEMM. fp8 converts to fp16 in one step, and the probabilities fit
  // fp16 too, whatever the type of the queries.
  using PvElement = std::conditional_t<kFp8, Half, Element>;
  using PrefillPhase =
      std::conditional_t<kTuning.uses_wgmma(), WgmmaPrefillPhase<Config>, MmaPrefillPhase<Config>>;
};

static_assert(Config::kWarps <= kMaxComputeWarps);
static_assert(sizeof(SharedStorage<Config>) <= Config::kTuning.arch_traits().shared_bytes());

void launch(const Kernel& kernel, const AttentionParams& params, cudaStream_t stream) {
  const Config::PrefillPhase::Arguments arguments(params);
  kernel
      .with_less_shared_memory(params.may_have_prefill ? 0
                                                       : SharedStorage<Config>::kPrefillOnlyBytes)
      .launch(params.planning ? 1 : params.cta_count, Config::kThreads, stream, params, arguments);
}

template <class Built>
const void* get_low_latency_kernel() {
  if constexpr (Built::kTuning.has_low_latency_decode())
    return reinterpret_cast<const void*>(low_latency_decode_kernel<Built>);
  return nullptr;
}

[[maybe_unused]] const bool registered = add_instance({
    Config::kTuning,
    Config::Element::kType,
    PAGEDKV_PTX,
    reinterpret_cast<const void*>(attention_kernel<Config>),
    sizeof(SharedStorage<Config>),
    sizeof(PartialRow<Config::kValueDim>),
    DecodePhase<Config>::get_slot_count,
    PrefillQueue<Config>::get_slot_count,
    launch,
    get_low_latency_kernel<Config>(),
    make_mla_entry<Config>(),
});

}  // namespace
}  // namespace pagedkv
