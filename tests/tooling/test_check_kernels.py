"""The machine-code check must find the mainloop, and report only the spills inside it."""

import subprocess
import sys

import pytest

from scripts import check_kernels
from scripts.check_kernels import Kernel, find_architecture_violations, find_kernel_violations

# A loop over work tiles around a loop over KV tiles, which waits in a cold path after the EXIT.
LISTING = """
    MOV R1, c[0x0][0x28]
    {outer}
    {mma}
    @!P0 BRA 0xa0
    MUFU.EX2 R4, R4
    {inner}
    @P1 BRA 0x20
    {outer}
    @P2 BRA 0x10
    EXIT
    {cold}
    BRA 0x40
"""


def make_kernel(
    register_count=128, max_threads=256, mma="HMMA.16816.F32 R4, R8, R12, R4", **instructions
):
    instructions = {"outer": "NOP", "inner": "NOP", "cold": "NOP", **instructions}
    text = LISTING.format(mma=mma, **instructions)
    code = {16 * index: line.strip() for index, line in enumerate(text.strip().splitlines())}
    return Kernel("attention_kernel", "80", register_count, 0, max_threads, code)


def test_spills_outside_the_mainloop_are_allowed():
    assert find_kernel_violations(make_kernel(outer="STL [R1], R2")) == []


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"inner": "LDL.LU R2, [R1]"}, "1 local-memory instructions"),
        ({"cold": "STL.64 [R1], R2"}, "1 local-memory instructions"),
        ({"mma": "HMMA.16816.F16 R4, R8, R12, R4"}, "float32 tensor-core"),
        ({"mma": "FFMA R4, R8, R12, R4"}, "float32 tensor-core"),
        ({"outer": "LDGSTS.E.128 [R4+UR0], desc[UR1][R2.64]"}, "illegal"),
        ({"register_count": 169, "max_threads": 384}, "do not fit"),
    ],
)
def test_violations_are_reported(overrides, expected_message):
    [violation] = find_kernel_violations(make_kernel(**overrides))
    assert expected_message in violation


def test_tiles_for_an_a100_do_not_fit_an_a40():
    instances = [{"arch": arch, "shared_bytes": 128 * 1024} for arch in (80, 86)]
    assert find_architecture_violations("80", [make_kernel()], instances) == []
    assert find_architecture_violations("86", [make_kernel()], instances) == [
        "131072 bytes of shared memory do not fit 99 KiB"
    ]


def test_script_needs_only_the_standard_library():
    # -I and -S remove PYTHONPATH, the current directory and site-packages from sys.path.
    command = [sys.executable, "-I", "-S", check_kernels.__file__, "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
