"""Arguments as Gemma 4 writes them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from batching.text.grammars.builder import GrammarBuilder
from batching.text.parsers.scanner import ParseError
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.arguments.base import (
    KEYS,
    SAMPLE,
    VALUES,
    ArgumentForm,
    LearnedArguments,
    WriteReply,
)
from batching.text.parsers.tool_calls.arguments.literals import LiteralReader
from batching.text.parsers.tool_calls.arguments.value_grammars import BareKeyValues
from batching.types.conversation import JsonSchema

_SAMPLE_TEXT = re.compile(rf"\{{{KEYS[0]}: ?(?P<quote><[^<>]+>){VALUES[0]}\1, ?{KEYS[1]}: ?\1{VALUES[1]}\1\}}")


@dataclass(frozen=True)
class BareKeyArguments(ArgumentForm):
    """BareKeyArguments are written as {a:1,b:<|"|>text<|"|>}, with a marker for a quote and no escapes."""

    quote: str

    @classmethod
    def learn(cls, write_reply: WriteReply) -> LearnedArguments | None:
        match = _SAMPLE_TEXT.search(write_reply(SAMPLE))
        return LearnedArguments(cls(match["quote"]), match[0]) if match else None

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.quote,)

    @cached_property
    def _reader(self) -> LiteralReader:
        return LiteralReader(self.quote)

    async def parse(self, state: ParserState, schema: JsonSchema) -> None:
        if not await state.is_next("{"):
            raise ParseError
        await self._reader.stream(state, state.add_arguments)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "{" + ",".join(f"{key}:{self._write_value(value)}" for key, value in arguments.items()) + "}"

    def _write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return self.write(value)
        if isinstance(value, list):
            return f"[{','.join(map(self._write_value, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)

    def grammar(self, builder: GrammarBuilder, schema: JsonSchema) -> str:
        return BareKeyValues(builder, schema, self.quote).object(schema)
