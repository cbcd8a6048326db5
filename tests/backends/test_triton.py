"""Tests specific to the Triton backend. The other files test the ops' contract on it."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import pagedkv
from pagedkv.backends.triton import tuning
from pagedkv.backends.triton.runtime import support
from pagedkv.core.specs import AttentionTensors
from pagedkv.versions import parse_release
from tests.support.batch import Batch
from tests.support.cases import Case, each_format
from tests.support.reference import assert_same_bits

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.triton, pytest.mark.backends("triton")]
SMALL = {"q_heads": 4, "kv_heads": 1, "head_dim": 32}


def run_python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    inherited["PYTHONPATH"] = str(Path(pagedkv.__file__).parent.parent)
    command = [sys.executable, *arguments]
    return subprocess.run(command, env={**inherited, **environment}, capture_output=True, text=True)


def require_compiler():
    version = pytest.importorskip("triton").__version__
    if support.get_unsupported_reason(version, (8, 0)):
        pytest.skip(f"needs Triton 2.1, got {version}")


def count_built_kernels():
    from pagedkv.backends.triton.runtime.compiler import build_kernel

    return build_kernel.cache_info().currsize


@pytest.mark.parametrize(
    ("version", "capability", "message"),
    [
        ("2.0.0", (8, 0), "Triton 2.1 or later"),
        ("2.1.0", (7, 0), "sm80 or later, but the GPU is sm70"),
        ("3.6.0", (7, 5), "sm80 or later, but the GPU is sm75"),
        ("2.3.0", None, "interpreter of Triton 2.3.0"),
    ],
)
def test_unsupported_version_or_gpu_gives_a_reason(version, capability, message):
    assert message in support.get_unsupported_reason(version, capability)


@pytest.mark.parametrize("version", ["2.1.0", "2.3.0", "3.0.0+git45fff31", "3.10.0"])
def test_supports_an_a40(version):
    assert support.get_unsupported_reason(version, (8, 6)) is None


def test_missing_triton_is_reported_without_an_exception():
    script = "import sys, pagedkv; sys.modules['triton'] = None\n"
    script += "print(pagedkv.backends.survey('cpu')['triton'])"
    assert "pip install triton" in run_python("-c", script).stdout


def test_unwritable_cache_error_names_the_directory_and_the_variable(tmp_path):
    require_compiler()
    (tmp_path / "file").touch()  # permissions would not stop root
    directory = str(tmp_path / "file" / "cache")
    result = run_python(str(ROOT / "scripts/check_triton.py"), "moves", TRITON_CACHE_DIR=directory)
    last_line = result.stderr.strip().splitlines()[-1]
    assert "Unsupported" in last_line and directory in last_line and "TRITON_CACHE_DIR" in last_line


def test_writable_cache_gives_no_hint(tmp_path):
    assert support.get_cache_hint({"TRITON_CACHE_DIR": str(tmp_path / "new")}) is None


def test_kernels_compile_for_an_a40(tmp_path):
    require_compiler()
    arguments = (str(ROOT / "scripts/check_triton.py"), "moves", "llama", "--arch", "86")
    result = run_python(*arguments, TRITON_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr


def test_kernel_parameters_follow_the_argument_records():
    require_compiler()
    from pagedkv.backends.triton.attention import append, config, launch, scheduler, sequences

    tensors, batch = AttentionTensors._fields, launch.BatchArguments._fields
    expected_prefixes = [
        (
            launch.attention_kernel,
            (*tensors, "partials", "schedule", "counters", "error_flag", *batch),
        ),
        (append.append_kernel, (*tensors, "error_flag")),
        (scheduler.schedule_kernel, ("schedule", *config.SEQUENCE_FIELDS, *batch)),
        (sequences.plan_kernel, ("plan", "error_flag", *config.SEQUENCE_FIELDS)),
    ]
    for kernel, expected in expected_prefixes:
        assert tuple(kernel.arg_names[: len(expected)]) == expected


@pytest.mark.parametrize(
    ("release", "expected"),
    [((2, 1, 0), False), ((3, 6, 0), False), ((3, 6, 1), False), ((3, 7, 0), True)],
)
def test_untested_releases_use_the_triton_launcher(release, expected, monkeypatch):
    require_compiler()
    from pagedkv.backends.triton.runtime import launcher

    monkeypatch.setattr(launcher, "LAST_TESTED_RELEASE", (3, 6))
    monkeypatch.setattr(launcher, "RELEASE", release)
    assert launcher.uses_triton_launcher() == expected


@pytest.fixture
def triton_launches(ops, monkeypatch):
    """Select Triton's launcher, and return a list of (kernel name, uses PDL) for its launches."""
    import triton

    from pagedkv.backends.triton.attention.launch import build_attention_kernel
    from pagedkv.backends.triton.runtime import compiler, launcher

    if parse_release(triton.__version__) < (3, 6):
        pytest.skip(f"needs Triton 3.6, got {triton.__version__}")
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        pytest.skip("Triton's launcher needs a C compiler")
    launches = []
    load_with_triton = launcher.load_with_triton

    def load_and_record(compiled_kernel, constant, gpu):
        launch = load_with_triton(compiled_kernel, constant, gpu)

        def launch_and_record(*arguments):
            launches.append((compiled_kernel.name, compiled_kernel.metadata.launch_pdl))
            launch(*arguments)

        return launch_and_record

    def clear_kernel_caches():
        compiler.build_kernel.cache_clear()
        build_attention_kernel.cache_clear()

    monkeypatch.setattr(launcher, "LAST_TESTED_RELEASE", (0, 0))
    monkeypatch.setattr(launcher, "load_with_triton", load_and_record)
    clear_kernel_caches()
    yield launches
    torch.cuda.synchronize()  # newer releases unload a kernel when it is garbage collected
    clear_kernel_caches()


def test_attention_and_write_through_the_triton_launcher(ops, triton_launches):
    # No other test has these heads, so the ops have no prepared call with the direct launcher.
    shape = {"q_heads": 14, "kv_heads": 7, "head_dim": 40}
    Batch(ops, Case([700, 5], append=True, **shape)).check()
    uses_pdl = torch.cuda.get_device_capability() >= (9, 0)
    assert {("append_kernel", uses_pdl), ("attention_kernel", uses_pdl)} <= set(triton_launches)

    k, v = (torch.randn(3, 7, 40, dtype=torch.float16, device=ops.device) for _ in range(2))
    k_cache, v_cache = (k.new_zeros(4, 16, 7, 40) for _ in range(2))
    slots = ops.tensor([3, 17, 63], torch.int64)
    triton_launches.clear()
    ops.write_kv(k, v, k_cache, v_cache, slots)
    assert triton_launches == [("slot_kernel", False)]
    assert_same_bits(k_cache.flatten(0, 1)[slots], k)
    assert_same_bits(v_cache.flatten(0, 1)[slots], v)


@pytest.mark.parametrize("family", ["hopper", "ampere"])
@pytest.mark.parametrize("path", ["decode", "prefill"])
@pytest.mark.parametrize("bits", [8, 16, 32])
def test_every_head_size_has_tiles_down_to_the_smallest(family, path, bits):
    for head_dim in range(8, 577, 8):
        smallest = list(tuning.iterate_tile_configs(family, path, head_dim, 71, bits))[-1]
        assert (smallest.rows, smallest.keys, smallest.stage_count) == (16, 16, 1)


@pytest.mark.interpreter
def test_sizes_cause_no_compilation(ops):
    Batch(ops, Case([1], [1], **SMALL)).check()
    Batch(ops, Case([1], **SMALL)).check()
    before = count_built_kernels()
    Batch(ops, Case([700, 16, 3], width=64, **SMALL)).check()
    Batch(ops, Case([90, 0, 33], [70, 0, 2], rows=80, plan=True, **SMALL)).check()
    assert count_built_kernels() == before


@pytest.mark.interpreter
@pytest.mark.parametrize("storage", [{}, {"kv_format": "e4m3", "layout": "packed"}], ids=str)
def test_nothing_compiles_after_warmup(ops, storage):
    case = Case(
        [40, 300], q_heads=6, kv_heads=2, head_dim=48, window=64, kv_starts=[1, 2], **storage
    )
    decode, mixed = Batch(ops, case), Batch(ops, case.replace(queries=[20, 1], plan=True))
    arguments = decode.arguments
    caches = arguments["k_cache"], arguments["v_cache"]
    contents = [cache.view(torch.uint8).clone() for cache in caches]
    formats = {
        name: arguments[name] for name in ("kv_format", "k_scale", "v_scale") if name in arguments
    }
    options = {"window": 64, "kv_starts": True, "backend": "triton", **formats}
    pagedkv.warmup(6, *caches, dtype=torch.float16, **options)
    assert all(torch.equal(a, b.view(torch.uint8)) for a, b in zip(contents, caches))

    before = count_built_kernels()
    out, lse = decode.check()
    mixed.check()
    ops.merge_states([out, out], [lse, lse])
    rows = ops.gather_kv(*caches, ops.tensor([17, 18, 19], torch.int64), **formats)
    ops.write_kv(*rows, *caches, ops.tensor([3, 4]), **formats)
    ops.copy_blocks(caches, [(1, 2), (3, 4)])
    assert count_built_kernels() == before


@pytest.mark.interpreter
def test_warmup_covers_appends_trees_and_invariance_on_a_quantised_cache(ops):
    shape = {"q_heads": 6, "kv_heads": 2, "head_dim": 64}
    options = {"kv_format": "int4", "batch_invariant": True}
    batch = Batch(ops, Case([70, 9], [5, 1], tree="draft", append=True, **shape, **options))
    caches = batch.arguments["k_cache"], batch.arguments["v_cache"]
    contents = [cache.clone() for cache in caches]
    tensors = dict.fromkeys(("tree_mask", "k_new", "v_new"), True)
    pagedkv.warmup(6, *caches, dtype=torch.float16, backend="triton", **options, **tensors)
    assert all(map(torch.equal, contents, caches))

    before = count_built_kernels()
    batch.check()
    ops.gather_kv(*caches, ops.tensor([17]), kv_format="int4")
    assert count_built_kernels() == before


def test_warmup_names_a_missing_dtype():
    caches = pagedkv.allocate_cache(2, 16, 2, 64, dtype="e4m3", device="cpu")
    with pytest.raises((TypeError, ValueError), match="dtype, that of the queries"):
        pagedkv.warmup(8, *caches, kv_format="e4m3", k_scale=1.0, v_scale=1.0)


@pytest.mark.interpreter
@pytest.mark.parametrize("seq_count", [32, 33, tuning.MAX_SCAN_SEQS, tuning.MAX_SCAN_SEQS + 1])
def test_each_scheduler_path_finds_its_work_tile(ops, seq_count):
    """Few of the sequences have queries, which keeps the interpreter fast."""
    lengths, queries = [5] * seq_count, [0] * seq_count
    for seq, length, count in (
        (1, 9, 2),
        (7, 1300, 1),
        (seq_count - 2, 50, 20),
        (seq_count - 1, 700, 3),
    ):
        lengths[seq], queries[seq] = length, count
    Batch(ops, Case(lengths, queries, **SMALL)).check()


@pytest.mark.interpreter
@pytest.mark.parametrize("queries", [None, [3], [40]], ids=str)
def test_split_kv_combine_is_deterministic(ops, queries):
    batch = Batch(ops, Case([2100], queries, sinks=True, **SMALL))
    first = batch.check()[0].clone()
    assert torch.equal(batch.run()[0], first)


@pytest.mark.interpreter
@pytest.mark.parametrize("length", [100, 500, 1500])
def test_split_count_grows_with_the_length(ops, length, monkeypatch):
    """In the interpreter these give 3, 12 and 24 splits, more than the combine loads at once."""
    tile = tuning.TileConfig(
        16, 32, 4, 2, 255, programs_per_sm=6, min_split_keys=32, max_splits=64, ramp=10
    )
    monkeypatch.setattr(tuning, "iterate_tile_configs", lambda *_: iter([tile]))
    # No other test has these heads, so no kernel for them has been built with another tile.
    Batch(ops, Case([length], q_heads=13, kv_heads=1, head_dim=24, sinks=True)).check()


@pytest.mark.interpreter
def test_batch_invariant_result_is_independent_of_the_split_count(ops, monkeypatch):
    """In the interpreter the first sequence has 8 partial results, in 8, 3 and 1 programs."""
    tile = tuning.TileConfig(16, 16, 4, 2, 255, programs_per_sm=2, min_split_keys=16, max_splits=16)
    monkeypatch.setattr(tuning, "iterate_tile_configs", lambda *_: iter([tile]))
    options = {"q_heads": 11, "kv_heads": 1, "head_dim": 24, "sinks": True}
    copy_count = ops.select_size(300, 3)
    batch = Batch(ops, Case([300, 500, *[300] * copy_count], batch_invariant=True, **options))
    batch_results = batch.check()
    for seq_count in (1, 2):
        first = {
            name: batch.arguments[name][:seq_count] for name in ("q", "block_table", "seq_lens")
        }
        results = ops.paged_attention(**{**batch.arguments, **first}, return_lse=True)
        for actual, expected in zip(results, batch_results):
            assert_same_bits(actual, expected[:seq_count])


@pytest.mark.interpreter
@each_format
def test_quantised_cache_at_an_odd_address(ops, kv_format):
    case = Case([40, 5], q_heads=4, kv_heads=1, head_dim=64, kv_format=kv_format, append=True)
    batch = Batch(ops, case)
    for name in ("k_cache", "v_cache"):
        cache = batch.arguments[name]
        batch.arguments[name] = cache.new_empty(cache.numel() + 1)[1:].view_as(cache).copy_(cache)
    batch.check()


@pytest.mark.interpreter
def test_int4_without_reshapes_as_in_triton_2(ops, monkeypatch):
    monkeypatch.setattr("pagedkv.backends.triton.formats.addressing.RELEASE", (2, 1))
    # No other test has these heads, so no call with them has been prepared otherwise.
    Batch(ops, Case([40, 5], q_heads=5, kv_heads=5, kv_format="int4", append=True)).check()


def test_launch_from_a_thread_that_has_not_used_the_gpu(ops):
    batch = Batch(ops, Case([300, 5]))
    expected, _ = batch.check()
    out = torch.zeros_like(expected)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.paged_attention, **batch.arguments, out=out).result()
    assert_same_bits(out, expected)


@pytest.mark.interpreter
def test_block_copy_of_more_tensors_than_one_launch_takes(ops):
    caches = [ops.randn(4, 3, 8) for _ in range(19)]
    expected = [cache[[0, 1, 0, 3]] for cache in caches]
    ops.copy_blocks(caches, [(0, 2)])
    assert all(map(torch.equal, caches, expected))


@pytest.mark.interpreter
@pytest.mark.parametrize("kv_format", ["e4m3", "e5m2"])
def test_fp8_values_read_in_pairs_keep_their_channels(ops, kv_format):
    Batch(ops, Case([300, 5], q_heads=4, kv_heads=2, head_dim=64, kv_format=kv_format)).check()


@pytest.mark.interpreter
@pytest.mark.parametrize("max_length", [9, 4000])
def test_large_decode_batch_with_and_without_splits(ops, max_length):
    Batch(ops, Case([3, 0] * 17 + [max_length, 5], **SMALL)).check()
