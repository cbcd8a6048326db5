"""The contract in plain torch, on any device. It reads metadata on the host, so it is slow."""

from pagedkv.backends.reference.attention import Attention as prepare_attention
from pagedkv.backends.reference.attention import merge_states
from pagedkv.backends.reference.cache import prepare_gather, prepare_move, prepare_write

__all__ = ["merge_states", "prepare_attention", "prepare_gather", "prepare_move", "prepare_write"]
