"""Arguments as a JSON object."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from batching.text.grammars.builder import GrammarBuilder
from batching.text.parsers.markers import pattern_of
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.arguments.base import SAMPLE, ArgumentForm, LearnedArguments, WriteReply
from batching.types.conversation import JsonSchema


@dataclass(frozen=True, slots=True)
class JsonArguments(ArgumentForm):
    """JsonArguments are written as {"a": 1, "b": "text"}."""

    @classmethod
    def learn(cls, write_reply: WriteReply) -> LearnedArguments | None:
        match = regex.search(pattern_of(json.dumps(SAMPLE)), write_reply(SAMPLE))
        return LearnedArguments(cls(), match[0]) if match else None

    async def parse(self, state: ParserState, schema: JsonSchema) -> None:
        await state.stream_json(state.add_arguments)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def grammar(self, builder: GrammarBuilder, schema: JsonSchema) -> str:
        return builder.tool_arguments(schema)
