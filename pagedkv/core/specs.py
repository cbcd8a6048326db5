"""Descriptions of tensors and calls, from which a backend prepares a kernel. They hold no data."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pagedkv.core.kv_formats import FP8_FORMATS, INTEGER_FORMATS


@functools.lru_cache(maxsize=None)
def get_element_size(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device="meta").element_size()


class TensorSpec(NamedTuple):
    """A tensor without its data. Strides count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class CacheSpec:
    """Keys or values in any layout. Channel `c` of a token is stored at

        block * block_stride + token * token_stride + head * head_stride
        + c // vector_width * vector_stride + c % vector_width

    The usual layouts have `vector_width == head_dim`. In vLLM's packed layout a vector of keys is
    16 bytes and a vector of values is one element. Unpaged keys, `[tokens, heads, head_dim]`, are
    blocks of one token.

    In the quantised formats, "int8" and "int4", `head_dim` counts channels, `vector_width` and
    `vector_stride` equal it, and `scale` is 1. The strides are bytes: `token_stride` is a row's
    codes, and a head's `block_size` rows of codes are followed by their `block_size` bfloat16 pairs
    (scale, offset).
    """

    blocks: int
    block_size: int
    heads: int
    head_dim: int
    block_stride: int
    token_stride: int
    head_stride: int
    vector_width: int
    vector_stride: int
    dtype: torch.dtype
    kv_format: str | None  # "e4m3", "e5m2", "int8" or "int4"; None: plain `dtype`
    scale: float | TensorSpec  # a tensor is contiguous float32, with 1 or `heads` elements

    @property
    def packed(self) -> bool:
        return self.vector_width != self.head_dim

    @property
    def quantised(self) -> bool:
        return self.kv_format in INTEGER_FORMATS

    @property
    def fp8(self) -> bool:
        return self.kv_format in FP8_FORMATS


@dataclass(frozen=True)
class AttentionSpec:
    """Index tensors are int32 or int64 with any strides, on the device of `q`.

    Without a `block_table` the keys are unpaged: `table_offsets` then holds `cu_seqlens_k`, and
    there is no `seq_lens`. A query at position p attends to keys p - window_left to
    p + window_right. A `tree_mask` comes with a causal window, which it replaces among a
    sequence's query tokens.

    `metadata_form` lets an adapter pass on what its engine has, where making the plain form would
    cost a launch. The others never come with a plan.

    - "earlier_lengths": `seq_lens` excludes each sequence's query tokens, which are appended.
    - "key_offsets": `seq_lens` is `[seqs + 1]`, the prefix sums of the lengths.
    - "open_offsets": `cu_seqlens_q` and any `cu_seqlens_k` lack their last entry. The last sequence
      ends with the rows of `q` and of `k`.

    A negative entry is invalid metadata in each of them.
    """

    q: TensorSpec
    k: CacheSpec
    v: CacheSpec
    sequence_count: int
    block_table: TensorSpec | None
    seq_lens: TensorSpec | None
    cu_seqlens_q: TensorSpec | None
    table_offsets: TensorSpec | None
    q_offsets: TensorSpec | None
    kv_starts: TensorSpec | None
    alibi_slopes: TensorSpec | None  # float32, [q_heads] or [seqs, q_heads], any strides
    sinks: TensorSpec | None  # float32, [q_heads], any stride
    tree_mask: TensorSpec | None  # int64, [tokens], any stride
    k_new: TensorSpec | None  # [tokens, kv_heads, head_dim], to write before attending
    v_new: TensorSpec | None  # None with `k_new`: the values are a view of the keys
    out: TensorSpec
    scale: float
    softcap: float | None
    window_left: int | None  # None: no limit
    window_right: int | None  # 0 when causal
    batch_invariant: bool  # a row's bits may depend only on its sequence
    metadata_form: str = "plain"

    @property
    def op(self) -> str:
        return "varlen_attention" if self.block_table is None else "paged_attention"

    @property
    def appends_keys_only(self) -> bool:
        """Whether the appended values are a view of the keys, and so need the same scale."""
        return self.k_new is not None and self.v_new is None


class AttentionTensors(NamedTuple):
    """The caller's tensors, not reshaped. The kernel writes every row of `out` and `lse`."""

    q: Tensor
    k: Tensor
    v: Tensor
    block_table: Tensor | None
    seq_lens: Tensor | None
    cu_seqlens_q: Tensor | None
    table_offsets: Tensor | None
    q_offsets: Tensor | None
    kv_starts: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    tree_mask: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_new: Tensor | None
    v_new: Tensor | None
    plan: Tensor | None  # int32 [plan_size], contiguous
    out: Tensor | None  # None only when planning
    lse: Tensor | None  # float32 [tokens, q_heads], contiguous


@dataclass(frozen=True)
class SlotSpec:
    """Rows `[tokens, heads, head_dim]` and the slots that they are written to or gathered from."""

    k: TensorSpec
    v: TensorSpec | None  # None: the values are a view of the keys
    k_cache: CacheSpec
    v_cache: CacheSpec | None
    slots: TensorSpec  # no longer than the rows
    # A `v_scale` given without `v_cache`. The kernel checks that it equals the keys' scale.
    view_scale: float | TensorSpec | None = None

    @property
    def v_scale(self) -> float | TensorSpec | None:
        return self.view_scale if self.v_cache is None else self.v_cache.scale


@dataclass(frozen=True)
class MoveSpec:
    """The blocks of tensors that have the same layout, as bytes.

    A block is `counts[0] * counts[1] * counts[2]` contiguous segments of `segment_bytes`. Strides
    are in bytes: between blocks, then along each of the three counts.
    """

    device: torch.device  # runs the kernel; the other side may be pinned host memory
    source_blocks: int
    target_blocks: int
    segment_bytes: int
    counts: tuple[int, int, int]
    source_strides: tuple[int, int, int, int]
    target_strides: tuple[int, int, int, int]
    in_place: bool  # sources are the targets, so no target may be another pair's source
    op: str  # "copy_blocks" or "swap_blocks", for the error flag
