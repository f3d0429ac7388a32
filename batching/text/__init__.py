"""Conversations and prompts in, text out."""
