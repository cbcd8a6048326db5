"""Adapters for pagedkv and for the baselines that it is timed against."""
