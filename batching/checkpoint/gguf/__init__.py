"""Reads GGUF files. What is particular to one architecture is in the file of its family, in `batching.models`."""
