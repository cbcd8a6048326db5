"""Nothing that a raced, failed or aborted call leaves behind changes a later result."""

import contextlib

import pytest
import torch

import pagedkv
from tests.support.batch import Batch
from tests.support.cases import MLA_FIELDS, Case, each_mainloop, on_kernels
from tests.support.graphs import capture_graph
from tests.support.reference import UNWRITTEN, assert_same_bits

pytestmark = on_kernels

HEADS = {"q_heads": 32, "kv_heads": 8}
# More sequences than a CTA caches in shared memory, so that it reloads some of them.
LARGE_BATCH = [30 + index % 50 for index in range(330)]
RACED_CASES = {
    "small decode": Case([2048, 2048]),
    "small verification": Case([2048, 900, 5], [1, 2, 0]),
    "decode": Case([500 + 97 * index for index in range(45)], **HEADS),
    "large decode": Case([*LARGE_BATCH, 30_000, 9000]),
    "invariant": Case([*LARGE_BATCH, 30_000], batch_invariant=True),
    "append": Case([500 + 97 * index for index in range(45)], append=True),
    "mixed": Case([9000, 700, 3000, 40], [40, 300, 1, 7], **HEADS),
    "large mixed": Case([*LARGE_BATCH, 20_000, 9000], [1] * 330 + [40, 200]),
    "mla": Case([9000, 40, 3000], **MLA_FIELDS),
}
SHARED_PREFIX = Case([2060] * 40, forks=dict.fromkeys(range(1, 40), (0, 128)), **HEADS)


def get_other_metadata(batch):
    """Return valid metadata for the same tensors, with fewer splits and other kernel paths."""
    other = {"seq_lens": batch.arguments["seq_lens"] // 9}
    if "cu_seqlens_q" in batch.arguments:
        offsets = batch.arguments["cu_seqlens_q"]
        other["cu_seqlens_q"] = offsets[-1] - offsets.flip(0)
    return other


def run_during_changes(batch, function):
    """Call `function` repeatedly while a copy engine, which needs no SM, changes the metadata."""
    other = get_other_metadata(batch)
    original = {name: batch.arguments[name].clone() for name in other}
    states = [
        (batch.arguments[name], values[name].cpu().pin_memory())
        for values in (other, original)
        for name in other
    ]

    def alternate_metadata():
        for tensor, values in states * 100:
            tensor.copy_(values, non_blocking=True)

    changes, _ = capture_graph(alternate_metadata)
    calls, results = capture_graph(lambda: [function() for _ in range(20)])
    writer = torch.cuda.Stream()
    for _ in range(5):
        with torch.cuda.stream(writer):
            changes.replay()
        calls.replay()
    # Eager calls use the counters of their stream. Torn offsets and stale plans are errors.
    with torch.cuda.stream(writer):
        for _ in range(10):
            changes.replay()
    for _ in range(100):
        with contextlib.suppress(pagedkv.MetadataError):
            function()
    with contextlib.suppress(pagedkv.MetadataError):
        pagedkv.check_errors()
    return calls, results


@pytest.mark.parametrize("case", RACED_CASES.values(), ids=RACED_CASES)
def test_call_after_the_metadata_changed_during_calls(ops, case):
    batch = Batch(ops, case)
    caches = {name: batch.arguments[name].clone() for name in ("k_cache", "v_cache")}
    batch.check()
    graph, results = run_during_changes(batch, batch.run)
    assert (batch.guarded_out[:: len(batch.guarded_out) - 1] == UNWRITTEN).all()
    for name, cache in caches.items():
        batch.arguments[name].copy_(cache)
    expected, _ = batch.check()
    graph.replay()
    for out, _ in results:
        assert_same_bits(out, expected)


@pytest.mark.parametrize(
    "case",
    [SHARED_PREFIX, RACED_CASES["large decode"], RACED_CASES["large mixed"]],
    ids=["shared prefix", "large decode", "large mixed"],
)
def test_plan_made_while_the_metadata_changed(ops, case):
    """Such a plan is stale or valid, and never gives other finite rows."""
    batch = Batch(ops, case)
    plan = ops.plan(**batch.arguments)
    run_during_changes(batch, lambda: batch.run(plan=plan))
    batch.check(plan=plan)
    _, plans = run_during_changes(batch, lambda: ops.plan(**batch.arguments))
    for plan in plans:
        out, lse = batch.run(plan=plan)
        is_nan = out.isnan().all(2).all(1)
        batch.assert_close_to_reference(out, lse, row_mask=~is_nan)
        if is_nan.any():
            with pytest.raises(pagedkv.MetadataError, match="stale plan"):
                pagedkv.check_errors()
    batch.check(plan=ops.plan(**batch.arguments))


@pytest.mark.interpreter
@pytest.mark.backends("interpreter")
@pytest.mark.parametrize("event", ["shorter", "longer", "interrupt"])
def test_call_after_an_event_between_two_programs(ops, monkeypatch, event):
    """The interpreter runs programs in order, so the change occurs at a known point."""
    from triton.runtime.interpreter import interpreter_builder

    batch = Batch(ops, Case([2048, 2048], q_heads=2, kv_heads=1, head_dim=64))
    set_program = interpreter_builder.set_grid_idx
    lengths = ops.tensor([16, 2048] if event == "longer" else [2048, 2048])

    def intervene_and_set_program(program, *axes):
        if program == 1 and event == "interrupt":
            raise KeyboardInterrupt
        if program == 1:
            lengths[0] = 2048 if event == "longer" else 16
        set_program(program, *axes)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(interpreter_builder, "set_grid_idx", intervene_and_set_program)
        batch.run(seq_lens=lengths)
    batch.check()


@each_mainloop
def test_calls_after_an_aborted_capture(ops, query_count):
    batch = Batch(ops, Case([6000, 300], plan=True).with_queries(query_count))
    stream = torch.cuda.Stream()

    def run_and_fail():
        batch.run()
        if torch.cuda.is_current_stream_capturing():
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        capture_graph(run_and_fail, stream)
    with torch.cuda.stream(stream):
        batch.check()
    graph, result = capture_graph(batch.run, stream)
    graph.replay()
    batch.assert_close_to_reference(*result)


@pytest.mark.backends("reference", "cuda", "triton")
def test_queries_that_moved_since_the_plan(ops):
    """The lengths and query counts are those of the plan, so the rows must be correct."""
    sequence_count = ops.select_size(40, 3)
    case = SHARED_PREFIX.replace(
        lengths=[2060] * sequence_count,
        queries=[1] * sequence_count,
        forks=dict.fromkeys(range(1, sequence_count), (0, 128)),
        rows=sequence_count + 1,
    )
    batch = Batch(ops, case)
    plan = ops.plan(**batch.arguments)
    moved = {"q": batch.q.roll(1, 0), "cu_seqlens_q": batch.arguments["cu_seqlens_q"] + 1}
    out, lse = batch.run(plan=plan, **moved)
    batch.assert_close_to_reference(out.roll(-1, 0), lse.roll(-1, 0))
