"""Reads a model's files."""
