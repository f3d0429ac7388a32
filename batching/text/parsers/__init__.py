"""Splits a reply into reasoning, text and tool calls."""
