"""The tensors of an attention call that a `Case` describes."""

import functools
import itertools
import math
import random

import torch

import pagedkv
from pagedkv.formats import fp8, integer
from tests.support import reference
from tests.support.cache_bytes import (
    FP8_NAN,
    SCALE_NAN,
    apply_layout,
    assert_same_bytes,
    create_nan_tensor,
    pack_quantised_blocks,
)

UNUSED_TABLE_ENTRIES = (-1, 2**31 - 1, 0)  # block 0 is never used, so it holds NaN


class Batch:
    """The tensors of `case` on the device of `ops`. Memory that no query attends to holds NaN.

    `q`, `k` and `v` are the unpaged tokens, and `arguments` are the arguments of the call.
    `fill(q, k, v)` may overwrite the tokens before they are stored. With `case.append`,
    `expected_caches` are the caches as they must be after the call.
    """

    def __init__(self, ops, case, fill=None):
        ops.require(case.dtype)
        torch.manual_seed(case.seed)
        self.ops, self.case = ops, case
        self.queries = [1] * len(case.lengths) if case.queries is None else case.queries
        self.first_rows = [0, *itertools.accumulate(self.queries)]
        self.exact_probabilities = case.data == "position" and not (
            fill or case.alibi or case.sinks
        )
        lengths = ops.tensor(case.lengths, torch.int64)
        self._key_sequences = torch.repeat_interleave(lengths, output_size=sum(case.lengths))
        self._positions = torch.arange(sum(case.lengths), device=ops.device)
        self._positions -= (lengths.cumsum(0) - lengths)[self._key_sequences]
        self.first_keys = [0, *itertools.accumulate(case.lengths)]
        self._source_indices = self._resolve_forks()

        self._make_tokens()
        if fill is not None:
            fill(self.q, self.k, self.v)
        if case.forks:
            self.k, self.v = self.k[self._source_indices], self.v[self._source_indices]
        self.options = self._make_options()
        self.arguments = {"q": self.q, **self.options}
        if case.batch_invariant:
            self.arguments["batch_invariant"] = True
        if case.queries is not None or case.table == "none":
            self.arguments["cu_seqlens_q"] = self._make_index_tensor(self.first_rows)
        is_new = self._add_new_tokens()
        self._store_tokens(*self._quantise_tokens(), is_new)

    @functools.cached_property
    def expected(self):
        """The float64 reference result."""
        q, k, v = self.q, self.k, self.v
        return reference.compute_attention(q, k, v, self.queries, self.case.lengths, **self.options)

    def run(self, **changes):
        """Call the op with `changes` to its arguments, and return `(out, lse)`.

        `out` is `guarded_out` without its first and last rows, which the op must not write.
        """
        arguments = {**self.arguments, **changes}
        if self.case.plan and "plan" not in changes:
            arguments["plan"] = self.ops.plan(**arguments)
        shape = (len(self.q) + 2, self.case.q_heads, self.v.shape[2])
        self.guarded_out = self.q.new_full(shape, reference.UNWRITTEN)
        op = self.ops.varlen_attention if self.case.table == "none" else self.ops.paged_attention
        return op(**arguments, out=self.guarded_out[1:-1], return_lse=True)

    def check(self, **changes):
        """Call `run(**changes)`, check the result, caches and guard rows, and return the result."""
        try:
            out, lse = self.run(**changes)
            self.assert_caches_appended(self.arguments)
            self.assert_close_to_reference(out, lse)
            pagedkv.check_errors()
        except (RuntimeError, ValueError) as error:
            raise AssertionError(f"{self.case}\n{error!r}") from error
        guards = self.guarded_out[:: len(self.guarded_out) - 1]
        assert (guards == reference.UNWRITTEN).all(), f"{self.case}\nwrote outside `out`"
        return out, lse

    def assert_close_to_reference(self, out, lse=None, row_mask=None):
        """Compare `out` and `lse` with float64, in the rows that `row_mask` selects."""
        __tracebackhide__ = True
        sizes = (self.queries, self.case.lengths)
        tolerance_options = {
            "exact_probabilities": self.exact_probabilities,
            "quantised": self.case.quantised,
        }
        report = reference.find_mismatches(
            out, lse, self.expected, *sizes, **tolerance_options, row_mask=row_mask
        )
        if report is not None:
            raise AssertionError(f"{self.case}\n{report}")

    def assert_caches_appended(self, arguments):
        """If the case appends, compare the caches in `arguments` with `expected_caches`."""
        if self.case.append:
            for name, expected in zip(("k_cache", "v_cache"), self.expected_caches):
                check = assert_same_bytes if self.case.quantised else reference.assert_same_bits
                check(arguments[name], expected, f"{self.case}\nafter the append, {name}")

    def _resolve_forks(self):
        """Return, for each key, the index of the key whose slot it shares, or its own index."""
        source_indices = torch.arange(len(self._positions), device=self.ops.device)
        for child, (parent, block_count) in (self.case.forks or {}).items():
            shared_key_count = min(block_count * self.case.block_size, self.case.lengths[child])
            assert shared_key_count <= self.case.lengths[parent]
            source_indices[self.first_keys[child] :][:shared_key_count] += (
                self.first_keys[parent] - self.first_keys[child]
            )
        while self.case.forks and not torch.equal(source_indices, source_indices[source_indices]):
            source_indices = source_indices[source_indices]
        return source_indices

    def _add_new_tokens(self):
        """Add `k_new` and `v_new` to the arguments. Return the mask of the appended keys."""
        case = self.case
        if not case.append:
            return torch.zeros_like(self._positions, dtype=torch.bool)
        bounds = zip(self.first_rows, self.first_rows[1:], case.lengths)
        start, stop, length = self._expand_to_keys(list(bounds), 3)
        rows = stop - length + self._positions
        is_new = rows >= start
        for name in "k" if case.layout == "view" else "kv":
            tokens = getattr(self, name)
            new_tokens = tokens.new_full((len(self.q), *tokens.shape[1:]), math.nan)
            new_tokens[rows[is_new]] = tokens[is_new]
            self.arguments[f"{name}_new"] = new_tokens
        return is_new

    def _expand_to_keys(self, tuples, field_count):
        """Expand `tuples`, one of `field_count` integers for each sequence, to per-key tensors."""
        per_sequence = self.ops.tensor(tuples, torch.int64).view(-1, field_count)
        return per_sequence[self._key_sequences].unbind(1)

    def _make_index_tensor(self, values):
        return None if values is None else self.ops.tensor(values, self.case.index_dtype)

    def _make_tokens(self):
        case = self.case
        key_count = len(self._positions)
        token_count = self.first_rows[-1]
        v_head_dim = case.v_head_dim or case.head_dim
        randn = functools.partial(self.ops.randn, dtype=case.dtype)
        self.q = 3 * randn(max(token_count, case.rows), case.q_heads, case.head_dim)
        self.k = randn(key_count, case.kv_heads, case.head_dim)
        if case.layout == "view":
            self.v = self.k[..., :v_head_dim]
        else:
            self.v = randn(key_count, case.kv_heads, v_head_dim)
        if case.data == "position":
            self.q.zero_()
            self.v[:] = (self._positions % case.period)[:, None, None]
        self.q[token_count:] = math.nan

    def _make_options(self):
        case = self.case
        options = {name: getattr(case, name) for name in ("scale", "causal", "window", "softcap")}
        for name in ("q_offsets", "kv_starts"):
            options[name] = self._make_index_tensor(getattr(case, name))
        if case.alibi is not None:
            shape = (len(case.lengths), case.q_heads) if case.alibi == "sequences" else case.q_heads
            options["alibi_slopes"] = 2 ** (-1 - 9 * torch.rand(shape, device=self.ops.device))
        if case.sinks:
            options["sinks"] = 4 + 3 * self.ops.randn(case.q_heads, dtype=torch.float32)
        if case.tree is not None:
            options["tree_mask"] = self.ops.tensor(self._make_tree_mask(), torch.int64)
        return {name: value for name, value in options.items() if value is not None}

    def _make_tree_mask(self):
        rng = random.Random(self.case.seed)
        rows = [rng.getrandbits(64) for _ in self.q]
        if self.case.tree == "draft":
            for first, query_count in zip(self.first_rows, self.queries):
                for token in range(query_count):
                    ancestors = rows[first + rng.randrange(token)] if token else 0
                    rows[first + token] = ancestors | 1 << token
        return [bits - (bits >> 63 << 64) for bits in rows]

    def _quantise_tokens(self):
        """Return the encoded keys and values, and replace `k` and `v` by their decoded values."""
        case = self.case
        if case.kv_format is None:
            return self.k, self.v
        self.arguments["kv_format"] = case.kv_format
        stored = []
        if case.quantised:
            for name in "kv":
                codes_and_factors = integer.encode(getattr(self, name), case.kv_format, name == "k")
                setattr(self, name, integer.decode(*codes_and_factors, case.kv_format, name == "k"))
                stored.append(torch.cat(codes_and_factors, -1))
            return stored
        for name, base_scale in (("k", 0.03), ("v", 0.03 if case.layout == "view" else 0.3)):
            scale_count = case.kv_heads if case.scales == "heads" else 1
            scale = base_scale * torch.linspace(1, 3, scale_count, device=self.ops.device)
            self.arguments[f"{name}_scale"] = base_scale if case.scales == "number" else scale
            stored.append(fp8.encode(getattr(self, name) / scale[:, None], case.kv_format))
            setattr(self, name, fp8.decode(stored[-1], case.kv_format) * scale[:, None])
        return stored

    def _get_visible_keys(self):
        """Return the mask of the keys that at least one query attends to."""
        case = self.case
        bounds = []
        left, right = case.window if isinstance(case.window, tuple) else (case.window, None)
        for index, (query_count, length) in enumerate(zip(self.queries, case.lengths)):
            first = length - query_count if case.q_offsets is None else case.q_offsets[index]
            start = 0 if case.kv_starts is None else case.kv_starts[index]
            stop = length if query_count else 0
            if left is not None:
                start = max(start, first - left + isinstance(case.window, int))
            if case.causal or right is not None:
                stop = min(stop, first + query_count + (right or 0))
            bounds.append((start, stop))
        start, stop = self._expand_to_keys(bounds, 2)
        return (self._positions >= start) & (self._positions < stop)

    def _store_tokens(self, k, v, is_new):
        case = self.case
        is_visible = self._get_visible_keys() | is_new
        if case.table == "none":
            # Two rows before the first sequence and after the last.
            offsets = [2, *(2 + end for end in itertools.accumulate(case.lengths))]
            slots = torch.arange(len(k), device=k.device) + 2
            shape = (len(k) + 4,)
            self.arguments["cu_seqlens_k"] = self._make_index_tensor(offsets)
        else:
            slots, block_count = self._make_block_table(is_visible)
            shape = (block_count, case.block_size)
        nan = create_nan_tensor((), k.dtype, k.device, SCALE_NAN if case.quantised else FP8_NAN)
        caches = [nan.repeat(*shape, *rows.shape[1:]) for rows in (k, v)]
        for cache, rows in zip(caches, (k, v)):
            cache.flatten(0, -3)[slots[is_visible]] = rows[is_visible]
        if case.append:
            self.expected_caches = self._apply_layout([cache.clone() for cache in caches])
            for cache in caches:
                cache.flatten(0, -3)[slots[is_new]] = nan
        names = ("k", "v") if case.table == "none" else ("k_cache", "v_cache")
        self.arguments.update(zip(names, self._apply_layout(caches)))

    def _apply_layout(self, caches):
        if self.case.quantised:
            caches = map(pack_quantised_blocks, caches)
        return apply_layout(*caches, self.case.layout)

    def _make_block_table(self, is_visible):
        """Add the block table to the arguments. Return each key's slot and the block count."""
        case, device = self.case, self.ops.device
        page_counts = [-(-length // case.block_size) for length in case.lengths]
        width = max([case.width, *page_counts])
        row_widths = [
            width if case.table == "dense" else page_count + 1 for page_count in page_counts
        ]
        offsets = self.ops.tensor([0, *itertools.accumulate(row_widths)], torch.int64)
        entry_indices = torch.arange(sum(row_widths), device=device)
        table = self.ops.tensor(UNUSED_TABLE_ENTRIES, torch.int64)[
            entry_indices % len(UNUSED_TABLE_ENTRIES)
        ]

        block_count = max(case.blocks, sum(page_counts) + 1)
        page = self._positions // case.block_size
        first_pages = self.ops.tensor([0, *itertools.accumulate(page_counts)], torch.int64)
        shuffled_blocks = 1 + torch.randperm(block_count - 1, device=device)
        block = shuffled_blocks[first_pages[self._key_sequences] + page][self._source_indices]
        table[(offsets[self._key_sequences] + page)[is_visible]] = block[is_visible]

        table = table.to(case.index_dtype)
        if case.table == "dense":
            table = table.view(len(page_counts), width)
        else:
            self.arguments["table_offsets"] = offsets.to(case.index_dtype)
        self.arguments.update(block_table=table, seq_lens=self._make_index_tensor(case.lengths))
        return block * case.block_size + self._positions % case.block_size, block_count


def make_strided(tensor):
    """Return a copy of `tensor` that takes every second element of a buffer on every axis."""
    buffer = tensor.new_full([2 * size for size in tensor.shape], -7)
    return buffer[(slice(None, None, 2),) * tensor.dim()].copy_(tensor)


def replace_entry(batch, name, index, value):
    """Return `{name: tensor}`: a copy of that argument of `batch` with `value` at `index`."""
    tensor = batch.arguments[name].clone()
    tensor[index] = value
    return {name: tensor}
