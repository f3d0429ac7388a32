"""Structured output: the llguidance grammars that force a reply into a format or a tool call."""
