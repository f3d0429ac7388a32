"""All between an API dialect and the engine: chat templates, tokenizing, detokenizing and parsing.

`replies.py` is the entry point.
"""
