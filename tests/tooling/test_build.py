"""The build's CMake logic, with stub compilers."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
needs_cmake = pytest.mark.skipif(CMAKE is None, reason="cmake is not installed")

# The architectures that each toolkit supports.
SUPPORTED = {
    "11.7": "5.0;6.1;7.0;7.2;7.5;8.0;8.6;8.7",
    "11.8": "5.0;6.1;7.0;7.2;7.5;8.0;8.6;8.7;8.9;9.0",
    "12.1": "5.0;6.1;7.0;7.2;7.5;8.0;8.6;8.7;8.9;9.0",
    "12.4": "5.0;6.1;7.0;7.2;7.5;8.0;8.6;8.7;8.9;9.0",
    "13.0": "7.5;8.0;8.6;8.7;8.8;8.9;9.0;10.0;10.3;11.0;12.0;12.1",
}


def run_cmake(*arguments, **environment):
    """Return the exit status, and the output without CMake's line breaks."""
    build_variables = (
        "TORCH_CUDA_ARCH_LIST",
        "PAGEDKV_CUDA",
        "CUDA_HOME",
        "CUDA_PATH",
        "CXX",
        "CUDAHOSTCXX",
    )
    inherited = {name: value for name, value in os.environ.items() if name not in build_variables}
    result = subprocess.run(
        [CMAKE, *arguments], env={**inherited, **environment}, capture_output=True, text=True
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


@pytest.fixture
def call_function(tmp_path):
    """Call one function of architectures.cmake, and return its result or its error."""

    def call(function, *arguments):
        quoted = " ".join(f"[==[{argument}]==]" for argument in arguments)
        script = tmp_path / "call.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.25)\n"
            f'include("{ROOT}/cmake/architectures.cmake")\n'
            f"pagedkv_{function}({quoted} result)\n"
            'message("result=${result}")\n'
        )
        return run_cmake("-P", script)[1].split("result=")[-1]

    return call


@needs_cmake
@pytest.mark.parametrize(
    ("architecture_list", "toolkit", "targets"),
    [
        ("8.0;8.6", "11.7", "8.0;8.6"),
        ("8.0 8.6+PTX", "11.8", "8.0;8.6+PTX"),
        (" 8.6 + ptx,\t8.0; ", "11.8", "8.0;8.6+PTX"),
        ('"8.0;8.6"', "11.8", "8.0;8.6"),
        ("80 sm_86 compute_89", "11.8", "8.0;8.6;8.9+PTX"),
        ("8.6;8.0;8.6+PTX;8.0", "11.8", "8.0;8.6+PTX"),
        ("Ampere", "11.8", "8.0;8.6+PTX"),
        ("Volta;turing Ada+PTX", "11.8", "7.0+PTX;7.5+PTX;8.9+PTX"),
        ("Ampere+Tegra", "11.8", "8.7"),
        ("9.0", "11.8", "9.0"),
        ("9.0+PTX", "12.1", "9.0+PTX"),
        ("9.0a", "12.1", "9.0"),
        ("9.0", "12.4", "9.0a"),
        ("9.0 9.0a", "13.0", "9.0a"),
        ("9.0a+PTX", "13.0", "9.0a;9.0-PTX"),
        ("Hopper", "13.0", "9.0a;9.0-PTX"),
        ("12.0f 10.0a 100 7.5", "13.0", "7.5;10.0;12.0"),
    ],
)
def test_architecture_lists_are_normalised(call_function, architecture_list, toolkit, targets):
    assert (
        call_function("targets", architecture_list, toolkit, SUPPORTED[toolkit], "OFF") == targets
    )


@needs_cmake
def test_ptx_only_builds_contain_no_machine_code(call_function):
    assert call_function("targets", "7.0 9.0", "12.4", SUPPORTED["12.4"], "ON") == "7.0-PTX;9.0-PTX"
    assert call_function("gencode", "7.0-PTX") == "-gencode=arch=compute_70,code=compute_70"


@needs_cmake
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("9.0a", "-gencode=arch=compute_90a,code=sm_90a"),
        ("8.6+PTX", "-gencode=arch=compute_86,code=sm_86;-gencode=arch=compute_86,code=compute_86"),
    ],
)
def test_gencode_flags_match_the_target(call_function, target, flags):
    assert call_function("gencode", target) == flags


@needs_cmake
@pytest.mark.parametrize(
    ("architecture_list", "toolkit", "cause"),
    [
        ("7.0", "13.0", "7.0: CUDA 13.0 has dropped Volta"),
        ("8.0;8.9", "11.7", "8.9: CUDA 11.7 knows only"),
        ("9.0a", "11.8", "9.0a: it needs CUDA 12"),
        ("6.1 8.0", "11.8", "6.1: the kernels need 7.0"),
        ("Pascal", "11.8", "6.0: the kernels need 7.0"),
        ("8.1", "12.4", "8.1: CUDA 12.4 knows only"),
        ("A100", "12.4", "'a100': TORCH_CUDA_ARCH_LIST takes entries like"),
        ("8", "12.4", "'8': TORCH_CUDA_ARCH_LIST takes entries like"),
        ("0", "12.4", "'0': TORCH_CUDA_ARCH_LIST takes entries like"),
    ],
)
def test_unsupported_architecture_error_names_the_cause(
    call_function, architecture_list, toolkit, cause
):
    assert cause in call_function("targets", architecture_list, toolkit, SUPPORTED[toolkit], "OFF")


@needs_cmake
@pytest.mark.parametrize(
    ("capabilities", "toolkit", "expected"),
    [
        ("8.0;8.6", "11.7", "8.0;8.6"),
        ("8.9", "11.7", "8.6"),
        ("9.0", "11.7", "8.6+PTX"),
        ("12.0", "12.4", "8.6+PTX"),
        ("6.1;7.5", "11.8", "7.5"),
        ("7.0", "13.0", "7.0"),  # unchanged, so that the build fails with the cause
    ],
)
def test_visible_gpus_select_the_nearest_architecture(
    call_function, capabilities, toolkit, expected
):
    assert call_function("architectures_for_gpus", capabilities, SUPPORTED[toolkit]) == expected


def write_stub_tool(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def configure_project(tmp_path):
    """Configure the project with `tmp_path` as CUDA_HOME and no visible GPU."""

    def call(nvcc=None, **environment):
        if nvcc:
            virtual_architectures = " ".join(
                f"compute_{entry.replace('.', '')}" for entry in SUPPORTED["11.8"].split(";")
            )
            write_stub_tool(
                tmp_path / "bin/nvcc",
                f"case $1 in --version) echo release {nvcc};; "
                f"--list-gpu-arch) echo {virtual_architectures};; "
                "*) echo unsupported GNU version >&2; exit 1;; esac",
            )
        path_options = [f"-S{ROOT}", f"-B{tmp_path}/build", f"-DPython_EXECUTABLE={sys.executable}"]
        make_option = f"-DCMAKE_MAKE_PROGRAM={shutil.which('true')}"
        return run_cmake(
            *path_options,
            make_option,
            CUDA_HOME=str(tmp_path),
            CUDA_VISIBLE_DEVICES="",
            **environment,
        )

    return call


@needs_cmake
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"TORCH_CUDA_ARCH_LIST": " "},
        {"nvcc": "10.2", "TORCH_CUDA_ARCH_LIST": "8.0", "PAGEDKV_CUDA": "0"},
    ],
)
def test_builds_without_the_cuda_backend(configure_project, settings):
    status, output = configure_project(**settings)
    assert status == 0
    assert "building without the CUDA backend" in output


@needs_cmake
@pytest.mark.parametrize(
    ("nvcc", "compiler", "cause"),
    [
        (None, "exit 0", "there is no nvcc in"),
        ("10.2", "exit 0", "is CUDA 10.2, and the kernels need 11.7"),
        ("11.8", None, "found no C++ compiler"),
        ("11.8", "exit 1", "cannot compile C++17"),
        ("11.8", "exit 0", "nvcc 11.8 does not work with"),
    ],
)
def test_unusable_tools_fail_at_configuration(configure_project, tmp_path, nvcc, compiler, cause):
    if compiler:
        write_stub_tool(tmp_path / "g++", compiler)
    status, output = configure_project(nvcc, TORCH_CUDA_ARCH_LIST="7.0", CXX=f"{tmp_path}/g++")
    assert status != 0
    assert cause in output


def test_source_directory_does_not_shadow_an_installed_extension():
    installed = [
        file
        for distribution in importlib.metadata.distributions(name="pagedkv")
        for file in distribution.files or []
        if file.match("pagedkv/_C.*.so")
    ]
    if not installed:
        pytest.skip("no installed copy of pagedkv has the CUDA extension")
    assert importlib.util.find_spec("pagedkv._C"), (
        "the source directory shadows the installed package and its extension: "
        'install with pip install -e ".[test]"'
    )
