"""Matrix products, one file for each family of kernels."""
