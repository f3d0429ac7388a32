"""Splits a reply into its thought, its text and its calls, as it arrives."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

from batching.text.chat.template_style import Style
from batching.text.parsers.reply import Reply
from batching.text.prompt import Reader
from batching.types.conversation import Part

Start = Literal["turn", "new thought", "thought", "text"]  # where in the assistant's turn the prompt ends


class ChatReader(Reader):
    def __init__(self, style: Style, start: Start, reply: Reply, remember: Callable[[Sequence[int]], None]) -> None:
        self._reply, self._remember = reply, remember
        self._parser = _read(style, start, reply)
        self._parser.send(None)

    def feed(self, text: str) -> list[Part]:
        self._reply.add(text)
        with suppress(StopIteration):  # which comes only once the text has ended
            self._parser.send(None)
        return self._reply.drain()

    def close(self, tokens: Sequence[int]) -> list[Part]:
        self._remember(tokens)
        self._reply.ended = True
        return self.feed("")


async def _read(style: Style, start: Start, reply: Reply) -> None:
    thought = style.thought
    if start in ("new thought", "thought") or (start == "turn" and await reply.sees(thought.opening)):
        if start != "thought":
            await reply.skip(thought.opening)
            await reply.spaces()
        await reply.flow(reply.think, thought.closing, trimmed=True)
        await reply.skip(thought.closing)
        await reply.spaces()
    await style.syntax.read(reply, in_text=start == "text")
