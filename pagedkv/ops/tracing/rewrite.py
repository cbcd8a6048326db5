"""The pass that makes a compiled graph access its caches in place.

A *pool* is a storage of the graph's inputs that one of our ops writes or takes as a cache. torch
turns a declared write into a copy and a write to that copy, and relies on Inductor to elide the
copy. That fails for views:

- Inductor writes in place to only one argument for each storage, and to no dtype view.
- AOTAutograd replaces inputs that may overlap by their base. It compiles their storage offsets
  into the graph without a guard, so a call for another layer writes the first layer.

This pass therefore hides all accesses to a pool from the compiler: our ops, and torch's own reads
and writes, become opaque ops that run in program order on the caller's memory.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, Iterator

import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from pagedkv.ops import registration
from pagedkv.ops.tracing import accesses, dynamo, opaque_ops
from pagedkv.ops.tracing.accesses import Access, UnsupportedNodeError, get_node_storages

_CACHE_PARAMETERS = ("k_cache", "v_cache", "caches", "sources", "targets")


@dataclass
class _Pool:
    inputs: list[Node]
    written_caches: list[torch.Tensor] = field(default_factory=list)
    blocker: str | None = None  # why its accesses cannot be made opaque


def schedule_rewrite() -> None:
    """Rewrite the graph that Dynamo is tracing, if any, once it is complete."""
    dynamo.add_graph_pass(_rewrite_graph)


def _rewrite_graph(module: GraphModule) -> None:
    pools = _find_pools(module)
    node_accesses = _analyze_accesses(module, pools)
    for storage, pool in list(pools.items()):
        if pool.blocker is not None:
            _check_declared_writes(pools.pop(storage))
    if registration.OLD_INDUCTOR:
        _check_old_inductor_writes(module, pools)
    nodes = [node for node, access in node_accesses.items() if access.storages & pools.keys()]
    if not nodes:
        return

    inputs = [node for pool in pools.values() for node in pool.inputs]
    for node in inputs:
        dynamo.mark_static_input(node)
    # A host tensor in a GPU's graph would disable CUDA graphs.
    devices = [dynamo.get_example_value(node).device for node in inputs]
    device = max(devices, key=lambda device: device.type != "cpu")
    with module.graph.inserting_before(nodes[0]):
        token = opaque_ops.create_token(module.graph, device)
    for node in nodes:
        opaque_ops.make_node_opaque(node, node_accesses[node], token, pools)
    with module.graph.inserting_after(nodes[-1]):
        opaque_ops.consume_token(module.graph, token)
    module.recompile()


def _find_calls(module: GraphModule) -> Iterator[list[tuple[str, bool, Any]]]:
    """Yield the bound arguments of each call of our ops, in subgraphs too."""
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.nodes:
                if node.op == "call_function" and node.target in registration.KERNELS:
                    op = getattr(node.target, "default", node.target)
                    yield list(accesses.bind_arguments(op, *accesses.get_example_arguments(node)))


def _find_pools(module: GraphModule) -> dict[StorageWeakRef, _Pool]:
    inputs: dict[StorageWeakRef, list[Node]] = {}
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            for storage in get_node_storages(node):
                inputs.setdefault(storage, []).append(node)
    pools: dict[StorageWeakRef, _Pool] = {}
    for call in _find_calls(module):
        for name, is_written, argument in call:
            is_cache = name in _CACHE_PARAMETERS
            if not is_cache and not is_written:
                continue
            for tensor in accesses.get_tensors(argument):
                for storage in accesses.get_storages(tensor) & inputs.keys():
                    pool = pools.setdefault(storage, _Pool(inputs[storage]))
                    if is_cache and is_written:
                        pool.written_caches.append(tensor)
    return pools


def _analyze_accesses(
    module: GraphModule, pools: dict[StorageWeakRef, _Pool]
) -> dict[Node, Access]:
    """Return the accesses of the nodes that take a pool, and set the blocker of each pool."""
    for pool in pools.values():
        for node in pool.inputs:
            cause = dynamo.find_input_copy_cause(node)
            if cause is not None:
                pool.blocker = f"the graph is compiled with {cause}"
    node_accesses = {}
    for node in module.graph.nodes:
        storages = get_node_storages(*node.all_input_nodes) & pools.keys()
        if node.op == "output" or not storages:
            continue
        try:
            node_accesses[node] = accesses.analyze_node(node)
        except UnsupportedNodeError as error:
            for storage in storages:
                pools[storage].blocker = f"`{node.name}` takes the same storage and {error}"
    return node_accesses


def _check_declared_writes(pool: _Pool) -> None:
    """A blocked pool keeps its declared writes. Reject those that torch is known to copy."""
    if not pool.written_caches:
        return
    first_input = dynamo.get_example_value(pool.inputs[0])
    has_dtype_view = any(cache.dtype != first_input.dtype for cache in pool.written_caches)
    message = (
        f"pagedkv cannot guarantee an in-place write to the cache in `{pool.inputs[0].name}` under "
        f"torch.compile, because {pool.blocker}. Avoid that in this graph, or call the op that "
        "writes the cache outside the compiled function"
    )
    if len(pool.inputs) > 1 or first_input.storage_offset() != 0 or has_dtype_view:
        raise ValueError(f"{message}; torch would copy the storage of this view in each call")
    warnings.warn(f"{message}; torch may copy the cache in each call", stacklevel=1)


def _check_old_inductor_writes(module: GraphModule, pools: dict[StorageWeakRef, _Pool]) -> None:
    """Reject declared writes to views, which Inductor before torch 2.6 can miscompile."""
    for call in _find_calls(module):
        written_storages: set[StorageWeakRef] = set()
        for name, is_written, argument in call:
            for tensor in accesses.get_tensors(argument if is_written else None):
                storages = accesses.get_storages(tensor) - pools.keys()
                if storages and (tensor.storage_offset() != 0 or storages & written_storages):
                    raise ValueError(
                        f"{name} must start its own storage to be written under torch.compile "
                        "before torch 2.6, unless it is a view of an input of the graph, got "
                        f"storage_offset={tensor.storage_offset()}; allocate it outside the "
                        "compiled function, or use separate tensors"
                    )
                written_storages |= storages
