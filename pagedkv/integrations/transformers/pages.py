"""The placeholder tensors that the paged cache returns instead of its keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import pagedkv
from pagedkv.integrations.common.reports import run_without_reports
from pagedkv.integrations.flash_attn.append import compute_slots
from pagedkv.ops.attention import as_rows


class LayerBlocks(NamedTuple):
    """A layer's cache tensors and block table."""

    k_pool: Tensor
    v_pool: Tensor
    table: Tensor
    kv_format: str | None
    may_share_prefixes: bool = False  # rows of the table may share a prefix


@dataclass
class History:
    """A layer's keys and values as they are after one update."""

    blocks: LayerBlocks
    skipped_count: int  # tokens in the table before the first of these
    token_count: int
    dtype: torch.dtype
    unwritten: tuple[Tensor, Tensor] | None = None  # the last states, for attention to append
    unwritten_count: int = 0

    def write(self) -> None:
        """Write the unwritten states. An earlier op's error stays pending for the next op."""
        if self.unwritten is not None:
            run_without_reports(self._write_states, self.unwritten)
            self.unwritten = None

    def gather(self) -> list[Tensor]:
        """Return copies of the keys and values, `[batch, heads, tokens, head_dim]`."""
        self.write()
        return run_without_reports(self._gather_states)

    def _write_states(self, new_states: tuple[Tensor, Tensor]) -> None:
        k_pool, v_pool, _, kv_format, _ = self.blocks
        k, v = (as_rows(states, heads_first=True) for states in new_states)
        slots = self._compute_last_slots(self.unwritten_count)
        pagedkv.write_kv(k, v, k_pool, v_pool, slots, kv_format=kv_format)

    def _gather_states(self) -> list[Tensor]:
        k_pool, v_pool, table, kv_format, _ = self.blocks
        slots = self._compute_last_slots(self.token_count)
        batch_axes = (len(table), self.token_count)
        gathered = pagedkv.gather_kv(k_pool, v_pool, slots, dtype=self.dtype, kv_format=kv_format)
        return [rows.unflatten(0, batch_axes).transpose(1, 2).contiguous() for rows in gathered]

    def _compute_last_slots(self, count: int) -> Tensor:
        table = self.blocks.table
        end = self.skipped_count + self.token_count
        positions = torch.arange(end - count, end, device=table.device).expand(len(table), -1)
        return compute_slots(positions, table, self.blocks.k_pool)


class Pages(Tensor):
    """A placeholder for the keys or the values of a `History`.

    pagedkv's attention reads the blocks in place. Any other op, such as a model's computation
    between the cache update and attention, first gathers the real tensor.
    """

    __slots__ = ("gathered", "history", "index_in_pair")  # each layer makes two in each step

    history: History
    gathered: list[Tensor]  # empty, or the keys and the values; both placeholders share it
    index_in_pair: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def as_tensor(self) -> Tensor:
        if not self.gathered:
            self.gathered += self.history.gather()
        return self.gathered[self.index_in_pair]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Pages, Pages.as_tensor, (args, kwargs or {}))
        return op(*args, **kwargs)


def create_pages(history: History, k_states: Tensor, v_states: Tensor) -> tuple[Pages, Pages]:
    """Return placeholders for `history`, shaped like the states except for the token count."""
    batch_size, head_count, _, head_dim = k_states.shape
    k_shape = (batch_size, head_count, history.token_count, head_dim)
    v_shape = (batch_size, head_count, history.token_count, v_states.shape[3])
    create_wrapper = Tensor._make_wrapper_subclass
    dtype = history.dtype
    device = k_states.device
    # Default strides, offset and memory format. By position, since keywords take longer to parse.
    keys = create_wrapper(Pages, k_shape, None, None, None, dtype, torch.strided, device)
    values = create_wrapper(Pages, v_shape, None, None, None, dtype, torch.strided, device)
    keys.history = values.history = history
    keys.gathered = values.gathered = []
    keys.index_in_pair, values.index_in_pair = 0, 1
    return keys, values
