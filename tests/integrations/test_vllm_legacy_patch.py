"""`patch` on stubs of old vLLM's modules, and the manual's recipe for Ray."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from pagedkv.integrations import vllm_legacy
from pagedkv.integrations.vllm_legacy import install

MANUAL = Path(__file__).parents[2] / "docs/integrations.md"


def run_with_stub_package(directory, script, files):
    """Run `script` in a new process, where `files` are the sources of vLLM 0.6.2."""
    package = {
        "vllm-0.6.2.dist-info/METADATA": "Name: vllm\nVersion: 0.6.2",
        "vllm/__init__.py": "",
    }
    for name, text in {**package, **files}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    path = os.pathsep.join([str(directory), str(Path(vllm_legacy.__file__).parents[3])])
    command = [sys.executable, "-c", script]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=True)


PATCH_THEN_IMPORT = """
import sys
import torch
from pagedkv.integrations import flash_attn, vllm, vllm_legacy
assert "vllm" not in sys.modules
vllm.register()  # the plugin of current vLLM, which 0.6 loads too

import vllm._custom_ops as ops
vllm_legacy.patch()
finders = list(sys.meta_path)
vllm_legacy.patch()
assert sys.meta_path == finders
assert ops.copy_blocks is vllm_legacy.copy_blocks and ops.rms_norm == "original"
assert torch.ops._C_cache_ops.reshape_and_cache_flash is vllm_legacy.reshape_and_cache_flash

assert "vllm.attention" not in sys.modules
import vllm.attention.backends.flash_attn as backend
assert backend._flash_attn_with_kvcache is flash_attn.flash_attn_with_kvcache
assert backend.flash_attn_with_kvcache == "original wrapper"
"""


def test_patch_imports_nothing_and_reaches_later_imports(tmp_path):
    files = {
        "vllm/_custom_ops.py": "copy_blocks = rms_norm = 'original'",
        "vllm/attention/backends/flash_attn.py": (
            "_flash_attn_with_kvcache = flash_attn_with_kvcache = 'original wrapper'"
        ),
    }
    run_with_stub_package(tmp_path, PATCH_THEN_IMPORT, files)


WORKER_MODULE = """
from vllm import _custom_ops

def _run_worker_process(expected_module):
    assert _custom_ops.copy_blocks.__module__.startswith(expected_module)
    raise SystemExit(7)
"""
SPAWN_WORKER = """
import multiprocessing
from pagedkv.integrations import vllm_legacy
vllm_legacy.patch()
from vllm.executor.multiproc_worker_utils import _run_worker_process

context = multiprocessing.get_context("spawn")
worker = context.Process(target=_run_worker_process, kwargs={"expected_module": "pagedkv"})
worker.start()
worker.join()
assert worker.exitcode == 7
"""


def test_a_spawned_worker_is_patched(tmp_path):
    files = {
        "vllm/_custom_ops.py": "def copy_blocks(): pass",
        "vllm/executor/multiproc_worker_utils.py": WORKER_MODULE,
    }
    run_with_stub_package(tmp_path, SPAWN_WORKER, files)


@pytest.mark.parametrize(
    "version, hook_name",
    [
        ("2.5.1", "worker_setup_hook"),
        ("2.7.1", "worker_process_setup_hook"),
        ("2.50.0", "worker_process_setup_hook"),
    ],
)
def test_the_ray_recipe_passes_a_function_under_the_name_of_its_release(
    monkeypatch, version, hook_name
):
    """Ray accepts a function in every release, and a string only from 2.9."""
    runtime_envs = []
    ray = SimpleNamespace(
        __version__=version, init=lambda runtime_env: runtime_envs.append(runtime_env)
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    recipe = re.search(r"^import ray$.*?^ray\.init.*?$", MANUAL.read_text("utf-8"), re.S | re.M)
    exec(recipe[0], {"vllm_legacy": vllm_legacy})
    assert pickle.loads(pickle.dumps(runtime_envs)) == [{hook_name: vllm_legacy.patch}]


def create_patched_object(version, module_name, class_name, **attributes):
    module = ModuleType(module_name)
    setattr(module, class_name, type(class_name, (), attributes))
    install._Patcher(version).patch_module(module)
    return getattr(module, class_name)()


@pytest.mark.parametrize("version", ["0.5.3.post1", "0.6.6.post1"])
@pytest.mark.parametrize(
    "seq_len, lookahead, decode_only, expected",
    [
        (8192, 0, True, True),
        (8192, 1, True, False),
        (8185, 7, True, True),
        (8186, 7, True, False),
        (100, 7, False, False),
    ],
)
def test_a_batch_that_would_outgrow_a_graph_runs_eagerly(
    version, seq_len, lookahead, decode_only, expected
):
    scheduler_config = SimpleNamespace(num_lookahead_slots=lookahead)
    builder = create_patched_object(
        version,
        "vllm.worker.model_runner",
        "ModelInputForGPUBuilder",
        _use_captured_graph=lambda self, batch_size, decode_only: decode_only,
        runner=SimpleNamespace(scheduler_config=scheduler_config, max_seq_len_to_capture=8192),
        inter_data_list=[SimpleNamespace(seq_lens=[5]), SimpleNamespace(seq_lens=[9, seq_len])],
    )
    assert builder._use_captured_graph(3, decode_only=decode_only) is expected


def test_advancing_beyond_a_sliding_window_table_warns_and_writes_nothing():
    def advance_step(self, model_input, sampled_token_ids, block_size, num_seqs, num_queries):
        self.max_decode_seq_len += 1
        self.seq_lens_tensor += 1
        self.slot_mapping.fill_(7)

    seq_lens = torch.tensor([31, 5])
    metadata = create_patched_object(
        "0.6.6.post1",
        "vllm.attention.backends.flash_attn",
        "FlashAttentionMetadata",
        advance_step=advance_step,
        block_tables=torch.zeros(2, 2),
        max_decode_seq_len=31,
        seq_lens_tensor=seq_lens,
        slot_mapping=torch.tensor([0, 0]),
    )
    metadata.advance_step(None, None, 16, 2, 2)
    assert (seq_lens.tolist(), metadata.slot_mapping.tolist()) == ([32, 6], [7, 7])
    with pytest.warns(RuntimeWarning, match="beyond its block table"):
        metadata.advance_step(None, None, 16, 2, 2)
    assert (seq_lens.tolist(), metadata.slot_mapping.tolist()) == ([32, 7], [-1, 7])


@pytest.mark.parametrize(
    "version, class_name, method_name",
    [
        ("0.4.3", "ModelRunner", "_prepare_model_input"),
        ("0.5.3.post1", "GPUModelRunnerBase", "_prepare_model_input_tensors"),
    ],
)
@pytest.mark.parametrize(
    "backend, expected", [("flash-attn", [[4, 5, 0], [1, 2, 3]]), ("xformers", [[4], [0]])]
)
def test_a_prompt_without_a_cached_prefix_gets_its_table(
    version, class_name, method_name, backend, expected
):
    metadata = SimpleNamespace(block_tables=torch.tensor([[4], [0]]))
    runner = create_patched_object(
        version,
        "vllm.worker.model_runner",
        class_name,
        attn_backend=SimpleNamespace(get_name=lambda: backend),
        device="cpu",
        **{method_name: lambda self, groups: SimpleNamespace(attn_metadata=metadata)},
    )
    groups = [
        SimpleNamespace(
            is_prompt=True, computed_block_nums=cached, seq_data={9: None}, block_tables={9: table}
        )
        for cached, table in (([4], [4, 5]), ([], [1, 2, 3]))
    ]
    assert getattr(runner, method_name)(groups).attn_metadata.block_tables.tolist() == expected


@pytest.mark.parametrize(
    "version, window, expected",
    [("0.4.2", 2047, 2048), ("0.4.2", 4096, 4096), ("0.4.2", None, None), ("0.4.3", 2047, 2047)],
)
def test_a_window_covers_whole_blocks_where_the_table_would_be_too_short(version, window, expected):
    runner = create_patched_object(
        version,
        "vllm.worker.model_runner",
        "ModelRunner",
        set_block_size=lambda self, block_size: None,
        sliding_window=window,
    )
    runner.set_block_size(16)
    assert runner.sliding_window == expected
