// Online softmax in base 2 for one M tile of 16 rows, of which each lane holds two.
#pragma once

#include <algorithm>
#include <cfloat>

#include "arch/mma.cuh"

namespace pagedkv {

// Finite, so that the difference of two maxima is never NaN.
constexpr float kInitialRowMax = -FLT_MAX;

// fp16 probabilities underflow below 2^-24, where many keys together can still matter beside a
// dominant one. So `row_max` is kept this far below the row's largest logit, which moves the
// probabilities to the top of fp16's range. Lazy rescaling needs headroom for them to grow.
template <class PvElement>
constexpr int kLogitBias = PvElement::kType == ElementType::Half ? 15 : 0;
template <class PvElement>
constexpr int kLazyLogitBias = PvElement::kType == ElementType::Half ? 9 : 0;

struct OnlineSoftmax {
  static constexpr float kHugeLogit = 1024;

  float row_max[2] = {kInitialRowMax, kInitialRowMax};
  float lane_sum[2] = {0, 0};
  float rescale_factor[2] = {1, 1};  // the last step's correction to all earlier probabilities

  // A step is `update_row_max`, followed by `apply_exp2` and `rescale_output` in either order. The
  // logits are `s * factor`. Returns the factor that is still to be applied to `s`.
  template <int Bias, int MTiles, int N>
  static PAGEDKV_DEVICE float update_row_max(OnlineSoftmax (&rows)[MTiles],
                                             float (&s)[MTiles][N][4], float factor) {
    float largest = 0;
#pragma unroll
    for (int m = 0; m < MTiles; ++m)
      largest = fmaxf(largest, rows[m].template reduce_row_max<Bias>(s[m], factor));
    // An FMA differs from the rounded maximum by up to half an ulp, which for huge logits would
    // overflow a 16-bit probability. So those are multiplied first. On a small tile the
    // multiplication is cheaper than the test.
    if (N <= 2 || __builtin_expect(__any_sync(kAllLanes, largest > kHugeLogit), false)) {
      for_each_element(s, [&](float& x, int, int) { x = __fmul_rn(x, factor); });
      factor = 1;
    }
    return factor;
  }

  // Lazy rescaling: keeps the old maxima unless a probability would exceed 16 times the old
  // largest, which saves the shuffles of most steps.
  template <class PvElement, int MTiles, int N>
  static PAGEDKV_DEVICE float update_row_max_lazily(OnlineSoftmax (&rows)[MTiles],
                                                    float (&s)[MTiles][N][4], float factor) {
    constexpr int kBias = kLazyLogitBias<PvElement>;
    bool needed = false;
#pragma unroll
    for (int i = 0; i < 2 * MTiles; ++i) {
      const int m = i / 2;
      const int h = i % 2;
      const float row_max = rows[m].row_max[h];
      needed |= (fmaf(get_lane_max(s[m], h), factor, -row_max) > kBias + 4) |
                (fabsf(row_max) > kHugeLogit);
      rows[m].rescale_factor[h] = 1;
    }
    if (__builtin_expect(warp_any(needed), false)) factor = update_row_max<kBias>(rows, s, factor);
    return factor;
  }

  template <int MTiles, int N>
  static PAGEDKV_DEVICE void apply_exp2(OnlineSoftmax (&rows)[MTiles], float (&s)[MTiles][N][4],
                                        float factor) {
    for_each_element(s, [&](float& x, int m, int h) {
      x = rows[m].get_probability(x, factor, h);
      rows[m].lane_sum[h] += x;
    });
  }

  // A whole step that does not compute a maximum: it uses the old one, and repeats the step only if
  // a lane's sum of probabilities exceeds a threshold. It needs registers for both `s` and `probs`,
  // and no MMA into `out` may be in flight.
  template <class PvElement, int PadDim, int N, int Chunks>
  static PAGEDKV_DEVICE void step_with_lazy_rescale(OnlineSoftmax (&rows)[1], float (&s)[1][N][4],
                                                    float factor, uint4 (&probs)[N / 2],
                                                    float (&out)[1][Chunks][4]) {
    constexpr int kBias = kLazyLogitBias<PvElement>;
    constexpr float kLargestSum = std::min(128 << kBias, 65504);  // the largest fp16 value
    OnlineSoftmax& state = rows[0];
    float sums[2];
    const auto compute_probs = [&] {
      sums[0] = sums[1] = 0;
#pragma unroll
      for (int j = 0; j < N; j += 2) {
        float x[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          x[i / 4][i % 4] = state.get_probability(s[0][j + i / 4][i % 4], factor, i % 4 / 2);
#pragma unroll
        for (int h = 0; h < 2; ++h)
          sums[h] += (x[0][2 * h] + x[0][2 * h + 1]) + (x[1][2 * h] + x[1][2 * h + 1]);
        probs[j / 2] = make_a_operand<PvElement>(x[0], x[1]);
      }
    };
    compute_probs();
    const bool needs_rescale =
        (fmaxf(sums[0], sums[1]) > kLargestSum) | (state.get_max_magnitude() > kHugeLogit);
    if (__builtin_expect(warp_any(needs_rescale), false)) {
      factor = update_row_max<kBias>(rows, s, factor);
      rescale_output<PadDim>(rows, out);
      compute_probs();
    }
    state.lane_sum[0] += sums[0];
    state.lane_sum[1] += sums[1];
  }

  // Applies the last step's `rescale_factor` to the output accumulators. That is skipped if all
  // factors are 1, as is usual late in a row. The last `PadDim` channels stay zero, and so need no
  // registers.
  template <int PadDim = 0, int MTiles, int Chunks>
  static PAGEDKV_DEVICE void rescale_output(const OnlineSoftmax (&rows)[MTiles],
                                            float (&out)[MTiles][Chunks][4]) {
    bool same = true;
#pragma unroll
    for (int m = 0; m < MTiles; ++m)
      same &= rows[m].rescale_factor[0] == 1 && rows[m].rescale_factor[1] == 1;
    if (__all_sync(kAllLanes, same)) return;
    for_each_element<PadDim / Fragment::kPermutedChannels * Fragment::kPermutedChannels / 8>(
        out, [&](float& x, int m, int h) { x *= rows[m].rescale_factor[h]; });
  }

  template <int N>
  static PAGEDKV_DEVICE float get_lane_max(const float (&s)[N][4], int h) {
    float even = s[0][2 * h];
    float odd = s[0][2 * h + 1];
#pragma unroll
    for (int j = 1; j < N; ++j) {
      even = fmaxf(even, s[j][2 * h]);
      odd = fmaxf(odd, s[j][2 * h + 1]);
    }
    return fmaxf(even, odd);
  }

  PAGEDKV_DEVICE float get_probability(float score, float factor, int h) const {
    return fast_exp2(fmaf(score, factor, -row_max[h]));
  }
  PAGEDKV_DEVICE float get_max_magnitude() const {
    return fmaxf(fabsf(row_max[0]), fabsf(row_max[1]));
  }

  // Updates `row_max`, `lane_sum` and `rescale_factor`, and returns the new `get_max_magnitude()`.
  template <int Bias, int N>
  PAGEDKV_DEVICE float reduce_row_max(const float (&s)[N][4], float factor) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float new_max = reduce_row(get_lane_max(s, h), [](float a, float b) { return fmaxf(a, b); });
      new_max = __fmul_rn(new_max, factor);
      // Rounded up, so that no probability exceeds 2^Bias even if the logits are too large to be
      // exact.
      if (Bias) new_max = __fadd_ru(new_max, -Bias);
      new_max = fmaxf(row_max[h], new_max);
      rescale_factor[h] = fast_exp2(row_max[h] - new_max);
      lane_sum[h] *= rescale_factor[h];
      row_max[h] = new_max;
    }
    return get_max_magnitude();
  }

  PAGEDKV_DEVICE float get_row_sum(int h, bool invalid) const {
    const float row_sum = reduce_row(lane_sum[h], [](float a, float b) { return a + b; });
    return invalid ? not_a_number() : row_sum;
  }
};

}  // namespace pagedkv
