"""What a syntax has to say, and what several of them share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from batching.text.grammars.rules import GAP, Rules, either
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.scanner import Broken
from batching.types.conversation import Message


class Syntax(ABC):
    sign: str  # a regex, found in what its templates write for a call to `probe`
    openings: tuple[str, ...] = ()  # each begins a call
    specials: tuple[str, ...] = ()  # marks that may be special tokens
    ends: tuple[str, ...] = ()  # tokens after which the model waits for results
    answer_opening: tuple[str, ...] = ()  # marks before text for the user

    async def read(self, reply: Reply, *, in_text: bool) -> None:
        """All that follows the thought."""
        if not reply.tools:
            await reply.flow(reply.say)
        while await reply.peek():
            await reply.flow(reply.say, *self.openings, trimmed=True)
            if await reply.sees(*self.openings):
                await reply.attempt(self.read_call)
            elif (spaces := await reply.spaces()) and not reply.calls:
                reply.say(spaces)

    @abstractmethod
    async def read_call(self, reply: Reply) -> None:
        """From its opening on. Raises Broken for text that is no call."""

    @abstractmethod
    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        """The grammar of a call to one tool."""

    def calls(self, rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
        call = rules.rule(either(self.call(rules, *tool) for tool in tools.items()))
        return f"{call} ({GAP} {call})*" if parallel else call

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The conversation as this syntax's templates need it."""
        return messages

    def call_id(self, given: str) -> str:
        return given


async def close(reply: Reply, mark: str) -> None:
    """A model may end its reply in place of the last mark."""
    await reply.spaces()
    if await reply.peek():
        await reply.expect(mark)


async def read_json_call(reply: Reply, *, known_only: bool = False) -> None:
    """{"name": …, "arguments": …} in any order."""
    await reply.expect("{")
    keys: set[str] = set()
    while not keys or await reply.skip(","):
        key = (await reply.string()).replace("parameters", "arguments")
        if key in keys or key not in ("name", "arguments", "id", "type"):
            raise Broken
        keys.add(key)
        await reply.expect(":")
        if key == "arguments" and not await reply.sees('"'):
            await reply.json(reply.write)
            continue
        value = await reply.string()
        if key == "arguments":  # encoded twice
            reply.write(value.strip())
        elif key == "name":
            if known_only and value not in reply.tools:
                raise Broken
            reply.name_call(value)
    await reply.expect("}")


def json_call(rules: Rules, name: str, schema: Schema, key: str = "arguments") -> str:
    """All but the last brace. It is cut as JSON is: the lexer takes the longest word, and would shut out a format."""
    head = "{", '"name"', ":", " ", json.dumps(name, ensure_ascii=False), ",", " ", f'"{key}"', ":", " "
    return f"{rules.text(*head)} {rules.arguments(schema)}"
