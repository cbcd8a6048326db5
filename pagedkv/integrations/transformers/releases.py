"""The installed transformers release, and the differences between the supported releases.

Its paged cache is private and changes often, so an untested release is rejected.
"""

from __future__ import annotations

import transformers

from pagedkv.integrations.transformers import NAME
from pagedkv.versions import parse_release

MIN_RELEASE, MAX_RELEASE = (5, 17), (5, 27)


def check_supported_release(version: str) -> tuple[int, ...]:
    """Return `version` as `(major, minor)`, or raise `ImportError` if it is not supported."""
    release = parse_release(version)[:2]
    if not MIN_RELEASE <= release <= MAX_RELEASE:
        oldest, newest = (f"{major}.{minor}" for major, minor in (MIN_RELEASE, MAX_RELEASE))
        raise ImportError(
            f"pagedkv supports transformers {oldest} to {newest}, got {version}; "
            f"run: pip install 'transformers=={newest}.*'"
        )
    return release


_RELEASE = check_supported_release(transformers.__version__)

HAS_ALLOCATORS = _RELEASE >= (5, 18)
# In earlier releases, the attention function receives the continuous batching cache and updates it.
MODELS_UPDATE_CACHE = _RELEASE >= (5, 24)
CACHE_ARGUMENT = "cache" if MODELS_UPDATE_CACHE else "past_key_values"
# Older releases would request a mask for packed sequences, unless the name has no mask function.
BATCHED_NAME = NAME if MODELS_UPDATE_CACHE else f"{NAME}_batched"
BLOCK_TABLE_CHECK = (
    "ensure_block_table_is_available"
    if _RELEASE >= (5, 27)
    else "ensure_decode_fast_path_is_available"
)
