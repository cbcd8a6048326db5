"""k_new and v_new: one call that is equivalent to write_kv followed by attention.

`Batch.check` also compares every byte of the caches.
"""

import pytest
import torch

from tests.support.assertions import check_metadata_error, expect_metadata_error
from tests.support.batch import Batch, replace_entry
from tests.support.cases import (
    LAYOUTS,
    MLA_FIELDS,
    Case,
    create_sized_case,
    each_kind,
    each_mainloop,
    format_options,
    on_all_backends,
    without_triton,
)
from tests.support.reference import assert_same_bits

sanitizer = pytest.mark.sanitizer
each_path = pytest.mark.parametrize("kind", ["small-decode", "large-decode", "mixed"])
CACHE_NAMES = ("k_cache", "v_cache")


@pytest.mark.interpreter
@on_all_backends
def test_new_token_is_stored_and_attended_to(ops):
    out, _ = Batch(ops, Case([1, 16, 17, 0], data="position", append=True)).check()
    assert out[:, 0, 0].tolist() == [0, 7.5, 8, 0]


@sanitizer
@each_kind
@pytest.mark.parametrize("kv_format", [None, "e4m3", "int8", "int4"])
def test_same_bits_as_a_write_and_then_attention(ops, kv_format, kind):
    case = create_sized_case(ops, kind, kv_format=kv_format, append=True)
    batch = Batch(ops, case)
    fused = batch.check()
    for name, *pair in zip(("out", "lse"), fused, batch.run(k_new=None, v_new=None)):
        assert_same_bits(*pair, f"{case}\nwith and without the append, {name}")


@pytest.mark.parametrize("kv_format", [None, "e5m2", "int4"])
def test_same_bytes_as_write_kv(ops, kv_format):
    arguments = Batch(ops, Case([20, 3], [5, 1], kv_format=kv_format, append=True)).arguments
    table = arguments["block_table"].tolist()
    new_tokens = [(0, position) for position in range(15, 20)] + [(1, 2)]
    slots = ops.tensor(
        [table[sequence][position // 16] * 16 + position % 16 for sequence, position in new_tokens]
    )
    formats = {name: arguments.get(name) for name in ("kv_format", "k_scale", "v_scale")}
    written = [arguments[name].clone() for name in CACHE_NAMES]
    ops.write_kv(arguments["k_new"], arguments["v_new"], *written, slots, **formats)
    ops.paged_attention(**arguments)
    for name, expected in zip(CACHE_NAMES, written):
        assert_same_bits(arguments[name], expected, name)


STORAGES = [
    *({"layout": layout} for layout in LAYOUTS[1:]),
    {"layout": "packed", "kv_format": "e5m2", "scales": "heads"},
    MLA_FIELDS,
    {"layout": "view", "v_head_dim": 64, "kv_format": "e4m3", "scales": "tensor"},
    {"dtype": torch.bfloat16, "head_dim": 64, "q_heads": 32, "kv_heads": 8},
    {"head_dim": 192, "v_head_dim": 128, "block_size": 1},
    {"head_dim": 40, "block_size": 5, "q_heads": 3, "kv_heads": 3},
    {"head_dim": 256, "block_size": 64, "q_heads": 71, "kv_heads": 1},
    {"kv_format": "int8", "head_dim": 80, "block_size": 3},
    {"kv_format": "int4", "head_dim": 256, "dtype": torch.bfloat16, "layout": "interleaved"},
    {"table": "flat", "index_dtype": torch.int64},
]


@sanitizer
@without_triton
@pytest.mark.parametrize("storage", STORAGES, ids=format_options)
def test_every_storage(ops, storage):
    for kind in ops.select_size(("small-decode", "large-decode", "mixed"), ("small-verify",)):
        Batch(ops, create_sized_case(ops, kind, append=True, **storage)).check()


@each_path
@pytest.mark.parametrize("option", ["window", "q_offsets", "kv_starts", "plan", "batch_invariant"])
def test_options_do_not_move_the_write(ops, option, kind):
    """With these q_offsets and kv_starts, no query attends to the new keys."""
    case = create_sized_case(ops, kind, append=True)
    value = {
        "window": 3,
        "q_offsets": [length // 2 - 300 * (length < 50) for length in case.lengths],
        "kv_starts": case.lengths,
    }
    Batch(ops, case.replace(**{option: value.get(option, True)})).check()


@each_mainloop
def test_rows_before_key_zero_are_skipped(ops, query_count):
    lengths = [0, query_count // 2, query_count, 40 + query_count]
    Batch(ops, Case(lengths, [query_count] * 4, rows=4 * query_count + 2, append=True)).check()


@sanitizer
@pytest.mark.parametrize("reader_count", [1, 45])
@pytest.mark.parametrize("kv_format", [None, "int4"])
@each_mainloop
def test_other_sequences_read_the_written_slots(ops, query_count, kv_format, reader_count):
    """The writer is in the middle of the batch, and its blocks are the prefix of all others."""
    block_count = ops.select_size(40, 10)
    lengths = [
        16 * block_count + 1 + index for index in range(ops.select_size(reader_count, 1) + 1)
    ]
    writer = len(lengths) // 2
    lengths[writer] = 16 * block_count
    queries = [query_count if index == writer else 1 for index in range(len(lengths))]
    forks = {index: (writer, block_count) for index in range(len(lengths)) if index != writer}
    case = Case(lengths, None if query_count == 1 else queries, forks=forks, kv_format=kv_format)
    Batch(ops, case.replace(append=True)).check()


def test_new_tokens_may_be_views_of_one_projection(ops):
    batch = Batch(ops, Case([40, 5], [3, 5], append=True))
    names = ("q", "k_new", "v_new")
    fused = torch.cat([batch.arguments[name] for name in names], 1)
    batch.check(**dict(zip(names, fused.split([8, 2, 2], 1))))


def test_view_of_the_keys_with_another_stride_for_its_only_head(ops):
    batch = Batch(ops, Case([40, 5], kv_heads=1, v_head_dim=64, layout="view", append=True))
    values = batch.arguments["v_cache"]
    batch.check(v_cache=values.as_strided(values.shape, (*values.stride()[:2], 64, 1)))


def create_batch_and_expected_caches(ops, query_count, other_sequence_count, **fields):
    """Return a batch, and the expected caches if sequence 0 writes nothing."""
    lengths = [
        ops.select_size(2400, 48) + query_count,
        *[33 + query_count] * ops.select_size(other_sequence_count, 1),
    ]
    queries = None if query_count == 1 else [query_count] * len(lengths)
    batch = Batch(ops, Case(lengths, queries, append=True, **fields))
    expected = [batch.arguments[name].clone() for name in CACHE_NAMES]
    if ops.defers_errors:
        blocks = batch.arguments["block_table"][1:, : -(-lengths[1] // 16)].flatten().long()
        for cache, written in zip(expected, batch.expected_caches):
            cache[blocks] = written[blocks]
    return batch, expected


each_batch_size = pytest.mark.parametrize("other_sequence_count", [1, 44])


@sanitizer
@on_all_backends
@each_mainloop
@each_batch_size
@pytest.mark.parametrize("corruption", ["negative", "too long", "block -1", "block past the end"])
def test_invalid_metadata_leaves_its_sequence_unwritten(
    ops, corruption, other_sequence_count, query_count
):
    batch, expected = create_batch_and_expected_caches(ops, query_count, other_sequence_count)
    arguments = batch.arguments
    if corruption.startswith("block"):
        new_blocks = (0, slice((batch.case.lengths[0] - query_count) // 16, None))
        block = -1 if corruption == "block -1" else len(arguments["k_cache"])
        arguments.update(replace_entry(batch, "block_table", new_blocks, block))
    else:
        arguments["seq_lens"][0] = (
            -1 if corruption == "negative" else arguments["block_table"].shape[1] * 16 + 1
        )
    check_metadata_error(batch, slice(query_count))
    for name, cache in zip(CACHE_NAMES, expected):
        assert_same_bits(arguments[name], cache, name)


@on_all_backends
@each_batch_size
def test_invalid_target_block_is_reported_even_if_masked(ops, other_sequence_count):
    batch, expected = create_batch_and_expected_caches(
        ops,
        1,
        other_sequence_count,
        q_offsets=[20] * (ops.select_size(other_sequence_count, 1) + 1),
    )
    with expect_metadata_error(ops, "paged_attention"):
        out, lse = batch.run(**replace_entry(batch, "block_table", (0, -1), -1))
    if ops.defers_errors:
        batch.assert_close_to_reference(out, lse, row_mask=out.isfinite().all(2).all(1))
    for name, cache in zip(CACHE_NAMES, expected):
        assert_same_bits(batch.arguments[name], cache, name)


@pytest.mark.backends("reference-gpu", "cuda", "triton")
@each_mainloop
@each_batch_size
def test_stale_plan_does_not_stop_the_write(ops, other_sequence_count, query_count):
    batch, _ = create_batch_and_expected_caches(ops, query_count, other_sequence_count)
    stale = ops.plan(**{**batch.arguments, **replace_entry(batch, "seq_lens", 0, 200)})
    with expect_metadata_error(ops, "paged_attention"):
        batch.run(plan=stale)
    batch.assert_caches_appended(batch.arguments)
