"""Specific to the CUDA backend: which kernel is selected, and how its CTAs synchronise."""

import re

import pytest
import torch

from pagedkv.architectures import get_tile_budget_bytes
from pagedkv.core.specs import AttentionTensors
from tests.support.batch import Batch
from tests.support.cases import MLA_FIELDS, Case, on_cuda
from tests.support.kernel_info import describe_cuda_kernel

pytestmark = on_cuda

# (rows, keys) of a prefill tile at head_dim 128, by architecture.
PREFILL_TILES = {
    70: (128, 64),
    75: (128, 32),
    80: (128, 64),
    86: (128, 32),
    89: (128, 32),
    90: (128, 64),
}


def test_kernel_matches_the_gpu_architecture(ops):
    from pagedkv.backends.cuda import get_built_architectures

    major, minor = torch.cuda.get_device_capability(ops.device)
    built = {name: int(re.sub(r"\D", "", name)) for name in get_built_architectures()}
    arch = max(arch for arch in built.values() if arch <= 10 * major + minor)
    if arch not in PREFILL_TILES:
        pytest.skip(f"no expected tile size for sm{arch}")
    uses_wgmma = arch == 10 * major + minor == 90 and "9.0a" in built
    tile = PREFILL_TILES[arch]
    budget_bytes = get_tile_budget_bytes(divmod(arch, 10))

    kernel = describe_cuda_kernel()
    assert kernel["arch"] == arch
    assert kernel["mainloop"] == ("wgmma" if uses_wgmma else "mma.sync")
    assert (kernel["rows"], kernel["keys"]) == ((128, 128) if uses_wgmma else tile)
    assert kernel["converts_loads"] == (arch < 80)
    for head_dim in (64, 128, 256, 512):
        assert describe_cuda_kernel(head_dim=head_dim)["shared_bytes"] <= budget_bytes


def test_extension_and_python_agree_on_the_tensor_order(ops):
    """`launch_attention` reads the tensors by position."""
    from pagedkv import _C

    assert _C.attention_tensor_names == AttentionTensors._fields


def test_only_small_batches_select_low_latency_decode(ops):
    assert describe_cuda_kernel()["low_latency_decode"] == (describe_cuda_kernel()["arch"] >= 80)
    for options in ({"sequence_count": 33}, {"block_size": 8}, {"head_dim": 96}, {"head_dim": 256}):
        assert not describe_cuda_kernel(**options)["low_latency_decode"]


@pytest.mark.sanitizer
@pytest.mark.parametrize("kv_format", [None, "e4m3", "e5m2"])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "case",
    [
        Case([9000], q_heads=16, kv_heads=1),  # a combine tree of two levels
        Case([3000, 0, 17, 900, 1], window=700, kv_starts=[0, 0, 5, 333, 0], sinks=True),
        Case([2000, 0, 0, 0, 40, 0, 0, 0, 0, 0], [7, 0, 0, 0, 2, 0, 0, 0, 0, 0], rows=10),
        Case([700] * 32, q_heads=12, kv_heads=1, block_size=48, table="flat", alibi="sequences"),
    ],
    ids=["long", "ragged", "several passes", "max sequences"],
)
def test_low_latency_decode(ops, case, head_dim, kv_format):
    Batch(ops, case.replace(head_dim=head_dim, kv_format=kv_format)).check()


def test_int4_queries_are_rotated_while_other_warps_combine(ops):
    """Each CTA has several work tiles, whose splits are combined immediately."""
    Batch(ops, Case([4000] * 50, [5] * 50, q_heads=16, kv_heads=4, kv_format="int4")).check()


@pytest.mark.parametrize("score_step", [3, 8, 15, 100, 1500])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_scores_that_increase_abruptly_in_a_long_row(ops, head_dim, score_step):
    """In one row of each warp, they exceed the lazy rescaling threshold, fp16 and float32."""

    def fill(q, k, v):
        q /= 8
        q[..., 0] = k[..., 0] = 0
        q[::5, 0, 0] = 8
        k[700, :, 0], k[1290, :, 0] = score_step, 1.1 * score_step

    # `batch_invariant` keeps these rows from being split.
    case = Case([2000], [150], head_dim=head_dim, scale=1 / 8, batch_invariant=True)
    Batch(ops, case, fill).check()


@pytest.mark.sanitizer
@pytest.mark.parametrize("query_count", [1, 150], ids=["decode", "prefill"])
@pytest.mark.parametrize("kv_format", [None, "e4m3"])
@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 8), (80, 16), (128, 32), (256, 24)])
def test_packed_values_begin_and_end_at_every_key(
    ops, head_dim, block_size, kv_format, query_count
):
    """A load covers 8 or 16 keys of a channel, and the masked ones hold NaN."""
    shape = {"head_dim": head_dim, "block_size": block_size, "kv_format": kv_format}
    starts = list(range(17))
    case = Case([17 + 5 * start for start in starts], kv_starts=starts, layout="packed", **shape)
    Batch(ops, case.with_queries(query_count)).check()


@pytest.mark.sanitizer
@pytest.mark.parametrize("plan", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case([20 + index % 50 for index in range(400)], [5, 12] * 200),
        Case([3000] * 40, [5, 12] * 20),
        Case([40, 90, 700, 60, 33], [32, 1, 70, 0, 9]),
    ],
    ids=["short", "long", "beside a prefill"],
)
def test_verification_that_fits_decode_or_prefill(ops, case, plan):
    Batch(ops, case.replace(plan=plan)).check()


SHARED_PREFIX_FIELDS = {"q_heads": 32, "kv_heads": 8, "plan": True}
GRID_COMBINE_CASES = {
    "large output tiles": Case([9000], [40], q_heads=32, kv_heads=8),
    "two splits": Case([6000], [224], q_heads=32, kv_heads=8),
    "seven splits": Case([9000], [61], q_heads=32, kv_heads=8, head_dim=256),
    "many splits": Case([60_000], [20], q_heads=4, kv_heads=1, sinks=True),
    "one prefix group": Case(
        [2060] * 40, forks=dict.fromkeys(range(1, 40), (0, 128)), **SHARED_PREFIX_FIELDS
    ),
    "prefix group with many splits": Case(
        [30_000] * 34, forks=dict.fromkeys(range(1, 34), (0, 1870)), kv_heads=1, plan=True
    ),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("case", GRID_COMBINE_CASES.values(), ids=GRID_COMBINE_CASES)
def test_grid_wide_combine(ops, case):
    Batch(ops, case).check()


@pytest.mark.parametrize("busy_stream_count", [1, 12])
@pytest.mark.parametrize(
    "case",
    [*GRID_COMBINE_CASES.values(), Case([900] * 40, **MLA_FIELDS)],
    ids=[*GRID_COMBINE_CASES, "mla"],
)
def test_ctas_that_start_late(ops, case, busy_stream_count):
    """A CTA needs a whole SM, so beside other kernels some start only after others have ended."""
    batch = Batch(ops, case.replace(append=True))
    torch.cuda.synchronize()
    for _ in range(busy_stream_count):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
    batch.check()
    torch.cuda.synchronize()
    batch.check()
