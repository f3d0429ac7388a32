"""The tool calls of Hermes, Qwen 2.5 and Qwen 3."""

from batching.text.grammars.builder import GrammarBuilder
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.base import (
    ToolParser,
    expect_or_end,
    json_tool_call_grammar,
    parse_json_tool_call,
)
from batching.types.conversation import JsonSchema


class HermesToolParser(ToolParser):
    """A HermesToolParser reads <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>."""

    signature = r'<tool_call>\s*\{\s*"name"'
    openings = ("<tool_call>",)
    special_tokens = ("<tool_call>", "</tool_call>")

    async def parse_tool_call(self, state: ParserState) -> None:
        await state.expect("<tool_call>")
        await parse_json_tool_call(state)
        await expect_or_end(state, "</tool_call>")
        state.end_tool_call()

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        opening = builder.literals("<tool_call>", "\n")
        closing = builder.literals("}\n", "</tool_call>")
        return f"{opening} {json_tool_call_grammar(builder, name, schema)} {closing}"
