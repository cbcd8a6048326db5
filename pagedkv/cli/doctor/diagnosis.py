"""Derive findings from the description of a machine, each with its cause and its fix."""

from __future__ import annotations

import os
import shlex
from typing import Iterator, NamedTuple, Sequence

from pagedkv import architectures
from pagedkv.architectures import MIN_CAPABILITY, MIN_TOOLKIT, Architecture, format_version
from pagedkv.cli.doctor.environment import Extension, Failure, Machine, Torch
from pagedkv.cuda_driver import Driver, Gpu

# CUresult values that cuInit returns.
_STUB_LIBRARY = 34
_NO_DEVICE = 100
_NOT_READY = 802
_MISMATCH = 803
_NO_COMPATIBILITY = 804
# The minimum driver version for each major version of CUDA.
_MIN_DRIVERS = {11: architectures.MIN_DRIVER, 12: 525, 13: 580}
_INSTALL_DRIVER = "sudo ubuntu-drivers install  # or your distribution's NVIDIA driver package"
_CONDA_COMPILER = (
    "conda install -c conda-forge gxx_impl_linux-64=7.5 sysroot_linux-64=2.17 && export "
    'CXX=x86_64-conda-linux-gnu-g++ LDFLAGS="-static-libstdc++ -static-libgcc"'
)


class Finding(NamedTuple):
    """A problem or a note, and the command that fixes it. docs/install.md lists the codes."""

    code: str
    cause: str
    command: str  # `pip install .` must run in pagedkv's source directory
    problem: bool = True  # False: the ops work, and the command would only make them faster


def _get_driver(machine: Machine) -> Driver:
    return machine.driver if isinstance(machine.driver, Driver) else Driver()


def _find_supporting_entries(
    extension: Extension | Failure | None, capability: tuple[int, int]
) -> list[Architecture]:
    built_entries = extension.architectures if isinstance(extension, Extension) else ()
    return [entry for entry in map(Architecture.parse, built_entries) if entry.supports(capability)]


def get_default_backend(machine: Machine, index: int) -> str | None:
    """Return the backend of an ordinary call on GPU `index` of `machine`; None if it has none."""
    reasons = machine.refusals[index]
    if isinstance(reasons, Failure):
        return None
    capability = _get_driver(machine).gpus[index].capability
    has_cuda_kernels = bool(_find_supporting_entries(machine.extension, capability))
    names = ("cuda", "triton") if has_cuda_kernels else ("triton",)
    return next((name for name in names if reasons[name] is None), None)


def diagnose(machine: Machine) -> list[Finding]:
    """Return the problems and notes for `machine`, without duplicates."""
    findings = [
        *_find_driver_problems(machine),
        *_find_torch_problems(machine),
        *_find_ptxas_problems(machine),
        *_find_kernel_problems(machine),
        *_find_attention_failures(machine),
    ]
    if not any(finding.problem for finding in findings):
        findings += _find_gpus_without_backend(machine)
    return list(dict.fromkeys(findings))


def _find_driver_problems(machine: Machine) -> Iterator[Finding]:
    driver = machine.driver
    if isinstance(driver, Failure):
        yield Finding("driver", f"The NVIDIA driver failed: {driver.failure}.", "sudo reboot")
    elif driver.library is None:
        yield Finding(
            "no-driver",
            "There is no NVIDIA driver library (libcuda.so.1), so only CPU tensors are supported. "
            "Install the driver, or start the container with --gpus all.",
            _INSTALL_DRIVER,
        )
    elif driver.error in (_MISMATCH, _NO_COMPATIBILITY, _STUB_LIBRARY):
        yield _diagnose_library_mismatch(machine, driver, driver.library)
    elif driver.error == _NO_DEVICE and machine.visible_devices is not None:
        cause = f"CUDA_VISIBLE_DEVICES={machine.visible_devices!r} shows no GPU."
        yield Finding("no-gpu", cause, "unset CUDA_VISIBLE_DEVICES")
    elif driver.error == _NOT_READY:
        cause = "CUDA error 802: these GPUs need NVIDIA's fabric manager, which is not running."
        yield Finding("driver", cause, "sudo systemctl start nvidia-fabricmanager")
    elif not driver.gpus:
        cause = f"The driver finds no GPU (CUDA error {driver.error}); its modules may be unloaded."
        yield Finding("no-gpu", cause, "sudo modprobe -a nvidia nvidia_uvm && nvidia-smi")
    elif driver.cuda and driver.cuda < architectures.MIN_DRIVER_CUDA:
        cause = f"The driver is too old: {architectures.describe_old_driver(driver.cuda)}."
        yield Finding("old-driver", cause, _INSTALL_DRIVER)


def _diagnose_library_mismatch(machine: Machine, driver: Driver, library: str) -> Finding:
    cause = (
        f"CUDA error {driver.error}: the driver library {library} does not match the kernel module "
        f"({driver.version or 'not loaded'})."
    )
    directory = os.path.dirname(library)
    entries = machine.library_path.split(":")
    other_entries = [entry for entry in entries if entry and os.path.realpath(entry) != directory]
    is_toolkit_library = any(component in ("compat", "stubs") for component in directory.split("/"))
    if is_toolkit_library and len(other_entries) < len(list(filter(None, entries))):
        cause += " LD_LIBRARY_PATH puts it before the system library."
        command = f"export LD_LIBRARY_PATH={shlex.quote(':'.join(other_entries))}"
    elif is_toolkit_library:
        cause += " It came with a CUDA toolkit, and shadows the system library."
        command = (
            f"sudo mv {shlex.quote(directory)} {shlex.quote(directory + '.off')} && sudo ldconfig"
        )
    else:
        cause += " This follows a driver upgrade, while the old module is still loaded."
        command = "sudo reboot"
    return Finding("driver-mismatch", cause, command)


def _get_max_cuda_major(machine: Machine) -> int:
    """Return the newest major version of CUDA that the driver and every GPU support."""
    driver = _get_driver(machine)
    driver_major = driver.cuda[0] if driver.cuda else 13
    has_volta = any(gpu.capability < (7, 5) for gpu in driver.gpus)
    return min(driver_major, 12 if has_volta else 13)


def _get_torch_install_command(machine: Machine) -> str:
    has_blackwell = any(gpu.capability >= (10, 0) for gpu in _get_driver(machine).gpus)
    variants = {13: "cu130", 12: "cu128" if has_blackwell else "cu126"}
    variant = variants.get(_get_max_cuda_major(machine), "cu118")
    if machine.python.startswith(("3.8.", "3.9.")) and variant == "cu130":
        variant = "cu126"  # torch's CUDA 13 builds do not support these Python versions
    if machine.python.startswith("3.8.") and variant != "cu118":
        variant = "cu121"
    return f"pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{variant}"


def _any_entry_runs_on(entries: Sequence[str], capability: tuple[int, int]) -> bool:
    return any(Architecture.parse(entry).runs_on(capability) for entry in entries)


def _describe_driver_requirement(cuda: tuple[int, int]) -> str:
    min_driver = _MIN_DRIVERS.get(cuda[0])
    requirement = f"driver {min_driver}" if min_driver else "a newer driver"
    return f"CUDA {format_version(cuda)}, which needs {requirement}"


def _find_torch_problems(machine: Machine) -> Iterator[Finding]:
    torch = machine.torch
    driver = _get_driver(machine)
    command = _get_torch_install_command(machine)
    if not isinstance(torch, Torch):
        yield Finding("torch-broken", f"torch cannot be imported: {torch.failure}", command)
    elif torch.cuda is None:
        yield Finding("torch-cpu", f"torch {torch.version} was built without CUDA.", command)
    elif driver.gpus and driver.cuda and driver.cuda[0] < torch.cuda[0]:
        requirement = _describe_driver_requirement(torch.cuda)
        cause = f"torch {torch.version} was built with {requirement} or later"
        yield Finding("torch-driver", f"{cause}; this one is {driver.version}.", command)
    else:
        for gpu in driver.gpus:
            if torch.architectures and not _any_entry_runs_on(torch.architectures, gpu.capability):
                cause = f"torch {torch.version} has no kernels for the {gpu.name}."
                if torch.cuda >= (13, 0) and gpu.capability < (7, 5):
                    cause += " CUDA 13 has dropped Volta."
                yield Finding("torch-card", cause, command)


def _select_toolkit_version(machine: Machine) -> str:
    return {13: "13.0", 12: "12.9"}.get(_get_max_cuda_major(machine), "11.8")


def _has_compatible_toolkit(machine: Machine) -> bool:
    toolkit = machine.toolkit
    return toolkit is not None and (
        toolkit.version >= MIN_TOOLKIT and toolkit.version[0] <= _get_max_cuda_major(machine)
    )


def _get_rebuild_command(machine: Machine) -> str:
    """Return the command that builds for the GPUs with a toolkit that the driver supports."""
    capabilities = [gpu.capability for gpu in _get_driver(machine).gpus] or [(8, 0)]
    entries = [
        format_version(capability)
        for capability in sorted(capabilities)
        if capability >= MIN_CAPABILITY
    ]
    if _has_compatible_toolkit(machine):
        return architectures.get_install_command(entries)
    cuda_home = f"/usr/local/cuda-{_select_toolkit_version(machine)}"
    return architectures.get_install_command(entries, f"CUDA_HOME={cuda_home}")


def _find_gpu_problem(machine: Machine, gpu: Gpu, extension: Extension | None) -> Finding | None:
    """Return why the kernels of `extension` do not run on `gpu`, or None if they do."""
    driver = _get_driver(machine)
    capability = gpu.capability
    built_entries = list(extension.architectures) if extension else []
    if capability < MIN_CAPABILITY:
        return Finding(
            "old-card",
            architectures.describe_missing_kernels(capability, built_entries),
            "pagedkv demo --device cpu",
        )
    supporting_entries = _find_supporting_entries(extension, capability)
    if extension is None or not supporting_entries:
        return Finding(
            "no-kernels",
            architectures.describe_missing_kernels(capability, built_entries),
            _get_rebuild_command(machine),
        )
    if driver.cuda is None:
        return None
    if driver.cuda[0] < extension.toolkit[0]:
        cause = f"pagedkv was built with {_describe_driver_requirement(extension.toolkit)} or later"
        return Finding(
            "old-driver", f"{cause}; this one is {driver.version}.", _get_rebuild_command(machine)
        )
    has_machine_code = any(entry.has_machine_code_for(capability) for entry in supporting_entries)
    if not has_machine_code and driver.cuda < extension.toolkit:
        cause = (
            f"For the {gpu.name} pagedkv contains only PTX from CUDA "
            f"{format_version(extension.toolkit)}, and driver {driver.version} compiles none "
            f"newer than {format_version(driver.cuda)}."
        )
        return Finding("old-driver", cause, _get_rebuild_command(machine))
    return None


def _find_toolchain_problems(machine: Machine) -> Iterator[Finding]:
    """Yield what would prevent a build on `machine`, or prevent that build from running."""
    toolkit = machine.toolkit
    compiler = machine.compiler
    rebuild_command = _get_rebuild_command(machine)
    hint = f"Install CUDA {_select_toolkit_version(machine)} and build with it, or install a wheel."
    if toolkit is None:
        yield Finding("no-nvcc", f"There is no nvcc to build the kernels. {hint}", rebuild_command)
    elif not _has_compatible_toolkit(machine):
        nvcc = f"{toolkit.nvcc} is CUDA {format_version(toolkit.version)}"
        volta_names = [gpu.name for gpu in _get_driver(machine).gpus if gpu.capability < (7, 5)]
        if toolkit.version < MIN_TOOLKIT:
            code = "old-nvcc"
            cause = f"{nvcc}; the kernels need {format_version(MIN_TOOLKIT)}."
        elif volta_names and toolkit.version >= (13, 0):
            code = "cuda-13-volta"
            cause = f"{nvcc}, which cannot compile for the {volta_names[0]}."
        else:
            code = "new-nvcc"
            cause = f"{toolkit.nvcc} is {_describe_driver_requirement(toolkit.version)}."
        yield Finding(code, f"{cause} {hint}", rebuild_command)

    if compiler is None or not compiler.has_cpp17:
        cause = f"{compiler.version} lacks C++17" if compiler else "There is no C++ compiler"
        cause += "; the build needs g++ 7 or later. A wheel needs no compiler."
        yield Finding("no-cpp17", cause, f"{_CONDA_COMPILER} && {rebuild_command}")
    elif toolkit and not compiler.suits_nvcc:
        cause = f"nvcc {format_version(toolkit.version)} does not work with {compiler.version}."
        yield Finding(
            "nvcc-compiler", cause, f"sudo apt-get install g++-11 && CXX=g++-11 {rebuild_command}"
        )


def _find_kernel_problems(machine: Machine) -> list[Finding]:
    extension = machine.extension
    gpus = _get_driver(machine).gpus
    if isinstance(extension, Failure):
        cause = f"pagedkv's CUDA extension cannot be loaded: {extension.failure}"
        return [
            Finding("extension", cause, _get_rebuild_command(machine)),
            *_find_toolchain_problems(machine),
        ]
    findings = list(filter(None, (_find_gpu_problem(machine, gpu, extension) for gpu in gpus)))
    if any(finding.code != "old-card" for finding in findings) or not (gpus or extension):
        findings += _find_toolchain_problems(machine)
    backends = [get_default_backend(machine, index) for index in range(len(gpus))]
    if extension is None and gpus and all(backends):
        # Triton supports every GPU, which is the expected state of an install without a toolkit.
        return [finding._replace(problem=False) for finding in findings]
    return findings


def _find_ptxas_problems(machine: Machine) -> Iterator[Finding]:
    for index, reasons in enumerate(machine.refusals):
        if isinstance(reasons, Failure):
            continue
        if architectures.INSTALL_PTXAS not in (reasons["triton"] or ""):
            continue
        cause = (
            "The driver cannot load the output of Triton's ptxas, so the Triton backend is "
            "unavailable. pagedkv uses the ptxas of CUDA 11 once this package is installed."
        )
        has_no_backend = get_default_backend(machine, index) is None
        yield Finding("triton-ptxas", cause, architectures.INSTALL_PTXAS, problem=has_no_backend)


def _find_attention_failures(machine: Machine) -> Iterator[Finding]:
    for index, result in enumerate(machine.attention_failures):
        if result is not None:
            cause = f"Attention failed on GPU {index}: {result.failure}"
            yield Finding("attention", cause, _get_demo_command(index))


def _get_demo_command(index: int) -> str:
    return f"nvidia-smi; pagedkv demo --device cuda:{index}  # shows more"


def _find_gpus_without_backend(machine: Machine) -> Iterator[Finding]:
    for index, reasons in enumerate(machine.refusals):
        if get_default_backend(machine, index) is None:
            reason = reasons.failure if isinstance(reasons, Failure) else reasons["cuda"]
            cause = f"No backend supports GPU {index}: {reason}"
            yield Finding("no-backend", cause, _get_demo_command(index))
