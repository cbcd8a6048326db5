// pagedkv._C. It handles tensors only as Python objects, so one build supports every torch version.

#include "bindings/python/module.h"
#include "bindings/python/specs.h"

namespace pagedkv {
PYBIND11_MODULE(_C, module) {
  module.attr("architectures") = PAGEDKV_ARCHITECTURES;
  module.attr("toolkit") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  const auto& unsupported =
      py::register_exception<Unsupported>(module, "Unsupported", PyExc_ValueError);
  py::register_exception<MissingKernels>(module, "MissingKernels", unsupported);
  bind_attention(module);
  bind_cache_ops(module);
}

}  // namespace pagedkv
