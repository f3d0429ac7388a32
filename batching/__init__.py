"""A single-process, continuous-batching inference server for quantized language models."""

__version__ = "0.1.0"
