"""Attention masks as lengths, starts and windows. All layers of a forward pass share one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagedkv.ops.attention import Window

_CONTEXT = 'with attn_implementation="pagedkv"'
_NOT_A_TENSOR_ERROR = (
    f'this model computes with its mask, which is not a tensor {_CONTEXT}; use "eager"'
)


class MaskMetadata(NamedTuple):
    """A mask as metadata of `paged_attention`, for one device and one offset in the table."""

    seq_lens: Tensor
    cu_seqlens_q: Tensor | None
    q_offsets: Tensor | None
    kv_starts: Tensor | None
    can_append: bool  # no row has padding after its tokens, so attention can append
    plans: dict


@dataclass
class Mask:
    """A mask without a tensor. Position 0 is the first of the keys that the cache returns."""

    query_count: int
    key_count: int
    first_query: int
    token_ranges: list[tuple[int, int]]  # the start and end of each row, without its padding
    causal: bool
    window: Window
    _metadata: dict[tuple[int, torch.device], MaskMetadata] = field(default_factory=dict)

    ndim = 4  # tells transformers that this mask is already prepared

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{_NOT_A_TENSOR_ERROR} (it accessed .{name})")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise ValueError(_NOT_A_TENSOR_ERROR)

    def get_metadata(self, skipped_count: int, device: torch.device) -> MaskMetadata:
        """Return the metadata on `device`. The table has `skipped_count` keys before position 0."""
        metadata = self._metadata.get((skipped_count, device))
        if metadata is None:
            metadata = self._create_metadata(skipped_count, device)
            self._metadata[skipped_count, device] = metadata
        return metadata

    def _create_metadata(self, skipped_count: int, device: torch.device) -> MaskMetadata:
        batch_size = len(self.token_ranges)
        starts, ends = (
            [bound + skipped_count for bound in bounds] for bounds in zip(*self.token_ranges)
        )
        offsets = [row * self.query_count for row in range(batch_size + 1)]
        is_shifted = any(end != self.first_query + self.query_count for _, end in self.token_ranges)
        lists = (
            ends,
            offsets if self.query_count != 1 else [],
            [self.first_query + skipped_count] * batch_size if is_shifted else [],
            starts if any(starts) else [],
        )
        concatenated = torch.tensor(sum(lists, []), dtype=torch.int32, device=device)
        seq_lens, *optional = concatenated.split(list(map(len, lists)))
        cu_seqlens_q, q_offsets, kv_starts = (
            tensor if len(tensor) else None for tensor in optional
        )
        can_append = all(end == self.key_count for _, end in self.token_ranges)
        return MaskMetadata(seq_lens, cu_seqlens_q, q_offsets, kv_starts, can_append, {})


def _find_token_ranges(mask: Tensor) -> list[tuple[int, int]]:
    """Return the range of the ones in each row of `mask`, `[batch, keys]`."""
    ones = mask.int()
    counts = torch.stack([ones.argmax(1), ones.flip(1).argmax(1), ones.sum(1)], dim=1)
    token_ranges = []
    for row, (left_padding, right_padding, token_count) in enumerate(counts.tolist()):
        if token_count and left_padding + token_count + right_padding != mask.shape[1]:
            raise ValueError(
                f"attention_mask must have contiguous ones in each row {_CONTEXT}, got zeros "
                f'between ones in row {row}; to generate, pad with padding_side="left"'
            )
        token_ranges.append((left_padding, left_padding + token_count))
    return token_ranges


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Mask:
    """Return a `Mask`. The parameters are those of transformers' `AttentionMaskInterface`.

    transformers sets `allow_is_causal_skip` or `allow_is_bidirectional_skip` exactly when no other
    mask function is combined with the plain pattern, so these flags identify the pattern.
    """
    if isinstance(attention_mask, Mask):
        return attention_mask
    causal = allow_is_causal_skip
    if isinstance(q_offset, Tensor) or (causal and q_offset + q_length != kv_offset + kv_length):
        raise ValueError(
            f"the cache must be the default one {_CONTEXT}, got a static cache; omit "
            "cache_implementation"
        )
    if not causal and not allow_is_bidirectional_skip:
        raise ValueError(
            f"the mask must be causal, sliding or bidirectional {_CONTEXT}, got another pattern, "
            'as for packed sequences, image tokens or a static cache; use "sdpa"'
        )
    is_chunked = local_size and local_size == getattr(config, "attention_chunk_size", None)
    if is_chunked and kv_offset + kv_length > local_size:  # type: ignore[operator]
        raise ValueError(
            f"chunked attention must stay within its first {local_size} tokens {_CONTEXT}, got "
            f'{kv_offset + kv_length}; use "sdpa"'
        )
    if attention_mask is None:
        token_ranges = [(0, kv_length)] * batch_size
    elif attention_mask.dim() != 2 or len(attention_mask) not in (1, batch_size):
        raise ValueError(
            f"attention_mask must be [{batch_size}, tokens] {_CONTEXT}, got "
            f"{list(attention_mask.shape)}"
        )
    else:
        key_mask = attention_mask[:, kv_offset : kv_offset + kv_length]
        token_ranges = _find_token_ranges(key_mask.expand(batch_size, -1))
    window: Window = local_size
    if not causal and local_size is not None:
        window = (local_size, local_size)
    return Mask(q_length, kv_length, q_offset - kv_offset, token_ranges, causal, window)
