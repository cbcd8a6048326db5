"""The shape of a workload, and its cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pagedkv.core.kv_formats import FP8_FORMATS, KV_FORMATS
from pagedkv.formats import integer


class Heads(NamedTuple):
    """The numbers of query heads and KV heads, and the head dimension."""

    query: int
    kv: int
    dim: int


class Prefix(NamedTuple):
    """A level of shared prefixes: equal groups of consecutive sequences share whole blocks."""

    group_count: int
    token_count: int


def get_format_options(kv_format: str | None) -> dict[str, Any]:
    """Return the ops' keyword arguments for a cache of `kv_format`. fp8 uses scales of 1."""
    scale = 1.0 if kv_format in FP8_FORMATS else None
    return {"kv_format": kv_format, "k_scale": scale, "v_scale": scale}


@dataclass(frozen=True)
class Workload:
    """Causal attention over a paged cache."""

    name: str
    heads: Heads
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]  # including the query tokens
    block_size: int = 16
    dtype: torch.dtype | None = None  # None: selected by the caller
    kv_format: str | None = None
    layout: str = "dense"  # contiguous; or "interleaved", "head-major" or "packed"
    window: int | None = None
    softcap: float | None = None
    prefixes: tuple[Prefix, ...] = ()  # consecutive, starting at the first key
    latent_dim: int | None = None  # the values are this many leading channels of the keys
    appends: bool = False  # the call must also write the query tokens' keys and values

    @property
    def sequence_count(self) -> int:
        """The batch size."""
        return len(self.q_lens)

    @property
    def is_decode(self) -> bool:
        """Whether every sequence has exactly one query token."""
        return set(self.q_lens) == {1}

    @property
    def v_head_dim(self) -> int:
        """The head dimension of the values and the output."""
        return self.latent_dim or self.heads.dim

    def get_row_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of one head of one cached key, in `kv_format` or else in `dtype`."""
        if self.kv_format is None:
            return self.heads.dim * torch.finfo(dtype).bits // 8
        if self.kv_format in FP8_FORMATS:
            return self.heads.dim
        return self.heads.dim * KV_FORMATS[self.kv_format].bits // 8 + integer.FACTOR_BYTES

    def count_bytes_moved(self, dtype: torch.dtype) -> int:
        """Return the size of the visible keys and values, and of queries and outputs of `dtype`."""
        key_count = -sum(
            (self.sequence_count - group_count) * token_count
            for group_count, token_count in self.prefixes
        )
        for query_count, length in zip(self.q_lens, self.kv_lens):
            key_count += min(length, self.window + query_count - 1) if self.window else length
        cache_bytes = (
            key_count * self.heads.kv * self.get_row_bytes(dtype) * (1 if self.latent_dim else 2)
        )
        element_count = sum(self.q_lens) * self.heads.query * (self.heads.dim + self.v_head_dim)
        return cache_bytes + element_count * torch.finfo(dtype).bits // 8

    def count_flops(self) -> int:
        """Return the operation count of the QK and PV GEMMs over the unmasked query-key pairs."""

        def count_causal_pairs(length: int) -> int:
            max_visible = min(length, self.window or length)
            return max_visible * (max_visible + 1) // 2 + (length - max_visible) * max_visible

        pair_count = sum(
            count_causal_pairs(length) - count_causal_pairs(max(length - query_count, 0))
            for query_count, length in zip(self.q_lens, self.kv_lens)
        )
        return 2 * pair_count * self.heads.query * (self.heads.dim + self.v_head_dim)

    def describe(self, dtype: torch.dtype) -> str:
        """Return the shape and options in one line, for queries of `dtype`."""

        def format_range(lengths: tuple[int, ...]) -> str:
            low, high = min(lengths), max(lengths)
            return str(low) if low == high else f"{low}-{high} ({sum(lengths)} in all)"

        q_range, kv_range = format_range(self.q_lens), format_range(self.kv_lens)
        fields = [
            f"{self.sequence_count} x {q_range} queries on {kv_range} keys",
            f"{self.heads.query}/{self.heads.kv} heads of {self.heads.dim}",
            str(dtype).replace("torch.", ""),
            f"{self.kv_format or self.layout} blocks of {self.block_size}",
        ]
        if self.kv_format and self.layout != "dense":
            fields.append(self.layout)
        options = {"window": self.window, "softcap": self.softcap}
        return ", ".join(fields + [f"{name} {value}" for name, value in options.items() if value])
