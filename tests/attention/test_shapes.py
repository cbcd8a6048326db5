"""Every kind of shape, and batches large or uneven enough to be split across a GPU."""

import pytest
import torch

from tests.support.assertions import assert_row_values, check_first_queries
from tests.support.batch import Batch
from tests.support.cases import (
    Case,
    each_data,
    each_dtype,
    each_mainloop,
    on_cuda,
    on_kernels,
    without_triton,
)

sanitizer = pytest.mark.sanitizer


def fill_with_head_index(q, k, v):
    v[:] = torch.arange(v.shape[1], device=v.device)[:, None]


SHAPES = [
    *(
        {"q_heads": q_heads, "kv_heads": kv_heads}
        for q_heads, kv_heads in [(71, 1), (28, 4), (3, 3), (40, 8), (128, 1)]
    ),
    *({"head_dim": size} for size in (96, 80, 112, 256, 120, 512, 8, 64, 192)),
    {"head_dim": 192, "v_head_dim": 128},
    {"head_dim": 576, "v_head_dim": 512},
    *({"block_size": size} for size in (1, 8, 3, 48, 1072, 256)),
]


# Triton compiles a kernel for each shape, so it runs every second shape.
@each_mainloop
@pytest.mark.parametrize(
    "shape",
    [pytest.param(shape, marks=[without_triton] * (i % 2)) for i, shape in enumerate(SHAPES)],
    ids=str,
)
def test_shapes(ops, shape, query_count):
    case = Case([ops.select_size(1100, 70), 37], **shape).with_queries(query_count)
    Batch(ops, case).check()
    out, _ = Batch(ops, case.replace(data="position"), fill_with_head_index).check()
    gqa_group_size = case.q_heads // case.kv_heads
    assert_row_values(out.transpose(0, 1), [head // gqa_group_size for head in range(case.q_heads)])


@sanitizer
@each_mainloop
@pytest.mark.parametrize("q_heads", [16, pytest.param(128, marks=on_cuda)])
def test_values_as_a_view_of_the_keys(ops, q_heads, query_count):
    shape = {"q_heads": q_heads, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512}
    Batch(
        ops, Case([300, 37], layout="view", block_size=64, **shape).with_queries(query_count)
    ).check()


@on_kernels
@pytest.mark.parametrize(
    "options", [{}, {"queries": [1] * 70000, "plan": True}], ids=["decode", "planned"]
)
def test_more_sequences_than_a_grid_axis(ops, options):
    case = Case([1] * 70000, q_heads=2, kv_heads=1, head_dim=64, block_size=1, **options)
    Batch(ops, case).check()


@each_data
@pytest.mark.parametrize("query_count", [1, pytest.param(8, marks=on_kernels)])
def test_long_context(ops, data, query_count):
    shape = {"q_heads": 4, "kv_heads": 1, "head_dim": ops.select_size(128, 8)}
    check_first_queries(ops, Case([262144], data=data, period=16, **shape), query_count, [7.5])


@on_kernels
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case([131072, 512], [1, 512], q_heads=4, kv_heads=1), id="decode-by-prefill"),
        pytest.param(Case([30000] * 4, [1, 2, 4, 8], q_heads=4, kv_heads=1), id="few-queries"),
        pytest.param(Case([20000], [512]), id="chunk-on-a-long-context"),
        pytest.param(Case([3000], [3000]), id="long-prefill"),
        pytest.param(Case([300] * 40, [300] * 40, q_heads=32, kv_heads=8), id="many-prefills"),
        pytest.param(Case([40000] + [30] * 150), id="skewed"),
        pytest.param(Case([300, 1, 70], q_heads=128, kv_heads=128, head_dim=64), id="many-heads"),
    ],
)
@each_data
def test_batches_that_fill_a_gpu(ops, case, data):
    Batch(ops, case.replace(data=data)).check()


@on_cuda
def test_every_batch_size(ops):
    batch = Batch(ops, Case([700 + 13 * index for index in range(64)]))
    for sequence_count in range(1, 65):
        first = {
            name: batch.arguments[name][:sequence_count]
            for name in ("q", "block_table", "seq_lens")
        }
        out = torch.zeros_like(batch.q)
        ops.paged_attention(**{**batch.arguments, **first}, out=out[:sequence_count])
        batch.assert_close_to_reference(
            out, row_mask=torch.arange(64, device=ops.device) < sequence_count
        )


@on_cuda
@pytest.mark.parametrize("q_heads", [2, 8, 14])
def test_every_query_count(ops, q_heads):
    queries = [*range(1, 41), 63, 64, 65, 127, 128, 129, 255, 256, 257]
    Batch(
        ops, Case([300 + 7 * query_count for query_count in queries], queries, q_heads=q_heads)
    ).check()


@on_cuda
@each_mainloop
def test_every_length(ops, query_count):
    Batch(
        ops, Case(list(range(0, 270, 1 if query_count < 100 else 7))).with_queries(query_count)
    ).check()


@on_cuda
@each_mainloop
@pytest.mark.parametrize("layout", ["contiguous", "packed"])
@pytest.mark.parametrize("kv_format", [None, "e4m3", "e5m2"])
@each_dtype
@pytest.mark.parametrize(
    ("head_dim", "v_head_dim"),
    [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512), (576, 512)],
)
def test_every_kernel_instance(ops, head_dim, v_head_dim, dtype, kv_format, layout, query_count):
    storage = {"dtype": dtype, "kv_format": kv_format, "layout": layout}
    case = Case([1500, 77], head_dim=head_dim, v_head_dim=v_head_dim, **storage)
    batch = Batch(ops, case.with_queries(query_count))
    if layout == "packed" and kv_format is None and head_dim > 256:
        with pytest.raises(ValueError, match="up to 256 from a packed 16-bit cache"):
            batch.run()
    else:
        batch.check()
