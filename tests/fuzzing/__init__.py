"""Seeded random calls of every op. `python tests/fuzz.py --help` runs them in bulk."""

import torch

from tests.fuzzing import attention, merge, moves, slots
from tests.fuzzing.generators import FuzzRandom
from tests.fuzzing.guards import GuardedOps

# Triton takes seconds to compile each new kernel, so this many consecutive seeds use the same one.
SEEDS_PER_TRITON_KERNEL = 50
# Tensors and float64 results are computed on the CPU, since processes that share a GPU wait for
# each other at every launch. This fraction of the calls is too large for the CPU.
LARGE_CALL_FRACTION = 0.08

VALID_CHECK_WEIGHTS = {
    attention.check_attention: 15,
    slots.check_slots: 2,
    moves.check_moves: 2,
    merge.check_merge: 1,
}
CORRUPT_CHECK_WEIGHTS = {
    attention.check_corrupt_attention: 14,
    slots.check_corrupt_slots: 3,
    moves.check_corrupt_moves: 3,
}


def check_seed(ops, seed, corrupt=False, use_guards=True):
    """Run the random call of `seed` on `ops`. A failure names the seed and the call.

    `corrupt` draws invalid metadata, and `use_guards` places guard bytes around every tensor.
    """
    kernel_seed = seed // SEEDS_PER_TRITON_KERNEL if ops.backend == "triton" else seed
    kernel_rng = FuzzRandom(f"kernel {kernel_seed}")
    data_rng = FuzzRandom(f"data {seed} {corrupt}")
    check = kernel_rng.choose_weighted(CORRUPT_CHECK_WEIGHTS if corrupt else VALID_CHECK_WEIGHTS)
    is_large = ops.on_gpu and data_rng.random() < LARGE_CALL_FRACTION
    guarded_ops = GuardedOps(ops, ops.device if is_large else "cpu", use_guards)
    torch.manual_seed(seed)
    try:
        check(guarded_ops, kernel_rng, data_rng)
    except Exception as error:
        raise AssertionError(
            f"{'corrupt' if corrupt else 'valid'} seed {seed} on {ops.backend}, {ops.device}:\n"
            f"{type(error).__name__}: {error}\nlast call: {guarded_ops.format_last_call()}"
        ) from error
