"""Speculative decoding: the sources of draft tokens, and the choice among them."""
