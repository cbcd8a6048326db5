"""An attention backend for vLLM 0.26 and later: `vllm serve MODEL --attention-backend CUSTOM`."""

from __future__ import annotations

import logging

from pagedkv.integrations.common.vllm_versions import get_installed_version
from pagedkv.versions import parse_release

BACKEND_CLASS = "pagedkv.integrations.vllm.backend.PagedKVBackend"
FIRST_RELEASE = (0, 26)


def register() -> None:
    """Register pagedkv as vLLM's `CUSTOM` attention backend, unless another plugin has that name.

    This is the `vllm.general_plugins` entry point, which vLLM calls in each of its processes. Every
    release from 0.5.5 calls it, whether or not the backend is selected, so it never raises.
    """
    if parse_release(get_installed_version()) < FIRST_RELEASE:
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, BACKEND_CLASS)
    elif custom.get_path() != BACKEND_CLASS:
        logging.getLogger(__name__).warning(
            "pagedkv leaves vLLM's CUSTOM attention backend to %s. "
            "Set VLLM_PLUGINS=pagedkv to load pagedkv alone.",
            custom.get_path(),
        )
