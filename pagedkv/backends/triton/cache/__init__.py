"""The Triton kernels that write, gather and move cache contents."""
