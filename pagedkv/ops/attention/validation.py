"""Check the description of an attention call."""

from __future__ import annotations

from typing import Any, Optional, Tuple, Union

import torch

from pagedkv.core import checks
from pagedkv.core.arguments import Specs
from pagedkv.core.limits import MAX_WINDOW
from pagedkv.core.specs import AttentionSpec, CacheSpec, TensorSpec
from pagedkv.formats import layouts
from pagedkv.ops import aliasing

Window = Union[int, Tuple[Optional[int], Optional[int]], None]


def get_window_sides(causal: bool, window: Any) -> tuple[int | None, int | None]:
    """Return how many keys a query attends to before and after its position. None: no limit."""
    if causal is not True:
        causal = checks.check_boolean("causal", causal)
    if window is None:
        return (None, 0) if causal else (None, None)
    if type(window) is not int and getattr(window, "shape", None) == (2,):
        window = (window[0], window[1])
    if not isinstance(window, (tuple, list)):
        if not causal:
            raise ValueError(f"window must be (left, right) when causal=False, got {window!r}")
        if type(window) is not int or window < 1:
            window = checks.check_integer("window, which is None for no limit,", window, 1)
        return window - 1, 0
    if len(window) != 2:
        raise ValueError(f"window must be a number or (left, right), got {window!r}")
    left = _check_window_side("window[0]", window[0])
    right = _check_window_side("window[1]", window[1])
    if causal and right:
        raise ValueError(
            f"window[1] must be 0 or None while causal=True, got {right}; pass causal=False to "
            "attend to later keys"
        )
    return left, 0 if causal else right


def build_attention_spec(
    specs: Specs,
    paged: bool,
    scale: Any,
    window_left: int | None,
    window_right: int | None,
    softcap: Any,
    kv_format: Any,
    k_scale: Any,
    v_scale: Any,
    batch_invariant: Any = False,
    metadata_form: str = "plain",
) -> AttentionSpec:
    device = checks.get_common_device(specs)
    checks.get_required_spec(specs, "v_cache" if paged else "v")
    k, v = layouts.describe_caches(specs, paged, kv_format, k_scale, v_scale)
    assert v is not None
    _check_head_sizes(k, v)

    q = specs["q"]
    checks.check_rows(
        "q", q, layouts.get_row_dtypes(k), tokens=None, q_heads=None, head_dim=k.head_dim
    )
    tokens, q_heads, _ = q.shape
    if q_heads == 0 or q_heads % k.heads:
        raise ValueError(f"q must have a multiple of the {k.heads} KV heads, got {q_heads} heads")
    if paged:
        seqs = _check_pages(specs, tokens, metadata_form)
    else:
        seqs = _check_offsets(specs, metadata_form)
    _check_modifiers(specs, seqs, q_heads)
    if "tree_mask" in specs:
        _check_tree(specs, window_left, window_right)
    if "k_new" in specs or "v_new" in specs:
        _check_new_tokens(specs, k, v)
        if "v_new" not in specs:
            aliasing.check_without_values("v_new", k, v.scale)

    if scale is None:
        scale = k.head_dim**-0.5
    if softcap is not None:
        softcap = checks.check_number("softcap, which is None for no cap,", softcap, positive=True)

    strides = (q_heads * v.head_dim, v.head_dim, 1)
    out = specs.get("out", TensorSpec((tokens, q_heads, v.head_dim), strides, q.dtype, device))
    checks.check_rows("out", out, [q.dtype], tokens=tokens, q_heads=q_heads, v_head_dim=v.head_dim)
    checks.check_writable("out", out)

    return AttentionSpec(
        q=q,
        k=k,
        v=v,
        sequence_count=seqs,
        block_table=specs.get("block_table"),
        seq_lens=specs.get("seq_lens"),
        cu_seqlens_q=specs.get("cu_seqlens_q"),
        table_offsets=specs.get("table_offsets" if paged else "cu_seqlens_k"),
        q_offsets=specs.get("q_offsets"),
        kv_starts=specs.get("kv_starts"),
        alibi_slopes=specs.get("alibi_slopes"),
        sinks=specs.get("sinks"),
        tree_mask=specs.get("tree_mask"),
        k_new=specs.get("k_new"),
        v_new=specs.get("v_new"),
        out=out,
        scale=checks.check_number("scale", scale, positive=False),
        softcap=softcap,
        window_left=_clamp_window(_check_window_side("window_left", window_left)),
        window_right=_clamp_window(_check_window_side("window_right", window_right)),
        batch_invariant=checks.check_boolean("batch_invariant", batch_invariant),
        metadata_form=metadata_form,
    )


def _check_window_side(name: str, keys: Any) -> int | None:
    if keys is None or (type(keys) is int and keys >= 0):
        return keys
    return checks.check_integer(f"{name}, which is None for no limit,", keys, 0)


def _clamp_window(keys: int | None) -> int | None:
    return None if keys is None else min(keys, MAX_WINDOW)


def _check_head_sizes(k: CacheSpec, v: CacheSpec) -> None:
    if k.head_dim > 256 and k.head_dim not in (512, 576):
        raise ValueError(f"the keys' head size must be at most 256, 512 or 576, got {k.head_dim}")
    max_v_head_dim = min(k.head_dim, 512)
    if v.head_dim > max_v_head_dim:
        raise ValueError(
            f"the values' head size must be at most {max_v_head_dim} with keys of {k.head_dim}, "
            f"got {v.head_dim}"
        )


def _count_sequences(name: str, entries: TensorSpec, closed: bool) -> int:
    """There is an entry for each sequence and, if `closed`, one for where the last ends."""
    checks.check_indices(name, entries, **{"seqs + 1" if closed else "seqs": None})
    if closed and entries.shape == (0,):
        raise ValueError(f"{name} must have at least one entry, got none")
    return entries.shape[0] - closed


def _check_entries(name: str, entries: TensorSpec, seqs: int, closed: bool) -> None:
    checks.check_indices(name, entries, **{"seqs + 1" if closed else "seqs": seqs + closed})


def _check_pages(specs: Specs, tokens: int, form: str) -> int:
    """Returns the number of sequences."""
    table = checks.get_required_spec(specs, "block_table")
    seq_lens = checks.get_required_spec(specs, "seq_lens")
    summed = form == "key_offsets"
    seqs = _count_sequences("cu_seqlens_k" if summed else "seq_lens", seq_lens, closed=summed)
    if "table_offsets" in specs:
        checks.check_indices("block_table, with table_offsets,", table, entries=None)
    elif seqs or table.shape != (0,):  # an empty list has no second axis
        checks.check_indices("block_table", table, seqs=seqs, max_blocks=None)
    for name, closed in (("table_offsets", True), ("cu_seqlens_q", form != "open_offsets")):
        if name in specs:
            _check_entries(name, specs[name], seqs, closed)
    if "cu_seqlens_q" not in specs and tokens != seqs:
        raise ValueError(
            f"q must have one row for each of the {seqs} sequences unless cu_seqlens_q is given, "
            f"got {tokens} rows"
        )
    return seqs


def _check_offsets(specs: Specs, form: str) -> int:
    """Returns the number of sequences."""
    closed = form != "open_offsets"
    seqs = _count_sequences("cu_seqlens_q", checks.get_required_spec(specs, "cu_seqlens_q"), closed)
    _check_entries("cu_seqlens_k", checks.get_required_spec(specs, "cu_seqlens_k"), seqs, closed)
    return seqs


def _check_modifiers(specs: Specs, seqs: int, q_heads: int) -> None:
    for name in ("q_offsets", "kv_starts"):
        if name in specs:
            checks.check_indices(name, specs[name], seqs=seqs)
    for name in ("alibi_slopes", "sinks"):
        if name in specs:
            checks.check_dtype(name, specs[name].dtype, [torch.float32])
            if name == "alibi_slopes" and len(specs[name].shape) == 2:
                checks.check_shape(name, specs[name], seqs=seqs, q_heads=q_heads)
            else:
                checks.check_shape(name, specs[name], q_heads=q_heads)


def _check_tree(specs: Specs, window_left: int | None, window_right: int | None) -> None:
    checks.check_dtype("tree_mask", specs["tree_mask"].dtype, [torch.int64])
    checks.check_shape("tree_mask", specs["tree_mask"], tokens=specs["q"].shape[0])
    for option, is_used in (
        ("causal=False", window_right != 0),
        ("a window", window_left is not None),
        ("alibi_slopes", "alibi_slopes" in specs),
    ):
        if is_used:
            raise ValueError(
                f"tree_mask must be None with {option}, because a token's index is not its "
                "position in a tree"
            )


def _check_new_tokens(specs: Specs, k: CacheSpec, v: CacheSpec) -> None:
    q = specs["q"]
    checks.get_required_spec(specs, "k_new")
    for name, cache_name, cache in (("k_new", "k_cache", k), ("v_new", "v_cache", v)):
        if name in specs:
            axes = {"tokens": q.shape[0], "kv_heads": cache.heads, "head_dim": cache.head_dim}
            checks.check_rows(name, specs[name], [q.dtype], **axes)
            checks.check_writable(cache_name, specs[cache_name])
