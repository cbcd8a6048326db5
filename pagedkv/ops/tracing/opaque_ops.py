"""Custom ops that each run one node of a Dynamo graph, with the views that it takes of pools.

Such an op receives the graph's inputs themselves, so the compiler has no view to materialise, and
the storage offsets are those of the current call. Its schema declares no write to a pool. It
declares a write to a token instead, which keeps the ops of one graph in program order.
"""

from __future__ import annotations

import hashlib
from typing import Any, Callable, Collection

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from pagedkv.ops import registration
from pagedkv.ops.tracing import dynamo, views
from pagedkv.ops.tracing.accesses import SCHEMA_TYPES, Access, get_node_storages

_NAMESPACE = "pagedkv_compiled"
_library = torch.library.Library(_NAMESPACE, "DEF")

# Without a tag, Inductor in torch 2.6 passes a contiguous copy of an input with permuted strides.
_STRIDE_TAG = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)

# By the digest of the source code, then by the called functions, which may have equal names.
_defined_ops: dict[str, dict[tuple, Any]] = {}


def create_token(graph: Graph, device: torch.device) -> Node:
    """Insert the allocation of a token. No kernel accesses its one element."""
    return graph.call_function(torch.empty, (1,), {"dtype": torch.float32, "device": device})


def consume_token(graph: Graph, token: Node) -> None:
    """Insert a use of `token`, without which the ops that write it would be dead code."""
    graph.call_function(_CONSUME_TOKEN, (token,))


def make_node_opaque(
    node: Node, access: Access, token: Node, pools: Collection[StorageWeakRef]
) -> None:
    """Turn `node` into a call of an opaque op with the same effect and results."""
    if access.returned_argument is not None:
        # An op may not return an alias, and the argument itself is equivalent.
        node.replace_all_uses_with(access.returned_argument)
        dynamo.clear_example_value(node)
    subgraph, arguments = _extract_subgraph(node, access, pools)
    parameters = ["Tensor(a!) token"]
    for index, argument in enumerate(arguments):
        schema_type = SCHEMA_TYPES[type(dynamo.get_example_value(argument))]
        if get_node_storages(argument) & access.written_storages.difference(pools):
            schema_type += f"(a{index}!)"
        parameters.append(f"{schema_type} argument_{index}")
    signature = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * access.result_count)})"
    node.target = _get_op(_get_label(node), signature, subgraph)
    node.op = "call_function"
    node.args = (token, *arguments)
    node.kwargs = {}


def _extract_subgraph(
    node: Node, access: Access, pools: Collection[StorageWeakRef]
) -> tuple[Graph, list[Node]]:
    """Return a graph of `node` and its views of `pools`, and the nodes that are its arguments."""
    subgraph = Graph()
    last_placeholder = subgraph.placeholder("token")
    copies: dict[Node, Node] = {}
    arguments: list[Node] = []

    def copy_call(call: Node) -> Node:
        args, kwargs = torch.fx.node.map_arg((call.args, call.kwargs), copy_argument)
        return subgraph.create_node(call.op, call.target, args, kwargs)

    def copy_view(view: Node) -> Node:
        static_view = views.find_static_view(view)
        if static_view is None:
            return copy_call(view)
        base = copy_argument(static_view.base)
        return subgraph.call_function(views.create_view, (base, *static_view[1:]))

    def copy_argument(argument: Node) -> Node:
        nonlocal last_placeholder
        if argument in copies:
            return copies[argument]
        if argument.all_input_nodes and not get_node_storages(argument).isdisjoint(pools):
            copies[argument] = copy_view(argument)
        else:
            with subgraph.inserting_after(last_placeholder):
                last_placeholder = subgraph.placeholder(f"argument_{len(arguments)}")
            copies[argument] = last_placeholder
            arguments.append(argument)
        return copies[argument]

    result = copy_call(node)
    subgraph.output(result if access.result_count else None)
    return subgraph, arguments


def _get_label(node: Node) -> str:
    """Return a name for profiles and generated code, such as `write_kv` or `sum`."""
    name = getattr(node.target, "__name__", str(node.target)).split(".")[0].strip("_")
    return name if name.isidentifier() else "call"


def _get_op(label: str, signature: str, subgraph: Graph) -> Any:
    """Define the op on first use. Its name is a digest, since torch's disk caches key on names."""
    module = GraphModule(torch.nn.Module(), subgraph)
    digest = hashlib.sha256((signature + module.code).encode()).hexdigest()[:16]
    variants = _defined_ops.setdefault(digest, {})
    targets = tuple(node.target for node in subgraph.nodes)
    if targets not in variants:
        name = f"{label}_{digest}_{len(variants)}"
        variants[targets] = _define_op(name, signature, _inline_kernels(subgraph), module.forward)
    return variants[targets]


def _inline_kernels(subgraph: Graph) -> Any:
    """Return `subgraph` as a function that does not enter the dispatcher again for our ops."""
    inlined = Graph()
    inlined.output(inlined.graph_copy(subgraph, {}))
    for node in inlined.nodes:
        if node.target in registration.KERNELS and not node.kwargs:
            node.target = _create_named_function(registration.KERNELS[node.target])
    return GraphModule(torch.nn.Module(), inlined).forward


def _create_named_function(kernel: Callable[..., None]) -> Callable[..., None]:
    """FX calls a function by its `__name__`, which a `functools.partial` lacks."""

    def run_kernel(*arguments: Any) -> None:
        kernel(*arguments)

    return run_kernel


def _define_op(name: str, signature: str, kernel: Any, fake_kernel: Any) -> Any:
    _library.define(name + signature, tags=(_STRIDE_TAG,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake_kernel, lib=_library)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _ignore_token(token: torch.Tensor) -> None:
    """The kernel of `consume_token`, which exists only as a dependency."""


_CONSUME_TOKEN = _define_op("consume_token", "(Tensor token) -> ()", _ignore_token, _ignore_token)
# Not an effect token: Inductor in torch 2.6 eliminates those as dead code.
torch.fx.node.has_side_effect(_CONSUME_TOKEN)
