"""The weights of a GGUF file, as transformers has them."""
