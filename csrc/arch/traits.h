// The table of GPU architectures.
#pragma once

namespace pagedkv {

struct ArchTraits {
  int arch;                   // 10 * major + minor
  int shared_kibibytes;       // the maximum shared memory that one CTA can opt in to
  int cached_sequence_count;  // sequences whose metadata the scheduler keeps in shared memory
  int control_bytes;          // shared memory reserved for the schedule and the mbarriers

  constexpr int shared_bytes() const { return 1024 * shared_kibibytes; }
  constexpr bool has_cp_async() const { return arch >= 80; }
  // Programmatic dependent launch.
  constexpr bool has_pdl() const { return arch >= 90; }
};

constexpr ArchTraits get_arch_traits(int arch) {
  constexpr ArchTraits kArchitectures[] = {
      {70, 96, 8, 2048},     // V100
      {72, 96, 8, 2048},     // Xavier
      {75, 64, 8, 2048},     // T4, RTX 20
      {80, 163, 8, 2048},    // A100
      {86, 99, 8, 2048},     // A10, RTX 30
      {87, 163, 8, 2048},    // Orin
      {89, 99, 8, 2048},     // L4, L40, RTX 40
      {90, 227, 288, 3072},  // H100, H200
  };
  for (const ArchTraits& traits : kArchitectures) {
    if (traits.arch == arch) return traits;
  }
  // Any other architecture gets the limits of sm86, which all later GPUs meet.
  return {arch, 99, 8, 2048};
}

// The architecture of the current device compilation pass, and 0 in the host pass.
#ifdef __CUDA_ARCH__
constexpr int kCompiledArch = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledArch = 0;
#endif

}  // namespace pagedkv
