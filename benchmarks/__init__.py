"""Benchmarks of pagedkv against other libraries. Run `python -m benchmarks --help`."""
