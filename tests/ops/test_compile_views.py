"""Under torch.compile, the ops access every view of a pool in place and in program order."""

import contextlib
import sys
from typing import Callable, NamedTuple, Optional

import pytest
import torch

import pagedkv
from pagedkv.ops import registration
from tests.support.reference import assert_same_bits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.4", reason="needs torch 2.4"),
]

LAYER_COUNT, BLOCK_COUNT, BLOCK_SIZE, HEAD_COUNT, HEAD_DIM = 3, 256, 16, 2, 64
CACHE_SHAPE = (BLOCK_COUNT, BLOCK_SIZE, HEAD_COUNT, HEAD_DIM)


class Layout(NamedTuple):
    pool_shape: tuple
    get_caches: Callable  # (pool, layer) -> (k_cache, v_cache)
    pool_dtype: torch.dtype = torch.float16
    kv_format: Optional[str] = None
    scale: Optional[float] = None
    is_latent: bool = False


def get_stacked_caches(pool, layer):
    return pool[0, layer], pool[1, layer]


def get_interleaved_caches(pool, layer):
    return pool[layer][:, 0], pool[layer][:, 1]


def get_packed_caches(pool, layer):
    k_cache = pool[layer, 0].view(BLOCK_COUNT, HEAD_COUNT, HEAD_DIM // 8, BLOCK_SIZE, 8)
    return k_cache, pool[layer, 1].view(BLOCK_COUNT, HEAD_COUNT, HEAD_DIM, BLOCK_SIZE)


def create_quantised_layout(kv_format):
    cache, _ = pagedkv.allocate_cache(1, *CACHE_SHAPE[1:], dtype=kv_format, device="cpu")
    pool_shape = (LAYER_COUNT, BLOCK_COUNT, 2, *cache.shape[1:])
    return Layout(pool_shape, get_interleaved_caches, torch.uint8, kv_format)


STACKED_SHAPE = (2, LAYER_COUNT, *CACHE_SHAPE)
LAYOUTS = {
    "stacked": Layout(STACKED_SHAPE, get_stacked_caches),
    "interleaved": Layout((LAYER_COUNT, BLOCK_COUNT, 2, *CACHE_SHAPE[1:]), get_interleaved_caches),
    "head-major": Layout(
        (LAYER_COUNT, 2, BLOCK_COUNT, HEAD_COUNT, BLOCK_SIZE, HEAD_DIM),
        lambda pool, layer: pool[layer].transpose(2, 3).unbind(0),
    ),
    "halves": Layout(
        (LAYER_COUNT, *CACHE_SHAPE[:3], 2 * HEAD_DIM),
        lambda pool, layer: pool[layer].chunk(2, dim=-1),
    ),
    "latent": Layout(
        (LAYER_COUNT, *CACHE_SHAPE),
        lambda pool, layer: (pool[layer], pool[layer, ..., :32]),
        is_latent=True,
    ),
    "packed": Layout((LAYER_COUNT, 2, *CACHE_SHAPE), get_packed_caches),
    "bytes-as-float16": Layout(
        (*STACKED_SHAPE[:-1], 2 * HEAD_DIM),
        lambda pool, layer: get_stacked_caches(pool.view(torch.float16), layer),
        torch.uint8,
    ),
    "bytes-as-float8": Layout(
        STACKED_SHAPE,
        lambda pool, layer: get_stacked_caches(pool.view(torch.float8_e4m3fn), layer),
        torch.uint8,
        scale=0.5,
    ),
    "e5m2": Layout(STACKED_SHAPE, get_stacked_caches, torch.uint8, "e5m2", scale=0.5),
    "int8": create_quantised_layout("int8"),
    "int4": create_quantised_layout("int4"),
}


@pytest.fixture(autouse=True)
def disable_compiler_caches():
    """A cached graph could come from other source code."""
    from torch._inductor import config

    # Probing for vector instructions takes seconds, and these graphs have no large kernels.
    with config.patch({"force_disable_caches": True, "cpp.vec_isa_ok": False}):
        yield
    sys.modules["torch._dynamo"].reset()


def create_pool(ops, layout):
    return torch.zeros(layout.pool_shape, dtype=layout.pool_dtype, device=ops.device)


def create_batch(ops, sequence_count=2):
    """Sequence `s` has one token in block `s`, which is copied to block `s + 8`, and a query."""
    indices = range(sequence_count)
    q, k, v = (ops.randn(sequence_count, HEAD_COUNT, HEAD_DIM) for _ in range(3))
    return {
        "rows": (q, k, v),
        "slots": ops.tensor([BLOCK_SIZE * s for s in indices]),
        "copy_pairs": ops.tensor([(s, s + 8) for s in indices]),
        "swap_pairs": ops.tensor([(s + 8, s + 16) for s in indices]),
        "pages": (ops.tensor([[s + 8] for s in indices]), ops.tensor([2] * sequence_count)),
    }


def run_layer(ops, layout, caches, batch):
    """Call each op that takes a cache. The result of each depends on the one before."""
    q, k, v = batch["rows"]
    options = {"kv_format": layout.kv_format, "k_scale": layout.scale, "v_scale": layout.scale}
    moved_caches = caches[:1] if layout.is_latent else caches
    ops.write_kv(k, None if layout.is_latent else v, *caches, batch["slots"], **options)
    ops.copy_blocks(moved_caches, batch["copy_pairs"])
    v_new = None if layout.is_latent else k
    out = ops.paged_attention(q, *caches, *batch["pages"], k_new=v, v_new=v_new, **options)
    gathered = ops.gather_kv(*caches, batch["slots"], **options)
    # No later op reads this write, so it is a candidate for dead code elimination.
    ops.swap_blocks(moved_caches, moved_caches, batch["swap_pairs"])
    return (out, *gathered)


def measure_allocated_bytes(ops, function):
    """Return the result of `function` and the bytes that it allocates, freed or not."""
    if ops.on_gpu:
        counter = "allocated_bytes.all.allocated"
        initial_bytes = torch.cuda.memory_stats()[counter]
        result = function()
        return result, torch.cuda.memory_stats()[counter] - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return result, sum(max(event.nbytes(), 0) for event in events)


def assert_in_place(ops, function, compiled, pool, get_arguments):
    """Compare results, the pool's bytes and allocations with eager, for `get_arguments(pool)`."""
    expected_pool = pool.clone()
    arguments, expected_arguments = get_arguments(pool), get_arguments(expected_pool)
    for _ in range(2):  # the first call compiles and allocates workspaces
        results, byte_count = measure_allocated_bytes(ops, lambda: compiled(*arguments))
        expected, eager_bytes = measure_allocated_bytes(ops, lambda: function(*expected_arguments))
        assert len(results) == len(expected)
        for pair in zip(results, expected):
            assert_same_bits(*pair)
        assert_same_bits(pool, expected_pool)
    smallest_cache_bytes = pool.nbytes // (2 * LAYER_COUNT)
    assert byte_count - eager_bytes < smallest_cache_bytes // 2


def check_view_arguments(ops, layout, **options):
    """One graph must support each layer, and with dynamic shapes each batch size."""

    def step(caches, batch):
        return run_layer(ops, layout, caches, batch)

    pool = create_pool(ops, layout)
    compiled = torch.compile(step, fullgraph=True, **options)
    # Dynamo specialises a dynamic offset of 0, so the first layer comes last.
    for index, layer in enumerate([1, 2] if options.get("dynamic") else [1, 2, 0]):
        batch = create_batch(ops, 5 + 2 * index if options.get("dynamic") else 2)

        def get_arguments(pool, layer=layer, batch=batch):
            return layout.get_caches(pool, layer), batch

        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            assert_in_place(ops, step, compiled, pool, get_arguments)


def check_views_in_graph(ops, layout, **options):
    def step(pool, batch):
        first = run_layer(ops, layout, layout.get_caches(pool, 2), batch)
        return first + run_layer(ops, layout, layout.get_caches(pool, 0), batch)

    batch = create_batch(ops)
    compiled = torch.compile(step, fullgraph=True, **options)
    assert_in_place(ops, step, compiled, create_pool(ops, layout), lambda pool: (pool, batch))


@pytest.mark.backends("reference", "cuda")
@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_views_as_arguments(ops, layout_name):
    check_view_arguments(ops, LAYOUTS[layout_name])


@pytest.mark.parametrize("layout_name", ["head-major", "bytes-as-float16"])
def test_views_of_several_layers_made_in_the_graph(ops, layout_name):
    check_views_in_graph(ops, LAYOUTS[layout_name])


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    "context, options",
    [
        (torch.no_grad, {"dynamic": True}),
        (torch.inference_mode, {}),
        (contextlib.nullcontext, {"backend": "aot_eager"}),
    ],
    ids=["dynamic", "inference-mode", "aot-eager"],
)
def test_compiler_options(ops, context, options):
    with context():
        check_view_arguments(ops, LAYOUTS["interleaved"], **options)


@pytest.mark.backends("reference")
def test_views_made_in_the_graph_of_a_view_argument(ops):
    layout, batch = LAYOUTS["interleaved"], create_batch(ops)

    def step(kv):
        return run_layer(ops, layout, kv.unbind(1), batch)

    pool, compiled = create_pool(ops, layout), torch.compile(step, fullgraph=True)
    assert_in_place(ops, step, compiled, pool, lambda pool: [pool[1]])
    assert_in_place(ops, step, compiled, pool, lambda pool: [pool[2]])


@pytest.mark.backends("reference")
def test_views_held_by_a_module(ops):
    layout, batch = LAYOUTS["stacked"], create_batch(ops)

    class Model(torch.nn.Module):
        def __init__(self, pool):
            super().__init__()
            self.register_buffer("k_cache", pool[0, 1])
            self.v_cache = pool[1, 1]
            self.caches = [pool[0, 2], pool[1, 2]]

        def forward(self):
            first = run_layer(ops, layout, (self.k_cache, self.v_cache), batch)
            return first + run_layer(ops, layout, self.caches, batch)

    def step(model):
        return model()

    compiled = torch.compile(step, fullgraph=True)
    assert_in_place(ops, step, compiled, create_pool(ops, layout), lambda pool: [Model(pool)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_reads_and_writes_stay_in_order(ops, dynamic):
    layout, batch = LAYOUTS["interleaved"], create_batch(ops)
    _, k, v = batch["rows"]
    slots, blocks = batch["slots"], ops.tensor([1, 0])

    def step(k_cache, v_cache, pool):
        before = k_cache[:2].clone()
        maximum_before = pool.amax()
        ops.write_kv(k, v, k_cache, v_cache, slots)
        maximum_after = pool.amax()
        k_cache[0] = 7.0
        v_cache[:2].mul_(2).add_(1)
        gathered = ops.gather_kv(k_cache, v_cache, slots)
        row = torch.empty_like(k_cache[0, 0])
        row.copy_(pool[1, 1, 0, 0])
        ops.write_kv(v, k, k_cache, v_cache, slots)
        pool[:, 1].neg_()
        return before, maximum_before, maximum_after, *gathered, row, *v_cache[blocks].max(1)

    pool, compiled = create_pool(ops, layout), torch.compile(step, fullgraph=True, dynamic=dynamic)
    for layer in (1, 2):

        def get_arguments(pool, layer=layer):
            return (*layout.get_caches(pool, layer), pool)

        assert_in_place(ops, step, compiled, pool, get_arguments)


@pytest.mark.backends("reference")
def test_write_to_a_clone_leaves_the_pool_unchanged(ops):
    batch = create_batch(ops)
    _, k, v = batch["rows"]

    def step(k_cache, v_cache):
        clone = k_cache[:2].clone()
        ops.write_kv(v, v, clone, v_cache[:2], batch["slots"])
        return clone, *ops.gather_kv(k_cache, v_cache, batch["slots"])

    pool, compiled = create_pool(ops, LAYOUTS["stacked"]), torch.compile(step, fullgraph=True)
    assert_in_place(ops, step, compiled, pool, lambda pool: get_stacked_caches(pool, 1))


@pytest.mark.backends("reference")
@pytest.mark.skipif(
    registration.OLD_INDUCTOR, reason="torch's `copy_` fills `out` before torch 2.6"
)
def test_out_is_a_view_of_the_storage_of_q(ops):
    caches, pages = ops.randn(2, 16, *CACHE_SHAPE[1:]), create_batch(ops)["pages"]

    def step(q, out):
        return [ops.paged_attention(q, caches[0], caches[1], *pages, out=out).clone()]

    pool, compiled = ops.randn(4096, 2, 2, HEAD_COUNT, HEAD_DIM), torch.compile(step)
    assert_in_place(ops, step, compiled, pool, lambda pool: pool[1].unbind(1))
    assert_in_place(ops, step, compiled, pool, lambda pool: pool[2].unbind(1))


@pytest.mark.backends("reference")
def test_graph_with_a_backward_pass_writes_only_in_its_forward_pass(ops):
    layout, batch = LAYOUTS["interleaved"], create_batch(ops)
    weight = ops.randn(HEAD_DIM, HEAD_DIM).requires_grad_()

    def step(*caches):
        return [run_layer(ops, layout, caches, batch)[0][0] @ weight]

    pool, compiled = create_pool(ops, layout), torch.compile(step, fullgraph=True)
    assert_in_place(ops, step, compiled, pool, lambda pool: layout.get_caches(pool, 1))
    (result,) = compiled(*layout.get_caches(pool, 1))
    pool.zero_()
    result.sum().backward()
    assert weight.grad.any()
    assert not pool.any()


@pytest.mark.backends("reference")
def test_read_that_needs_a_gradient_is_rejected_for_views(ops):
    batch = create_batch(ops)
    _, k, v = batch["rows"]
    weight = ops.randn(HEAD_DIM).requires_grad_()

    def step(k_cache, v_cache):
        ops.write_kv(k, v, k_cache, v_cache, batch["slots"])
        return k_cache[0, 0] * weight

    caches = get_stacked_caches(create_pool(ops, LAYOUTS["stacked"]), 1)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="needs a gradient.*outside the compiled function"):
        compiled(*caches)
    with pytest.warns(UserWarning, match="torch may copy the cache"):
        result = compiled(*[cache.clone() for cache in caches])
    assert_same_bits(result.detach(), k[0] * weight.detach())


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    "options, cause",
    [
        ({"backend": "cudagraphs"}, 'backend="cudagraphs"'),
        ({"mode": "reduce-overhead"}, "not aligned to 16 bytes"),
        ({"options": {"freezing": True}}, "freezing"),
    ],
    ids=["cudagraphs", "misaligned", "freezing"],
)
def test_settings_that_replace_an_input_are_rejected(ops, options, cause):
    rows, slots = ops.randn(1, HEAD_COUNT, 8), ops.tensor([0])
    caches = torch.zeros(2, BLOCK_SIZE, HEAD_COUNT, 16, dtype=torch.uint8).chunk(2, dim=-1)
    for cache in caches:
        torch._dynamo.mark_static_address(cache)

    def step(caches):
        ops.write_kv(rows, rows, *caches, slots, kv_format="e4m3", k_scale=1.0, v_scale=1.0)

    with pytest.raises(RuntimeError, match=f"{cause}.*outside the compiled function"):
        torch.compile(step, fullgraph=True, **options)(caches)


@pytest.mark.backends("reference")
def test_other_graphs_are_not_rewritten(ops):
    batch, targets = create_batch(ops), []
    _, k, v = batch["rows"]

    def record_targets(module, inputs):
        targets.append({str(node.target) for node in module.graph.nodes})
        return module.forward

    def step(kv):
        ops.write_kv(k, v, kv[0], kv[1], batch["slots"])
        torch._dynamo.graph_break()
        return kv[0].add_(1)

    torch.compile(step, backend=record_targets)(ops.randn(2, 2, *CACHE_SHAPE[1:]))
    assert [any("pagedkv" in target for target in graph) for graph in targets] == [True, False]


@pytest.mark.backends("cuda", "triton")
@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs mark_static_address")
def test_reduce_overhead_writes_the_layer_of_each_call(ops):
    layout = LAYOUTS["interleaved"]
    pool, expected_pool = create_pool(ops, layout), create_pool(ops, layout)

    def step(caches, batch):
        return run_layer(ops, layout, caches, batch)

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    skip_count = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for layer in [1, 1, 1, 2, 2, 0, 1, 2]:  # warm-up, recording and replay
        batch = create_batch(ops)
        torch.compiler.cudagraph_mark_step_begin()
        results = compiled(layout.get_caches(pool, layer), batch)
        for pair in zip(results, step(layout.get_caches(expected_pool, layer), batch)):
            assert_same_bits(*pair)
        assert_same_bits(pool, expected_pool)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skip_count
