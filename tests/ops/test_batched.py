"""Batched attention without torch views passes the ops the same descriptors as views would."""

import itertools

import pytest
import torch

from pagedkv.core.arguments import describe_tensors
from pagedkv.integrations.common.index_cache import (
    get_constant_vector,
    get_identity_block_table,
    get_strided_range,
)
from pagedkv.ops.attention import batched
from pagedkv.ops.attention.request import build_request
from tests.support import reference


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_folded_descriptor_matches_the_view(order, heads_first):
    for shape in itertools.product((1, 3), (1, 2), (1, 5), (8,)):
        buffer = torch.arange(4 * torch.Size(shape).numel())
        stored = buffer.view([shape[axis] * (1 + axis % 2) for axis in order])
        states = stored.permute([order.index(axis) for axis in range(4)])[:, : shape[1], :, :8]
        rows = batched.as_rows(states, heads_first)
        folded = batched._fold_description(describe_tensors([states])[0], heads_first, True)
        assert (folded is None) == (rows.data_ptr() != states.data_ptr())
        if folded is not None:
            assert torch.equal(buffer.as_strided(*folded[:2]), rows)


@pytest.mark.interpreter
@pytest.mark.backends("cuda", "triton")
@pytest.mark.parametrize("query_count", [1, 3])
@pytest.mark.parametrize("heads_first", [(), ("q", "k_new", "v_new", "k_cache", "v_cache")])
def test_kernels_accept_batched_tensors_without_views(ops, query_count, heads_first, monkeypatch):
    q, k, v = ops.randn(2, query_count, 12, 128).split([8, 2, 2], 2)
    caches, lengths = ops.randn(2, 2, 16, 2, 128), ops.tensor([16, 5])
    pages = (
        get_identity_block_table(2, q.device),
        lengths,
        get_strided_range(3, query_count, q.device),
    )
    rows, expected_caches = [states.flatten(0, 1) for states in (q, k, v)], caches.clone()
    expected = ops.paged_attention(rows[0], *expected_caches, *pages, k_new=rows[1], v_new=rows[2])

    monkeypatch.delattr(batched, "_create_view")
    q, k, v, *pools = (t.transpose(1, 2) if heads_first else t for t in (q, k, v, *caches))
    request = build_request(
        "paged_attention", q, *pools, *pages, k_new=k, v_new=v, backend=ops.backend
    )
    out = batched.run_batched_attention(request, heads_first)
    reference.assert_same_bits(out, expected.view(2, query_count, 8, 128))
    reference.assert_same_bits(caches, expected_caches)


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_index_ranges_within_and_beyond_the_cached_range(size):
    cpu = torch.device("cpu")
    assert get_strided_range(3, size, cpu).tolist() == [0, size, 2 * size]
    assert get_constant_vector(2, size, cpu).tolist() == [size, size]
    assert torch.equal(get_identity_block_table(size, cpu), torch.arange(size).int()[:, None])
