// The table of cache formats. Code that depends on a property of a format reads it from here.
#pragma once

#include "common/tensor_views.h"

namespace pagedkv {

enum class Format { Plain, E4M3, E5M2, Int8, Int4, Count };

// What an instance is compiled for. Fp8 covers both fp8 formats, in the usual and packed layouts.
enum class Storage { Plain, Packed, Fp8, Int8, Int4 };

enum class ScaleKind {
  None,
  PerHead,  // an argument of the call, applied outside the GEMMs
  PerRow    // stored in the cache with an offset, and applied when a row is dequantised
};

struct FormatTraits {
  const char* name;  // the value of `kv_format`
  Storage storage;
  const char* storage_name;
  int element_bits;
  // In bytes. The kernels load one chunk at a time, or two or four chunks of an integer format.
  int alignment;
  ScaleKind scale_kind;
  // Keys are stored after a Hadamard transform, so queries need the same transform.
  bool has_hadamard_keys;
};

constexpr FormatTraits get_format_traits(Format format) {
  switch (format) {
    case Format::E4M3:
      return {"e4m3", Storage::Fp8, "fp8", 8, 8, ScaleKind::PerHead, false};
    case Format::E5M2:
      return {"e5m2", Storage::Fp8, "fp8", 8, 8, ScaleKind::PerHead, false};
    case Format::Int8:
      return {"int8", Storage::Int8, "int8", 8, 16, ScaleKind::PerRow, false};
    case Format::Int4:
      return {"int4", Storage::Int4, "int4", 4, 16, ScaleKind::PerRow, true};
    default:
      return {"", Storage::Plain, "plain", 16, 16, ScaleKind::None, false};
  }
}

// The first format with this storage. Formats of one storage differ only in their encoding.
constexpr Format get_first_format(Storage storage) {
  for (int index = 0; index < int(Format::Count); ++index) {
    if (get_format_traits(Format(index)).storage == storage) return Format(index);
  }
  return Format::Plain;  // Storage::Packed is a layout of the plain format
}

constexpr FormatTraits get_format_traits(Storage storage) {
  return get_format_traits(get_first_format(storage));
}
constexpr int get_element_bits(Storage storage) { return get_format_traits(storage).element_bits; }
constexpr bool is_quantised(Storage storage) {
  return get_format_traits(storage).scale_kind == ScaleKind::PerRow;
}
constexpr bool has_hadamard_keys(Storage storage) {
  return get_format_traits(storage).has_hadamard_keys;
}
constexpr bool may_be_packed(Storage storage) {
  return storage == Storage::Packed || storage == Storage::Fp8;
}

// A chunk is eight channels, the unit in which kernels load and store.
constexpr int kChunk = 8;

}  // namespace pagedkv
