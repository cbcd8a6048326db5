"""Invalid attention metadata makes its rows NaN, is reported once, and affects nothing else."""

import pytest
import torch

import pagedkv
from tests.support.assertions import check_metadata_error
from tests.support.batch import Batch, replace_entry
from tests.support.cases import Case, each_mainloop
from tests.support.reference import UNWRITTEN

pytestmark = pytest.mark.backends("reference", "reference-gpu", "cuda", "triton")
on_gpu = pytest.mark.backends("reference-gpu", "cuda", "triton")

LENGTHS = [70, 2500, 33]  # the middle sequence, which is corrupted, is long enough to be split


@pytest.mark.sanitizer
@each_mainloop
@pytest.mark.parametrize("length", ["one too many", -1, 2**31 - 1, -(2**31), 2**32 + 5])
def test_length_beyond_the_table(ops, length, query_count):
    index_dtype = torch.int64 if length == 2**32 + 5 else torch.int32
    batch = Batch(ops, Case(LENGTHS, index_dtype=index_dtype).with_queries(query_count))
    if length == "one too many":
        length = batch.arguments["block_table"].shape[1] * 16 + 1
    check_metadata_error(
        batch, slice(query_count, 2 * query_count), **replace_entry(batch, "seq_lens", 1, length)
    )


@pytest.mark.interpreter
def test_one_key_beyond_a_table_of_two_blocks(ops):
    batch = Batch(ops, Case([17, 5], data="position"))
    check_metadata_error(batch, slice(1), seq_lens=ops.tensor([33, 5]))


@pytest.mark.sanitizer
@each_mainloop
@pytest.mark.parametrize("block", ["first beyond", -1, 2**31 - 1, 2**32 + 1])
@pytest.mark.parametrize("page", [0, 101, -1])
def test_block_outside_the_cache(ops, page, block, query_count):
    index_dtype = torch.int64 if block == 2**32 + 1 else torch.int32
    batch = Batch(ops, Case(LENGTHS, index_dtype=index_dtype).with_queries(query_count))
    if block == "first beyond":
        block = len(batch.arguments["k_cache"])
    changes = replace_entry(batch, "block_table", (1, page), block)
    first_affected_row = 2 * query_count - 1 if page == -1 else query_count
    check_metadata_error(
        batch,
        slice(first_affected_row, 2 * query_count),
        slice(query_count, 2 * query_count),
        **changes,
    )


@pytest.mark.sanitizer
@each_mainloop
@pytest.mark.parametrize(
    "storage",
    [{"layout": "packed"}, {"kv_format": "e4m3"}, {"block_size": 1}, {"block_size": 256}],
    ids=str,
)
def test_block_outside_other_caches(ops, storage, query_count):
    batch = Batch(ops, Case(LENGTHS, **storage).with_queries(query_count))
    check_metadata_error(
        batch,
        slice(query_count, 2 * query_count),
        **replace_entry(batch, "block_table", (1, 3), 2**30),
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("query_count", [pytest.param(1, marks=pytest.mark.interpreter), 70])
@pytest.mark.parametrize(("index", "value"), [(0, -1), (1, 0), (2, 10**6), (3, 10**6)])
def test_query_offsets_that_decrease_or_exceed_q(ops, index, value, query_count):
    batch = Batch(ops, Case([90, 80, 70], [query_count] * 3, rows=3 * query_count + 2))
    changes = replace_entry(batch, "cu_seqlens_q", index, value)
    if index == 1:
        changes["cu_seqlens_q"][0] = 1
    check_metadata_error(batch, slice(None), **changes)


@pytest.mark.sanitizer
@each_mainloop
@pytest.mark.parametrize(("table", "name"), [("flat", "table_offsets"), ("none", "cu_seqlens_k")])
@pytest.mark.parametrize(("index", "value"), [(0, -1), (3, 0), (3, 2**31 - 1)])
def test_key_offsets_that_decrease_or_exceed_their_tensor(
    ops, table, name, index, value, query_count
):
    batch = Batch(ops, Case([70, 300, 33], table=table).with_queries(query_count))
    rows = slice(query_count) if index == 0 else slice(2 * query_count, None)
    check_metadata_error(batch, rows, **replace_entry(batch, name, index, value))


@each_mainloop
def test_length_beyond_its_range_of_a_flat_table(ops, query_count):
    batch = Batch(ops, Case([70, 300, 33], table="flat").with_queries(query_count))
    check_metadata_error(batch, slice(query_count), **replace_entry(batch, "seq_lens", 0, 330))


@pytest.mark.interpreter
def test_sequence_without_queries_is_not_validated(ops):
    batch = Batch(ops, Case([40, 40, 40, 40], [3, 0, 0, 1]))
    batch.check(seq_lens=ops.tensor([40, -5, 10**6, 40]))


@pytest.mark.sanitizer
@each_mainloop
@pytest.mark.parametrize("name", ["seq_lens", "q_offsets", "kv_starts"])
def test_stale_plan(ops, name, query_count):
    options = {"q_offsets": [60, 2400, 30], "kv_starts": [0, 9, 0]}
    batch = Batch(ops, Case(LENGTHS, **options).with_queries(query_count))
    plan = ops.plan(**{**batch.arguments, **replace_entry(batch, name, 1, 40)})
    check_metadata_error(batch, slice(query_count, 2 * query_count), plan=plan)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "planned_offsets", [[0, 1, 1, 206], [0, 200, 200, 206], [0, 0, 0, 0]], ids=str
)
def test_plan_for_other_query_counts(ops, planned_offsets):
    batch = Batch(ops, Case([300, 300, 300], [4, 2, 200]))
    plan = ops.plan(**{**batch.arguments, "cu_seqlens_q": ops.tensor(planned_offsets)})
    check_metadata_error(batch, slice(None), plan=plan)


def test_stale_plan_that_shifts_the_rows_of_a_valid_sequence(ops):
    batch = Batch(ops, Case([300, 300], [9, 5], rows=20))
    plan = ops.plan(**{**batch.arguments, "cu_seqlens_q": ops.tensor([0, 2, 7])})
    check_metadata_error(batch, slice(9), plan=plan)


@on_gpu
def test_next_op_raises_once(ops):
    batch = Batch(ops, Case([17, 5]))
    batch.run(seq_lens=ops.tensor([33, 5]))
    torch.cuda.synchronize()
    with pytest.raises(pagedkv.MetadataError, match="paged_attention"):
        ops.gather_kv(batch.arguments["k_cache"], None, ops.tensor([0]))
    batch.check()


@on_gpu
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_lens": [33, 5]}, r"seq_lens\[0\]"),
        ({"seq_lens": [17, 5], "block_table": [[1, 99], [2]]}, "block_table.*99"),
        ({"cu_seqlens_q": [0, 2, 1]}, "cu_seqlens_q"),
    ],
)
def test_host_metadata_is_checked_immediately(ops, changes, message):
    batch = Batch(ops, Case([17, 5]))
    with pytest.raises(pagedkv.MetadataError, match=message):
        batch.run(**changes)
    assert (batch.guarded_out == UNWRITTEN).all()
