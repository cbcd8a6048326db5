"""Lengths and offsets in engines' formats reach the kernels unconverted, and are validated."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pagedkv
from pagedkv.integrations import flash_attn, vllm_legacy
from pagedkv.ops.attention.request import build_request, run_request
from tests.support import reference
from tests.support.assertions import expect_metadata_error

pytestmark = pytest.mark.interpreter

BLOCKS_PER_SEQUENCE = 4  # of 16 tokens, for each sequence
CAPACITY = 16 * BLOCKS_PER_SEQUENCE


class AdapterBatch:
    """Three sequences, and each adapter's call on them."""

    def __init__(self, ops, query_counts, index_dtype=torch.int32):
        self.ops = ops
        self.create_indices = partial(ops.tensor, dtype=index_dtype)
        self.q, self.k, self.v = ops.randn(sum(query_counts), 12, 128).split([8, 2, 2], 1)
        self.caches = ops.randn(
            2, 3 * BLOCKS_PER_SEQUENCE + 2, 16, 2, 128
        )  # no table has the first or last
        self.table = (
            (1 + torch.randperm(3 * BLOCKS_PER_SEQUENCE))
            .view(3, BLOCKS_PER_SEQUENCE)
            .int()
            .to(ops.device)
        )
        self.offsets = self.create_indices(
            [sum(query_counts[:sequence_count]) for sequence_count in range(4)]
        )

    def run_append(self, cache_seqlens):
        q, k, v = (rows.unflatten(0, (3, -1)) for rows in (self.q, self.k, self.v))
        return flash_attn.flash_attn_with_kvcache(
            q, *self.caches, k, v, cache_seqlens=cache_seqlens, block_table=self.table,
            causal=True, backend=self.ops.backend,
        ).flatten(0, 1)  # fmt: skip

    def run_varlen(self, cu_seqlens_k):
        return flash_attn.flash_attn_varlen_func(
            self.q, *self.caches, self.offsets, cu_seqlens_k, 0, 0, causal=True,
            block_table=self.table, backend=self.ops.backend,
        )  # fmt: skip

    def run_prefill(self, starts, cached_lengths, out):
        pages = (*self.caches, self.table, starts, None, cached_lengths, 0)
        vllm_legacy.context_attention_fwd(self.q, self.k, self.v, out, "auto", *pages)
        return out

    def assert_close_to_reference(self, out, lengths, sequences=range(3)):
        """Assert that `sequences` in `out` attended to their first `lengths` cached tokens."""
        offsets = self.offsets.tolist()
        for sequence in sequences:
            rows = slice(offsets[sequence], offsets[sequence + 1])
            k, v = self.caches[:, self.table[sequence].long()].flatten(1, 2)[:, : lengths[sequence]]
            sizes = [rows.stop - rows.start], [lengths[sequence]]
            expected = reference.compute_attention(self.q[rows], k, v, *sizes)
            assert reference.find_mismatches(out[rows], None, expected, *sizes) is None

    def get_appended_caches(self, cached_lengths, sequences=range(3)):
        """Return a copy of the caches with the rows of `sequences` after their `cached_lengths`."""
        caches, offsets = self.caches.clone(), self.offsets.tolist()
        for sequence in sequences:
            for position, row in enumerate(
                range(offsets[sequence], offsets[sequence + 1]), cached_lengths[sequence]
            ):
                block = self.table[sequence, position // 16]
                caches[:, block, position % 16] = torch.stack([self.k[row], self.v[row]])
        return caches


@pytest.fixture
def create_batch(ops, legacy):
    return partial(AdapterBatch, ops)


def create_offsets_before_invalid_entry(ops, values):
    """Return a tensor of `values` that is followed in memory by an invalid offset."""
    return ops.tensor([*values, -7])[:-1]


@pytest.mark.parametrize("query_count", [1, 20])
def test_lengths_before_an_append(create_batch, query_count):
    batch = create_batch([query_count] * 3)
    cached_lengths = [0, 15, CAPACITY - query_count]
    expected_caches = batch.get_appended_caches(cached_lengths)
    out = batch.run_append(batch.create_indices(cached_lengths))
    reference.assert_same_bits(batch.caches, expected_caches)
    batch.assert_close_to_reference(out, [length + query_count for length in cached_lengths])


@pytest.mark.parametrize("query_count", [1, 20])
@pytest.mark.parametrize("invalid_length", [-1, "full", 2**31 - 1, -(2**31)])
def test_invalid_length_before_an_append(ops, create_batch, query_count, invalid_length):
    batch = create_batch([query_count] * 3)
    cached_lengths = [
        3,
        CAPACITY - query_count + 1 if invalid_length == "full" else invalid_length,
        17,
    ]
    expected_caches = batch.get_appended_caches(cached_lengths, (0, 2) if ops.defers_errors else ())
    with expect_metadata_error(ops, "paged_attention"):
        out = batch.run_append(batch.create_indices(cached_lengths))
    reference.assert_same_bits(batch.caches, expected_caches)
    if ops.defers_errors:
        assert out[query_count : 2 * query_count].isnan().all()
        batch.assert_close_to_reference(
            out, [length + query_count for length in cached_lengths], (0, 2)
        )


@pytest.mark.parametrize("dtype, first", [(torch.int32, 2**31 - 200), (torch.int64, 2**32 - 30)])
def test_cumulative_lengths(create_batch, dtype, first):
    batch = create_batch([20, 1, 2], dtype)
    for start in (0, first):
        cumulative_lengths = batch.create_indices(
            [start + keys for keys in (0, 40, 40, 40 + CAPACITY)]
        )
        batch.assert_close_to_reference(batch.run_varlen(cumulative_lengths), [40, 0, CAPACITY])


@pytest.mark.parametrize(
    "cumulative_lengths, invalid_sequences",
    [
        ([0, 40, 39, 50], [1]),
        ([0, 40, 41 + CAPACITY, 50 + CAPACITY], [1]),
        ([-5, 35, 40, 50], [0]),
        ([0, 40, 2**31 - 1, -(2**31) + 9], [1, 2]),  # the last difference wraps to 10
    ],
)
def test_invalid_cumulative_lengths(ops, create_batch, cumulative_lengths, invalid_sequences):
    batch = create_batch([20, 1, 2])
    with expect_metadata_error(ops, "paged_attention"):
        out = batch.run_varlen(batch.create_indices(cumulative_lengths))
    if ops.defers_errors:
        for sequence in invalid_sequences:
            assert out[batch.offsets[sequence] : batch.offsets[sequence + 1]].isnan().all()
        lengths = [end - begin for begin, end in zip(cumulative_lengths, cumulative_lengths[1:])]
        batch.assert_close_to_reference(out, lengths, set(range(3)) - set(invalid_sequences))


@pytest.mark.parametrize("query_counts", [[20, 1, 2], [1, 2, 20], [1, 1, 1], [3, 20, 0]], ids=str)
def test_offsets_without_the_last(ops, create_batch, query_counts):
    batch = create_batch(query_counts)
    cached_lengths = [17, 0, 40]
    starts = create_offsets_before_invalid_entry(ops, batch.offsets[:-1].tolist())
    out = batch.run_prefill(starts, batch.create_indices(cached_lengths), torch.empty_like(batch.q))
    batch.caches = batch.get_appended_caches(cached_lengths)
    lengths = [old + new for old, new in zip(cached_lengths, query_counts)]
    batch.assert_close_to_reference(
        out, lengths, [sequence for sequence in range(3) if query_counts[sequence]]
    )


def test_rows_before_the_first_open_offset_are_padding(ops, create_batch):
    batch = create_batch([20, 1, 2])
    cached_lengths = [17, 0, 40]
    batch.offsets[0] = 4
    out = batch.run_prefill(
        batch.offsets[:-1], batch.create_indices(cached_lengths), torch.ones_like(batch.q)
    )
    assert not out[:4].any()
    batch.caches = batch.get_appended_caches(cached_lengths)
    batch.assert_close_to_reference(out, [33, 1, 42])


@pytest.mark.parametrize("starts", [[-1, 20, 21], [0, 21, 20], [0, 20, 24], [0, 20, 2**31 - 1]])
@pytest.mark.parametrize("op", ["paged_attention", "varlen_attention"])
def test_invalid_open_offsets(ops, create_batch, starts, op):
    """Each of the prefill's two calls separately, since the second may report the first's error."""
    batch = create_batch([20, 1, 2])
    starts = create_offsets_before_invalid_entry(ops, starts)
    cached_lengths = batch.create_indices([17, 0, 40])
    guarded_out = batch.q.new_ones(25, 8, 128)
    options = {"out": guarded_out[1:-1], "backend": ops.backend, "metadata_form": "open_offsets"}
    if op == "paged_attention":
        pages = (*batch.caches, batch.table, cached_lengths, starts)
        request = build_request(op, batch.q, *pages, q_offsets=cached_lengths, **options)
    else:
        request = build_request(
            op, batch.q, batch.k, batch.v, None, None, starts, starts, **options
        )
    with expect_metadata_error(ops, op):
        run_request(request)
    assert (guarded_out[[0, -1]] == 1).all()
    if ops.defers_errors:
        assert guarded_out[1:-1].isnan().all()
    else:
        assert (guarded_out == 1).all()


def create_calls(batch):
    lengths, cumulative_lengths = (
        batch.create_indices([3, 0, 17]),
        batch.create_indices([0, 5, 25, 50]),
    )
    starts, out = batch.offsets[:-1], torch.empty(batch.q.shape).to(batch.q)
    return [
        lambda: batch.run_append(lengths),
        lambda: batch.run_varlen(cumulative_lengths),
        lambda: batch.run_prefill(starts, lengths, out).clone(),
    ]


@pytest.mark.backends("cuda", "triton")
def test_no_torch_kernel_converts_metadata(create_batch):
    integer_ops = set()

    class IntegerOpRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_floating_point():
                integer_ops.add(op)
            return result

    for call in create_calls(create_batch([2] * 3)):
        call()
        with IntegerOpRecorder():
            call()
    assert not integer_ops


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its caches are views, which need torch 2.6")
@pytest.mark.backends("reference", "cuda")
def test_trace_converts_to_the_standard_form(create_batch):
    for call in create_calls(create_batch([2] * 3)):
        traced = torch.compile(call, fullgraph=True, backend="aot_eager")
        reference.assert_same_bits(traced(), call())
    torch._dynamo.reset()


@pytest.mark.backends("cuda", "triton")
def test_forms_on_the_host_are_checked_immediately(ops, create_batch):
    if not ops.on_gpu:
        pytest.skip("needs a GPU")
    batch = create_batch([1] * 3)
    batch.assert_close_to_reference(
        batch.run_append(torch.tensor([3, 0, 17], dtype=torch.int32)), [4, 1, 18]
    )
    with pytest.raises(pagedkv.MetadataError, match=f"got {CAPACITY + 1}"):
        batch.run_append(torch.tensor([3, CAPACITY, 17], dtype=torch.int32))


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    "cumulative_lengths, message", [([], "at least one entry"), ([0, 1, 2], "seqs=2")]
)
def test_too_few_cumulative_lengths(create_batch, cumulative_lengths, message):
    batch = create_batch([1] * 3)
    with pytest.raises(ValueError, match=message):
        batch.run_varlen(batch.create_indices(cumulative_lengths))
