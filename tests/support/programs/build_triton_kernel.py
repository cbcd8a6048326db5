"""Build one Triton kernel as for GPU 0, on a simulated driver, and print its PTX as JSON.

    python tests/support/programs/build_triton_kernel.py DRIVER_CUDA_VERSION [ARCH]

The driver reports DRIVER_CUDA_VERSION, such as 11040. A CUDA 11 driver rejects every cubin that
is not from a CUDA 11 ptxas. Everything else is the path of a real call.
"""

import contextlib
import ctypes
import json
import sys
import warnings
from types import SimpleNamespace

import torch

from pagedkv.backends.triton.attention import merge_states
from pagedkv.backends.triton.runtime import compiler, launcher


def simulate_driver(cuda_version):
    def get_version(reference):
        reference._obj.value = cuda_version

    def load_cubin(cubin, *arguments):
        # The ELF header's e_version is 118 in a cubin from ptxas 11.8.
        if cuda_version < 12000 and cubin[20] // 10 != 11:
            raise RuntimeError("cuModuleLoadData failed with CUDA driver error 200")

    ctypes.CDLL = lambda name: SimpleNamespace(cuDriverGetVersion=get_version)
    launcher.use_device = lambda index: contextlib.nullcontext()
    launcher.load_cubin = load_cubin
    launcher.load_with_triton = lambda kernel, *arguments: load_cubin(kernel.asm["cubin"])


def main(cuda_version, arch=80):
    simulate_driver(cuda_version)
    target = compiler.Target(torch.device("meta"), arch, 84, 99 * 1024, gpu=0)
    # Before the build, as in a real call: the settings depend on the ptxas.
    converts_e4m3 = compiler.supports_e4m3_conversion(target)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel = merge_states.prepare_merge(target, [torch.float16] * 3, 64, True)[0]
    messages = [str(warning.message) for warning in caught]
    ptx = kernel.binary.asm["ptx"]
    print(json.dumps({"ptx": ptx, "warnings": messages, "converts_e4m3": converts_e4m3}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
