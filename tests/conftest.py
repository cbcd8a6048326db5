"""The `ops` fixture: the public ops bound to each pair of backend and device."""

import functools
import importlib.metadata
import importlib.util
import os

import pytest
import torch

import pagedkv
from pagedkv.integrations import vllm_legacy
from tests.support.setups import SETUPS, Ops

DEFAULT_SETUPS = ("reference", "cuda", "triton")
IS_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(params=[pytest.param(name, marks=setup.marks) for name, setup in SETUPS.items()])
def ops(request):
    """Yield an `Ops` for the setup `request.param`, or skip if that setup is unavailable."""
    backend, device, _ = SETUPS[request.param]
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if backend == "cuda" and not importlib.util.find_spec("pagedkv._C"):
        installed = importlib.metadata.distributions(name="pagedkv")
        if any(file.match("_C*.so") for package in installed for file in package.files or ()):
            pytest.fail(f"{pagedkv.__path__[0]} hides the installed extension; use pip install -e")
        pytest.skip("pagedkv was installed without its CUDA extension")
    if backend == "triton":
        reason = pagedkv.backends.survey(device)["triton"]
        if reason is not None:
            pytest.skip(f"needs Triton: {reason}")
    torch.manual_seed(0)
    yield Ops(backend, device)
    # Fails a test that leaves an error pending, such as one reported for valid metadata.
    pagedkv.check_errors()


@pytest.fixture
def legacy(ops, monkeypatch):
    """Return `ops`, and bind the legacy vLLM adapter to it: its functions take no `backend`."""
    build_request = functools.partial(vllm_legacy.ops.build_request, backend=ops.backend)
    monkeypatch.setattr(vllm_legacy.ops, "build_request", build_request)
    monkeypatch.setattr(vllm_legacy.ops, "pagedkv", ops)
    return ops


def pytest_configure(config):
    config.addinivalue_line("markers", f"backends(*names): run on these of {', '.join(SETUPS)}")
    config.addinivalue_line(
        "markers", "interpreter: with TRITON_INTERPRET=1, run Triton on the CPU"
    )


def pytest_report_header():
    return f"pagedkv: {pagedkv.__path__[0]}, torch {torch.__version__}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = filter(_is_selected, items)


def _is_selected(item):
    """Return whether the markers of the test `item` select its setup."""
    setup = item.callspec.params.get("ops") if hasattr(item, "callspec") else None
    if setup is None:
        return True
    if IS_INTERPRETING:
        return setup == "interpreter" and item.get_closest_marker("interpreter") is not None
    marker = item.get_closest_marker("backends")
    return setup in (DEFAULT_SETUPS if marker is None else marker.args)
