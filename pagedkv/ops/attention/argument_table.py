"""The arguments of an attention call, each declared once.

Below the public ops, a call is a list of inputs and a tuple of options, because passing this many
keywords would add to every call's host time. Their order is that of the tables here. The op
schemas, the plan signature and all indices follow from them, and a test compares `build_request`,
`AttentionTensors` and the extension's `TensorIndex` with them.
"""

from __future__ import annotations

from typing import NamedTuple


class TensorArgument(NamedTuple):
    field: str  # of `AttentionTensors`
    is_required: bool = False  # by the torch ops' schemas
    is_in_plan_signature: bool = False  # a plan depends on whether the tensor is given
    paged_name: str | None = None  # the caller's name, where that is not `field`
    varlen_name: str | None = None
    schema_name: str | None = None  # in the torch ops, where an option has the caller's name


class OptionArgument(NamedTuple):
    name: str  # a parameter of `build_attention_spec`, or "backend"
    schema_type: str | None  # None: the torch ops do not take it
    plan_label: str | None = None  # its name in error messages, if a plan depends on it


TENSORS = (
    TensorArgument("q", is_required=True),
    TensorArgument("k", is_required=True, paged_name="k_cache"),
    TensorArgument("v", is_required=True, paged_name="v_cache"),
    TensorArgument("block_table"),
    TensorArgument("seq_lens"),
    TensorArgument("cu_seqlens_q", is_in_plan_signature=True),
    TensorArgument("table_offsets", is_in_plan_signature=True, varlen_name="cu_seqlens_k"),
    TensorArgument("q_offsets", is_in_plan_signature=True),
    TensorArgument("kv_starts", is_in_plan_signature=True),
    TensorArgument("alibi_slopes"),
    TensorArgument("sinks"),
    TensorArgument("tree_mask", is_in_plan_signature=True),
    TensorArgument("k_scale", schema_name="k_scales"),
    TensorArgument("v_scale", schema_name="v_scales"),
    TensorArgument("k_new"),
    TensorArgument("v_new"),
    # The last three are results. The inputs of a call end before `lse`.
    TensorArgument("plan"),
    TensorArgument("out"),
    TensorArgument("lse"),
)
OPTIONS = (
    OptionArgument("scale", "float?"),
    OptionArgument("window_left", "int?", plan_label="left window"),
    OptionArgument("window_right", "int?", plan_label="right window"),
    OptionArgument("softcap", "float?", plan_label="softcap"),
    OptionArgument("kv_format", "str?", plan_label="kv_format"),
    OptionArgument("k_scale", "float?"),
    OptionArgument("v_scale", "float?"),
    OptionArgument("batch_invariant", "bool", plan_label="batch_invariant"),
    OptionArgument("metadata_form", None),
    OptionArgument("backend", "str?"),
)

TENSOR_INDEX = {tensor.field: index for index, tensor in enumerate(TENSORS)}
OPTION_INDEX = {option.name: index for index, option in enumerate(OPTIONS)}

_INPUTS = TENSORS[: TENSOR_INDEX["lse"]]
PAGED_NAMES = tuple(tensor.paged_name or tensor.field for tensor in _INPUTS)
# For each op, the caller's names of its inputs.
NAMES = {
    "paged_attention": PAGED_NAMES,
    "plan": PAGED_NAMES,
    "varlen_attention": tuple(tensor.varlen_name or tensor.field for tensor in _INPUTS),
}


def build_schema(op: str, written_names: tuple[str, ...]) -> str:
    """Return the parameters of a torch op. The first of `written_names` is its main result."""
    parameters = []
    for index, (tensor, name) in enumerate(zip(TENSORS, (*NAMES[op], "lse"))):
        tensor_type = f"Tensor(a{index}!)" if name in written_names else "Tensor"
        if not tensor.is_required and name != written_names[0]:
            tensor_type += "?"
        parameters.append(f"{tensor_type} {tensor.schema_name or name}")
    for option in OPTIONS:
        if option.schema_type is not None:
            parameters.append(f"{option.schema_type} {option.name}")
    return ", ".join([*parameters, "str? plan_backend"])
