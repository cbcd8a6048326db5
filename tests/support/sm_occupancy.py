"""A kernel that occupies SMs until the host releases it. Importing this needs Triton."""

import contextlib
import time

import torch
import triton
import triton.language as tl

_MAX_POLLS = 10_000_000  # each crosses PCIe, so this is over ten seconds
_START_TIMEOUT_SECONDS = 60


@triton.jit
def _spin_kernel(flags, max_polls):
    """Spin until `flags[0]` is set. `flags[1 + i]` is 1 while program i runs, and then 2."""
    program_flag = flags + 1 + tl.program_id(0)
    tl.store(program_flag, 1)
    poll_count = 0
    while (tl.load(flags, volatile=True) == 0) & (poll_count < max_polls):
        poll_count += 1
    tl.store(program_flag, 2)


@contextlib.contextmanager
def occupy_sms(sm_count):
    """Occupy `sm_count` SMs. The body must complete its GPU work and allocate no new memory."""
    flags = torch.zeros(1 + sm_count, dtype=torch.int32).pin_memory()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        _spin_kernel[(sm_count,)](flags, _MAX_POLLS, num_warps=1)
    try:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not flags[1:].all():
            assert time.monotonic() < deadline, "the occupying kernel did not start"
        yield
        assert (flags[1:] == 1).all(), "the work waited for the occupying kernel to time out"
    finally:
        flags[0] = 1
        torch.cuda.synchronize()
