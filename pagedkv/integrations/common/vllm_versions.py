"""The installed vLLM's version and its names for cache formats, for both vLLM integrations."""

from __future__ import annotations

from importlib import metadata

KV_FORMATS = {
    "auto": None,
    "float16": None,
    "bfloat16": None,
    "fp8": "e4m3",
    "fp8_e4m3": "e4m3",
    "fp8_e5m2": "e5m2",
}


def get_kv_format(kv_cache_dtype: str) -> str | None:
    """Return the `kv_format` for vLLM's `kv_cache_dtype`, or None for an unquantised cache."""
    if kv_cache_dtype not in KV_FORMATS:
        raise ValueError(
            f"kv_cache_dtype must be one of {', '.join(KV_FORMATS)}, got {kv_cache_dtype!r}"
        )
    return KV_FORMATS[kv_cache_dtype]


def get_installed_version() -> str:
    """Return the version string of the installed vLLM."""
    # The metadata comes first: it needs no import, and some wheels misstate `__version__`.
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        import vllm  # a source tree on the path

        return str(vllm.__version__)
