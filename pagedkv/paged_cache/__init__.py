"""PagedCache, the block manager for an engine."""

from pagedkv.paged_cache.block_pool import OutOfBlocks
from pagedkv.paged_cache.manager import PagedCache
from pagedkv.paged_cache.step import Step

__all__ = ["OutOfBlocks", "PagedCache", "Step"]
