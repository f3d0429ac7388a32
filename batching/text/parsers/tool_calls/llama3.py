"""The tool calls of Llama 3."""

from collections.abc import Sequence

from batching.text.chat.history import split_parallel_tool_calls
from batching.text.grammars.builder import GrammarBuilder
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser, json_tool_call_grammar, parse_json_tool_call
from batching.types.conversation import JsonSchema, Message

_PYTHON_TAG = "<|python_tag|>"  # which some models put first


class Llama3ToolParser(ToolParser):
    """A Llama3ToolParser reads {"name": "f", "parameters": {"a": 1}}.

    No marker tells that from other JSON, so it counts only at the start of the reply, and only for a known tool.
    """

    signature = r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"'
    openings = (_PYTHON_TAG,)
    special_tokens = (_PYTHON_TAG,)
    end_tokens = ("<|eom_id|>",)
    has_parallel_tool_calls = False

    async def parse(self, state: ParserState) -> None:
        if state.tools and state.start is not ReplyStart.IN_TEXT and await state.is_next("{"):
            await state.parse_or_emit_as_text(self.parse_tool_call)
        await super().parse(state)

    async def parse_tool_call(self, state: ParserState) -> None:
        await state.accept(_PYTHON_TAG)
        while True:
            await parse_json_tool_call(state, known_tools_only=True)
            state.end_tool_call()
            await state.accept(";", ",")
            if not await state.is_next("{"):
                return

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        return json_tool_call_grammar(builder, name, schema, arguments_key="parameters") + ' "}"'

    def adapt_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return split_parallel_tool_calls(messages)
