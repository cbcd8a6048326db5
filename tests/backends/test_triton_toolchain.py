"""What compiling a Triton kernel needs from the host, and which ptxas it uses. No GPU is used."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import pagedkv
from pagedkv.backends.triton.runtime import support
from pagedkv.versions import parse_release

triton = pytest.importorskip("triton")
RELEASE = parse_release(triton.__version__)
PACKAGE_DIRECTORY = Path(pagedkv.__file__).parent
DRIVER_470, DRIVER_550, DRIVER_580 = 11040, 12040, 13000

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(
        bool(support.get_unsupported_reason(triton.__version__, (8, 0))), reason="needs Triton 2.1"
    ),
]

# Reports the given release, and writes it in the ELF header of what Triton's ptxas assembles.
MOCK_PTXAS = """#!{python}
import subprocess, sys
if "--version" in sys.argv:
    print("Cuda compilation tools, release {release}, V{release}.89")
    sys.exit()
subprocess.run(["{ptxas}", *sys.argv[1:]], check=True)
with open(sys.argv[sys.argv.index("-o") + 1], "r+b") as cubin:
    cubin.seek(20)
    cubin.write(bytes([round({release} * 10)]))
"""


@pytest.fixture
def run_build(tmp_path):
    """Run build_triton_kernel.py with no C compiler, and with `tmp_path` first on the path."""

    def run(driver_version, arch=80, **variables):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("TRITON_")
        }
        environment = {
            **inherited,
            "PYTHONPATH": f"{tmp_path}{os.pathsep}{PACKAGE_DIRECTORY.parent}",
            "TRITON_CACHE_DIR": str(tmp_path / "cache"),
            "CC": str(tmp_path / "missing-compiler"),
            **variables,
        }
        script = Path(__file__).parents[1] / "support/programs/build_triton_kernel.py"
        command = [sys.executable, script, str(driver_version), str(arch)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture
def no_installed_ptxas():
    if any(Path(entry, "nvidia/cuda_nvcc/bin/ptxas").exists() for entry in sys.path):
        pytest.skip("needs an environment without nvidia-cuda-nvcc")


def install_mock_ptxas(site_directory, release):
    path = site_directory / "nvidia/cuda_nvcc/bin/ptxas"
    path.parent.mkdir(parents=True)
    bundled = next(Path(triton.__file__).parent.rglob("bin/ptxas"))
    path.write_text(MOCK_PTXAS.format(python=sys.executable, ptxas=bundled, release=release))
    path.chmod(0o755)
    return path


def parse_output(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def get_ptx_version(result):
    return parse_release(re.search(r"\.version (\S+)", parse_output(result)["ptx"])[1])[:2]


def get_error(result):
    assert result.returncode == 1
    return result.stderr.strip().splitlines()[-1]


def test_compiles_without_a_c_compiler_and_from_the_disk_cache(run_build, tmp_path):
    compiled = parse_output(run_build(DRIVER_580))
    assert ".entry merge_kernel" in compiled["ptx"]
    assert parse_output(run_build(DRIVER_580))["ptx"] == compiled["ptx"]
    assert list(tmp_path.rglob("*.so")) == []


def test_compiles_with_an_unwritable_home_directory(run_build, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    result = run_build(DRIVER_580, HOME=str(tmp_path / "file"), PYTHONUSERBASE=site.getuserbase())
    assert ".entry merge_kernel" in parse_output(result)["ptx"]


def test_multiply_add_is_fused_whatever_the_default(run_build):
    ptx = parse_output(run_build(DRIVER_580, TRITON_DEFAULT_FP_FUSION="0"))["ptx"]
    # A rounding mode on a multiplication forbids ptxas to fuse it.
    assert "mul.f32" in ptx
    assert "mul.rn.f32" not in ptx
    warnings = parse_output(run_build(DRIVER_580))["warnings"]
    assert [message for message in warnings if "fusion" in message] == []


def test_old_driver_uses_the_installed_ptxas_and_its_own_cache_entry(run_build, tmp_path):
    install_mock_ptxas(tmp_path, 11.8)
    assert get_ptx_version(run_build(DRIVER_580)) >= (8, 0)
    assert get_ptx_version(run_build(DRIVER_470)) == (7, 8)
    assert get_ptx_version(run_build(DRIVER_580)) >= (8, 0)


@pytest.mark.usefixtures("no_installed_ptxas")
@pytest.mark.parametrize("installed_release", [None, 12.4])
def test_old_driver_error_names_the_package(run_build, tmp_path, installed_release):
    if installed_release:
        install_mock_ptxas(tmp_path, installed_release)
    error = get_error(run_build(DRIVER_470))
    assert "Unsupported" in error
    assert "pip install nvidia-cuda-nvcc-cu11" in error


def test_ptxas_variable_of_the_user_is_kept_and_named(run_build, tmp_path):
    install_mock_ptxas(tmp_path, 11.8)
    too_new = install_mock_ptxas(tmp_path / "toolkit", 12.1)
    error = get_error(run_build(DRIVER_470, TRITON_PTXAS_PATH=str(too_new)))
    assert f"unset TRITON_PTXAS_PATH, which is {too_new}" in error


@pytest.mark.skipif(RELEASE < (3, 3), reason="needs Triton 3.3")
def test_e4m3_instruction_on_sm89_needs_a_cuda_12_ptxas(run_build, tmp_path):
    install_mock_ptxas(tmp_path, 11.8)
    assert parse_output(run_build(DRIVER_550, arch=89))["converts_e4m3"]
    assert not parse_output(run_build(DRIVER_470, arch=89))["converts_e4m3"]


def test_cuda_12_driver_gets_no_cuda_13_code_for_sm90(run_build):
    assert (8, 0) <= get_ptx_version(run_build(DRIVER_550, arch=90)) < (9, 0)


def test_disk_cache_does_not_survive_a_change_to_a_called_function(run_build, tmp_path):
    shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "pagedkv", ignore=shutil.ignore_patterns("*.so"))
    module = tmp_path / "pagedkv/backends/triton/attention/merge_states.py"
    source = module.read_text()
    functions = """

@triton.jit
def store_marker(pointer):
    tl.store(pointer, {marker})


@triton.jit
def marker_kernel(pointer, settings: tl.constexpr):
    store_marker(pointer)


def prepare_merge(target, *arguments):
    return [build_kernel(marker_kernel, ("*i32",), Settings(), target)]


Settings.__repr__ = lambda self: "settings"
"""
    for marker in ("1234567", "7654321"):
        module.write_text(source + functions.format(marker=marker))
        assert marker in parse_output(run_build(DRIVER_580, PYTHONDONTWRITEBYTECODE="1"))["ptx"]
