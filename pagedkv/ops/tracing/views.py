"""Replacing a chain of view ops by one `as_strided`, since an opaque op repeats it in each call."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from pagedkv.ops.tracing import dynamo
from pagedkv.ops.tracing.accesses import get_node_storages


class StaticView(NamedTuple):
    base: Node  # an input of the graph
    size: tuple[int, ...]
    stride: tuple[int, ...]
    relative_offset: int  # in elements, from the storage offset of `base`


def create_view(base: Tensor, size: tuple, stride: tuple, relative_offset: int) -> Tensor:
    """Dynamo does not guard on the storage offset of `base`, so it is read in each call."""
    return base.as_strided(size, stride, base.storage_offset() + relative_offset)


def find_static_view(node: Node) -> StaticView | None:
    """Describe the view `node`, unless it has a symbolic layout or another dtype than its base."""
    base = _find_base(node)
    view = dynamo.get_example_value(node)
    if base is None or not isinstance(view, Tensor):
        return None
    base_tensor = dynamo.get_example_value(base)
    offset, base_offset = view.storage_offset(), base_tensor.storage_offset()
    is_static = all(type(n) is int for n in (*view.shape, *view.stride(), offset, base_offset))
    if not is_static or view.dtype != base_tensor.dtype:
        return None
    return StaticView(base, tuple(view.shape), view.stride(), offset - base_offset)


def _find_base(node: Node) -> Node | None:
    storages = get_node_storages(node)
    while node.all_input_nodes:
        parents = [n for n in node.all_input_nodes if get_node_storages(n) & storages]
        # The offset that `as_strided` takes is absolute.
        if len(parents) != 1 or "as_strided" in str(node.target):
            return None
        node = parents[0]
    return node
