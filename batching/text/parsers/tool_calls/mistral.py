"""The tool calls of Mistral's models, in their two formats."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.base import (
    ToolParser,
    expect_or_end,
    json_tool_call_grammar,
    parse_json_tool_call,
)
from batching.types.conversation import JsonSchema, Message

_ID_LENGTH = 9
_ID_PATTERN = f"[A-Za-z0-9]{{{_ID_LENGTH}}}"


class MistralToolParser(ToolParser):
    """A MistralToolParser reads [TOOL_CALLS]f[ARGS]{"a": 1}, and also the JSON list that older models write."""

    signature = r"\[TOOL_CALLS\]probe"
    openings = ("[TOOL_CALLS]",)
    special_tokens = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    async def parse_tool_call(self, state: ParserState) -> None:
        await state.expect("[TOOL_CALLS]")
        if await state.accept("["):
            await _parse_json_list(state)
            return
        state.set_tool_name(await state.read_until("[", "{"))
        if await state.accept("[CALL_ID]"):
            await state.read_until("[", "{")  # the model's ids repeat, so clients get the server's
        await state.accept("[ARGS]")
        await state.stream_json(state.add_arguments)
        state.end_tool_call()

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        opening = builder.literals("[TOOL_CALLS]", name)
        optional_id = f"({builder.literals('[CALL_ID]')} /{_ID_PATTERN}/)?"
        return f"{opening} {optional_id} {builder.literals('[ARGS]')} {builder.tool_arguments(schema)}"

    def adapt_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        return [self._adapt_message(message) for message in messages]

    def adapt_tool_call_id(self, tool_call_id: str) -> str:
        """Mistral's chat templates raise for an id that is not nine letters or digits."""
        if re.fullmatch(_ID_PATTERN, tool_call_id):
            return tool_call_id
        return hashlib.sha256(ascii(tool_call_id).encode()).hexdigest()[:_ID_LENGTH]

    def _adapt_message(self, message: Message) -> Message:
        if "tool_calls" in message:
            tool_calls = [each | {"id": self.adapt_tool_call_id(each["id"])} for each in message["tool_calls"]]
            return message | {"tool_calls": tool_calls}
        if "tool_call_id" in message:
            return message | {"tool_call_id": self.adapt_tool_call_id(message["tool_call_id"])}
        return message


class MistralListToolParser(MistralToolParser):
    """A MistralListToolParser makes older models write [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]."""

    signature = r"\[TOOL_CALLS\]\s*\["

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        closing_with_optional_id = f'("}}" | /, "id": "{_ID_PATTERN}"\\}}/)'
        return f"{json_tool_call_grammar(builder, name, schema)} {closing_with_optional_id}"

    def grammar(self, builder: GrammarBuilder, tools: Mapping[str, JsonSchema], parallel: bool) -> str:
        tool_call = self.any_tool_call_grammar(builder, tools)
        others = f'(", " {tool_call})*' if parallel else ""
        return f'{builder.literals("[TOOL_CALLS]")} {OPTIONAL_WHITESPACE} "[" {tool_call} {others} "]"'


async def _parse_json_list(state: ParserState) -> None:
    """Consumes a list of tool calls, after its opening bracket."""
    while True:
        await parse_json_tool_call(state)
        state.end_tool_call()
        if not await state.accept(","):
            break
    await expect_or_end(state, "]")
