"""The kernels: `triton/` for GPUs, `cpu/` in C, `reference/` in plain torch, and `matmul/` for quantized weights."""
