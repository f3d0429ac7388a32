"""Arguments as in a call in Python."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder
from batching.text.grammars.rules import quoted
from batching.text.parsers.markers import GAP
from batching.text.parsers.scanner import json_escape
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
from batching.text.parsers.tool_calls.arguments.value_grammars import PythonValues
from batching.types.conversation import JsonSchema

_SAMPLE_TEXT = re.compile(rf"""\({KEYS[0]}=(["']){VALUES[0]}\1, ?{KEYS[1]}=\1{VALUES[1]}\1\)""")
_KEY_CHARACTER = r"""[^\s=,()"'<]"""
_KEY = regex.compile(rf"{GAP}(?P<key>{_KEY_CHARACTER}{{1,256}}){GAP}=")
_READER = LiteralReader()


@dataclass(frozen=True, slots=True)
class PythonArguments(ArgumentForm):
    """PythonArguments are written as (a=1, b='text')."""

    @classmethod
    def learn(cls, write_reply: WriteReply) -> LearnedArguments | None:
        match = _SAMPLE_TEXT.search(write_reply(SAMPLE))
        return LearnedArguments(cls(), match[0]) if match else None

    async def parse(self, state: ParserState, schema: JsonSchema) -> None:
        await state.expect("(")
        state.add_arguments("{")
        separator = ""
        while not await state.is_next(")"):
            key = await state.expect_match(_KEY)
            state.add_arguments(f'{separator}"{json_escape(key["key"])}": ')
            await _READER.stream(state, state.add_arguments)
            separator = ", "
            if not await state.accept(","):
                break
        await state.expect(")")
        state.add_arguments("}")

    def write(self, arguments: Mapping[str, Any]) -> str:
        return f"({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    def grammar(self, builder: GrammarBuilder, schema: JsonSchema) -> str:
        values = PythonValues(builder, schema)

        def member(key: str, value_schema: Any) -> str:
            return f'{quoted(key)} "=" {values.value(value_schema)}'

        def other_member(listed_keys: Sequence[str], value_schema: Any) -> str:
            return f'{builder.any_but(f"/{_KEY_CHARACTER}+/", listed_keys)} "=" {values.value(value_schema)}'

        members = builder.members(schema, schema, member, f'"," {OPTIONAL_WHITESPACE}', other_member)
        return f'"(" {OPTIONAL_WHITESPACE} {members} {OPTIONAL_WHITESPACE} ")"'
