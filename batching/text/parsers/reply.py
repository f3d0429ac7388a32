"""One reply as a parser sees it: text to scan, and parts to put out."""

import json
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from batching.text.parsers.scanner import Broken, Scanner
from batching.types.conversation import Part, Reasoning, Text, ToolCall

Schema = dict[str, Any]
HELD_CHARACTERS = (
    100  # of arguments. What has been sent cannot be taken back, so a shorter call waits until it is whole.
)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise Broken from None


@dataclass(slots=True)
class _Call:
    name: str = ""
    id: str = ""  # once a piece has been sent
    sent: list[str] = field(default_factory=list)
    held: str = ""


class Reply(Scanner):
    def __init__(
        self, tools: Mapping[str, Schema], call_id: Callable[[str], str], *, streams_calls: bool, parallel: bool
    ) -> None:
        super().__init__()
        self.tools = tools
        self.calls = 0
        self._call_id, self._streams_calls, self._parallel = call_id, streams_calls, parallel
        self._call = _Call()
        self._parts: list[Part] = []

    def say(self, text: str) -> None:
        self._parts += [Text(text)] if text else []

    def think(self, text: str) -> None:
        self._parts.append(Reasoning(text))

    async def attempt(self, read_calls: Callable[["Reply"], Awaitable[None]]) -> None:
        """What does not parse comes out as text."""
        self.taken.clear()
        try:
            await read_calls(self)
        except Broken:
            self._next_call()
            self.say("".join(self.taken))

    def name_call(self, name: str) -> None:
        if self._call.name or len(name.split()) != 1:
            raise Broken
        self._call.name = name.strip()

    def write(self, arguments: str) -> None:
        call = self._call
        call.held += arguments
        if self._streams_calls and call.name and (call.id or len(call.held) > HELD_CHARACTERS):
            self._send(len(call.held) - 1)  # without its last brace, no client can run a call that breaks after all

    def end_call(self) -> None:
        call = self._call
        call.held = call.held or "{}"
        if not call.name or not isinstance(parsed("".join(call.sent) + call.held), dict):
            raise Broken
        self._send(len(call.held))
        self._next_call()
        self.taken.clear()

    def drain(self) -> list[Part]:
        """The parts since the last time, with neighbours of one kind joined."""
        joined: list[Part] = []
        for part in self._parts:
            last = joined[-1] if joined else None
            if isinstance(part, ToolCall) and isinstance(last, ToolCall) and part.index == last.index:
                joined[-1] = replace(last, arguments=last.arguments + part.arguments)
            elif not isinstance(part, ToolCall) and isinstance(last, type(part)):
                joined[-1] = replace(part, text=last.text + part.text)
            else:
                joined.append(part)
        self._parts.clear()
        return joined

    def _send(self, count: int) -> None:
        call = self._call
        if count > 0 and (self._parallel or not self.calls):
            call.id = call.id or self._call_id(f"call_{secrets.token_hex(12)}")
            call.sent.append(call.held[:count])
            call.held = call.held[count:]
            self._parts.append(ToolCall(self.calls, call.id, call.name, call.sent[-1]))

    def _next_call(self) -> None:
        self.calls += bool(self._call.id)
        self._call = _Call()
