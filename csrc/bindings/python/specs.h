// Converts the Python spec records to kernel views, and reads the addresses of tensors.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "cache/cache_view.h"
#include "runtime/device.h"

namespace pagedkv {

namespace py = pybind11;

// Before a launch, a non-null pointer only indicates that the tensor is present.
inline char* const kPlaceholderAddress = reinterpret_cast<char*>(256);

inline int cast_to_int_checked(py::handle number, const char* what, int64_t limit = INT32_MAX) {
  const int64_t value = number.cast<int64_t>();
  if (value >= limit) {
    throw Unsupported(std::string(what) + " must be below " + std::to_string(limit) + ", got " +
                      std::to_string(value));
  }
  return value;
}

// A Python TensorSpec, or None.
class TensorSpec {
 public:
  explicit TensorSpec(py::object spec) : spec_(std::move(spec)) {}

  explicit operator bool() const { return !spec_.is_none(); }
  int rank() const { return py::len(field(0)); }
  int size(int axis, const char* what, int64_t limit = INT32_MAX) const {
    return cast_to_int_checked(field(0)[py::int_(axis)], what, limit);
  }
  // In elements. Returns 0 for an axis of size 1, whose stride is arbitrary.
  int64_t stride(int axis) const {
    return field(0)[py::int_(axis)].cast<int64_t>() > 1 ? field(1)[py::int_(axis)].cast<int64_t>()
                                                        : 0;
  }
  std::string dtype() const { return py::str(field(2)); }
  int device() const { return field(3).attr("index").cast<int>(); }

 private:
  py::object field(int index) const { return spec_[py::int_(index)]; }

  py::object spec_;
};

inline std::string format_alignment_error(const char* name, const char* what, int64_t got,
                                          int bytes) {
  return std::string(name) + " must be aligned to " + std::to_string(bytes) + " bytes, got " +
         what + " that is off by " + std::to_string(got % bytes);
}

inline uint64_t check_stride_alignment(const char* name, int64_t stride, int bytes) {
  if (stride % bytes) throw Unsupported(format_alignment_error(name, "a stride", stride, bytes));
  return stride;
}

inline uint32_t cast_stride_checked(const char* name, int64_t bytes) {
  if (bytes > UINT32_MAX) {
    throw Unsupported(std::string(name) + " must have strides below 4 GiB, got " +
                      std::to_string(bytes) + " bytes");
  }
  return bytes;
}

// Returns null for None.
inline char* get_address(py::handle tensor, const char* name = "", int alignment = 1) {
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  if (tensor.is_none()) return nullptr;
  const auto number =
      py::reinterpret_steal<py::object>(PyObject_CallMethodObjArgs(tensor.ptr(), method, nullptr));
  if (!number) throw py::error_already_set();
  const uint64_t value = PyLong_AsUnsignedLongLong(number.ptr());
  if (value & (alignment - 1))
    throw std::invalid_argument(format_alignment_error(name, "an address", value, alignment));
  return reinterpret_cast<char*>(value);
}

inline ElementType get_element_type(const TensorSpec& rows) {
  const std::string dtype = rows.dtype();
  if (dtype == "torch.float16") return ElementType::Half;
  if (dtype == "torch.bfloat16") return ElementType::BFloat16;
  throw Unsupported("dtype must be torch.float16 or torch.bfloat16, got " + dtype);
}

// A view along `axis`, which is negative and counts from the end.
inline IndexView make_index_view(const TensorSpec& indices, int axis = -1) {
  if (!indices) return {};
  const bool is_int64 = indices.dtype() == "torch.int64";
  return {kPlaceholderAddress,
          cast_stride_checked("an index tensor", indices.stride(axis) * (is_int64 ? 8 : 4)),
          is_int64};
}

inline FloatsView make_floats_view(const TensorSpec& floats) {
  if (!floats) return {};
  return {kPlaceholderAddress, uint64_t(floats.rank() == 2 ? 4 * floats.stride(0) : 0),
          uint64_t(4 * floats.stride(-1))};
}

inline RowsView make_rows_view(const TensorSpec& rows, const char* name) {
  if (!rows) return {};
  return {kPlaceholderAddress, check_stride_alignment(name, 2 * rows.stride(0), 16),
          check_stride_alignment(name, 2 * rows.stride(1), 16)};
}

// `scale` is a number or a TensorSpec.
inline void set_scale(CacheView& cache, const py::object& scale) {
  if (py::isinstance<py::tuple>(scale)) {
    cache.head_scales = make_floats_view(TensorSpec(scale));
  } else {
    cache.uniform_scale = scale.cast<float>();
  }
}

inline Format parse_format(const std::string& name) {
  for (int index = 0; index < int(Format::Count); ++index) {
    if (name == get_format_traits(Format(index)).name) return Format(index);
  }
  throw Unsupported("no kernel for kv_format=" + name);
}

inline CacheView make_cache_view(py::handle spec, const char* name) {
  CacheView cache;
  if (spec.is_none()) return cache;
  const py::object format = spec.attr("kv_format");
  if (!format.is_none()) cache.format = parse_format(format.cast<std::string>());
  const bool quantised = is_quantised(get_storage(cache, cache));
  const int element_bytes = cache.format == Format::Plain ? 2 : 1;
  cast_to_int_checked(spec.attr("blocks") * spec.attr("block_size"),
                      "the number of slots in a cache");
  cache.block_count = spec.attr("blocks").cast<int>();
  cache.block_size = FastDivmod(cast_to_int_checked(spec.attr("block_size"), "the block size"));
  cache.head_count = cast_to_int_checked(spec.attr("heads"), "the number of KV heads", 1 << 16);
  cache.head_dim = spec.attr("head_dim").cast<int>();
  cache.vector_width = FastDivmod(spec.attr("vector_width").cast<int>());
  if (cache.transposed() && cache.block_size.value % kChunk) {
    throw Unsupported("the packed layout needs a block size that is a multiple of 8, got " +
                      std::to_string(cache.block_size.value));
  }

  const auto stride = [&](const char* field, bool used) {
    const int64_t bytes = used ? spec.attr(field).cast<int64_t>() * element_bytes : 0;
    return check_stride_alignment(name, bytes, get_alignment(cache));
  };
  cache.block_stride = cast_stride_checked(name, stride("block_stride", cache.block_count > 1));
  cache.head_stride = stride("head_stride", cache.head_count > 1);
  cache.vector_stride = cast_stride_checked(name, stride("vector_stride", true));
  cache.token_stride =
      cache.transposed()
          ? element_bytes
          : cast_stride_checked(name,
                                stride("token_stride", quantised || cache.block_size.value > 1));
  if (quantised) {
    const int64_t rows = cache.block_size.value;
    cache.scales_offset = cast_stride_checked(name, rows * (cache.token_stride + 4)) - 4 * rows;
  }

  set_scale(cache, spec.attr("scale"));
  return cache;
}

inline cudaStream_t as_stream(uintptr_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

inline ErrorFlag make_error_flag(uintptr_t address, int code) {
  return {reinterpret_cast<int*>(address), code};
}

inline void bind_cache(CacheView& cache, py::handle tensor, py::handle scales, const char* name) {
  cache.data = get_address(tensor, name, get_alignment(cache));
  cache.head_scales.data = get_address(scales);
}

}  // namespace pagedkv
