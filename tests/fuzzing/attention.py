"""Random attention calls against float64, with valid and with corrupt metadata."""

import math

import torch

from tests.fuzzing.corruption import CORRUPTION_WEIGHTS, METADATA_NAMES, randomise_metadata
from tests.fuzzing.generators import draw_case
from tests.fuzzing.guards import catch_metadata_error
from tests.support import reference
from tests.support.batch import Batch, make_strided

PER_SEQUENCE_ARGUMENTS = ("block_table", "seq_lens", "q_offsets", "kv_starts")


def run_attention(batch, data_rng, **changes):
    """Run `batch` with `changes`, and return `(out, lse)`.

    `data_rng` decides whether to pass `out` and `return_lse`. Without the latter, `lse` is None.
    """
    ops, case = batch.ops, batch.case
    arguments = {**batch.arguments, **changes}
    if case.plan and "plan" not in changes:
        arguments["plan"] = ops.plan(**arguments)
    if data_rng.maybe_choose(0.5):
        shape = (len(arguments["q"]), case.q_heads, case.v_head_dim)
        arguments["out"] = batch.q.new_full(shape, reference.UNWRITTEN)
    op = ops.varlen_attention if case.table == "none" else ops.paged_attention
    if data_rng.maybe_choose(0.6):
        return op(**arguments, return_lse=True)
    return op(**arguments), None


def check_valid_call(batch, data_rng):
    """Check a call of `batch` in a form drawn from `data_rng`, and return its `out`."""
    result, reported = catch_metadata_error(lambda: run_attention(batch, data_rng))
    assert not reported, f"{batch.case}\nvalid metadata was reported as invalid"
    batch.assert_caches_appended(batch.arguments)
    batch.assert_close_to_reference(*result)
    return result[0]


def check_batch_invariance(batch, data_rng, out):
    """Check that a random sequence of `batch`, run alone, gives the bits of its rows of `out`."""
    index = data_rng.randrange(len(batch.queries))
    rows = slice(*batch.first_rows[index : index + 2])
    arguments = batch.arguments
    changes = {
        name: arguments[name][index : index + 1]
        for name in PER_SEQUENCE_ARGUMENTS
        if name in arguments
    }
    changes.update(
        {name: arguments[name][rows] for name in ("q", "tree_mask") if name in arguments}
    )
    if batch.case.alibi == "sequences":
        changes["alibi_slopes"] = arguments["alibi_slopes"][index : index + 1]
    if "cu_seqlens_q" in arguments:
        changes["cu_seqlens_q"] = arguments["cu_seqlens_q"][index : index + 2] - rows.start
    alone, _ = run_attention(batch, data_rng, **changes, k_new=None, v_new=None)
    reference.assert_same_bits(alone, out[rows], f"{batch.case}\nsequence {index} alone")


def draw_batch(ops, kernel_rng, data_rng):
    """Draw a batch, which may have strided metadata or rows sliced from a wider projection."""
    batch = Batch(ops, draw_case(ops, kernel_rng, data_rng))
    arguments = batch.arguments
    if kernel_rng.maybe_choose(0.15):
        arguments.update(
            {name: make_strided(arguments[name]) for name in METADATA_NAMES if name in arguments}
        )
    if kernel_rng.maybe_choose(0.3):
        for name in {"q", "k_new", "v_new"} & set(arguments):
            wider = torch.cat(
                [arguments[name], torch.full_like(arguments[name][:, :1], math.nan)], 1
            )
            arguments[name] = wider[:, :-1]
    return batch


def check_attention(ops, kernel_rng, data_rng):
    """Check a random call with valid metadata."""
    batch = draw_batch(ops, kernel_rng, data_rng)
    on_host = ops.backend != "triton" and not ops.is_large and data_rng.maybe_choose(0.05)
    if on_host:
        arguments = batch.arguments
        arguments.update(
            {name: arguments[name].tolist() for name in METADATA_NAMES if name in arguments}
        )
    out = check_valid_call(batch, data_rng)
    if batch.case.batch_invariant and batch.case.table == "dense" and not on_host:
        check_batch_invariance(batch, data_rng, out)


def assert_correct_or_reported(batch, out, lse, affected_sequences, reported):
    """Assert that each row of `out` and `lse` matches the reference of `batch`.

    If an error was `reported`, the rows of `affected_sequences` may be NaN instead.
    """
    row_sequences = [
        index for index, query_count in enumerate(batch.queries) for _ in range(query_count)
    ]
    row_sequences += [len(batch.queries)] * (len(out) - len(row_sequences))
    if batch.case.forks and (batch.case.append or batch.case.plan):
        affected_sequences = (
            row_sequences  # they may share the corrupted sequence's new tokens or prefix group
        )
    affected_sequences = set(affected_sequences) if reported else set()
    may_be_nan = batch.ops.tensor(
        [sequence in affected_sequences for sequence in row_sequences], torch.bool
    )
    batch.assert_close_to_reference(out, lse, row_mask=~(may_be_nan & out.isnan().all(2).all(1)))


def check_corrupt_attention(ops, kernel_rng, data_rng):
    """Check a random call with corrupt metadata, and then the same call with valid metadata."""
    batch = draw_batch(ops, kernel_rng, data_rng)
    arguments = batch.arguments
    candidates = [index for index, query_count in enumerate(batch.queries) if query_count]
    corruption = None
    while corruption is None:
        corrupt_metadata = (
            data_rng.choose_weighted(CORRUPTION_WEIGHTS) if candidates else randomise_metadata
        )
        corruption = corrupt_metadata(batch, data_rng, data_rng.choice(candidates or [0]))
    changes, affected_sequences, must_be_reported = corruption
    # Keep the original strides, so that Triton needs no other kernel.
    strided = [name for name in changes if name in arguments and 2 in arguments[name].stride()[-1:]]
    changes.update({name: make_strided(changes[name]) for name in strided})
    caches = [arguments[name] for name in ("k_cache", "v_cache") if batch.case.append]
    saved = [cache.clone() for cache in caches]

    if batch.case.plan and "plan" not in changes:
        # Plan for the corrupt metadata, unless the host rejects it, or for the original metadata.
        plan_arguments = {**arguments, **(changes if data_rng.maybe_choose(0.7) else {})}
        changes["plan"], _ = catch_metadata_error(lambda: ops.plan(**plan_arguments))
    result, reported = catch_metadata_error(lambda: run_attention(batch, data_rng, **changes))
    try:
        assert reported or not must_be_reported, (
            f"{batch.case}\nthe invalid metadata was not reported"
        )
        if result is not None and affected_sequences is not None:
            assert_correct_or_reported(batch, *result, affected_sequences, reported)
        for cache, before in zip(caches, saved):
            cache.copy_(before)
        check_valid_call(batch, data_rng)
    except AssertionError as error:
        raise AssertionError(
            f"in or after {corrupt_metadata.__name__}, {affected_sequences}: {error}"
        ) from error
