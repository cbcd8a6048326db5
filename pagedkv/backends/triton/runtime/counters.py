# mypy: allow-untyped-defs
"""The arrival counters from which the splits of an output tile determine which is last.

A counter set is a phase word and two banks. A launch uses one bank and zeroes the other for the
next launch, so values left in its bank, as when the lengths change while it runs, affect no later
launch. One bit of the phase word selects the bank. The programs of a launch add `PHASE_STEP` to the
word in total, each after reading it, so the bit flips only when all have read it.
"""

from __future__ import annotations

import triton
import triton.language as tl

BANK_SIZE = tl.constexpr(2048)
PHASE_STEP = tl.constexpr(1 << 30)
_FIRST_BANK = tl.constexpr(32)  # the phase word has a separate cache line
SET_SIZE = _FIRST_BANK.value + 2 * BANK_SIZE.value


@triton.jit
def get_bank(counters, NEXT: tl.constexpr):
    """Return this launch's bank of `counters`, or the `NEXT`. Call before `release_counters`."""
    phase = tl.load(counters, volatile=True)
    return counters + _FIRST_BANK + (((phase >> 30) + NEXT) & 1) * BANK_SIZE


@triton.jit
def release_counters(counters):
    """Advance the phase of `counters`. Every program calls this once, after the PDL wait."""
    other_count = tl.num_programs(0) - 1
    # The last program is often idle.
    is_last = tl.program_id(0) == other_count
    if is_last:
        tl.store(get_bank(counters, 1) + tl.arange(0, BANK_SIZE), 0)
        tl.debug_barrier()
    tl.atomic_add(counters, tl.where(is_last, PHASE_STEP - other_count, 1), sem="relaxed")
