"""The inference loop, and the loading and swapping of models."""
