"""`pagedkv doctor`, on descriptions of five reported machines and their failure modes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pagedkv
from pagedkv import architectures, cli
from pagedkv.backends.triton.runtime.support import get_unsupported_reason
from pagedkv.cli import doctor
from pagedkv.cli.doctor.diagnosis import diagnose
from pagedkv.cli.doctor.environment import Compiler, Extension, Failure, Machine, Toolkit, Torch
from pagedkv.cuda_driver import Driver, Gpu

ROOT = Path(pagedkv.__file__).parents[1]
V100 = Gpu("Tesla V100", (7, 0), 16160)
A100 = Gpu("NVIDIA A100", (8, 0), 81251)
A40 = Gpu("NVIDIA A40", (8, 6), 45403)
LIBRARY = "/usr/lib/x86_64-linux-gnu/libcuda.so"
COMPAT = "/opt/cuda-12.4/compat"


def make_machine(python, driver, nvcc, gcc, torch, triton, extension):
    def get_unsupported_reasons(capability):
        runs = extension and any(
            architectures.Architecture.parse(entry).runs_on(capability)
            for entry in extension.architectures
        )
        loads = runs and extension.toolkit[0] <= driver.cuda[0]
        return {
            "cuda": None if loads else "unsupported",
            "triton": get_unsupported_reason(triton, capability),
        }

    return Machine(
        python=python,
        system="Linux",
        package="/site-packages/pagedkv",
        driver=driver,
        toolkit=nvcc and Toolkit("/usr/local/cuda/bin/nvcc", nvcc),
        compiler=Compiler("/usr/bin/g++", f"g++ {gcc}", has_cpp17=gcc >= 7),
        torch=torch,
        triton=triton,
        extension=extension,
        refusals=tuple(get_unsupported_reasons(gpu.capability) for gpu in driver.gpus),
    )


def make_extension(architectures, toolkit):
    return Extension(tuple(architectures.split()), toolkit)


def make_v100_ubuntu(extension, nvcc=(11, 8)):
    driver = Driver("495.29", LIBRARY, (11, 5), 0, (V100,))
    return make_machine(
        "3.9.18", driver, nvcc, 7.5, Torch("2.1.2+cu118", (11, 8)), "2.1.0", extension
    )


def make_a100_old_driver(extension, nvcc=(11, 7)):
    driver = Driver("470.57", LIBRARY, (11, 4), 0, (A100,) * 2)
    return make_machine(
        "3.10.13", driver, nvcc, 9.4, Torch("2.0.1+cu117", (11, 7)), "2.0.0", extension
    )


def make_v100_centos(extension):
    driver = Driver("515.65", LIBRARY, (11, 7), 0, (V100,) * 8)
    return make_machine(
        "3.11.7", driver, (11, 7), 5.4, Torch("2.1.2+cu118", (11, 8)), "2.1.0", extension
    )


def make_mismatched_driver(library=f"{LIBRARY}.550.54", error=803):
    driver = Driver("535.104", library, (12, 4), error)
    torch = Torch("2.1.2+cu121", (12, 1))
    return make_machine(
        "3.8.18", driver, (12, 4), 9.4, torch, "2.1.0", make_extension("8.0+PTX", (12, 4))
    )


def make_a40_no_toolkit(extension):
    driver = Driver("555.42", LIBRARY, (12, 5), 0, (A40,) * 2)
    return make_machine(
        "3.9.18", driver, None, 11.4, Torch("2.3.0+cu121", (12, 1)), "2.3.0", extension
    )


WHEEL_ARCHITECTURES = "7.0 7.5 8.0 8.6 8.9+PTX 9.0"
WORKING_MACHINE = make_v100_ubuntu(make_extension("7.0", (11, 8)))


@pytest.fixture
def run_doctor(monkeypatch, capsys):
    """Run the command on a given `Machine`, and return its exit status and output."""

    def run_command(machine, *options):
        monkeypatch.setattr(doctor, "describe_machine", lambda: machine)
        return cli.main(["doctor", *options]), capsys.readouterr().out

    return run_command


@pytest.mark.parametrize(
    ("machine", "backends"),
    [
        (WORKING_MACHINE, ["cuda"]),
        (make_a100_old_driver(make_extension("8.0+PTX", (11, 7))), ["cuda"] * 2),
        (make_v100_centos(make_extension(WHEEL_ARCHITECTURES, (11, 8))), ["cuda"] * 8),
        (make_a40_no_toolkit(make_extension("8.6", (12, 9))), ["cuda"] * 2),
    ],
)
def test_working_machines_have_no_findings(run_doctor, machine, backends):
    status, output = run_doctor(machine, "--json")
    assert (status, json.loads(output)["findings"]) == (0, [])
    assert json.loads(output)["backends"] == backends


def test_no_nvcc_is_only_a_note_where_triton_is_supported(run_doctor):
    status, output = run_doctor(make_a40_no_toolkit(None))
    assert status == 0
    assert output.count("backend: triton") == 2
    assert "Note: There is no nvcc" in output
    assert 'CUDA_HOME=/usr/local/cuda-12.9 TORCH_CUDA_ARCH_LIST="8.6" pip install .' in output


def test_report_lists_every_component(run_doctor):
    output = run_doctor(WORKING_MACHINE)[1]
    expected_texts = [
        "Tesla V100",
        "495.29",
        "CUDA 11.8 (",
        "g++ 7.5",
        "2.1.2+cu118",
        "2.1.0",
        "7.0, with",
    ]
    assert [text for text in [*expected_texts, "backend: cuda"] if text not in output] == []


def test_report_explains_why_triton_is_unsupported(run_doctor):
    assert "not Triton: Triton 2.1 or later" in run_doctor(make_a100_old_driver(None))[1]
    assert "not Triton: the Triton kernels need sm80" in run_doctor(make_v100_centos(None))[1]


CUDA_11_8_PREFIX = "CUDA_HOME=/usr/local/cuda-11.8 TORCH_CUDA_ARCH_LIST="
NEW_PTXAS_REASON = "its ptxas is from CUDA 12.1; run `pip install nvidia-cuda-nvcc-cu11`"
PROBLEMS = {
    "upgraded driver": (make_mismatched_driver(), "driver-mismatch", "error 803", "sudo reboot"),
    "compat library on the path": (
        make_mismatched_driver(f"{COMPAT}/libcuda.so.550.54")._replace(
            library_path=f"/opt/lib:{COMPAT}/"
        ),
        *("driver-mismatch", "535.104", "export LD_LIBRARY_PATH=/opt/lib"),
    ),
    "compat library in the cache": (
        make_mismatched_driver(f"{COMPAT}/libcuda.so.550.54", 804),
        *("driver-mismatch", "error 804", "sudo ldconfig"),
    ),
    "hidden GPUs": (
        make_mismatched_driver(error=100)._replace(visible_devices=""),
        *("no-gpu", "CUDA_VISIBLE_DEVICES", "unset"),
    ),
    "no driver": (make_mismatched_driver(None, 0), "no-driver", "libcuda.so.1", "install"),
    "wheel of a later CUDA major version": (
        make_a100_old_driver(make_extension(WHEEL_ARCHITECTURES, (12, 4))),
        *("old-driver", "driver 525", 'TORCH_CUDA_ARCH_LIST="8.0" pip install .'),
    ),
    "PTX newer than the driver": (
        make_a100_old_driver(make_extension("7.0+PTX", (11, 8))),
        *("old-driver", "only PTX from CUDA 11.8", '"8.0"'),
    ),
    "built for another GPU": (
        make_v100_ubuntu(make_extension("8.0+PTX", (11, 8))),
        *("no-kernels", architectures.describe_missing_kernels((7, 0), ["8.0+PTX"]), '"7.0"'),
    ),
    "built for a later GPU": (
        make_a100_old_driver(make_extension("8.6+PTX", (11, 7))),
        *("no-kernels", "built for 8.6+PTX", '"8.0"'),
    ),
    "tiles of a larger GPU": (
        make_a40_no_toolkit(make_extension("8.0+PTX", (12, 4))),
        *("no-kernels", "no kernels that fit this GPU (8.6)", '"8.6"'),
    ),
    "CUDA 13": (
        make_v100_ubuntu(None, (13, 0)),
        "cuda-13-volta",
        "Tesla V100",
        f'{CUDA_11_8_PREFIX}"7.0"',
    ),
    "nvcc too new": (
        make_a100_old_driver(None, (12, 4)),
        "new-nvcc",
        "driver 525",
        CUDA_11_8_PREFIX,
    ),
    "nvcc too old": (
        make_a100_old_driver(None, (11, 1)),
        "old-nvcc",
        "need 11.7",
        CUDA_11_8_PREFIX,
    ),
    "no nvcc": (make_v100_ubuntu(None, None), "no-nvcc", "no nvcc", CUDA_11_8_PREFIX),
    "gcc 5.4": (make_v100_centos(None), "no-cpp17", "g++ 5.4 lacks C++17", "gxx_impl_linux-64=7.5"),
    "gcc 12 with CUDA 11": (
        make_v100_ubuntu(None)._replace(
            compiler=Compiler("g++", "g++ 12.2", True, suits_nvcc=False)
        ),
        *("nvcc-compiler", "g++ 12.2", "CXX=g++-11"),
    ),
    "CPU torch": (
        WORKING_MACHINE._replace(torch=Torch("2.1.2+cpu", None)),
        *("torch-cpu", "without CUDA", "whl/cu118"),
    ),
    "torch for a later driver": (
        WORKING_MACHINE._replace(torch=Torch("2.3.0+cu121", (12, 1))),
        *("torch-driver", "driver 525", "whl/cu118"),
    ),
    "torch for CUDA 13": (
        WORKING_MACHINE._replace(
            driver=Driver("580.65", LIBRARY, (13, 0), 0, (V100,)),
            torch=Torch("2.11.0+cu130", (13, 0), ("7.5", "8.0", "12.0+PTX")),
        ),
        *("torch-card", "CUDA 13 has dropped Volta", "whl/cu126"),
    ),
    "broken extension": (
        WORKING_MACHINE._replace(extension=Failure("ImportError: GLIBC_2.34 not found")),
        *("extension", "GLIBC_2.34", '"7.0"'),
    ),
    "driver 460": (
        WORKING_MACHINE._replace(driver=Driver("460.91", LIBRARY, (11, 2), 0, (V100,))),
        *("old-driver", "driver 465 (CUDA 11.3) or later", "ubuntu-drivers"),
    ),
    "Triton's ptxas is too new": (
        make_a100_old_driver(None, None)._replace(
            refusals=({"cuda": "absent", "triton": NEW_PTXAS_REASON},) * 2
        ),
        *("triton-ptxas", "Triton's ptxas", "pip install nvidia-cuda-nvcc-cu11"),
    ),
    "GPU out of memory": (
        WORKING_MACHINE._replace(refusals=(Failure("RuntimeError: out of memory"),)),
        *("no-backend", "out of memory", "nvidia-smi"),
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_problem_has_its_cause_and_its_command(run_doctor, name):
    machine, code, cause, command = PROBLEMS[name]
    [finding] = [finding for finding in diagnose(machine) if finding.code == code]
    assert cause in finding.cause
    assert command in finding.command
    status, output = run_doctor(machine)
    assert status == 1
    assert f"$ {finding.command}" in output
    assert finding._asdict() in json.loads(run_doctor(machine, "--json")[1])["findings"]


def test_triton_is_the_fallback_where_the_built_tiles_do_not_fit(run_doctor):
    assert (
        run_doctor(make_a40_no_toolkit(make_extension("8.0", (12, 4))))[1].count("backend: triton")
        == 2
    )


def test_driver_465_has_no_findings():
    assert (
        diagnose(WORKING_MACHINE._replace(driver=Driver("465.19", LIBRARY, (11, 3), 0, (V100,))))
        == []
    )


def test_too_new_ptxas_is_only_a_note_with_the_cuda_backend():
    machine = make_a100_old_driver(make_extension("8.0", (11, 7)))
    findings = diagnose(
        machine._replace(refusals=({"cuda": None, "triton": NEW_PTXAS_REASON},) * 2)
    )
    assert [(finding.code, finding.problem) for finding in findings] == [("triton-ptxas", False)]


@pytest.mark.parametrize(("driver_version", "supported"), [(11020, False), (11030, True)])
def test_survey_reports_a_driver_that_is_too_old_for_attention(driver_version, supported):
    script = f"""
import ctypes, types, torch
from pagedkv import backends
get_version = lambda reference: setattr(reference._obj, "value", {driver_version})
ctypes.CDLL = lambda name: types.SimpleNamespace(cuDriverGetVersion=get_version)
modules = {{name: types.SimpleNamespace(prepare_write=id) for name in backends.NAMES}}
backends._import_backend = modules.get
backends._resolve_device = torch.device
print([name for name, reason in backends.survey("cuda:0").items() if "465" in str(reason)])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.strip() == str([] if supported else ["cuda", "triton"])


def raise_driver_error(*arguments, **options):
    raise RuntimeError("CUDA error: an illegal instruction was encountered")


def return_zeros(*arguments, out, **options):
    return out.zero_()


@pytest.mark.parametrize(
    ("attention_on_gpu_1", "cause"),
    [
        (pagedkv.paged_attention, None),
        (raise_driver_error, "illegal"),
        (return_zeros, "error is 1"),
    ],
)
def test_attention_runs_on_each_gpu(monkeypatch, attention_on_gpu_1, cause):
    """The probes run in this process and on the CPU, for a description with two equal GPUs."""
    machine = make_a40_no_toolkit(make_extension("8.6", (12, 4)))
    attention = {"cuda:0": pagedkv.paged_attention, "cuda:1": attention_on_gpu_1}
    results = {
        "query_driver": machine.driver,
        "_query_torch": machine.torch,
        "_query_extension": machine.extension,
        "_query_unsupported_reasons": machine.refusals[0],
    }

    def run_probe(probe, *arguments, **options):
        if probe.__name__ in results:
            return results[probe.__name__]
        try:
            return probe(*arguments)
        except RuntimeError as error:
            return Failure(str(error))

    def select_device(name):
        monkeypatch.setattr(pagedkv, "paged_attention", attention[name])
        return torch.device("cpu")

    monkeypatch.setattr("pagedkv.cli.doctor.environment._run_in_subprocess", run_probe)
    monkeypatch.setattr("pagedkv.cli.options.select_device", select_device)
    findings = diagnose(doctor.describe_machine())
    assert [finding.code for finding in findings] == ["attention"] * bool(cause)
    for finding in findings:
        assert "GPU 1" in finding.cause
        assert cause in finding.cause


def test_a_mismatched_driver_is_the_only_finding():
    assert [finding.code for finding in diagnose(make_mismatched_driver())] == ["driver-mismatch"]


def test_remediation_hint_keeps_the_architectures_that_were_built():
    text = architectures.describe_missing_kernels((7, 0), ["8.0", "9.0a"])
    assert 'TORCH_CUDA_ARCH_LIST="8.0;9.0a;7.0" pip install .' in text
    assert "CUDA 13 has dropped Volta" in text
    assert "CUDA 11.8 or later" in architectures.describe_missing_kernels((8, 9), [])
    assert 'backend="reference"' in architectures.describe_missing_kernels((6, 1), ["7.0"])
