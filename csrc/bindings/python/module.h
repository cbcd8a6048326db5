// The functions that add each group of ops to pagedkv._C.
#pragma once

#include <pybind11/pybind11.h>

namespace pagedkv {

void bind_attention(pybind11::module_& module);
void bind_cache_ops(pybind11::module_& module);

}  // namespace pagedkv
