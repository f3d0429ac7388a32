"""Turns a conversation into a prompt. `prompts.py` is the entry point."""
