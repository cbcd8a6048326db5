"""pagedkv with only its declared dependencies: pytest's must not hide a missing one."""

import importlib.util
import runpy
from pathlib import Path

import pytest

check_bare = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_bare.py"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return check_bare["BareEnvironment"](tmp_path_factory.mktemp("bare"))


def test_undeclared_packages_are_absent(environment):
    names = ["torch", "pagedkv", "pytest", "setuptools", "pkg_resources", "pip"]
    script = f"from importlib.util import find_spec; print(*filter(find_spec, {names}))"
    assert environment.check_python("-c", script).split() == ["torch", "pagedkv"]


def test_package_and_integrations_import(environment):
    modules = ", ".join(f"pagedkv.integrations.{name}" for name in check_bare["INTEGRATIONS"])
    result = environment.run_python("-c", f"import {modules}")
    assert result.returncode == 0, result.stderr


def test_demo_runs(environment):
    output = environment.check_python(*check_bare["LAUNCHER"], "demo", "--device=cpu")
    assert "backend  reference" in output


@pytest.mark.triton
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_triton_imports_and_leaves_no_placeholder_module(environment):
    script = (
        "import sys, pagedkv; print(pagedkv.backends.survey('cpu')['triton']); "
        "print('triton' in sys.modules, 'setuptools' in sys.modules)"
    )
    reason, imported = environment.check_python("-c", script).splitlines()
    assert "needs tensors on an NVIDIA GPU" in reason
    assert imported == "True False"
