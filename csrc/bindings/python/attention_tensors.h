// The order of an attention call's tensors. It must be that of the fields of the Python
// `AttentionTensors`, which can be compared with `_C.attention_tensor_names`.
#pragma once

namespace pagedkv {

enum class TensorIndex {
  Q,
  K,
  V,
  BlockTable,
  SeqLens,
  CuSeqlensQ,
  TableOffsets,
  QOffsets,
  KvStarts,
  AlibiSlopes,
  Sinks,
  TreeMask,
  KScale,
  VScale,
  KNew,
  VNew,
  Plan,
  Out,
  Lse,
  Count
};

constexpr const char* get_tensor_name(TensorIndex index) {
  switch (index) {
    case TensorIndex::Q:
      return "q";
    case TensorIndex::K:
      return "k";
    case TensorIndex::V:
      return "v";
    case TensorIndex::BlockTable:
      return "block_table";
    case TensorIndex::SeqLens:
      return "seq_lens";
    case TensorIndex::CuSeqlensQ:
      return "cu_seqlens_q";
    case TensorIndex::TableOffsets:
      return "table_offsets";
    case TensorIndex::QOffsets:
      return "q_offsets";
    case TensorIndex::KvStarts:
      return "kv_starts";
    case TensorIndex::AlibiSlopes:
      return "alibi_slopes";
    case TensorIndex::Sinks:
      return "sinks";
    case TensorIndex::TreeMask:
      return "tree_mask";
    case TensorIndex::KScale:
      return "k_scale";
    case TensorIndex::VScale:
      return "v_scale";
    case TensorIndex::KNew:
      return "k_new";
    case TensorIndex::VNew:
      return "v_new";
    case TensorIndex::Plan:
      return "plan";
    case TensorIndex::Out:
      return "out";
    case TensorIndex::Lse:
      return "lse";
    case TensorIndex::Count:
      break;
  }
  return "";
}

}  // namespace pagedkv
