"""--tensor-parallel: a model whose every layer is shared among worker processes, one for each GPU."""
