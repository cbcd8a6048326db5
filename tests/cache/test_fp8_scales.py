"""fp8 scales are validated in every form: immediately on the host, and by kernels on a GPU."""

import math

import numpy
import pytest
import torch

import pagedkv
from tests.support.assertions import expect_metadata_error
from tests.support.batch import Batch
from tests.support.cases import Case
from tests.support.reference import assert_same_bits

HOST_FORMS = {
    "number": lambda value: value,
    "list": lambda value: [value],
    "list for each head": lambda value: [0.5, value],
    "numpy scalar": numpy.float32,
    "0-d array": numpy.array,
    "array": lambda value: numpy.array([0.5, value]),
    "0-d tensor": torch.tensor,
    "float64 tensor": lambda value: torch.tensor([value], dtype=torch.float64),
}
INVALID_VALUES = [0.0, -1.0, math.nan, math.inf, 1e-42]
each_host_form = pytest.mark.parametrize("form", HOST_FORMS.values(), ids=HOST_FORMS)
each_scale = pytest.mark.parametrize("name", ["k_scale", "v_scale"])
on_gpu = pytest.mark.backends("reference-gpu", "cuda", "triton")


@pytest.fixture
def device_checks_scales(ops, monkeypatch):
    """Disable the host check for the interpreter, so that its kernels receive invalid scales."""
    if not ops.on_gpu:
        monkeypatch.setattr(pagedkv.core.scales, "check_host_scales", lambda *_, **__: None)


def create_calls(ops, latent=False):
    """Return a write, a gather, an append and an attention call on one cache, and that cache."""
    k_cache, v_cache = pagedkv.allocate_cache(2, 16, 2, 128, dtype="e4m3", device=ops.device)
    q, k, v = ops.randn(1, 12, 128).split([8, 2, 2], 1)
    if latent:
        v, v_cache = None, k_cache[..., :64]
    caches = (k_cache, v_cache)
    slots = ops.tensor([0])
    metadata = map(ops.tensor, ([[0]], [1]))
    batch = (q, *caches, *metadata)
    calls = {
        "write_kv": lambda **options: ops.write_kv(k, v, *caches, slots, **options),
        "gather_kv": lambda **options: ops.gather_kv(*caches, slots, **options),
        "append": lambda **options: ops.paged_attention(*batch, k_new=k, v_new=v, **options),
        "attention": lambda **options: ops.paged_attention(*batch, **options),
    }
    return calls, k_cache


@each_host_form
@each_scale
def test_invalid_host_scale_is_rejected(ops, form, name):
    calls, k_cache = create_calls(ops)
    for value in INVALID_VALUES:
        options = {"kv_format": "e4m3", "k_scale": 1.0, "v_scale": 1.0, name: form(value)}
        for call in calls.values():
            with pytest.raises(ValueError, match=f"{name} must be positive and finite"):
                call(**options)
    assert not k_cache.any()


@each_host_form
@pytest.mark.parametrize("op", ["write_kv", "append"])
def test_host_scales_of_a_view_of_the_keys_must_be_equal(ops, form, op):
    calls, k_cache = create_calls(ops, latent=True)
    for k_scale in (0.5, form(0.5)):
        with pytest.raises(ValueError, match="v_scale must be None or equal k_scale"):
            calls[op](kv_format="e4m3", k_scale=k_scale, v_scale=form(2.0))
    assert not k_cache.any()
    calls[op](kv_format="e4m3", k_scale=0.5, v_scale=form(0.5))
    assert k_cache.any()


@each_host_form
def test_every_form_gives_the_result_of_a_number(ops, form):
    calls, _ = create_calls(ops)
    expected = calls["append"](kv_format="e4m3", k_scale=0.5, v_scale=0.5)
    actual = calls["append"](kv_format="e4m3", k_scale=form(0.5), v_scale=form(0.5))
    assert_same_bits(actual, expected)


@on_gpu
@pytest.mark.parametrize("query_count", [pytest.param(1, marks=pytest.mark.interpreter), 4, 150])
@each_scale
@pytest.mark.usefixtures("device_checks_scales")
def test_invalid_device_scale_gives_nan_for_its_head(ops, name, query_count):
    case = Case([ops.select_size(700, 20), 9], kv_format="e4m3", scales="heads")
    batch = Batch(ops, case.with_queries(query_count))
    valid_out, _ = batch.check()
    for value in INVALID_VALUES[: ops.select_size(None, 1)]:
        scale = batch.arguments[name].clone()
        scale[1] = value
        with expect_metadata_error(ops, "paged_attention"):
            out, lse = batch.run(**{name: scale})
        assert out[:, 4:].isnan().all() and lse[:, 4:].isnan().all()
        assert_same_bits(out[:, :4], valid_out[:, :4])


@on_gpu
@each_scale
@pytest.mark.usefixtures("device_checks_scales")
@pytest.mark.interpreter
@pytest.mark.parametrize("op", ["write_kv", "append"])
def test_invalid_device_scale_stores_and_gathers_nan(ops, op, name):
    calls, _ = create_calls(ops)
    valid = {"kv_format": "e4m3", "k_scale": 1.0, "v_scale": 1.0}
    for value in INVALID_VALUES[: ops.select_size(None, 2)]:
        invalid = {**valid, name: ops.tensor([1.0, value], torch.float32)}
        calls["write_kv"](**valid)
        with expect_metadata_error(ops, "gather_kv"):
            gathered = calls["gather_kv"](**invalid)
        with expect_metadata_error(ops, "scale"):
            calls[op](**invalid)
        for rows in (*gathered, *calls["gather_kv"](**valid)):
            assert rows[:, 0].isfinite().all() and rows[:, 1].isnan().all()


@on_gpu
@pytest.mark.usefixtures("device_checks_scales")
@pytest.mark.interpreter
@pytest.mark.parametrize("op", ["write_kv", "append"])
@pytest.mark.parametrize("k_is_tensor", [False, True])
def test_device_scales_of_a_view_of_the_keys_must_be_equal(ops, op, k_is_tensor):
    calls, _ = create_calls(ops, latent=True)
    valid = {"kv_format": "e4m3", "k_scale": 0.5, "v_scale": 0.5}
    k_scale = ops.tensor([0.5], torch.float32) if k_is_tensor else 0.5
    with expect_metadata_error(ops, "v_scale that differs"):
        calls[op](kv_format="e4m3", k_scale=k_scale, v_scale=ops.tensor([0.5, 2], torch.float32))
    out = calls["attention"](**valid)
    assert out[:, :4].isfinite().all() and out[:, 4:].isnan().all()
