#!/usr/bin/env python3
"""Compile the Triton kernels with no GPU, under the installed Triton, and check that they fit.

Each kernel must compile, stay within an A40's shared memory (an H100's for sm90), and, for 16-bit
attention, use the tensor cores and 16-byte loads. Exits with 1 if one does not.
"""

from __future__ import annotations

import argparse
import re
import sys
from typing import Any, Iterator, Sequence

import torch

from pagedkv.backends.triton.runtime.support import get_unsupported_reason, import_triton
from pagedkv.core.kv_formats import INTEGER_FORMATS
from pagedkv.core.specs import AttentionSpec, MoveSpec, SlotSpec, TensorSpec
from pagedkv.formats import integer
from pagedkv.ops.attention.validation import build_attention_spec

META = torch.device("meta")
A40_SHARED_BYTES = 99 * 1024
H100_SHARED_BYTES = 227 * 1024


def create_tensor_spec(*shape: int, dtype: torch.dtype = torch.int32) -> TensorSpec:
    return TensorSpec(shape, torch.empty(shape, device=META).stride(), dtype, torch.device("cpu"))


def create_call_spec(
    heads: tuple[int, int, int] = (32, 8, 128),
    dtype: torch.dtype = torch.bfloat16,
    block_size: int = 16,
    v_dim: int | None = None,
    kv_format: str | None = None,
    layout: str = "contiguous",
    ragged: bool = True,
    softcap: float | None = None,
    every_option: bool = False,
    tree: bool = False,
    append: bool = False,
    invariant: bool = False,
) -> AttentionSpec:
    """Return the spec of an attention call with `heads` = (query heads, KV heads, head_dim).

    `layout` is "contiguous", "packed", "unpaged", or "latent" for values that are a view of the
    keys.
    """
    q_heads, kv_heads, dim = heads
    v_dim = v_dim or dim
    stored = torch.uint8 if kv_format else dtype
    index = torch.int64 if every_option else torch.int32
    sizes = [dim, v_dim]
    scale = 0.5 if kv_format else None
    if kv_format in INTEGER_FORMATS:
        sizes = [integer.get_row_bytes(kv_format, size, block_size) for size in sizes]
        scale = None
    k, v = (create_tensor_spec(64, block_size, kv_heads, size, dtype=stored) for size in sizes)
    if layout == "latent":
        v = v._replace(strides=k.strides)
    if layout == "packed":
        vector_width = 16 // torch.empty(0, dtype=stored).element_size()
        k = create_tensor_spec(
            64, kv_heads, dim // vector_width, block_size, vector_width, dtype=stored
        )
        v = create_tensor_spec(64, kv_heads, dim, block_size, dtype=stored)
    token_count = 300 if ragged else 3
    specs = {"q": create_tensor_spec(token_count, q_heads, dim, dtype=dtype)}
    if tree:
        specs["tree_mask"] = create_tensor_spec(token_count, dtype=torch.int64)
    if append:
        specs["k_new"] = create_tensor_spec(token_count, kv_heads, dim, dtype=dtype)
        specs["v_new"] = create_tensor_spec(token_count, kv_heads, v_dim, dtype=dtype)
    if ragged:
        specs["cu_seqlens_q"] = create_tensor_spec(4, dtype=index)
    if layout == "unpaged":
        specs["k"], specs["v"] = (
            create_tensor_spec(900, kv_heads, n, dtype=stored) for n in (dim, v_dim)
        )
        specs["cu_seqlens_k"] = create_tensor_spec(4)
    else:
        specs.update(
            k_cache=k,
            v_cache=v,
            block_table=create_tensor_spec(3, 20),
            seq_lens=create_tensor_spec(3),
        )
    if every_option:
        specs.update(
            block_table=create_tensor_spec(60, dtype=index),
            table_offsets=create_tensor_spec(4, dtype=index),
        )
        specs.update(
            dict.fromkeys(
                ("seq_lens", "q_offsets", "kv_starts"), create_tensor_spec(3, dtype=index)
            )
        )
        specs.update(
            dict.fromkeys(
                ("alibi_slopes", "sinks"), create_tensor_spec(q_heads, dtype=torch.float32)
            )
        )
        specs.update(
            dict.fromkeys(("k_scale", "v_scale"), create_tensor_spec(kv_heads, dtype=torch.float32))
        )
    return build_attention_spec(
        specs, layout != "unpaged", None, None, 0, softcap, kv_format, scale, scale, invariant
    )


CASES: dict[str, dict[str, Any]] = {
    "decode": {"ragged": False},
    "llama": {},
    "yi": {"heads": (56, 8, 128), "dtype": torch.float16},
    "minicpm": {"heads": (36, 36, 64), "dtype": torch.float16},
    "gemma2": {"heads": (8, 4, 256), "softcap": 50.0},
    "falcon": {"heads": (71, 1, 64), "block_size": 1},
    "odd-sizes": {"heads": (8, 2, 80), "block_size": 48},
    "varlen-192": {"heads": (16, 16, 192), "v_dim": 128, "layout": "unpaged"},
    "latent": {"heads": (128, 1, 576), "v_dim": 512, "block_size": 64, "layout": "latent"},
    "head-512": {"heads": (8, 2, 512)},
    "packed": {"layout": "packed", "dtype": torch.float16},
    "e4m3": {"kv_format": "e4m3"},
    "packed-e5m2": {"layout": "packed", "kv_format": "e5m2", "dtype": torch.float16},
    "every-option": {"kv_format": "e4m3", "softcap": 30.0, "every_option": True},
    "int8": {"kv_format": "int8", "append": True},
    "int4": {"kv_format": "int4", "dtype": torch.float16, "append": True, "ragged": False},
    "int4-192": {"heads": (8, 2, 192), "kv_format": "int4", "block_size": 5},
    "tree": {"tree": True, "append": True},
    "invariant": {"invariant": True},
    "float32": {"dtype": torch.float32},
    "float32-512": {"heads": (8, 2, 512), "dtype": torch.float32},
}


def compile_case(name: str, arch: int) -> Iterator[tuple[str, Any, Sequence[str]]]:
    """Yield each kernel's name, the kernel, and patterns that its PTX must contain."""
    from pagedkv.backends.triton.attention import launch, merge_states
    from pagedkv.backends.triton.cache import block_copy, write_gather
    from pagedkv.backends.triton.runtime import compiler

    target = compiler.Target(META, arch, 84, H100_SHARED_BYTES if arch == 90 else A40_SHARED_BYTES)
    vectors = r"cp\.async\.cg|ld\.global[.\w]*\.v4\.b32"
    if name == "moves":
        for vector_bytes, counts in ((32768, (1, 1, 1)), (256, (1, 16, 8)), (6, (2, 3, 5))):
            strides = (128 * vector_bytes, 30 * vector_bytes, 10 * vector_bytes, 2 * vector_bytes)
            spec = MoveSpec(
                META, 64, 64, vector_bytes, counts, strides, strides, True, "copy_blocks"
            )
            count, move = block_copy.BlockMove(target, spec).get_kernels(
                16 if vector_bytes > 6 else 2, torch.int64
            )
            yield f"move {vector_bytes}", move, [vectors] * (vector_bytes > 6)
        yield "count", count, []
        yield (
            "merge",
            merge_states.prepare_merge(target, [torch.bfloat16] * 3, 80, True)[0],
            [vectors],
        )
        return

    call = create_call_spec(**CASES[name])
    patterns = [] if call.q.dtype == torch.float32 else [r"mma\.sync|wgmma", vectors]
    prepared = launch.Attention(target, call)
    paths = ("decode",) if call.cu_seqlens_q is None else ("prefill", "decode")
    for kind, kernel in zip(paths, prepared.kernels):
        yield kind, kernel, patterns
    if prepared.append is not None:
        yield "append", prepared.append.kernel, []
    k, v = (
        create_tensor_spec(5, c.heads, c.head_dim, dtype=call.q.dtype) for c in (call.k, call.v)
    )
    for kind in ("write", "gather"):
        copy = write_gather.SlotCopy(
            target, SlotSpec(k, v, call.k, call.v, create_tensor_spec(5)), kind == "gather"
        )
        yield kind, copy.kernel, []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: moves {' '.join(CASES)}")
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 86])
    options = parser.parse_args()
    version = import_triton().__version__
    reason = get_unsupported_reason(version, (8, 0))
    if reason:
        print(f"nothing to compile: {reason}")
        return 0

    failure_count = 0
    for name in options.cases or ["moves", *CASES]:
        for arch in options.arch:
            # A kernel that exceeds shared memory with every tile shape raises.
            for kind, kernel, patterns in compile_case(name, arch):
                missing = [p for p in patterns if not re.search(p, kernel.binary.asm["ptx"])]
                failure_count += bool(missing)
                status = f"MISSING {missing}" if missing else "ok"
                size = f"{kernel.shared_bytes / 1024:5.1f} KiB"
                print(f"sm{arch} {name:13} {kind:11} {size}  {status}", flush=True)
    print(f"Triton {version}: {failure_count} failures")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
