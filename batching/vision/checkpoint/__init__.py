"""A vision tower's tensors in a model's files."""
