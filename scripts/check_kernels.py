"""Check the machine code in a built extension, without a GPU.

    python scripts/check_kernels.py pagedkv/_C.*.so --cuda-home /usr/local/cuda

Run it with the Python that the module was built for; it needs only the standard library. Every
kernel's registers and shared memory must fit its architecture. Every attention kernel must use
tensor-core MMA with float32 accumulators, and must not spill registers in a mainloop.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Dict

ROOT = Path(__file__).resolve().parent.parent
# Loaded by its path, because importing the package would import torch.
ARCHITECTURES = runpy.run_path(str(ROOT / "pagedkv/architectures.py"))

ATTENTION_KERNEL_NAME = "attention_kernel"
MAX_REGISTERS_PER_CTA = 65536
MAX_STATIC_SHARED_BYTES = 48 * 1024
FLOAT32_MMA = re.compile(r"\bHG?MMA\.\S*F32")
SPILL = re.compile(r"\b(STL|LDL)\b")
# ptxas 13.0 emits this for a cp.async with a cache hint whose destination has a uniform term.
ILLEGAL_COPY = re.compile(r"\bLDGSTS\b.*desc\[UR\d*[13579]\]")

Code = Dict[int, str]  # the instructions by address, in order


@dataclass
class Kernel:
    """The resource usage and the SASS of one kernel."""

    name: str
    target: str  # like "80" or "90a"
    register_count: int
    static_shared_bytes: int
    max_threads: int | None  # from __launch_bounds__
    code: Code


def find_predecessors(code: Code) -> dict[int, list[int]]:
    """Return the control-flow predecessors of each address in `code`."""
    predecessors = defaultdict(list)
    for (address, instruction), next_address in zip(code.items(), [*list(code)[1:], None]):
        branch = re.search(r"\bBRA\b.*(0x[0-9a-f]+)$", instruction)
        if branch:
            predecessors[int(branch[1], 16)].append(address)
        is_unconditional_jump = re.fullmatch(r"BRA(\.U)? 0x[0-9a-f]+|EXIT|RET\b.*", instruction)
        if next_address is not None and not is_unconditional_jump:
            predecessors[next_address].append(address)
    return predecessors


def find_loops(code: Code) -> list[set[int]]:
    """Return the natural loops of `code`, each as a set of addresses.

    A loop is not an address range, because ptxas moves cold paths after the kernel's EXIT.
    """
    predecessors = find_predecessors(code)
    bodies: dict[int, set[int]] = defaultdict(set)
    for head in list(predecessors):
        for tail in (source for source in predecessors[head] if source >= head):
            body, pending = {head}, [tail]
            while pending:
                address = pending.pop()
                if address not in body:
                    body.add(address)
                    pending += predecessors[address]
            if 0 not in body - {head}:  # otherwise the head does not dominate the tail
                bodies[head] |= body
    return list(bodies.values())


def find_mainloops(code: Code) -> list[set[int]]:
    """Return the loops over KV tiles: the innermost ones in `code` with both MMA and exp2."""
    mma_addresses = {address for address, text in code.items() if FLOAT32_MMA.search(text)}
    exp2_addresses = {address for address, text in code.items() if "MUFU.EX2" in text}
    bodies = [body for body in find_loops(code) if body & mma_addresses and body & exp2_addresses]
    return [body for body in bodies if not any(other < body for other in bodies)]


def find_kernel_violations(kernel: Kernel) -> list[str]:
    """Return a message for each requirement that `kernel` violates."""
    violations = []
    # Registers are allocated in multiples of 8. Without launch bounds, a CTA may have 1024 threads.
    thread_count = kernel.max_threads or 1024
    if -(-kernel.register_count // 8) * 8 * thread_count > MAX_REGISTERS_PER_CTA:
        violations.append(
            f"{kernel.register_count} registers for each of {thread_count} threads do not fit"
        )
    if kernel.static_shared_bytes > MAX_STATIC_SHARED_BYTES:
        violations.append(f"{kernel.static_shared_bytes} bytes of static shared memory do not fit")
    if any(map(ILLEGAL_COPY.search, kernel.code.values())):
        violations.append("a cp.async with its descriptor in an odd register, which is illegal")
    if ATTENTION_KERNEL_NAME in kernel.name:
        bodies = find_mainloops(kernel.code)
        if not bodies:
            violations.append("no mainloop with float32 tensor-core MMA")
        for body in bodies:
            spill_count = sum(bool(SPILL.search(kernel.code[address])) for address in body)
            if spill_count:
                location = f"the mainloop at {min(body):#x} ({len(body)} instructions)"
                violations.append(f"{spill_count} local-memory instructions in {location}")
    return violations


def run_cuobjdump(cuda_home: Path, *arguments: str | Path, cwd: Path | None = None) -> str:
    """Return the output of `cuda_home`'s cuobjdump with `arguments`, run in `cwd`."""
    path = f"{cuda_home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    command = ["cuobjdump", *arguments]
    return subprocess.check_output(command, cwd=cwd, env={**os.environ, "PATH": path}, text=True)


def parse_code(listing: str) -> Code:
    """Return the instructions of the SASS `listing`."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]*?)\s*;", listing)
    return {int(address, 16): " ".join(text.split()) for address, text in lines}


def read_kernels(cuda_home: Path, cubin: Path) -> list[Kernel]:
    """Return the kernels in `cubin`, disassembled with the toolkit in `cuda_home`."""
    usage = run_cuobjdump(cuda_home, "-res-usage", cubin)
    sections = run_cuobjdump(cuda_home, "-elf", cubin)
    header, *listings = run_cuobjdump(cuda_home, "-sass", cubin).split("Function : ")
    kernels = []
    for listing in listings:
        name = listing.split()[0]
        target = re.findall(r"code for sm_(\w+)", header)[0]
        resource_usage = re.findall(rf"{re.escape(name)}:\s+REG:(\d+) .*SHARED:(\d+)", usage)[0]
        attributes = sections.split(f"\n.nv.info.{name}\n")[1].split("\n.")[0]
        bound = re.search(r"EIATTR_MAX_THREADS\s+Format:\s+\w+\s+Value:\s+(\w+)", attributes)
        max_threads = int(bound[1], 16) if bound else None
        kernels.append(
            Kernel(name, target, *map(int, resource_usage), max_threads, parse_code(listing))
        )
    return kernels


def label_instances(kernels: list[Kernel], build_directory: Path) -> None:
    """Rename the attention `kernels` after their CMake targets in `build_directory`.

    Their symbols do not identify the instance, but the directories of their object files do.
    """
    for path in build_directory.glob("CMakeFiles/*.dir/csrc/attention/instance.cu.o"):
        content = path.read_bytes()
        for kernel in kernels:
            if kernel.name.encode() in content:
                kernel.name = f"{ATTENTION_KERNEL_NAME} {path.parents[2].stem}"


def read_instances(module: Path, python: Path) -> list[dict]:
    """Return `instances()` of `module`, run by `python`. A cubin omits dynamic shared memory."""
    script = "import _C, json; print(json.dumps(_C.instances()))"
    return json.loads(subprocess.check_output([python, "-c", script], cwd=module.parent))


def find_architecture_violations(
    target: str, kernels: list[Kernel], instances: list[dict]
) -> list[str]:
    """Print a summary of the `kernels` built for `target`, and return their violations.

    `instances` is the result of `read_instances`.
    """
    arch = int(target.rstrip("a"))
    violations = [
        f"{kernel.name}: {violation}"
        for kernel in kernels
        for violation in find_kernel_violations(kernel)
    ]
    attention_kernels = [kernel for kernel in kernels if ATTENTION_KERNEL_NAME in kernel.name]
    dynamic_bytes = [instance["shared_bytes"] for instance in instances if instance["arch"] == arch]
    if not (attention_kernels and dynamic_bytes):
        return [*violations, "no attention kernel"]

    limit_kib = ARCHITECTURES["get_shared_memory_bytes"](divmod(arch, 10)) // 1024
    static_bytes = [kernel.static_shared_bytes for kernel in attention_kernels]
    shared_bytes = max(dynamic_bytes) + max(static_bytes)
    if shared_bytes > limit_kib * 1024:
        violations.append(f"{shared_bytes} bytes of shared memory do not fit {limit_kib} KiB")
    code = "\n".join(text for kernel in attention_kernels for text in kernel.code.values())
    mma_opcodes = " ".join(sorted(set(FLOAT32_MMA.findall(code))))
    if target == "90a" and "HGMMA" not in mma_opcodes:
        violations.append("no kernel uses wgmma")
    print(
        f"sm_{target}: {len(kernels)} kernels, {len(attention_kernels)} for attention; up to "
        f"{max(kernel.register_count for kernel in kernels)} registers and "
        f"{shared_bytes / 1024:.1f} of {limit_kib} KiB; {mma_opcodes}"
    )
    return violations


def find_module_violations(
    module: Path, cuda_home: Path, python: Path, build_directory: Path
) -> list[str]:
    """Return the violations in the extension `module`, which was built for `python`.

    `cuda_home` provides cuobjdump, and `build_directory` the names of the instances.
    """
    instances = read_instances(module, python)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
        run_cuobjdump(cuda_home, "-xelf", "all", module.resolve(), cwd=Path(directory))
        cubins = sorted(Path(directory).glob("*.cubin"))
        kernels = sum(pool.map(lambda cubin: read_kernels(cuda_home, cubin), cubins), [])
    label_instances(kernels, build_directory)
    by_target = defaultdict(list)
    for kernel in kernels:
        by_target[kernel.target].append(kernel)

    if not by_target:
        return [f"{module} contains no machine code"]
    return [
        f"sm_{target}: {violation}"
        for target, kernels in sorted(by_target.items())
        for violation in find_architecture_violations(target, kernels, instances)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("module", type=Path)
    parser.add_argument("--cuda-home", type=Path, default=os.environ.get("CUDA_HOME", "."))
    options = parser.parse_args()
    module = options.module
    violations = find_module_violations(
        module, options.cuda_home.absolute(), Path(sys.executable), module.parent
    )
    sys.exit("\n".join(violations) or 0)
