"""Keep torch from reusing pinned memory that one of our kernels still reads or writes.

torch's host allocator learns only from its own asynchronous copies that a stream uses a block. When
the block is freed, the allocator waits for all work that is queued on those streams by then. So one
copy of one element protects a storage for every later kernel on that stream.
"""

from __future__ import annotations

from typing import Iterable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from pagedkv.core.errors import is_capturing

_MIN_PRUNED_SIZE = 256


class _RecordedStorages:
    def __init__(self) -> None:
        # The weak reference keeps another storage from taking the identity in the key.
        self._references: dict[tuple[int, int, int, int], StorageWeakRef] = {}
        self._pruned_size = _MIN_PRUNED_SIZE

    def record_stream(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Tell the allocator of each pinned tensor that the current stream of `device` uses it."""
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            key = (storage._cdata, storage.data_ptr(), device.index, stream)
            if key in self._references or tensor.numel() == 0:
                continue
            # A graph's inputs outlive its replays, and a captured copy would run in each of them.
            if is_capturing(device):
                return
            tensor.detach().as_strided((1,), (1,)).to(device, non_blocking=True)
            self._references[key] = StorageWeakRef(storage)
        if len(self._references) > self._pruned_size:
            self._prune_references()

    def _prune_references(self) -> None:
        for key, reference in list(self._references.items()):
            if reference.expired():
                self._references.pop(key, None)
        self._pruned_size = max(_MIN_PRUNED_SIZE, 2 * len(self._references))


record_stream = _RecordedStorages().record_stream
