"""Every private interface of torch.compile that this package uses.

torch has no public hook that receives one graph before AOTAutograd and works with every backend.
"""

from __future__ import annotations

import operator
from typing import Any, Callable

import torch
from torch._dynamo import symbolic_convert
from torch.fx import GraphModule, Node

from pagedkv.ops.registration import TORCH_RELEASE

_STATIC_INPUT_TYPE = "_dynamo_static_input_type"
_CUDA_GRAPH_ALIGNMENT = 16


def add_graph_pass(graph_pass: Callable[[GraphModule], None]) -> None:
    """Run `graph_pass` once on the graph that Dynamo is tracing, if any, before its backend.

    An exported graph is left unchanged, since it must load in another process.
    """
    output_graph = _get_output_graph()
    if output_graph is None or output_graph.export:
        return
    if TORCH_RELEASE >= (2, 7) and torch.compiler.is_exporting():
        return
    if graph_pass not in output_graph.register_finalizer_fns:
        output_graph.add_graph_finalizer(graph_pass)


def get_example_value(node: Node) -> Any:
    """Return the result of `node` on fake tensors, which alias as the real tensors do."""
    return node.meta.get("example_value")


def clear_example_value(node: Node) -> None:
    node.meta["example_value"] = None


def has_data_dependent_result(node: Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))


def mark_static_input(node: Node) -> None:
    """Make CUDA graphs use the memory of input `node`, and record again if its address changes.

    Inductor copies every other input into a buffer of the CUDA graph.
    """
    attributes = dict(node.meta.get("tensor_dict", {}))
    attributes.setdefault(_STATIC_INPUT_TYPE, "unguarded")
    node.meta["tensor_dict"] = attributes


def find_input_copy_cause(node: Node) -> str | None:
    """Return the setting under which the backend replaces input `node` despite the static mark."""
    if getattr(_get_output_graph().compiler_fn, "_compiler_name", None) == "cudagraphs":
        return 'backend="cudagraphs"'
    is_static = node.op == "get_attr" or _STATIC_INPUT_TYPE in node.meta.get("tensor_dict", {})
    if is_static and _is_inductor_option_set("freezing"):
        return "freezing, which treats a module's tensors as constants"
    if _is_inductor_option_set("triton.cudagraphs"):
        tensor = get_example_value(node)
        if tensor.storage_offset() * tensor.element_size() % _CUDA_GRAPH_ALIGNMENT != 0:
            return f"CUDA graphs, which copy an input not aligned to {_CUDA_GRAPH_ALIGNMENT} bytes"
        if TORCH_RELEASE < (2, 5) and not is_static:
            return "CUDA graphs, which need torch._dynamo.mark_static_address in torch 2.4"
    return None


def _get_output_graph() -> Any:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return None if translator is None else translator.output


def _is_inductor_option_set(name: str) -> bool:
    """The `mode` and `options` of torch.compile reach Inductor's config only after the pass."""
    from torch._inductor import config

    wrapper = _get_output_graph().compiler_fn
    backend = getattr(wrapper, "_torchdynamo_orig_backend", None)
    if backend is None:  # its name in older releases
        backend = getattr(wrapper, "_torchdynamo_orig_callable", None)
    options = getattr(backend, "config", None)
    if isinstance(options, dict) and name in options:
        return bool(options[name])
    return bool(operator.attrgetter(name)(config))
