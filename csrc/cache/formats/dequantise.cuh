// Dequantises chunks of any cache format to 16-bit MMA operands.
#pragma once

#include "cache/formats/fp8.cuh"
#include "cache/formats/integer.cuh"

namespace pagedkv {

template <Storage Kind>
using StoredChunk =
    std::conditional_t<get_element_bits(Kind) == 16, uint4,
                       std::conditional_t<get_element_bits(Kind) == 8, uint2, uint32_t>>;

template <Format Stored>
using FormatTag = std::integral_constant<Format, Stored>;

// Calls `visit` with `format` as a compile-time constant.
template <Storage Kind, class Visit>
PAGEDKV_DEVICE void dispatch_format(Format format, Visit visit) {
  if constexpr (Kind == Storage::Fp8) {
    if (format == Format::E5M2) {
      visit(FormatTag<Format::E5M2>{});
    } else {
      visit(FormatTag<Format::E4M3>{});
    }
  } else {
    visit(FormatTag<get_first_format(Kind)>{});
  }
}

// `scale` is an integer row's scale and offset. The caller applies fp8 scales.
template <class Element, Format Stored, class Chunk>
PAGEDKV_DEVICE uint4 dequantise(Chunk chunk, uint32_t scale) {
  if constexpr (Stored == Format::Int8) {
    const Dequantiser<Element, Stored> row(scale, scale);
    return {row.bytes(__byte_perm(chunk.x, 0, 0x1100)), row.bytes(__byte_perm(chunk.x, 0, 0x3322)),
            row.bytes(__byte_perm(chunk.y, 0, 0x1100)), row.bytes(__byte_perm(chunk.y, 0, 0x3322))};
  } else if constexpr (Stored == Format::Int4) {
    const Dequantiser<Element, Stored> row(scale, scale);
    return {row.nibbles(chunk, 0), row.nibbles(chunk, 1), row.nibbles(chunk, 2),
            row.nibbles(chunk, 3)};
  } else if constexpr (Stored == Format::Plain) {
    return chunk;
  } else {
    return upconvert_fp8<Element, Stored>(chunk);
  }
}

// Puts element i of `a` and of `b` into pairs[i]. They are interleaved before they are dequantised.
template <class Element, Format Stored, class Chunk>
PAGEDKV_DEVICE void dequantise_interleaved(uint32_t (&pairs)[kChunk], Chunk a, Chunk b,
                                           uint2 scales = {}) {
  if constexpr (Stored == Format::Int8) {
    const Dequantiser<Element, Stored> rows(scales.x, scales.y);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      pairs[i] =
          rows.bytes(__byte_perm(i < 4 ? a.x : a.y, i < 4 ? b.x : b.y, 0x4400 + i % 4 * 0x1111));
    }
  } else if constexpr (Stored == Format::Int4) {
    const Dequantiser<Element, Stored> rows(scales.x, scales.y);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      pairs[i] = rows.nibbles(__byte_perm(a, b, i % 2 ? 0x7632 : 0x5410), i / 2);
  } else if constexpr (Stored == Format::Plain) {
    const uint32_t first[] = {a.x, a.y, a.z, a.w};
    const uint32_t second[] = {b.x, b.y, b.z, b.w};
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      pairs[i] = __byte_perm(first[i / 2], second[i / 2], i % 2 ? 0x7632 : 0x5410);
  } else {
    const auto both = [](uint32_t x, uint32_t y) {
      return upconvert_fp8<Element, Stored>({__byte_perm(x, y, 0x5140), __byte_perm(x, y, 0x7362)});
    };
    const uint4 low = both(a.x, b.x);
    const uint4 high = both(a.y, b.y);
    const uint32_t all[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) pairs[i] = all[i];
  }
}

}  // namespace pagedkv
