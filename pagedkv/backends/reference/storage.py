"""Read and write the slots of a cache."""

from __future__ import annotations

import torch
from torch import Tensor

from pagedkv.core.kv_formats import INTEGER_FORMATS
from pagedkv.core.specs import CacheSpec
from pagedkv.formats import fp8, integer

CHUNK_ELEMENTS = 1 << 22  # the largest temporary tensor


class Storage:
    """Keys or values in any layout and format, as rows `[slots, heads, head_dim]`."""

    def __init__(self, spec: CacheSpec, tensor: Tensor, scale: Tensor | None, keys: bool) -> None:
        self.spec, self.keys = spec, keys
        if spec.fp8:
            assert scale is not None
            tensor = tensor.view(torch.uint8)
            self.scale = scale.reshape(-1, 1)
        rows = (spec.blocks, spec.block_size, spec.heads)
        vector_width = spec.token_stride if spec.quantised else spec.vector_width
        self.vectors = tensor.as_strided(
            (*rows, spec.head_dim // spec.vector_width, vector_width),
            (spec.block_stride, spec.token_stride, spec.head_stride, spec.vector_stride, 1),
        )
        if spec.quantised:
            self.factors = tensor.as_strided(
                (*rows, integer.FACTOR_BYTES),
                (spec.block_stride, integer.FACTOR_BYTES, spec.head_stride, 1),
                tensor.storage_offset() + spec.block_size * spec.token_stride,
            )

    def read(self, slots: Tensor) -> Tensor:
        kv_format, index = self.spec.kv_format, self._split_slots(slots)
        rows = self.vectors[index].flatten(2)
        if kv_format is None:
            return rows
        if self.spec.quantised:
            return integer.decode(rows, self.factors[index], kv_format, self.keys)
        return fp8.decode(rows, kv_format) * self.scale

    def write(self, slots: Tensor, rows: Tensor) -> None:
        kv_format, index = self.spec.kv_format, self._split_slots(slots)
        if kv_format in INTEGER_FORMATS:
            rows, self.factors[index] = integer.encode(rows, kv_format, self.keys)
        elif kv_format is not None:
            rows = fp8.encode(rows.float() / self.scale, kv_format)
        self.vectors[index] = rows.unflatten(2, self.vectors.shape[3:])

    def _split_slots(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // self.spec.block_size, slots % self.spec.block_size
