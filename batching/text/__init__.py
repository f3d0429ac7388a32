"""All between an API dialect and the engine: chat templates, tokenizing, detokenizing and parsing.

`reply_generator.py` is the entry point.
"""
