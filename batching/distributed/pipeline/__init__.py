"""A model whose layers are spread over several devices."""
