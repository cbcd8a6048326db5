"""Cache addressing and format conversion inside Triton kernels."""
