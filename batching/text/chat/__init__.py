"""Turns a conversation into a prompt. `renderer.py` is the entry point."""
