"""Replace the ops in the modules of an old vLLM.

`patch` imports none of those modules. Some of them create a CUDA context, and a Ray worker that
does so before it is assigned a GPU leaves that context on another worker's GPU. Each module is
patched when vLLM imports it.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, Callable, Sequence

import torch

from pagedkv.integrations import flash_attn
from pagedkv.integrations.common.vllm_versions import get_installed_version
from pagedkv.integrations.vllm_legacy.block_tables import METHOD_WRAPPERS
from pagedkv.integrations.vllm_legacy.signatures import ops_for
from pagedkv.versions import parse_release

_WORKER_PROCESSES = "vllm.executor.multiproc_worker_utils"
# The modules that hold or import the ops, in one release or another.
_MODULES = (
    "vllm.attention_ops",  # to 0.2.2
    "vllm.cache_ops",
    "vllm._C",  # 0.2.3 to 0.4.3, in its submodules
    "vllm._custom_ops",  # from 0.4.1
    "vllm.model_executor.layers.attention",  # prefix prefill in 0.3
    "vllm.attention.ops.paged_attn",  # prefix prefill from 0.4
    "vllm.attention.backends.flash_attn",
    "vllm.worker.worker",  # the limit on the context in 0.2.1
    "vllm.worker.model_runner",  # builds the block tables
    _WORKER_PROCESSES,
)


def patch() -> None:
    """Make the installed vLLM, 0.2.1 to 0.6, use pagedkv for paged attention and its cache.

    Call it before the engine is created, and in each Ray worker. A second call has no effect.

    Raises:
        ValueError: The installed vLLM is not one of those releases.
    """
    if any(isinstance(finder, _Patcher) for finder in sys.meta_path):
        return
    patcher = _Patcher(get_installed_version())
    for name in _MODULES:
        if name in sys.modules:
            patcher.patch_module(sys.modules[name])
    sys.meta_path.insert(0, patcher)


def _run_patched_worker(*args: Any, **kwargs: Any) -> None:
    """The entry point of vLLM's worker processes. A spawned process inherits no patch."""
    patch()
    importlib.import_module(_WORKER_PROCESSES)._run_original_worker(*args, **kwargs)


def _wrap_method(original: Callable, function: Callable) -> Callable:
    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(original, *args, **kwargs)

    return call_wrapper


class _Patcher(MetaPathFinder):
    def __init__(self, version: str) -> None:
        self.release = parse_release(version)
        self.replacements = vars(ops_for(version))
        for function in (flash_attn.flash_attn_varlen_func, flash_attn.flash_attn_with_kvcache):
            # 0.5.5 to 0.6.2 wrap the underscored names in torch ops that have the plain ones.
            prefix = "_" if (0, 5, 5) <= self.release <= (0, 6, 2) else ""
            self.replacements[prefix + function.__name__] = function
        # vLLM's kernel had to fit a sequence's scores into shared memory.
        self.replacements["_check_if_can_support_max_seq_len"] = lambda *lengths: None

    def patch_module(self, module: ModuleType) -> None:
        namespaces = [module]
        if module.__name__ == "vllm._C":
            namespaces = [
                vars(module)[name] for name in ("ops", "cache_ops") if name in vars(module)
            ]
        for namespace in namespaces:
            for name in self.replacements.keys() & vars(namespace).keys():
                setattr(namespace, name, self.replacements[name])
        if module.__name__ == "vllm._custom_ops" and self.release >= (0, 6, 1):
            # These releases also call this op without its Python wrapper.
            name = "reshape_and_cache_flash"
            setattr(torch.ops._C_cache_ops, name, self.replacements[name])
        if module.__name__ == _WORKER_PROCESSES:
            vars(module).update(
                _run_original_worker=module._run_worker_process,
                _run_worker_process=_run_patched_worker,
            )
        self._wrap_methods(module)

    def _wrap_methods(self, module: ModuleType) -> None:
        for first_release, last_release, module_name, method, function in METHOD_WRAPPERS:
            class_name, method_name = method.split(".")
            owner = vars(module).get(class_name)
            is_affected = first_release <= self.release <= last_release
            # A build between two releases can lack the method that its version implies.
            if is_affected and module.__name__ == module_name and hasattr(owner, method_name):
                setattr(owner, method_name, _wrap_method(getattr(owner, method_name), function))

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _MODULES else None
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader  # created for this import only
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.patch_module(module)

            loader.exec_module = execute_and_patch
        return spec
