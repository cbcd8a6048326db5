"""batch_invariant: a probe sequence gives the same bits in every batch."""

import random

import pytest
import torch

from tests.support.batch import Batch
from tests.support.cases import (
    MLA_FIELDS,
    Case,
    create_sized_case,
    each_kind,
    on_kernels,
    parametrize_options,
)
from tests.support.graphs import capture_graph, overwrite_arguments
from tests.support.reference import assert_same_bits

# (length, query count) on a GPU
PROBE_SIZES = {
    "short": (37, 1),
    "medium": (1100, 1),
    "long": (20000, 1),
    "verify": (5000, 4),
    "draft": (3000, 13),
    "chunk": (4000, 150),
    "prompt": (600, 600),
}
each_probe = pytest.mark.parametrize("probe_name", PROBE_SIZES)


class Probe:
    """The sequence `PROBE_SIZES[name]` with the `Case` `fields`, and its result when run alone."""

    def __init__(self, ops, name, **fields):
        length, query_count = PROBE_SIZES[name]
        self.ops = ops
        self.query_count = ops.select_size(query_count, min(query_count, 40))
        self.length = ops.select_size(length, max(length // 50, self.query_count))
        self.case = Case([self.length], [self.query_count], batch_invariant=True, **fields)
        self.single_batch = Batch(ops, self.case)
        self.result = self.single_batch.check()
        # The tokens before quantisation.
        self.tokens = Batch(ops, self.case.replace(kv_format=None))

    def create_batch(self, others, index, **fields):
        """Return a batch with the probe at `index` among `others`, each (length, query count)."""
        lengths, queries = map(
            list, zip(*others[:index], (self.length, self.query_count), *others[index:])
        )
        self.rows = slice(sum(queries[:index]), sum(queries[: index + 1]))
        keys = slice(sum(lengths[:index]), sum(lengths[: index + 1]))

        def fill(q, k, v):
            q[self.rows], k[keys], v[keys] = self.tokens.q, self.tokens.k, self.tokens.v

        case = self.case.replace(**{"lengths": lengths, "queries": queries, "seed": 1, **fields})
        batch = Batch(self.ops, case, fill)
        for name in {"sinks", "alibi_slopes"} & set(batch.arguments):
            batch.arguments[name] = self.single_batch.arguments[name]
        if case.tree:
            batch.arguments["tree_mask"][self.rows] = self.single_batch.arguments["tree_mask"]
        return batch

    def assert_same_result(self, batch, result):
        """Assert that the probe's rows of `result`, from `batch`, equal its rows when run alone."""
        for name, actual, expected in zip(("out", "lse"), result, self.result):
            label = f"{batch.case}\nrows {self.rows} against the probe alone: {name}"
            assert_same_bits(actual[self.rows], expected, label)

    def check(self, others, index, **fields):
        """Run `create_batch(others, index, **fields)` and compare the probe's rows."""
        batch = self.create_batch(others, index, **fields)
        self.assert_same_result(batch, batch.run())


def create_decode_sizes(ops, sequence_count):
    rng = random.Random(sequence_count)
    return [
        (rng.randint(0, ops.select_size(40000 // (sequence_count + 9), 20)), 1)
        for _ in range(sequence_count)
    ]


def create_prefill_sizes(ops):
    return [(ops.select_size(2000, 90), ops.select_size(500, 70))]


@each_probe
def test_among_other_sequences(ops, probe_name):
    probe = Probe(ops, probe_name)
    for sequence_count, index in ((1, 1), (31, 0), (ops.select_size(255, 40), 17)):
        probe.check(create_decode_sizes(ops, sequence_count), index)
    probe.check(create_prefill_sizes(ops) + create_decode_sizes(ops, 3), 1)
    probe.check([(ops.select_size(60000, 300), 1), (0, 0), (500, 7)], 3)


@each_probe
def test_other_blocks_tables_and_padding(ops, probe_name):
    probe = Probe(ops, probe_name)
    probe.check([], 0, blocks=ops.select_size(3000, 100))
    probe.check([], 0, width=8192)
    probe.check([(0, 0)] * 70, 5, rows=1500)
    probe.check(create_decode_sizes(ops, 2), 1, table="flat", index_dtype=torch.int64)


@each_probe
def test_with_a_plan(ops, probe_name):
    probe = Probe(ops, probe_name)
    probe.check([], 0, plan=True)
    probe.check(create_decode_sizes(ops, 50) + create_prefill_sizes(ops), 9, plan=True)


@pytest.mark.parametrize("probe_name", ["short", "medium", "long"])
def test_decode_without_query_offsets(ops, probe_name):
    probe = Probe(ops, probe_name)
    for sequence_count in (0, 3, 63):
        probe.check(create_decode_sizes(ops, sequence_count), sequence_count // 2, queries=None)


@pytest.mark.parametrize("probe_name", ["long", "verify"])
def test_among_sequences_that_share_its_prefix(ops, probe_name):
    probe = Probe(ops, probe_name)
    block_count, other_sequence_count = probe.length // 16, ops.select_size(47, 3)
    forks = dict.fromkeys(range(1, other_sequence_count + 1), (0, block_count))
    probe.check([(16 * block_count + 5, 1)] * other_sequence_count, 0, forks=forks, plan=True)


@on_kernels
@each_probe
def test_under_a_graph(ops, probe_name):
    probe = Probe(ops, probe_name)
    capacities = {"rows": 1300, "width": 1300, "blocks": 4000}
    captured = probe.create_batch([(5, 1)] * 8, 0, **capacities)
    graph, result = capture_graph(captured.run)
    batch = probe.create_batch(
        create_decode_sizes(ops, 7) + create_prefill_sizes(ops), 4, **capacities
    )
    overwrite_arguments(captured, batch)
    graph.replay()
    probe.assert_same_result(batch, result)


OPTIONS = [
    {"kv_format": "int4", "append": True},
    {"window": 700, "sinks": True, "softcap": 20.0, "alibi": "heads"},
    {"table": "none"},
]
SHAPES = [
    {"kv_format": "int8"},
    {"kv_format": "e4m3"},
    {"dtype": torch.bfloat16, "q_heads": 32, "kv_heads": 8},
    {"head_dim": 64, "q_heads": 3, "kv_heads": 3, "block_size": 5},
    {"head_dim": 256, "q_heads": 24, "kv_heads": 1},
    {"layout": "packed"},
    MLA_FIELDS,
    {**MLA_FIELDS, "q_heads": 128},
]


@parametrize_options(OPTIONS, SHAPES)
def test_with_other_options(ops, options):
    for name in ops.select_size(("short", "long", "verify", "chunk"), ("verify",)):
        probe = Probe(ops, name, **options)
        probe.check(create_decode_sizes(ops, 1), 1)
        probe.check(create_decode_sizes(ops, ops.select_size(70, 3)) + create_prefill_sizes(ops), 2)


def test_trees(ops):
    Probe(ops, "draft", tree="draft").check([*create_decode_sizes(ops, 40), (200, 64)], 20)


@pytest.mark.sanitizer
@each_kind
def test_every_row_is_correct(ops, kind):
    case = create_sized_case(ops, kind, batch_invariant=True)
    Batch(ops, case).check()
    Batch(ops, case.replace(data="position", plan=True)).check()


@pytest.mark.interpreter
def test_short_sequences_in_any_order(ops):
    Probe(ops, "verify").check([(30, 1), (20, 20)], 1)
