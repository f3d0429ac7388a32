"""Matmuls, one file for each family of kernels."""
