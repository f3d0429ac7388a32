"""Quantization formats, a file for each."""
