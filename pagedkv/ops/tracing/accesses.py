"""Which storages a node of a Dynamo graph reads and writes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from pagedkv.ops.tracing import dynamo

# The schema type of each value that an opaque op can take.
SCHEMA_TYPES: dict[type, str] = {
    FakeTensor: "Tensor",
    torch.SymInt: "SymInt",
    int: "SymInt",
    torch.SymFloat: "float",
    float: "float",
    torch.SymBool: "bool",
    bool: "bool",
}


class UnsupportedNodeError(Exception):
    """A node cannot run inside an opaque op. The message completes "the node ..."."""


@dataclass
class Access:
    """The effect of one node on the elements of its arguments. Views and shapes have none."""

    storages: set[StorageWeakRef] = field(default_factory=set)  # read or written
    written_storages: set[StorageWeakRef] = field(default_factory=set)
    returned_argument: Node | None = None  # `self` of an in-place op
    result_count: int = 0  # newly allocated tensors


def get_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, which may be a nested sequence."""
    if isinstance(value, (list, tuple)):
        return [tensor for element in value for tensor in get_tensors(element)]
    return [value] if isinstance(value, Tensor) else []


def get_storages(value: Any) -> set[StorageWeakRef]:
    tensors = [tensor for tensor in get_tensors(value) if tensor.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def get_node_storages(*nodes: Node) -> set[StorageWeakRef]:
    return get_storages([dynamo.get_example_value(node) for node in nodes])


def bind_arguments(op: Any, args: tuple, kwargs: dict) -> Iterator[tuple[str, bool, Any]]:
    """Yield the name of each parameter of `op`, whether `op` writes it, and its argument."""
    for index, parameter in enumerate(op._schema.arguments):
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        argument = args[index] if index < len(args) else kwargs.get(parameter.name)
        yield parameter.name, is_written, argument


def get_example_arguments(node: Node) -> tuple[Any, Any]:
    args = map_arg(node.args, dynamo.get_example_value)
    return args, map_arg(node.kwargs, dynamo.get_example_value)


def analyze_node(node: Node) -> Access:
    """Run `node`, which has a tensor argument, on fake tensors and record its ATen ops."""
    if node.op == "call_module" or isinstance(node.target, HigherOrderOperator):
        raise UnsupportedNodeError("calls a module, a subgraph or a Triton kernel")
    if dynamo.has_data_dependent_result(node):
        raise UnsupportedNodeError("returns a number or a shape that depends on tensor elements")
    expected = dynamo.get_example_value(node)
    if expected is not None and not get_tensors(expected):
        return Access()  # a size or a stride

    access = Access()
    result = _run_node(node, _AccessRecorder(access))
    if not access.storages:
        return access
    if [t.dtype for t in get_tensors(result)] != [t.dtype for t in get_tensors(expected)]:
        raise UnsupportedNodeError("depends on autocast")
    written = [n for n in node.all_input_nodes if get_node_storages(n) & access.written_storages]
    outputs = get_tensors([expected, *map(dynamo.get_example_value, written)])
    if any(tensor.grad_fn is not None for tensor in outputs):
        raise UnsupportedNodeError("needs a gradient")
    for argument in node.all_input_nodes:
        value = dynamo.get_example_value(argument)
        if type(value) not in SCHEMA_TYPES:
            raise UnsupportedNodeError(f"takes an argument of type {type(value).__name__}")
        if value is result:
            access.returned_argument = argument
    if result is not None and access.returned_argument is None:
        access.result_count = _count_results(node, result)
    return access


def _count_results(node: Node, result: Any) -> int:
    tensors = get_tensors(result)
    is_flat = isinstance(result, Tensor) or 1 < len(tensors) == len(result)
    if not is_flat or get_storages(result) & get_node_storages(*node.all_input_nodes):
        raise UnsupportedNodeError("returns neither new tensors nor one of its arguments")
    return len(tensors)


def _run_node(node: Node, recorder: TorchDispatchMode) -> Any:
    args, kwargs = get_example_arguments(node)
    tensors: list[Any] = get_tensors([args, list(kwargs.values())])
    function: Any = node.target
    if node.op == "call_method":
        function = getattr(Tensor, function)
    # An inference tensor may be written only in inference mode.
    inference_mode = torch.inference_mode(any(tensor.is_inference() for tensor in tensors))
    # A compiled graph runs with autocast disabled.
    no_autocast = torch.autocast("cuda" if tensors[0].is_cuda else "cpu", enabled=False)
    try:
        with inference_mode, torch.no_grad(), no_autocast, tensors[0].fake_mode, recorder:
            return function(*args, **kwargs)
    except (AttributeError, RuntimeError) as error:
        raise UnsupportedNodeError(f"fails outside its context ({error})") from error


class _AccessRecorder(TorchDispatchMode):
    def __init__(self, access: Access) -> None:
        super().__init__()
        self.access = access

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a property such as `device`
            return op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            raise UnsupportedNodeError("changes the shape or strides of a tensor in place")
        # The schema of a composite op such as `reshape` does not say whether this call copies.
        with self:
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if _accesses_elements(op):
            for _, is_written, argument in bind_arguments(op, args, kwargs):
                self.access.storages |= get_storages(argument)
                if is_written:
                    self.access.written_storages |= get_storages(argument)
        return op(*args, **kwargs)


def _accesses_elements(op: Any) -> bool:
    name = op.overloadpacket.__name__
    uses_only_metadata = name.startswith(("new_", "sym_", "is_")) or name.endswith("_like")
    return not op.is_view and not (op.namespace == "aten" and uses_only_metadata)
