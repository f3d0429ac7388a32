"""Architectures and checkpoint formats."""
