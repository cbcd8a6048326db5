"""The storage formats of a KV cache."""
