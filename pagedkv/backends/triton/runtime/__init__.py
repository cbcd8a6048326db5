"""Compiling, loading and launching Triton kernels."""
