"""An op that reports an earlier op's error still executes, and each error is raised once."""

import pytest
import torch

import pagedkv
from pagedkv.core import errors
from tests.support.batch import Batch
from tests.support.cases import Case, on_kernels
from tests.support.reference import assert_same_bits

pytestmark = pytest.mark.backends("reference", "reference-gpu", "cuda", "triton")


def create_pending_error(ops):
    """Leave an error pending. The reference on a CPU defers none, so there the flag is set here."""
    if not ops.defers_errors:
        errors.defer_error("paged_attention", ops.device)
        return
    Batch(ops, Case([17, 5])).run(seq_lens=ops.tensor([33, 5]))
    if ops.on_gpu:
        torch.cuda.synchronize()


def create_calls(ops):
    """For each op, a function that returns its result and the caches that it may write."""
    q, k, v = ops.randn(1, 12, 128).split([8, 2, 2], 1)
    initial = ops.randn(2, 2, 16, 2, 128)
    lse = ops.randn(1, 8, dtype=torch.float32)
    table, lengths, slots, offsets = map(ops.tensor, ([[0]], [3], [5], [0, 1]))
    calls = {
        "write_kv": lambda caches: ops.write_kv(k, v, *caches, slots),
        "gather_kv": lambda caches: ops.gather_kv(*caches, slots),
        "paged_attention": lambda caches: ops.paged_attention(
            q, *caches, table, lengths, k_new=k, v_new=v, return_lse=True
        ),
        "varlen_attention": lambda _: (ops.varlen_attention(q, k, v, offsets, offsets),),
        "merge_states": lambda _: ops.merge_states([q, q], [lse, lse]),
        "copy_blocks": lambda caches: ops.copy_blocks(list(caches), [(0, 1)]),
        "swap_blocks": lambda caches: ops.swap_blocks(*caches, [(0, 1)]),
    }
    return calls, initial


@pytest.mark.interpreter
@pytest.mark.parametrize(
    "op",
    [
        *("write_kv", "gather_kv", "paged_attention", "varlen_attention"),
        *("merge_states", "copy_blocks", "swap_blocks"),
    ],
)
def test_reporting_op_still_executes(ops, op):
    calls, initial = create_calls(ops)
    expected_caches, caches = initial.clone(), initial.clone()
    expected = calls[op](expected_caches)
    create_pending_error(ops)
    message = f"an earlier paged_attention .* The {op} call .* has done its own work"
    with pytest.raises(pagedkv.MetadataError, match=message) as report:
        calls[op](caches)
    assert_same_bits(caches, expected_caches)
    result = report.value.result
    if op == "varlen_attention":
        result = (result,)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_reporting_plan_is_usable(ops):
    batch = Batch(ops, Case([40, 7]))
    create_pending_error(ops)
    with pytest.raises(pagedkv.MetadataError, match="The plan call") as report:
        ops.plan(**batch.arguments)
    batch.check(plan=report.value.result)


@pytest.mark.skipif(not hasattr(torch.library, "register_fake"), reason="needs torch 2.4")
def test_compiled_op_reports_after_its_work(ops):
    batch = Batch(ops, Case([40, 7], append=True))
    attend = torch.compile(lambda: ops.paged_attention(**batch.arguments), backend="eager")
    create_pending_error(ops)
    with pytest.raises(pagedkv.MetadataError, match="has done its own work"):
        attend()
    batch.assert_caches_appended(batch.arguments)


def test_failed_op_leaves_the_earlier_error_pending(ops):
    calls, caches = create_calls(ops)
    create_pending_error(ops)
    with pytest.raises(pagedkv.MetadataError, match="slots must be below"):
        ops.gather_kv(*caches, [99])
    with pytest.raises(pagedkv.MetadataError, match="an earlier paged_attention"):
        calls["write_kv"](caches)


@pytest.mark.interpreter
@on_kernels
def test_error_of_the_reporting_op_is_reported_next(ops):
    _, caches = create_calls(ops)
    create_pending_error(ops)
    with pytest.raises(pagedkv.MetadataError, match="an earlier paged_attention"):
        ops.gather_kv(*caches, ops.tensor([99]))
    with pytest.raises(pagedkv.MetadataError, match="an earlier gather_kv"):
        pagedkv.check_errors()


def test_postponed_error_stays_pending(ops):
    calls, caches = create_calls(ops)
    create_pending_error(ops)
    with errors.postpone_reports():
        calls["write_kv"](caches)
    with pytest.raises(pagedkv.MetadataError, match="an earlier paged_attention"):
        pagedkv.check_errors(wait=False)


@on_kernels
@pytest.mark.parametrize("reporter", ["op", "check_errors"])
def test_long_kernel_is_reported_once(ops, reporter):
    """Every tile of a long prefill finds an invalid block, while the host polls on its stream."""
    calls, caches = create_calls(ops)
    length = 1 << 16
    q, table = ops.randn(length, 8, 128), ops.tensor([[99] * (length // 16)])
    arguments = (q, *caches, table, ops.tensor([length]), ops.tensor([0, length]))
    reporters = {
        "op": lambda: calls["write_kv"](caches),
        "check_errors": lambda: pagedkv.check_errors(wait=False),
    }
    reporters[reporter]()
    for _ in range(2):
        ops.paged_attention(*arguments)
        finished, report_count = torch.cuda.current_stream().record_event(), 0
        for has_finished in iter(finished.query, None):
            try:
                reporters[reporter]()
            except pagedkv.MetadataError:
                report_count += 1
            if has_finished:
                break
        pagedkv.check_errors()
        assert report_count == 1
