"""Step: the metadata of one forward pass."""

from __future__ import annotations

from array import array
from typing import Iterable

import torch
from torch import Tensor

from pagedkv.paged_cache.growth import Batch


class PendingWrite:
    """What is known of the write of a step's keys and values.

    The cache does not see writes. But a write needs the step's `slots` or `block_table`, so it has
    not been launched while neither has been read.
    """

    may_have_started = False
    conflict: str | None = None  # the call that moved one of its blocks before that

    def start(self) -> None:
        if self.conflict is not None:
            raise RuntimeError(
                f"this Step is used too late: {self.conflict} has copied or overwritten a block "
                "before the step's keys and values were written to it; run a step before the "
                "calls that swap its sequences or that append to a fork of them"
            )
        self.may_have_started = True


class WriteTracker:
    """The last `PendingWrite` of each block in the cache."""

    def __init__(self, block_count: int) -> None:
        self._writes: list[PendingWrite | None] = [None] * block_count

    def record_write(self, blocks: Iterable[int]) -> PendingWrite:
        write = PendingWrite()
        for block in blocks:
            self._writes[block] = write
        return write

    def record_move(self, call_name: str, blocks: Iterable[int]) -> None:
        """Invalidate the steps that have yet to write to `blocks`, a copy's sources or targets."""
        for block in blocks:
            write = self._writes[block]
            if write is not None and not write.may_have_started:
                write.conflict = call_name


class Step:
    """The int32 tensors of one forward pass, from `PagedCache.append` or `empty_step`.

    Attributes:
        slots: `[tokens]`, for `write_kv`. Attention with `k_new` and `v_new` needs none.
        positions: `[tokens]`, each token's position in its sequence.
        block_table, seq_lens, cu_seqlens_q: for `paged_attention`.
    """

    def __init__(self, token_count: int, block_table: Tensor) -> None:
        row_count = block_table.shape[0]
        sizes = [token_count, token_count, row_count, row_count + 1]
        # The 1-D tensors are views of one buffer, so that one copy fills them.
        self._vectors = torch.empty(sum(sizes), dtype=torch.int32, device=block_table.device)
        views = self._vectors.split_with_sizes(sizes)
        self._slots, self.positions, self.seq_lens, self.cu_seqlens_q = views
        self._block_table = block_table
        self._write = PendingWrite()

    @property
    def slots(self) -> Tensor:
        self._write.start()
        return self._slots

    @property
    def block_table(self) -> Tensor:
        self._write.start()
        return self._block_table


def build_vectors(step: Step, batch: Batch, block_size: int) -> tuple[array, list[int]]:
    """Return the contents of `step._vectors`, and the blocks that the new tokens go to.

    The sequences of `batch` have their new blocks and their old lengths. Padding tokens get slot
    -1 and position 0, and padding sequences have no keys or queries.
    """
    slots = array("i")
    positions = array("i")
    seq_lens = array("i")
    cu_seqlens_q = array("i", [0])
    written_blocks = []
    for sequence, token_count in batch:
        position = sequence.length
        end = position + token_count
        while position < end:
            index, offset = divmod(position, block_size)
            block = sequence.blocks[index]
            written_blocks.append(block)
            slot = block * block_size + offset
            if token_count == 1:  # decode, where a range would double the time
                slots.append(slot)
                positions.append(position)
                break
            count = min(block_size - offset, end - position)
            slots.extend(range(slot, slot + count))
            positions.extend(range(position, position + count))
            position += count
        seq_lens.append(end)
        cu_seqlens_q.append(len(slots))

    padding_tokens = step.positions.shape[0] - len(slots)
    padding_rows = step.seq_lens.shape[0] - len(batch)
    cu_seqlens_q += array("i", [len(slots)]) * padding_rows
    seq_lens += array("i", [0]) * padding_rows
    slots += array("i", [-1]) * padding_tokens
    positions += array("i", [0]) * padding_tokens
    return slots + positions + seq_lens + cu_seqlens_q, written_blocks
