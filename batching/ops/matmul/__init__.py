"""Matmuls of a model's weights: a file for each backend, the layouts of ours on a GPU, and the choice among them."""
