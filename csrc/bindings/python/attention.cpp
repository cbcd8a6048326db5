// The Python bindings of attention and `merge_states`.
#include <map>

#include "attention/dispatch.h"
#include "attention/kernel/merge_states.h"
#include "bindings/python/attention_tensors.h"
#include "bindings/python/module.h"
#include "bindings/python/specs.h"

namespace pagedkv {

namespace {

using namespace py::literals;

Attention prepare_attention(py::handle spec) {
  const auto tensor = [&](const char* name) { return TensorSpec(spec.attr(name)); };
  const auto window = [&](const char* name) {
    const py::object side = spec.attr(name);
    return side.is_none() || side > py::int_(2 * kMaxLength) ? 2 * kMaxLength : side.cast<int>();
  };
  const TensorSpec q = tensor("q");
  const TensorSpec table = tensor("block_table");
  const ElementType element = get_element_type(q);
  AttentionParams p;
  p.sequence_count =
      cast_to_int_checked(spec.attr("sequence_count"), "the number of sequences", 1 << 24);
  p.token_count = q.size(0, "the number of query tokens", kMaxLength);
  p.q_heads =
      q.size(1, "q_heads (token count times q_heads must fit int32)", INT32_MAX / p.token_count);
  p.q = make_rows_view(q, "q");
  p.out = make_rows_view(tensor("out"), "out");
  p.k = make_cache_view(spec.attr("k"), "the keys");
  p.v = make_cache_view(spec.attr("v"), "the values");

  p.table = make_index_view(table);
  if (table) {
    p.table_width = table.size(-1, "the width of the block table");
    if (table.rank() == 2) p.table_row_stride = make_index_view(table, -2).stride;
  }
  static const std::map<std::string, MetadataForm> kForms = {
      {"plain", MetadataForm::Plain},
      {"earlier_lengths", MetadataForm::EarlierLengths},
      {"key_offsets", MetadataForm::KeyOffsets},
      {"open_offsets", MetadataForm::OpenOffsets}};
  p.form = kForms.at(spec.attr("metadata_form").cast<std::string>());
  p.seq_lens = make_index_view(tensor("seq_lens"));
  p.cu_seqlens_q = make_index_view(tensor("cu_seqlens_q"));
  p.table_offsets = make_index_view(tensor("table_offsets"));
  p.q_offsets = make_index_view(tensor("q_offsets"));
  p.kv_starts = make_index_view(tensor("kv_starts"));
  p.tree_mask = make_index_view(tensor("tree_mask"));
  p.k_new = make_rows_view(tensor("k_new"), "k_new");
  p.v_new = make_rows_view(tensor("v_new"), "v_new");
  p.alibi_slopes = make_floats_view(tensor("alibi_slopes"));
  p.sinks = make_floats_view(tensor("sinks"));
  p.scale = spec.attr("scale").cast<float>();
  const py::object cap = spec.attr("softcap");
  if (!cap.is_none()) p.softcap = cap.cast<float>();
  p.window_left = window("window_left");
  p.window_right = window("window_right");
  return {q.device(), element, p, spec.attr("batch_invariant").cast<bool>()};
}

// `tensors` is an AttentionTensors. If `scratch` is None, the launch only makes a plan.
void launch_attention(const Attention& attention, const py::tuple& tensors, py::handle scratch,
                      uintptr_t flag, int code, uintptr_t stream) {
  if (tensors.size() != size_t(TensorIndex::Count)) {
    throw std::invalid_argument("tensors must have " + std::to_string(int(TensorIndex::Count)) +
                                " entries, got " + std::to_string(tensors.size()));
  }
  const auto tensor = [&](TensorIndex index) {
    return py::handle(PyTuple_GET_ITEM(tensors.ptr(), int(index)));
  };
  AttentionParams p = attention.params();
  p.q.data = get_address(tensor(TensorIndex::Q), "q", 16);
  p.table.data = get_address(tensor(TensorIndex::BlockTable));
  p.seq_lens.data = get_address(tensor(TensorIndex::SeqLens));
  p.cu_seqlens_q.data = get_address(tensor(TensorIndex::CuSeqlensQ));
  p.table_offsets.data = get_address(tensor(TensorIndex::TableOffsets));
  p.q_offsets.data = get_address(tensor(TensorIndex::QOffsets));
  p.kv_starts.data = get_address(tensor(TensorIndex::KvStarts));
  p.alibi_slopes.data = get_address(tensor(TensorIndex::AlibiSlopes));
  p.sinks.data = get_address(tensor(TensorIndex::Sinks));
  p.tree_mask.data = get_address(tensor(TensorIndex::TreeMask));
  bind_cache(p.k, tensor(TensorIndex::K), tensor(TensorIndex::KScale), "the keys");
  bind_cache(p.v, tensor(TensorIndex::V), tensor(TensorIndex::VScale), "the values");
  p.k_new.data = get_address(tensor(TensorIndex::KNew), "k_new", 16);
  p.v_new.data = get_address(tensor(TensorIndex::VNew), "v_new", 16);
  p.plan = reinterpret_cast<int*>(get_address(tensor(TensorIndex::Plan), "plan", 16));
  p.out.data = get_address(tensor(TensorIndex::Out), "out", 16);
  p.lse = reinterpret_cast<float*>(get_address(tensor(TensorIndex::Lse)));
  p.partials = reinterpret_cast<float*>(get_address(scratch));
  p.planning = scratch.is_none();
  p.error = make_error_flag(flag, code);
  attention.launch(p, as_stream(stream));
}

py::tuple get_tensor_names() {
  py::list names;
  for (int index = 0; index < int(TensorIndex::Count); ++index) {
    names.append(get_tensor_name(TensorIndex(index)));
  }
  return py::tuple(names);
}

py::dict describe_instance(const Instance& instance) {
  const Tuning& t = instance.tuning;
  const char* const storage =
      t.storage == Storage::Packed ? "packed" : get_format_traits(t.storage).storage_name;
  return py::dict("arch"_a = t.arch, "mainloop"_a = t.uses_wgmma() ? "wgmma" : "mma.sync",
                  "dtype"_a = instance.element == ElementType::Half ? "float16" : "bfloat16",
                  "storage"_a = storage, "key_dim"_a = t.key_dim - t.pad_dim,
                  "value_dim"_a = t.value_dim - t.pad_dim, "rows"_a = t.prefill_shape().row_count(),
                  "keys"_a = t.prefill_shape().key_count, "converts_loads"_a = t.converts_loads(),
                  "shared_bytes"_a = instance.shared_bytes);
}

// `out_spec` is the TensorSpec of `out`. The inputs have its shape, so only their strides are read.
void launch_merge(const py::sequence& outs, const py::sequence& lses, int count,
                  py::object out_spec, py::handle out, py::handle lse, uintptr_t stream) {
  const TensorSpec shape(std::move(out_spec));
  MergeParams p{};
  p.count = count;
  const bool concatenated = count > kMaxSeparateParts;
  p.token_count = shape.size(0, "the number of tokens", INT32_MAX / (concatenated ? count : 1));
  p.head_count = shape.size(1, "the number of heads");
  p.head_dim = shape.size(2, "the head size");
  const auto strides = [&](py::handle tensor, int bytes) {
    const py::tuple all = tensor.attr("stride")();
    return std::make_pair(p.token_count > 1 || concatenated ? bytes * all[0].cast<uint64_t>() : 0,
                          p.head_count > 1 ? bytes * all[1].cast<uint64_t>() : 0);
  };
  for (int i = 0; i < (concatenated ? 1 : count); ++i) {
    const py::object part = outs[i];
    const py::object part_lse = lses[i];
    const auto rows = strides(part, 2);
    const auto floats = strides(part_lse, 4);
    p.parts[i] = {{get_address(part, "outs", 16), check_stride_alignment("outs", rows.first, 16),
                   check_stride_alignment("outs", rows.second, 16)},
                  {get_address(part_lse), floats.first, floats.second}};
  }
  p.out = {get_address(out, "out", 16), uint64_t{2} * p.head_count * p.head_dim,
           uint64_t{2} * p.head_dim};
  p.lse = reinterpret_cast<float*>(get_address(lse));
  merge_states(shape.device(), get_element_type(shape), p, as_stream(stream));
}

}  // namespace

void bind_attention(py::module_& module) {
  module.attr("max_separate_parts") = kMaxSeparateParts;
  module.attr("attention_tensor_names") = get_tensor_names();
  py::class_<Attention>(module, "Attention")
      .def(py::init(&prepare_attention))
      .def("scratch_bytes", &Attention::scratch_bytes)
      .def_property_readonly("plan_size", &Attention::plan_size)
      .def("describe",
           [](const Attention& self) {
             py::dict description = describe_instance(self.instance());
             description["low_latency_decode"] = self.uses_low_latency_decode(self.params());
             description["mla"] = self.uses_mla(self.params());
             return description;
           })
      .def("launch", &launch_attention);
  module.def("merge_states", &launch_merge);
  module.def("instances", [] {
    py::list all;
    for (const Instance& instance : get_instances()) all.append(describe_instance(instance));
    return all;
  });
}

}  // namespace pagedkv
