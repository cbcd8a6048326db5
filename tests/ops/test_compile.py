"""The ops' integration with torch: opcheck, torch.compile, and the side effects of importing."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pagedkv
from pagedkv.ops import kv_cache, registration
from tests.support.batch import Batch
from tests.support.cases import Case
from tests.support.reference import assert_same_bits

needs_tracing = pytest.mark.skipif(torch.__version__ < "2.4", reason="needs torch 2.4")

ALL_OPTIONS = {
    "kv_format": "e4m3",
    "scale": 0.1,
    "window": 30,
    "q_offsets": [35, 0],
    "kv_starts": [9, 0],
    "softcap": 20.0,
    "alibi": "sequences",
    "sinks": True,
}


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()


def compile_function(ops, function, **options):
    """Compile `function`. On a CPU it is only traced: Inductor needs a compiler and minutes."""
    backend = "inductor" if ops.on_gpu else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def run_engine_step(q, k, v, caches, swap_caches, slots, pairs, table, lengths, offsets, backend):
    """Call every op, each depending on the one before."""
    pagedkv.write_kv(k, v, *caches, slots, backend=backend)
    pagedkv.swap_blocks(caches, swap_caches, pairs, backend=backend)
    pagedkv.copy_blocks([caches], pairs, backend=backend)
    pages = (q, *caches, table, lengths, offsets)
    plan = pagedkv.plan(*pages, backend=backend)
    q = pagedkv.paged_attention(*pages, k_new=v, v_new=k, plan=plan, backend=backend)
    paged = pagedkv.paged_attention(*pages, plan=plan, return_lse=True, backend=backend)
    k, v = pagedkv.gather_kv(*swap_caches, slots + 16, backend=backend)
    unpaged = pagedkv.varlen_attention(q, k, v, offsets, offsets, return_lse=True, backend=backend)
    return pagedkv.merge_states([paged[0], unpaged[0]], [paged[1], unpaged[1]], backend=backend)


def create_step_arguments(ops, sequence_count, query_count):
    """Sequence `s` is written to block `2 s`, and read from its copy in the next."""
    torch.manual_seed(sequence_count)
    rows = [ops.randn(sequence_count * query_count, heads, 64) for heads in (4, 2, 2)]
    caches = [
        pagedkv.allocate_cache(20, 16, 2, 64, dtype=torch.float16, device=ops.device)
        for _ in range(2)
    ]
    metadata = (
        [32 * s + i for s in range(sequence_count) for i in range(query_count)],
        [(2 * s, 2 * s + 1) for s in range(sequence_count)],
        [[2 * s + 1] for s in range(sequence_count)],
        [query_count] * sequence_count,
        range(0, sequence_count * query_count + 1, query_count),
    )
    return (*rows, *caches, *map(ops.tensor, metadata), ops.backend)


def check_step(ops, step, sequence_count, query_count):
    arguments, expected_arguments = (
        create_step_arguments(ops, sequence_count, query_count) for _ in range(2)
    )
    results = (*step(*arguments), *arguments[3], *arguments[4])
    expected = (
        *run_engine_step(*expected_arguments),
        *expected_arguments[3],
        *expected_arguments[4],
    )
    for pair in zip(results, expected):
        assert_same_bits(*pair)


@needs_tracing
@pytest.mark.slow
def test_step_compiles_once_for_every_batch_size(ops):
    step = compile_function(ops, run_engine_step, dynamic=True)
    check_step(ops, step, 5, 3)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check_step(ops, step, 7, 11)


@needs_tracing
@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case([40, 5], [5, 5], table="flat", **ALL_OPTIONS),
        Case([40, 5], [5, 5], table="none", scales="heads", **ALL_OPTIONS),
        Case([40, 5], layout="packed", causal=False, window=(None, 3)),
        Case([40, 5], [5, 5], kv_format="int4", tree="draft", append=True, table="flat"),
        Case([40, 5], [5, 5], table="none", tree="random", batch_invariant=True),
        Case([40, 5], layout="interleaved", kv_format="int8", append=True, batch_invariant=True),
    ],
    ids=["paged", "unpaged", "packed", "tree-append", "unpaged-tree", "invariant-append"],
)
def test_every_option_compiles(ops, case):
    op = pagedkv.varlen_attention if case.table == "none" else pagedkv.paged_attention
    batch = Batch(ops, case)
    arguments = {**batch.arguments, "backend": ops.backend}
    if case.table != "none":
        arguments["plan"] = pagedkv.plan(**arguments)

    def attend(out, arguments):
        op(**arguments, out=out[1:])
        return op(**arguments, return_lse=True)

    out = batch.q.new_zeros(len(batch.q) + 1, 8, 128)
    batch.assert_close_to_reference(
        *compile_function(ops, attend, dynamic=case.table == "flat")(out, arguments)
    )
    batch.assert_close_to_reference(out[1:])
    batch.assert_caches_appended(arguments)


@needs_tracing
@pytest.mark.slow
@pytest.mark.parametrize("view_is_input", [False, True])
def test_compiled_append_to_values_that_are_a_view_of_the_keys(ops, view_is_input):
    batch = Batch(ops, Case([40, 5], layout="view", v_head_dim=64, append=True))

    def attend(arguments):
        view = arguments["v_cache"] if view_is_input else arguments["k_cache"][..., :64]
        return ops.paged_attention(**{**arguments, "v_cache": view})

    inputs = {
        name: value for name, value in batch.arguments.items() if view_is_input or name != "v_cache"
    }
    batch.assert_close_to_reference(compile_function(ops, attend)(inputs))
    batch.assert_caches_appended(batch.arguments)


@needs_tracing
@pytest.mark.slow
def test_quantised_write_and_gather_compile(ops):
    k, v, slots = ops.randn(5, 2, 128), ops.randn(5, 2, 128), ops.tensor([3, 4, 17, -1, 0])

    def round_trip(caches):
        ops.write_kv(k, v, *caches, slots, kv_format="int4")
        return (*ops.gather_kv(*caches, slots, kv_format="int4"), *caches)

    results = [
        run(pagedkv.allocate_cache(2, 16, 2, 128, dtype="int4", device=ops.device))
        for run in (compile_function(ops, round_trip), round_trip)
    ]
    for pair in zip(*results):
        assert_same_bits(*pair)


@needs_tracing
@pytest.mark.slow
def test_compiled_plan_is_valid_for_eager_calls(ops):
    batch = Batch(ops, Case([40, 5], [5, 5], window=30))
    batch.check(
        plan=compile_function(ops, lambda arguments: ops.plan(**arguments))(batch.arguments)
    )


@needs_tracing
@pytest.mark.slow
@pytest.mark.backends("cuda", "triton")
def test_reduce_overhead_replays_in_place(ops):
    step = compile_function(ops, run_engine_step, mode="reduce-overhead")
    arguments = create_step_arguments(ops, 3, 5)
    for cache in (*arguments[3], *arguments[4]):
        torch._dynamo.mark_static_address(cache)
    skip_count = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        arguments[2].normal_()
        out = step(*arguments)[0].clone()
        assert_same_bits(out, run_engine_step(*arguments)[0])
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skip_count


@needs_tracing
@pytest.mark.slow
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("interleaved", [False, True])
def test_compiled_step_does_not_copy_the_cache(ops, interleaved):
    q, k, v, _, _, slots, pairs, *pages, _ = create_step_arguments(ops, 3, 5)
    memory = [k.new_zeros(4096, 2, 16, 2, 64)]
    if not interleaved:
        memory = [cache.contiguous() for cache in memory[0].unbind(1)]

    def step(memory):
        caches = (memory[0][:, 0], memory[0][:, 1]) if interleaved else memory
        ops.write_kv(k, v, *caches, slots)
        ops.copy_blocks(memory, pairs)
        return ops.paged_attention(q, *caches, *pages, k_new=k, v_new=v)

    run = compile_function(ops, step)
    assert_same_bits(run(memory), step(memory))

    def measure_peak_bytes(function):
        torch.cuda.reset_peak_memory_stats()
        function(memory)
        return torch.cuda.max_memory_allocated()

    assert measure_peak_bytes(run) < measure_peak_bytes(step) + (4 << 20)


@needs_tracing
@pytest.mark.slow
def test_pool_allocated_in_the_graph_is_written_or_rejected(ops):
    _, k, v, _, _, slots, *_ = create_step_arguments(ops, 3, 5)

    def create_pool():
        pool = k.new_zeros(2, 20, 16, 2, 64)
        ops.write_kv(k, v, pool[0], pool[1], slots)
        return pool

    if registration.OLD_INDUCTOR:
        with pytest.raises(RuntimeError, match="v_cache must start its own storage"):
            compile_function(ops, create_pool)()
    else:
        assert_same_bits(compile_function(ops, create_pool)(), create_pool())


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.name().startswith("pagedkv::"):
            self.calls[op] = arguments
        return op(*arguments, **options or {})


@pytest.fixture
def registered_calls(ops, monkeypatch):
    """The arguments of one call of each torch op, as a trace of the public functions makes it."""
    for module in (registration, kv_cache):
        monkeypatch.setattr(module, "is_compiling", lambda: True)
    with OpRecorder() as recorder:
        out, _ = run_engine_step(*create_step_arguments(ops, 3, 5))
    monkeypatch.undo()
    assert_same_bits(out, run_engine_step(*create_step_arguments(ops, 3, 5))[0])
    return recorder.calls


def test_every_op_is_registered_with_a_fake_kernel(registered_calls):
    assert len(registered_calls) == 9
    for op, arguments in registered_calls.items():
        meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments)
        assert op(*meta) is None


@needs_tracing
@pytest.mark.slow
def test_opcheck(registered_calls):
    for op, arguments in registered_calls.items():
        torch.library.opcheck(op, arguments)


def run_python(*arguments, **environment):
    """Run Python with `arguments` and `environment` in a process that imports the same pagedkv."""
    paths = [os.path.dirname(pagedkv.__path__[0]), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]


def test_import_loads_no_kernels_and_creates_no_context():
    run_python(
        "-c",
        "import sys, torch; before = set(sys.modules); import pagedkv; pagedkv.check_errors()\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not {'triton', 'pagedkv._C', 'torch._dynamo'} & (set(sys.modules) - before)",
    )


FIRST_CALL_IN_A_CAPTURE = """
import torch, pagedkv
cache = torch.ones(1, 16, 1, 64, dtype=torch.float16, device="cuda")
q, lengths = cache[0, :1].clone(), torch.ones(1, dtype=torch.int32, device="cuda")
table, graph = lengths[None] * 0, torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = pagedkv.paged_attention(q, cache, cache, table, lengths, backend="cuda")
graph.replay()
assert (out == 1).all()
pagedkv.check_errors()
"""


@pytest.mark.slow
@pytest.mark.backends("cuda")
def test_first_call_of_a_process_may_be_captured(ops):
    run_python("-c", FIRST_CALL_IN_A_CAPTURE)
