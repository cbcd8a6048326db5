"""Compile a kernel to a cubin with the compiler API of each Triton release from 2.1."""

from __future__ import annotations

import functools
import hashlib
import json
import types
from pathlib import Path
from typing import Any, Mapping, NamedTuple

import triton

from pagedkv.versions import parse_release

RELEASE = parse_release(triton.__version__)
VECTOR_BYTES = 16

_compiler = triton.compiler.compiler


class Binary(NamedTuple):
    """The output of the compiler."""

    metadata: Mapping[str, Any]  # "name" is the entry point, "shared" the bytes of shared memory
    asm: Mapping[str, Any]  # "ptx" is a str, "cubin" is bytes
    compiled_kernel: Any = None  # Triton 3's `CompiledKernel`


@functools.lru_cache(maxsize=None)
def get_cache_key_suffix() -> str:
    """Return what Triton's key for its disk cache omits: a digest of the kernels' source.

    Triton 2 treats each function of a package named `triton` as its own, and does not hash it.
    After an upgrade of pagedkv it would return the cubins of the previous version.
    """
    if RELEASE >= (3, 0):
        return ""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def get_compiler_backend(arch: int) -> Any:
    """Return Triton 3's compiler backend for `arch`."""
    return _compiler.make_backend(_compiler.GPUTarget("cuda", arch, 32))


def compile_binary(
    function: Any,
    argument_types: tuple[str, ...],
    constant: Any,
    arch: int,
    options: dict[str, int],
) -> Binary:
    """Compile `function`, which takes arguments of `argument_types` and then `constant`.

    `arch` is the compute capability, such as 86, and `options` are Triton's compiler options. It
    needs no GPU, driver or C compiler.
    """
    # Triton 2.1 always fuses and ignores the option. Triton 3.9 deprecates fusing by default.
    options = {**options, "enable_fp_fusion": True}
    aligned = tuple(index for index, name in enumerate(argument_types) if name.endswith("!"))
    signature: dict[Any, str] = dict(enumerate(name.rstrip("!") for name in argument_types))
    constants: dict[Any, Any] = {len(argument_types): constant}
    if RELEASE < (2, 3):
        return _compile_before_2_3(function, signature, constants, aligned, arch, options)
    if RELEASE < (3, 2):
        hints = _compiler.AttrsDescriptor(divisible_by_16=aligned, equal_to_1=())
    else:
        signature = dict(zip(function.arg_names, signature.values()))
        constants = {function.arg_names[-1]: constant}
        if RELEASE < (3, 3):
            properties = {"tt.divisibility": aligned, "tt.equal_to": ()}
            hints = triton.backends.compiler.AttrsDescriptor.from_dict(
                {"arg_properties": properties, "cls": "AttrsDescriptor"}
            )
        else:
            signature[function.arg_names[-1]] = "constexpr"
            hints = {(index,): [["tt.divisibility", VECTOR_BYTES]] for index in aligned}
    source = _compiler.ASTSource(function, signature, constants, hints)
    if RELEASE < (3, 0):
        return _compile_with_2_3(source, arch, options)
    kernel = triton.compile(source, target=get_compiler_backend(arch).target, options=options)
    return Binary(kernel.metadata._asdict(), kernel.asm, kernel)


def _copy_compile_function(**replacements: Any) -> Any:
    """Return a copy of Triton 2's `compile` in which these global names are replaced.

    The original builds a launcher, and in 2.3 also `cuda_utils`, which need a C compiler, Python's
    headers and a `libcuda.so` link. `launcher.py` uses neither. Triton's module is not patched,
    because another thread may be compiling a kernel that does need its launcher.
    """
    original = _compiler.compile
    namespace = {**vars(_compiler), **replacements}
    return types.FunctionType(original.__code__, namespace, argdefs=original.__defaults__)


def _skip_launcher(*arguments: Any, **options: Any) -> None:
    """Replace the function that builds a launcher and returns its path."""


def _compile_before_2_3(
    function: Any,
    signature: dict[int, str],
    constants: dict[int, Any],
    aligned: tuple[int, ...],
    arch: int,
    options: dict[str, int],
) -> Binary:
    compile_kernel = _copy_compile_function(
        make_stub=_skip_launcher,
        CompiledKernel=lambda _function, _launcher, metadata, asm: Binary(metadata, asm),
        # Triton 2.2 also writes each kernel under ~/.triton/dump, whatever TRITON_CACHE_DIR is.
        get_dump_manager=_compiler.get_cache_manager,
    )
    other_hints = [()] * (len(_compiler.instance_descriptor._fields) - 1)
    hints = _compiler.instance_descriptor(aligned, *other_hints)
    return compile_kernel(
        function, signature=signature, constants=constants, configs=[hints], cc=arch, **options
    )


def _compile_with_2_3(source: Any, arch: int, options: dict[str, int]) -> Binary:
    class Backend(_compiler.CUDABackend):  # type: ignore[name-defined]
        make_launcher_stub = _skip_launcher

    compile_kernel = _copy_compile_function(
        CUDABackend=Backend, CompiledKernel=lambda _launcher, path: _read_binary(Path(path))
    )
    return compile_kernel(source, target=("cuda", arch), options=options)


def _read_binary(metadata_path: Path) -> Binary:
    asm = {
        "ptx": metadata_path.with_suffix(".ptx").read_text(),
        "cubin": metadata_path.with_suffix(".cubin").read_bytes(),
    }
    return Binary(json.loads(metadata_path.read_text()), asm)
