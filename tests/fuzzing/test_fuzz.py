"""A short run of the random calls, and proof that their checks can fail."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.fuzzing import SEEDS_PER_TRITON_KERNEL, check_seed
from tests.fuzzing.guards import GuardedOps
from tests.support.setups import Ops

SEED_GROUPS = [
    pytest.param(0, marks=pytest.mark.sanitizer),
    *(
        pytest.param(seed_group, marks=pytest.mark.backends("reference", "cuda"))
        for seed_group in (1, 2)
    ),
    *(pytest.param(seed_group, marks=pytest.mark.backends("cuda")) for seed_group in range(3, 12)),
]


@pytest.mark.parametrize("corrupt", [False, True], ids=["valid", "corrupt"])
@pytest.mark.parametrize("seed_group", SEED_GROUPS)
def test_random_calls(ops, seed_group, corrupt):
    for seed in range(
        seed_group * SEEDS_PER_TRITON_KERNEL,
        seed_group * SEEDS_PER_TRITON_KERNEL + (15 if corrupt else 30),
    ):
        check_seed(ops, seed, corrupt)


def get_element_at(tensor, offset):
    """Return the element `offset` elements after the first of `tensor`, even if out of bounds."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


@pytest.mark.parametrize(
    ("write_out_of_bounds", "message"),
    [
        (
            lambda k, k_cache: get_element_at(k_cache, -1).zero_(),
            "byte -2 of the 256 in the storage of k_c",
        ),
        (
            lambda k, k_cache: get_element_at(k_cache, 8).zero_(),
            "byte 16 of the 256 in the storage of k_c",
        ),
        (lambda k, k_cache: get_element_at(k, 0).zero_(), "byte 0 of the 16 in the storage of k"),
        (
            lambda k, k_cache: get_element_at(k.new_empty(3), 3).zero_(),
            "a tensor that it allocated",
        ),
    ],
    ids=["before", "in a gap", "an input", "workspace"],
)
def test_guards_detect_an_out_of_bounds_write(write_out_of_bounds, message):
    ops = Ops("reference", "cpu")
    ops.write_kv = lambda k, k_cache, **_: write_out_of_bounds(k, k_cache)
    k, k_cache = torch.full((1, 1, 8), 0.1).half(), torch.full((2, 4, 1, 16), 0.1).half()[..., :8]
    with pytest.raises(AssertionError, match=message):
        GuardedOps(ops, "cpu").write_kv(k, None, k_cache, None, [0])


@pytest.mark.parametrize("corrupt", [False, True], ids=["valid", "corrupt"])
def test_incorrect_op_fails_with_its_seed_and_call(corrupt):
    ops = Ops("reference", "cpu")
    attend = ops.paged_attention

    def attend_without_last_key(seq_lens, **arguments):
        return attend(seq_lens=(torch.as_tensor(seq_lens) - 1).clamp_min(0), **arguments)

    ops.paged_attention = attend_without_last_key
    with pytest.raises(AssertionError, match=r"(?s)seed \d+ on reference.*Case\(.*call: paged_att"):
        for seed in range(20):
            check_seed(ops, seed, corrupt)


def test_command_distributes_seeds_among_workers():
    command = [sys.executable, str(Path(__file__).parents[1] / "fuzz.py")]
    options = "reference=30:42 --corrupt reference=17 --workers 2 --sanitizer"
    process = subprocess.run(
        [*command, *options.split()], capture_output=True, text=True, check=True
    )
    assert "reference=30:42 (valid): 12 passed, 0 failed, 0 not run" in process.stdout
    assert "reference=17:18 (corrupt): 1 passed" in process.stdout
