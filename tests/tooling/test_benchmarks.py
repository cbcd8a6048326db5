"""The benchmark's checks, bookkeeping and reports. No test depends on a measured time."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.__main__ import main
from benchmarks.harness.implementation import Implementation, skip_unless
from benchmarks.harness.measure import measure_workload
from benchmarks.harness.results import Cell, Results, Row
from benchmarks.implementations import integrations, pagedkv_ops
from benchmarks.implementations.baselines import pytorch
from benchmarks.reports import tables
from benchmarks.workloads.cache_ops import MoveWorkload, WriteWorkload
from benchmarks.workloads.randomised import make_random_workloads
from benchmarks.workloads.suites import SUITES, make_workload
from pagedkv import cli
from pagedkv.bench import Batch, Heads, Prefix, make_attention_runner

SMALL = Heads(4, 2, 32)
MIXED = make_workload("mixed", (20, 1, 37), (1, 30, 70), (1, 1, 0), heads=SMALL)
REFERENCE = Implementation(
    "reference",
    "ours",
    "torch",
    partial(make_attention_runner, backend="reference", planned=True),
    partial(pagedkv_ops.prepare_write, backend="reference"),
    partial(pagedkv_ops.prepare_move, backend="reference"),
)


def measure_row(workload, *implementations):
    (row,) = measure_workload(
        "test",
        workload,
        implementations,
        interfaces=["eager"],
        dtype=torch.bfloat16,
        device=torch.device("cpu"),
        repeats=1,
        roofline=False,
    )
    return row


def get_statuses(row):
    return {name: cell.status for name, cell in row.cells.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 9, "softcap": 2.0, "block_size": 3},
        {"kv_format": "e4m3"},
        {"kv_format": "int8", "appends": True},
        {"prefixes": (Prefix(1, 16), Prefix(2, 16))},
        {"heads": Heads(2, 1, 576), "latent_dim": 512, "appends": True},
        {"layout": "packed", "kv_format": "e5m2", "appends": True},
        {"layout": "interleaved"},
        {"layout": "head-major"},
    ],
    ids=str,
)
def test_the_check_agrees_with_the_reference(options):
    workload = make_workload("small", (3, 1, 37), (1, 30, 70), **{"heads": SMALL, **options})
    assert get_statuses(measure_row(workload, REFERENCE)) == {"reference": "ok"}


def test_each_variant_is_checked_against_its_reference():
    workload = make_workload("verify", (3, 5, 37), (1, 64, 70), heads=Heads(4, 2, 64), appends=True)
    implementations = pagedkv_ops.make_backend_implementations("reference", "torch")
    assert get_statuses(measure_row(workload, *implementations)) == {
        c.name: "ok" for c in implementations
    }


def test_a_call_that_ignores_new_keys_or_the_tree_mask_fails_the_check():
    def make_ignoring(option, **variant):
        def prepare(tensors):
            runner = make_attention_runner(tensors, "reference", **variant)
            return replace(runner, call=make_attention_runner(tensors, "reference").call)

        return Implementation(option, "ours", "torch", prepare)

    workload = make_workload("verify", (3, 5, 37), heads=SMALL)
    row = measure_row(
        workload, make_ignoring("tree", tree=True), make_ignoring("append", append="fused")
    )
    assert get_statuses(row) == {"tree": "wrong", "append": "wrong"}


def test_prefixes_share_blocks_level_by_level():
    workload = make_workload(
        "tree", (4, 1, 50), heads=SMALL, prefixes=(Prefix(1, 16), Prefix(2, 32))
    )
    table = Batch(workload, torch.float16, torch.device("cpu")).block_table
    assert [len(column.unique()) for column in table.T] == [1, 2, 2, 4]
    assert table.unique().tolist() == list(range(9))
    assert (
        workload.count_bytes_moved(torch.float16)
        == ((16 + 2 * 32 + 4 * 2) * 2 + 4 * 4) * 32 * 2 * 2
    )


def test_a_failure_affects_only_its_cell():
    def make_corrupted(corrupt):
        def prepare(tensors):
            correct_call = make_attention_runner(tensors, "reference").call
            return tensors.make_runner(lambda k, v: corrupt(tensors, correct_call, k, v))

        return prepare

    def skip_row(tensors, correct_call, k, v):
        before = tensors.out[7].clone()
        correct_call(k, v)[7] = before
        return tensors.out

    def corrupt_prefill(_, correct_call, k, v):
        out = correct_call(k, v)
        out[30:40, 1] *= 1.1
        return out

    row = measure_row(
        MIXED,
        Implementation("raises", "ours", "torch", lambda _: 1 / 0),
        REFERENCE,
        Implementation("skips", "ours", "torch", make_corrupted(skip_row)),
        Implementation("corrupts", "ours", "torch", make_corrupted(corrupt_prefill)),
        Implementation("inapplicable", "ours", "torch", lambda _: skip_unless(False)),
        Implementation("rejects", "ours", "torch", partial(make_attention_runner, backend="cuda")),
    )
    assert get_statuses(row) == {
        "raises": "failed",
        "reference": "ok",
        "skips": "wrong",
        "corrupts": "wrong",
        "rejects": "unsupported",
    }
    assert list(row.get_times("ours")) == ["reference"]


@pytest.mark.parametrize("implementation", integrations.IMPLEMENTATIONS, ids=lambda c: c.name)
def test_each_integration_is_called_correctly(implementation):
    pytest.importorskip(
        "vllm.v1.attention.backend" if implementation.package == "vllm" else implementation.package
    )
    row = measure_row(make_workload("decode", (3, 1, 37), heads=SMALL), implementation)
    assert get_statuses(row) == {implementation.name: "ok"}


@pytest.mark.parametrize("packed", [False, True])
def test_writes_are_checked(packed):
    writer = Implementation(
        "writer", "ours", "torch", write=partial(REFERENCE.write, packed=packed)
    )
    no_op = Implementation(
        "no-op", "ours", "torch", write=lambda b: b.make_runner(lambda *_: None, packed)
    )
    row = measure_row(WriteWorkload("write", token_count=5, block_count=2), writer, no_op)
    assert get_statuses(row) == {"writer": "ok", "no-op": "wrong"}


@pytest.mark.parametrize("direction", ["out", "in", "copy"])
def test_moves_are_checked_and_the_contiguous_copy_is_their_roofline(direction):
    no_op = Implementation(
        "no-op", "ours", "torch", move=lambda tensors: tensors.make_runner(lambda: None)
    )
    row = measure_row(
        MoveWorkload("move", direction, 4096, 3), *pytorch.IMPLEMENTATIONS, REFERENCE, no_op
    )
    assert get_statuses(row) == {"contiguous": "ok", "reference": "ok", "no-op": "wrong"}
    assert row.floor_us == row.cells["contiguous"].us


def test_costs_count_only_what_is_visible():
    workload = make_workload("windowed", (2, 3, 100), heads=SMALL, window=10)
    assert workload.count_flops() == 2 * 3 * 10 * 4 * 32 * 4
    assert workload.count_bytes_moved(torch.float16) == 2 * (12 * 2 * 32 + 3 * 4 * 32) * 2 * 2


def test_workloads_have_unique_names_and_random_ones_follow_their_seed():
    sampled = make_random_workloads(200, seed=1)
    names = [workload.name for suite in (*SUITES.values(), sampled) for workload in suite]
    assert len(set(names)) == len(names)
    assert sampled[:5] == make_random_workloads(5, seed=1) != make_random_workloads(5, seed=2)
    assert all(q <= kv for workload in sampled for q, kv in zip(workload.q_lens, workload.kv_lens))


@pytest.mark.parametrize("seed", [0, 1])
def test_random_workloads_reach_every_extreme(seed):
    sampled = make_random_workloads(200, seed)
    assert {1, 1024} <= {workload.sequence_count for workload in sampled}
    assert {1, 500_000} <= {length for workload in sampled for length in workload.kv_lens}
    assert {64, 96, 128, 256, 576} <= {workload.heads.dim for workload in sampled}
    assert {1, 16, 256} <= {workload.block_size for workload in sampled}
    assert len({workload.layout for workload in sampled}) == 4
    assert len({(workload.dtype, workload.kv_format) for workload in sampled}) == 3


@pytest.fixture
def results_path(tmp_path):
    def make_row(sequence_count, us):
        cells = {
            "cuda": Cell("ours", "ok", us, 0.002),
            "slow": Cell("paged", "ok", 4 * us, 0.002),
            "fast": Cell("paged", "ok", 2 * us, 0.002),
            "incorrect": Cell("paged", "wrong", 0.1, 0.9),
            "contiguous": Cell("unpaged", "ok", us, 0.002),
        }
        return Row(
            f"batch-{sequence_count}", "batches", "graph", sequence_count * 1000, 0, us / 2, cells
        )

    path = tmp_path / "run.json"
    Results({"device": "GPU"}, "command", [make_row(1, 10.0), make_row(2, 25.0)]).save(path)
    return path


def test_the_ratio_is_to_the_fastest_correct_paged_baseline(results_path):
    text = tables.format_report(Results.load(results_path))
    assert "| batch-1 | 5.00 | 20.0 fast | 10.0 | **2.00** |" in text
    assert "| batch-1 | 10.0 | 40.0 | 20.0 | wrong | 10.0 |" in text
    assert "+25.0%, at batch-2" in text


def test_random_rows_are_reported_as_a_distribution():
    def make_row(index, ratio, kind):
        cells = {
            "cuda": Cell("ours", "ok", 10, 0.002),
            "baseline": Cell("paged", "ok", 10 * ratio, 0),
        }
        return Row(
            f"random-{index}", "random", "graph", 1, 0, None, cells, f"shape {index}", [kind]
        )

    rows = [make_row(0, 4, "decode"), make_row(1, 0.5, "prefill"), make_row(2, 4, "decode")]
    text = tables.format_report(Results({}, "command", rows))
    assert "| all | 3 | 2.00 | 0.50 | 0.50 | 0.50 | 4.00 | 4.00 | 4.00 | 4.00 | 1 |" in text
    assert "| decode | 2 | 4.00 |" in text
    assert "--:|\n| random-1 | shape 1 | 5.00 baseline | 10.0 | **0.50** |" in text


def test_a_selection_is_redrawn_without_a_gpu(results_path):
    pytest.importorskip("matplotlib")
    before = results_path.read_text()
    assert main(["--redraw", str(results_path), "-c", "cuda|slow", "-w", "batch-2"]) == 0
    text = results_path.with_suffix(".md").read_text()
    assert "| batch-2 | 12.5 | 100 slow | 25.0 | **4.00** |" in text
    assert "batch-1" not in text
    assert results_path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert results_path.read_text() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-w", "decode"], "nothing matches the whole of 'decode'"),
        (["-c", "("], "not a regular expression"),
        (["--redraw", "absent.json"], "absent.json contains no results"),
    ],
)
def test_invalid_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main([*arguments, "--no-plot"])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--queries 5 --window 9 --plan",
        "--kv-format e5m2 --packed",
        "--kv-format int4 --queries 5 --tree --append --shared 32 --batch-invariant",
    ],
)
def test_the_command_times_one_shape_on_the_cpu(options, capsys):
    assert cli.main(f"bench --device cpu --batch 2 --context 50 {options}".split()) == 0
    assert "us a call (eager)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option",
    [
        "--queries 51",
        "--interface graph",
        "--device tpu",
        "--shared 20",
        "--tree --queries 65 --context 99",
    ],
)
def test_the_command_names_an_invalid_option(option, capsys):
    assert cli.main(f"bench --device cpu --context 50 {option}".split()) == 1
    assert option.split()[0] in capsys.readouterr().err


@pytest.mark.backends("cuda", "triton")
@pytest.mark.parametrize("interface", ["graph", "spaced"])
def test_the_command_checks_a_replayed_graph(ops, interface, capsys):
    options = f"--backend {ops.backend} --interface {interface} --plan --repeats 1"
    assert cli.main(f"bench --batch 2 --context 100 {options}".split()) == 0
    assert f"us a call ({interface})" in capsys.readouterr().out
