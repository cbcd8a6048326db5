// The Python bindings of the cache ops.
#include "bindings/python/module.h"
#include "bindings/python/specs.h"
#include "cache/block_copy.h"
#include "cache/write_gather.h"

namespace pagedkv {

namespace {

SlotTransfer prepare_slots(py::handle spec, bool gather, uintptr_t flag, int code) {
  const TensorSpec k(spec.attr("k"));
  const TensorSpec slots(spec.attr("slots"));
  const ElementType element = get_element_type(k);
  SlotParams p;
  p.slots = make_index_view(slots);
  p.token_count = slots.size(0, "the number of slots");
  p.k = make_rows_view(k, "k");
  p.v = make_rows_view(TensorSpec(spec.attr("v")), "v");
  p.k_cache = make_cache_view(spec.attr("k_cache"), "k_cache");
  p.v_cache = make_cache_view(spec.attr("v_cache"), "v_cache");
  const py::object view_scale = spec.attr("view_scale");
  p.has_view_scale = !view_scale.is_none();
  if (p.has_view_scale) set_scale(p.v_cache, view_scale);
  p.error = make_error_flag(flag, code);
  return {k.device(), element, gather, p};
}

void launch_slots(const SlotTransfer& transfer, uintptr_t stream, py::handle k, py::handle v,
                  py::handle k_cache, py::handle v_cache, py::handle slots, py::handle k_scale,
                  py::handle v_scale) {
  SlotParams p = transfer.params();
  p.k.data = get_address(k, "k", 16);
  p.v.data = get_address(v, "v", 16);
  p.slots.data = get_address(slots);
  bind_cache(p.k_cache, k_cache, k_scale, "k_cache");
  bind_cache(p.v_cache, v_cache, v_scale, "v_cache");
  transfer.launch(p, as_stream(stream));
}

TensorSpec make_tensor_spec(py::handle tensor) {
  return TensorSpec(py::make_tuple(tensor.attr("shape"), tensor.attr("stride")(),
                                   tensor.attr("dtype"), tensor.attr("device")));
}

BlockMove prepare_move(py::handle spec, uintptr_t flag, int code) {
  const auto side = [&](const char* block_count_name, const char* strides) -> BlockLayout::Side {
    const auto stride = [&](int i) { return spec.attr(strides)[py::int_(i)].cast<int64_t>(); };
    return {cast_to_int_checked(spec.attr(block_count_name), "the number of blocks"),
            stride(0),
            {stride(1), stride(2), stride(3)}};
  };
  const auto count = [&](int i) {
    return cast_to_int_checked(spec.attr("counts")[py::int_(i)], "an axis of a block");
  };
  const BlockLayout layout{side("source_blocks", "source_strides"),
                           side("target_blocks", "target_strides"),
                           spec.attr("segment_bytes").cast<int64_t>(),
                           {count(0), count(1), count(2)}};
  return {spec.attr("device").attr("index").cast<int>(), layout, spec.attr("in_place").cast<bool>(),
          make_error_flag(flag, code)};
}

void launch_move(const BlockMove& move, const py::sequence& sources, const py::sequence& targets,
                 py::handle pair_tensor, py::handle claims, bool over_pcie, uintptr_t stream) {
  std::vector<TensorPair> tensors;
  for (size_t i = 0; i < sources.size(); ++i) {
    tensors.push_back({get_address(py::object(sources[i])), get_address(py::object(targets[i]))});
  }

  const TensorSpec pair_spec = make_tensor_spec(pair_tensor);
  const IndexView row = make_index_view(pair_spec);
  const IndexView column{get_address(pair_tensor), make_index_view(pair_spec, -2).stride,
                         row.is_int64};
  const Pairs pairs{column,
                    {column.data + row.stride, column.stride, row.is_int64},
                    pair_spec.size(0, "the number of pairs")};
  move.launch(tensors, pairs, reinterpret_cast<int*>(get_address(claims)), over_pcie,
              as_stream(stream));
}

}  // namespace

void bind_cache_ops(py::module_& module) {
  py::class_<SlotTransfer>(module, "SlotTransfer")
      .def(py::init(&prepare_slots))
      .def("launch", &launch_slots);
  py::class_<BlockMove>(module, "BlockMove")
      .def(py::init(&prepare_move))
      .def("launch", &launch_move);
}

}  // namespace pagedkv
