"""The files of the networks that draft tokens for speculative decoding."""
