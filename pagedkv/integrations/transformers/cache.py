"""The paged cache behind `generate`.

All rows of a batch have one length, padding included, so blocks need no allocator: row `r` writes
its tokens of table column `c` to block `c * batch + r`. Beam search reorders the table on the
device, and copies only the block that each row is still writing to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

import pagedkv
from pagedkv.integrations.transformers.pages import History, LayerBlocks, Pages, create_pages

_MIN_HEADROOM_TOKENS = 256


@dataclass
class CacheSettings:
    """The state that the layers of one cache share."""

    block_size: int
    kv_format: str | None = None
    length_after_pass: int | None = None  # of the forward pass that last requested a mask


class PagedLayer(CacheLayerMixin):
    """One layer's keys and values. With a `window`, blocks that have left it are released."""

    is_croppable = True

    def __init__(self, settings: CacheSettings, window: int | None) -> None:
        self.block_size = settings.block_size
        self.window = window
        self.is_sliding = window is not None
        self.record_past = False  # keep all blocks, so that `crop` can roll back
        self._settings = settings
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self._length = 0
        self._table_start = 0  # the position at which the table starts
        self._last_history: History | None = None
        self._settings.length_after_pass = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.batch_size, head_count, _, head_dim = key_states.shape
        self.dtype, self.device = key_states.dtype, key_states.device
        kv_format = self._settings.kv_format
        k_pool, v_pool = pagedkv.allocate_cache(
            *(0, self.block_size, head_count, head_dim),
            v_head_dim=value_states.shape[3],
            dtype=kv_format or self.dtype,
            device=self.device,
        )
        self._unshared_table = self._create_unshared_table(0)
        self._blocks = LayerBlocks(k_pool, v_pool, self._unshared_table, kv_format)
        self.is_initialized = True

    # Sizes, as transformers' built-in layers report them

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._get_first_visible_position(self._length)
        end = self._length + query_length
        self._settings.length_after_pass = end
        return end - first, first

    def _get_first_visible_position(self, position: int) -> int:
        return max(position - self.window + 1, 0) if self.window else 0

    # Writing and reading

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Pages, Pages]:
        batch_size, _heads, token_count, _head_dim = key_states.shape
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if batch_size != self.batch_size:
            raise ValueError(
                f"the batch must have the cache's {self.batch_size} rows, got {batch_size}"
            )
        self._flush_pending_write()
        first = self._get_first_visible_position(self._length)
        end = self._length + token_count
        if token_count != 1 or self._length % self.block_size == 0:
            self._ensure_capacity(self._table_start if self.record_past else first, end)
        skipped_count = first - self._table_start
        states = (key_states, value_states)
        history = History(self._blocks, skipped_count, end - first, self.dtype, states, token_count)
        # Within a forward pass attention follows, and appends the states in the same launch. Any
        # other caller may overwrite them before then.
        if end != self._settings.length_after_pass:
            history.write()
        self._length = end
        self._last_history = history
        return create_pages(history, key_states, value_states)

    @property
    def keys(self) -> Tensor | None:
        return self._gather()[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self._gather()[1] if self.is_initialized else None

    def _gather(self) -> list[Tensor]:
        self._flush_pending_write()
        first = self._get_first_visible_position(self._length)
        skipped_count = first - self._table_start
        token_count = self._length - first
        return History(self._blocks, skipped_count, token_count, self.dtype).gather()

    def _flush_pending_write(self) -> None:
        if self._last_history is not None:
            self._last_history.write()
            self._last_history = None

    def _create_unshared_table(self, column_count: int) -> Tensor:
        """Return the block table of a batch whose rows share no blocks."""
        blocks = torch.arange(column_count * self.batch_size, dtype=torch.int32, device=self.device)
        return blocks.view(column_count, self.batch_size).t().contiguous()

    def _ensure_capacity(self, first: int, end: int) -> None:
        """Resize the pools, if needed, to hold the positions from `first` up to `end`.

        The capacity grows geometrically, so that each token is copied only a few times.
        """
        block_size = self.block_size
        batch_size = self.batch_size
        old_blocks = self._blocks
        dropped_columns = (first - self._table_start) // block_size
        required_columns = -(-(end - self._table_start) // block_size) - dropped_columns
        headroom_columns = max(required_columns // 4, -(-_MIN_HEADROOM_TOKENS // block_size))
        column_count = required_columns + headroom_columns
        if dropped_columns + required_columns <= old_blocks.table.shape[1] <= 2 * column_count:
            return
        retained_columns = -(-(self._length - self._table_start) // block_size) - dropped_columns
        k_pool, v_pool = (
            pool.new_zeros(column_count * batch_size, *pool.shape[1:]) for pool in old_blocks[:2]
        )
        dropped_blocks = dropped_columns * batch_size
        retained_blocks = retained_columns * batch_size
        for pool, old_pool in ((k_pool, old_blocks.k_pool), (v_pool, old_blocks.v_pool)):
            pool[:retained_blocks] = old_pool[dropped_blocks : dropped_blocks + retained_blocks]
        self._unshared_table = self._create_unshared_table(column_count)
        table = self._unshared_table.clone()
        retained_table = old_blocks.table[:, dropped_columns : dropped_columns + retained_columns]
        table[:, :retained_columns] = retained_table - dropped_blocks
        self._blocks = old_blocks._replace(k_pool=k_pool, v_pool=v_pool, table=table)
        self._table_start += dropped_columns * block_size

    # Beams and rollbacks

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized and len(beam_idx) == self.batch_size:
            self._flush_pending_write()
            table = self._blocks.table.index_select(0, beam_idx.to(self.device))
            self._blocks = self._blocks._replace(table=table, may_share_prefixes=True)
            self._unshare_last_block()
        else:
            self.batch_select_indices(beam_idx)

    def activate_past_recording(self, *_: Any, **__: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """As in transformers, a negative argument is a count to remove, a positive one to keep."""
        count = int(tokens_to_remove)  # assisted decoding passes a tensor
        length = count if count > 0 else max(self._length + count, 0)
        if length >= self._length:
            return
        if self._get_first_visible_position(length) < self._table_start:
            raise RuntimeError(
                f"cannot crop to {length} tokens: those before {self._table_start} have left the "
                "sliding window; call activate_past_recording() on the cache beforehand"
            )
        self._flush_pending_write()
        self._length = length
        self._settings.length_after_pass = None
        self._unshare_last_block()

    def _unshare_last_block(self) -> None:
        """Give each row a private copy of the block that it will write to next."""
        column, filled_count = divmod(self._length - self._table_start, self.block_size)
        table = self._blocks.table
        batch_size = self.batch_size
        if filled_count:
            sources = table[:, column]
            targets = slice(column * batch_size, (column + 1) * batch_size)
            for pool in self._blocks[:2]:
                pool[targets] = pool.index_select(0, sources)
        table[:, column:] = self._unshared_table[:, column:]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep the rows in `indices`. The layout depends on the batch size, so this copies."""
        if self.is_initialized:
            self._flush_pending_write()
            old_blocks = self._blocks
            selected_table = old_blocks.table[torch.as_tensor(indices, device=self.device)]
            self.batch_size, column_count = selected_table.shape
            k_pool, v_pool = (pool[selected_table.t().flatten()] for pool in old_blocks[:2])
            self._unshared_table = self._create_unshared_table(column_count)
            self._blocks = LayerBlocks(
                k_pool, v_pool, self._unshared_table.clone(), old_blocks.kv_format
            )


def install_paged_layers(cache: Any, settings: CacheSettings) -> None:
    """Replace the attention layers of `cache`, an empty `DynamicCache`, with paged layers.

    They share `settings`. Other layer types, such as the state of linear attention, are unchanged.
    """
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            paged = PagedLayer(settings, getattr(layer, "sliding_window", None))
            paged.record_past = getattr(layer, "record_past", False)
            cache.layers[index] = paged
