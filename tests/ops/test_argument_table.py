"""Everything that lists an attention call's arguments by position agrees with the one table."""

import inspect

import pytest
import torch

import pagedkv
from pagedkv.core.specs import AttentionTensors
from pagedkv.ops.attention import api, build_request
from pagedkv.ops.attention.argument_table import NAMES, OPTIONS, TENSORS
from pagedkv.ops.attention.validation import build_attention_spec

OPTION_VALUES = {
    "scale": 0.5,
    "window_left": 3,
    "window_right": 4,
    "softcap": 30.0,
    "kv_format": "e4m3",
    "k_scale": 0.25,
    "v_scale": 0.125,
    "batch_invariant": True,
    "metadata_form": "plain",
    "backend": "reference",
}


def test_record_of_tensors():
    assert AttentionTensors._fields == tuple(tensor.field for tensor in TENSORS)


def test_parameters_of_the_validation():
    *spec_options, backend = [option.name for option in OPTIONS]
    assert list(inspect.signature(build_attention_spec).parameters)[2:] == spec_options
    assert backend == "backend"


@pytest.mark.parametrize("op", NAMES)
@pytest.mark.parametrize("scales_are_tensors", [False, True])
def test_public_ops_put_each_argument_at_its_index(monkeypatch, op, scales_are_tensors):
    for name in ("run_request", "build_plan"):
        monkeypatch.setattr(api, name, lambda request, *_: request)
    function = getattr(pagedkv, op)
    parameters = inspect.signature(function).parameters
    tensors = {name: torch.empty(0) for name in NAMES[op] if name in parameters and name != "plan"}
    options = dict(OPTION_VALUES)
    for name in ("k_scale", "v_scale"):
        if scales_are_tensors:
            options[name] = None
        else:
            del tensors[name]
    if op == "plan":
        del tensors["out"], tensors["k_new"], tensors["v_new"]
    given = {name: value for name, value in options.items() if name in parameters}

    _, inputs, actual_options = function(**{**given, **tensors}, causal=False, window=(3, 4))
    assert len(inputs) == len(NAMES[op])
    assert all(value is tensors.get(name) for name, value in zip(NAMES[op], inputs))
    assert actual_options == tuple(options[option.name] for option in OPTIONS)


def test_metadata_form_is_at_its_index():
    _, _, options = build_request("paged_attention", *[None] * 5, metadata_form="key_offsets")
    assert dict(zip(OPTIONS, options))[OPTIONS[-2]] == "key_offsets"
    assert OPTIONS[-2].name == "metadata_form"
