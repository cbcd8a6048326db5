"""Descriptions of attention calls, and the marks that parametrize tests over them."""

from __future__ import annotations

import dataclasses

import pytest
import torch

from pagedkv.core.kv_formats import INTEGER_FORMATS

LAYOUTS = ("contiguous", "interleaved", "head-major", "halves", "layer", "packed")
QUANTISED_LAYOUTS = LAYOUTS[:2]
MLA_FIELDS = {"layout": "view", "head_dim": 576, "v_head_dim": 512, "q_heads": 16, "kv_heads": 1}

# (context lengths, query counts) of each kind of batch. Small batches select the low-latency decode
# kernel.
_LARGE_BATCH_CONTEXTS = [(37 * index**2) % 900 for index in range(44)] + [5000]
SIZES_BY_KIND = {
    "single-decode": ([3000], None),
    "small-decode": ([0, 15, 1024, 333], None),
    "large-decode": (_LARGE_BATCH_CONTEXTS, None),
    "small-verify": ([2500, 0, 61], [4, 2, 7]),
    "large-verify": (_LARGE_BATCH_CONTEXTS, [index % 9 for index in range(1, 46)]),
    "prefill": ([0, 1900], [700, 130]),
    "mixed": ([*_LARGE_BATCH_CONTEXTS, 0, 1500, 40], [1] * 43 + [0, 1, 300, 40, 16]),
}
each_kind = pytest.mark.parametrize("kind", SIZES_BY_KIND)
# One query count for each mainloop.
each_mainloop = pytest.mark.parametrize(
    "query_count", [1, 4, 150], ids=["decode", "verify", "prefill"]
)
each_data = pytest.mark.parametrize("data", ["position", "peaked"])
each_format = pytest.mark.parametrize("kv_format", INTEGER_FORMATS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
on_all_backends = pytest.mark.backends("reference", "reference-gpu", "cuda", "triton")
# For sweeps over shapes, each of which Triton would have to compile.
without_triton = pytest.mark.backends("reference", "cuda")
on_cuda = pytest.mark.backends("cuda")
on_kernels = pytest.mark.backends("cuda", "triton")


@dataclasses.dataclass(repr=False)
class Case:
    """The sizes, storage and options of one attention call. `Batch` creates its tensors."""

    lengths: list
    queries: list | None = None  # None: one each, and no cu_seqlens_q
    data: str = "peaked"  # or "position": q = 0, and V at position t holds t % period
    period: int = 2048
    dtype: torch.dtype = torch.float16
    q_heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    v_head_dim: int | None = None
    block_size: int = 16
    kv_format: str | None = None
    scales: str = "number"  # or "tensor" or "heads"
    layout: str = "contiguous"  # one of LAYOUTS, or "view" for values that are a view of the keys
    table: str = "dense"  # or "flat", or "none" for varlen_attention
    index_dtype: torch.dtype = torch.int32
    rows: int = 0  # minimum number of query rows, reached by padding
    width: int = 0  # minimum width of the block table
    blocks: int = 0  # minimum number of cache blocks
    scale: float | None = None
    causal: bool = True
    window: int | tuple | None = None
    q_offsets: list | None = None
    kv_starts: list | None = None
    softcap: float | None = None
    alibi: str | None = None  # "heads" or "sequences"
    sinks: bool = False
    tree: str | None = None  # "draft": a token attends to its ancestors; "random": any 64 bits
    append: bool = False  # the query tokens are k_new and v_new, and their slots hold NaN
    forks: dict | None = None  # {child: (parent, n)}: its first n blocks are the parent's
    batch_invariant: bool = False
    plan: bool = False
    seed: int = 0

    def __repr__(self):
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        non_defaults = [
            f"{field.name}={value!r:.400}" for field, value in values if value != field.default
        ]
        return f"Case({', '.join(non_defaults)})"

    @property
    def quantised(self):
        """Whether the cache is int8 or int4."""
        return self.kv_format in INTEGER_FORMATS

    def replace(self, **changes):
        """Return a copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)

    def with_queries(self, query_count):
        """Extend each sequence of a decode case to `query_count` queries by appending tokens.

        The first query of each sequence attends to the same keys as the decode query did.
        """
        if query_count == 1:
            return self
        lengths = [length + query_count - 1 for length in self.lengths]
        return self.replace(lengths=lengths, queries=[query_count] * len(lengths))


def create_sized_case(ops, kind, **fields):
    """Return a `Case` with `fields` and the sizes of `kind`, which select one kernel path.

    If `ops` runs on a CPU, the contexts have a twentieth of their length.
    """
    contexts, queries = SIZES_BY_KIND[kind]
    contexts = [ops.select_size(context, context // 20) for context in contexts]
    if queries is None:
        return Case([context + 1 for context in contexts], **fields)
    queries = [ops.select_size(query_count, min(query_count, 70)) for query_count in queries]
    lengths = [context + query_count for context, query_count in zip(contexts, queries)]
    return Case(lengths, queries, **{"rows": sum(queries) + 3, **fields})


def format_options(options):
    """Return a test ID for the dict `options`."""
    return "-".join(
        f"{name}={value}" if isinstance(value, (str, int)) else name
        for name, value in options.items()
    )


def parametrize_options(options, shapes):
    """Parametrize a test over dicts of `Case` fields: `options`, and `shapes` except on Triton."""
    cases = [*options, *(pytest.param(shape, marks=without_triton) for shape in shapes)]
    return pytest.mark.parametrize("options", cases, ids=format_options)
