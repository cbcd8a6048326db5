"""paged_attention, varlen_attention and plan."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pagedkv.core.arguments import Floats, Indices, Scale
from pagedkv.ops.attention import plans
from pagedkv.ops.attention.plans import Plan
from pagedkv.ops.attention.request import build_plan, build_request, run_request
from pagedkv.ops.attention.validation import Window


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Indices,
    seq_lens: Indices,
    cu_seqlens_q: Indices | None = None,
    *,
    table_offsets: Indices | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: Window = None,
    q_offsets: Indices | None = None,
    kv_starts: Indices | None = None,
    tree_mask: Indices | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    kv_format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    plan: Plan | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Compute attention over a paged cache, for any mix of decode and prefill.

    Tables, lengths and offsets are int32 or int64 tensors, or lists. docs/api.md has the details.

    Args:
        q: `[tokens, q_heads, head_dim]`. `q_heads` is a multiple of `kv_heads`.
        k_cache, v_cache: `[blocks, block_size, kv_heads, head_dim]`, or vLLM's packed layout.
        block_table: `[seqs, max_blocks]`, the blocks of each sequence in order.
        seq_lens: `[seqs]`, the keys of each sequence, its query tokens included.
        cu_seqlens_q: `[seqs + 1]`, the first row of `q` of each sequence. None: one query each.
        table_offsets: `[seqs + 1]`, the first entry of each sequence in a 1-D `block_table`.
        scale: the factor of `q . k`. None: `head_dim ** -0.5`.
        causal: mask the keys after each query's position.
        window: `W` for the last `W` keys, the query's included, or `(left, right)` for that many
            keys on each side. None is no limit.
        q_offsets: `[seqs]`, the position of each first query. None: the queries are the last keys.
        kv_starts: `[seqs]`; keys before this position are masked, as for left padding.
        tree_mask: int64 `[tokens]`; bit `j` lets a query attend to its sequence's query token `j`.
        softcap: limit the scores to `softcap * tanh(score / softcap)`.
        alibi_slopes: `[q_heads]` or `[seqs, q_heads]`; subtract `slope * distance` from the scores.
        sinks: `[q_heads]`, one more logit in each softmax, with no value.
        kv_format: the format of uint8 caches: "e4m3", "e5m2", "int8" or "int4".
        k_scale, v_scale: for fp8 caches, which store `value / scale`: a positive number, or 1 or
            `kv_heads` of them.
        k_new, v_new: `[tokens, kv_heads, head_dim]`, written to the caches first, as the last keys
            and values of their sequences. `v_new` is None if the values are a view of the keys.
        plan: the result of `pagedkv.plan` for this step. None: the kernel schedules its own work.
        batch_invariant: make each row's bits independent of the other sequences.
        out: the tensor to fill and return. It must not overlap another argument.
        return_lse: also return the natural log-sum-exp of each row.
        backend: "cuda", "triton" or "reference". None: the first that supports the call.

    Returns:
        `out`, `[tokens, q_heads, v_head_dim]` in the dtype of `q`. With `return_lse`, `(out, lse)`,
        where `lse` is float32 `[tokens, q_heads]`. A row with no visible key is zero.

    Raises:
        TypeError, ValueError: an invalid argument, before anything is launched.
        MetadataError: invalid metadata on the host, or found by an earlier kernel on this device.
    """
    if plan is not None:
        plans.check_type("plan", plan)
    # By position, here and below, since matching this many keywords would slow each call.
    request = build_request(
        "paged_attention", q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, table_offsets,
        scale, causal, window, q_offsets, kv_starts, tree_mask, softcap, alibi_slopes, sinks,
        kv_format, k_scale, v_scale, batch_invariant, backend, out, k_new, v_new,
    )  # fmt: skip
    return run_request(request, plan, return_lse)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Indices,
    cu_seqlens_k: Indices,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: Window = None,
    q_offsets: Indices | None = None,
    kv_starts: Indices | None = None,
    tree_mask: Indices | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    kv_format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Compute attention over keys and values that are not paged.

    Args:
        q: `[tokens, q_heads, head_dim]`.
        k, v: `[kv_tokens, kv_heads, head_dim]`, the sequences concatenated.
        cu_seqlens_q: `[seqs + 1]`, the first row of `q` of each sequence.
        cu_seqlens_k: `[seqs + 1]`, the first row of `k` and `v` of each sequence.
        scale, causal, window, q_offsets, kv_starts, tree_mask, softcap, alibi_slopes, sinks,
            k_scale, v_scale, batch_invariant, out, return_lse, backend: as in `paged_attention`.
        kv_format: the format of uint8 `k` and `v`: "e4m3" or "e5m2".

    Returns:
        `out` or `(out, lse)`, as `paged_attention` does.
    """
    request = build_request(
        "varlen_attention", q, k, v, None, None, cu_seqlens_q, cu_seqlens_k,
        scale, causal, window, q_offsets, kv_starts, tree_mask, softcap, alibi_slopes, sinks,
        kv_format, k_scale, v_scale, batch_invariant, backend, out,
    )  # fmt: skip
    return run_request(request, None, return_lse)


def plan(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Indices,
    seq_lens: Indices,
    cu_seqlens_q: Indices | None = None,
    *,
    table_offsets: Indices | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: Window = None,
    q_offsets: Indices | None = None,
    kv_starts: Indices | None = None,
    tree_mask: Indices | None = None,
    softcap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    kv_format: str | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    batch_invariant: bool = False,
    out: Plan | None = None,
    backend: str | None = None,
) -> Plan:
    """Schedule `paged_attention` once, on the device, for all layers with these shapes and options.

    On the CUDA backend the plan also groups sequences whose tables share a prefix.

    Args:
        q, k_cache, v_cache, tree_mask: as in `paged_attention`. Their contents are not read.
        block_table, seq_lens, cu_seqlens_q, table_offsets, q_offsets, kv_starts: as in
            `paged_attention`. The plan is valid for their current values.
        causal, window, softcap, kv_format, batch_invariant, backend: as in `paged_attention`.
            Every call with the plan must pass the same.
        scale, alibi_slopes, sinks, k_scale, v_scale: as in `paged_attention`. Layers may differ.
        k_new, v_new: ignored, so that one set of arguments can go to both functions.
        out: an earlier plan to refresh in place, such as one that a CUDA graph has captured.

    Returns:
        The `Plan` to pass as `paged_attention(..., plan=...)`.
    """
    if out is not None:
        plans.check_type("out", out)
    request = build_request(
        "paged_attention", q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, table_offsets,
        scale, causal, window, q_offsets, kv_starts, tree_mask, softcap, alibi_slopes, sinks,
        kv_format, k_scale, v_scale, batch_invariant, backend,
    )  # fmt: skip
    return build_plan(request, out)
