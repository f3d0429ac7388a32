"""What two families' models are known to write, although their chat templates do not show it."""

from dataclasses import replace

from batching.text.parsers.markers import ID, NAME
from batching.text.parsers.tool_calls.syntax import ToolSyntax

_MISTRAL_HEADS = (f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]", NAME)


def with_habits(syntax: ToolSyntax) -> ToolSyntax:
    if syntax.opening.strip().startswith("[TOOL_CALLS]"):
        heads = () if syntax.json_keys else tuple(head for head in _MISTRAL_HEADS if head != syntax.head)
        return replace(syntax, other_heads=heads, has_short_ids=True)
    if syntax.json_keys and not syntax.opening.strip():
        # Llama 3's templates write these two only for their built-in tools.
        openings = (*syntax.other_openings, "<|python_tag|>")
        return replace(syntax, other_openings=openings, end_tokens=(*syntax.end_tokens, "<|eom_id|>"))
    return syntax
