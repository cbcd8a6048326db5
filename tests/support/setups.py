"""The backends and devices that tests run on, and the public ops bound to one of them."""

import functools
from typing import NamedTuple

import pytest
import torch

import pagedkv
from tests.support.kernel_info import describe_cuda_kernel


class Setup(NamedTuple):
    backend: str
    device: str
    marks: list


SETUPS = {
    "reference": Setup("reference", "cpu", []),
    "reference-gpu": Setup("reference", "cuda:0", [pytest.mark.cuda]),
    "cuda": Setup("cuda", "cuda:0", [pytest.mark.cuda]),
    "triton": Setup("triton", "cuda:0", [pytest.mark.triton]),
    "interpreter": Setup("triton", "cpu", [pytest.mark.triton]),
}
OP_NAMES = (
    *("paged_attention", "varlen_attention", "plan", "merge_states"),
    *("write_kv", "gather_kv", "copy_blocks", "swap_blocks"),
)


class Ops:
    """The public ops with `backend` bound, and tensor factories for `device`."""

    def __init__(self, backend, device):
        self.backend, self.device = backend, torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        self.defers_errors = self.on_gpu or backend != "reference"
        for name in OP_NAMES:
            setattr(self, name, functools.partial(getattr(pagedkv, name), backend=backend))

    def tensor(self, values, dtype=torch.int32):
        """Return `values` as a tensor of `dtype` on the device."""
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randn(self, *shape, dtype=torch.float16):
        """Return standard normal values of `shape` and `dtype` on the device."""
        return torch.randn(shape, device=self.device).to(dtype)

    def select_size(self, gpu, cpu):
        """Return `gpu` on a GPU, where fast paths need large sizes, and `cpu` otherwise."""
        return gpu if self.on_gpu else cpu

    def supports(self, dtype):
        """Return whether the backend supports queries of `dtype` on this device and build."""
        if self.backend == "cuda":
            return dtype == torch.float16 or (
                dtype == torch.bfloat16 and describe_cuda_kernel()["arch"] >= 80
            )
        if self.backend == "triton" and dtype == torch.bfloat16:
            # The interpreter's bf16 matrix multiplication is incorrect.
            return self.on_gpu and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return True

    def require(self, dtype):
        """Skip the test unless `dtype` is supported."""
        if not self.supports(dtype):
            pytest.skip(f"the {self.backend} backend has no {dtype} on this device or build")
