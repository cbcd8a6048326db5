"""The Python table of architectures agrees with the C++ table and with the built kernels."""

import shutil
import subprocess
from pathlib import Path

import pytest

from pagedkv.architectures import Architecture, get_tile_budget_bytes

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("8.0", Architecture((8, 0), has_ptx=False)),
        ("9.0a", Architecture((9, 0), has_ptx=False)),
        ("8.6+PTX", Architecture((8, 6), has_ptx=True)),
        ("12.0+PTX", Architecture((12, 0), has_ptx=True)),
    ],
)
def test_entries_are_parsed(entry, expected):
    assert Architecture.parse(entry) == expected


def test_invalid_entry_is_rejected():
    with pytest.raises(ValueError, match="got 'Ampere'"):
        Architecture.parse("Ampere")


def test_built_instances_fit_the_tile_budget():
    extension = pytest.importorskip("pagedkv._C", reason="needs the CUDA extension")
    instances = extension.instances()
    assert instances
    for instance in instances:
        budget_bytes = get_tile_budget_bytes(divmod(instance["arch"], 10))
        assert instance["shared_bytes"] <= budget_bytes, instance


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_tile_budgets_equal_the_cpp_table():
    lines = ['#include "arch/traits.h"']
    for arch in range(70, 130):
        budget_bytes = get_tile_budget_bytes(divmod(arch, 10))
        actual = f"pagedkv::get_arch_traits({arch}).shared_bytes()"
        lines.append(f'static_assert({actual} == {budget_bytes}, "sm{arch}");')
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT / 'csrc'}", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
