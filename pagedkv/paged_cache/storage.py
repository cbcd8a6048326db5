"""The memory of a cache's layers, on its device and on the host."""

from __future__ import annotations

import math
import os
from contextlib import nullcontext

import torch
from torch import Tensor

from pagedkv.core.kv_formats import INTEGER_FORMATS
from pagedkv.ops.kv_cache import allocate_cache


class LayerStorage:
    """The format of the layers. A latent layer has one tensor, and any other layer has two."""

    def __init__(
        self,
        layer_count: int,
        block_shape: tuple[int, int, int],
        dtype: torch.dtype | str,
        device: torch.device | str | int,
        v_head_dim: int | None,
        is_latent: bool,
    ) -> None:
        if is_latent and dtype in INTEGER_FORMATS:
            raise ValueError(
                f"latent=True needs a float or fp8 dtype, got {dtype!r}: int8 and int4 caches "
                "cannot be latent, since their values cannot be a view of the keys"
            )
        # Caches of no blocks check the arguments and give the shapes, and take no memory.
        k_cache, v_cache = allocate_cache(
            0, *block_shape, dtype=dtype, device=device, v_head_dim=v_head_dim
        )
        self.device = k_cache.device
        self._layer_count = layer_count
        self._is_latent = is_latent
        self._v_width = v_cache.shape[-1]
        self._templates = [k_cache] if is_latent else [k_cache, v_cache]
        if is_latent and self._v_width > k_cache.shape[-1]:
            raise ValueError(
                f"v_head_dim must be at most head_dim={k_cache.shape[-1]} with latent=True, got "
                f"{self._v_width}"
            )

    def check_capacity(self, block_count: int, host_block_count: int) -> None:
        """Reject sizes that cannot fit: Linux grants them layer by layer, then ends the process."""
        if self.device.type == "cpu":
            host_block_count += block_count
        block_bytes = sum(math.prod(t.shape[1:]) * t.element_size() for t in self._templates)
        required_bytes = self._layer_count * host_block_count * block_bytes
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if required_bytes > host_bytes:
            raise ValueError(
                f"num_layers={self._layer_count} with {host_block_count} blocks in host memory "
                f"needs {required_bytes} bytes, but the host has {host_bytes}"
            )

    def allocate_tensors(self, block_count: int, on_host: bool) -> list[Tensor]:
        """Return the tensors of all layers, in which each byte occurs once."""
        device = torch.device("cpu") if on_host else self.device
        is_pinned = on_host and self.device.type == "cuda" and block_count > 0
        # Pinning creates a context on the current GPU, which should be the cache's device.
        with torch.cuda.device(self.device) if is_pinned else nullcontext():
            return [
                torch.zeros(
                    (block_count, *template.shape[1:]),
                    dtype=template.dtype,
                    device=device,
                    pin_memory=is_pinned,
                )
                for _ in range(self._layer_count)
                for template in self._templates
            ]

    def view_as_layers(self, tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        if self._is_latent:
            return [(cache, cache[..., : self._v_width]) for cache in tensors]
        return list(zip(tensors[::2], tensors[1::2]))
