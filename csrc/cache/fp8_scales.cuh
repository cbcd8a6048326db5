// Loading and validating the scales of an fp8 cache.
#pragma once

#include <cfloat>

#include "arch/numeric.cuh"
#include "cache/cache_view.h"

namespace pagedkv {

struct Fp8Scales {
  float k, v;
};

// Returns one head's scales: 1 for other formats, and NaN for both if either is invalid. The host
// has already validated scales that were passed as numbers.
template <Storage Kind>
PAGEDKV_DEVICE Fp8Scales load_scales(const CacheView& k, const CacheView& v, int head,
                                     bool must_be_equal, ErrorFlag error) {
  if (Kind != Storage::Fp8) return {1, 1};
  if (!k.head_scales && !v.head_scales) return {k.uniform_scale, v.uniform_scale};
  const Fp8Scales scales{k.scale(head), v.scale(head)};
  const auto is_valid = [](float scale) { return (scale >= FLT_MIN) & (scale <= FLT_MAX); };
  const bool valid =
      is_valid(scales.k) & is_valid(scales.v) & (!must_be_equal | (scales.k == scales.v));
  if (!valid) error.report();
  return valid ? scales : Fp8Scales{not_a_number(), not_a_number()};
}

}  // namespace pagedkv
