"""Assertions on attention results and on metadata errors."""

import contextlib

import pytest
import torch

import pagedkv
from tests.support import reference
from tests.support.batch import Batch


def assert_row_values(actual, values):
    """Assert that every element of `actual[i]` is `values[i]`, within fp16 rounding."""
    expected = torch.tensor(values).view(-1, *[1] * (actual.dim() - 1)).expand(actual.shape)
    torch.testing.assert_close(actual.float().cpu(), expected.float(), rtol=1e-3, atol=0)


def check_first_queries(ops, case, query_count, values, fill=None):
    """Check `Batch(ops, case.with_queries(query_count), fill)` against the reference.

    With "position" data, also compare the first query of each sequence with `values`. Returns
    `(out, lse)` of those first queries.
    """
    batch = Batch(ops, case.with_queries(query_count), fill)
    out, lse = (result[batch.first_rows[:-1]] for result in batch.check())
    if case.data == "position":
        assert_row_values(out, values)
    return out, lse


def check_metadata_error(batch, nan_rows, maybe_nan_rows=slice(0), **changes):
    """Check that `batch.run(**changes)` reports a `MetadataError`.

    `nan_rows` must be NaN, `maybe_nan_rows` NaN or correct, and all other rows correct.
    """
    op = "varlen_attention" if batch.case.table == "none" else "paged_attention"
    with expect_metadata_error(batch.ops, op):
        out, lse = batch.run(**changes)
    if not batch.ops.defers_errors:
        assert (batch.guarded_out == reference.UNWRITTEN).all()
        return
    is_nan = out.isnan().all(2).all(1) & lse.isnan().all(1)
    assert is_nan[nan_rows].all(), f"{batch.case}\nNaN rows: {is_nan.int().tolist()}"
    row_mask = torch.ones_like(is_nan)
    row_mask[maybe_nan_rows] = ~is_nan[maybe_nan_rows]
    row_mask[nan_rows] = False
    batch.assert_close_to_reference(out, lse, row_mask=row_mask)
    if changes:
        batch.check()


@contextlib.contextmanager
def expect_metadata_error(ops, op):
    """Expect a `MetadataError` that matches `op`, deferred if `ops.defers_errors`."""
    if ops.defers_errors:
        yield
    with pytest.raises(pagedkv.MetadataError, match=op):
        if not ops.defers_errors:
            yield
        pagedkv.check_errors()
