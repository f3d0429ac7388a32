"""gpt-oss writes a run of messages. Each one's header makes it a thought, text for the user, or a call."""

import re
from collections.abc import Mapping, Sequence

from batching.text.chat.history import joined, with_single_calls
from batching.text.grammars.rules import Rules, either
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.scanner import Broken
from batching.text.parsers.tool_calls.base import Syntax
from batching.types.conversation import Message

_MESSAGE, _END = "<|message|>", "<|end|>"


class Harmony(Syntax):
    sign = r"<\|channel\|>final<\|message\|>"
    specials = ("<|constrain|>",)  # the others are the thought's too
    ends = ("<|call|>", "<|return|>")
    answer_opening = ("<|channel|>", "final", _MESSAGE)

    async def read(self, reply: Reply, *, in_text: bool) -> None:
        if in_text:
            await _read_text(reply)
        while await reply.peek():
            await reply.attempt(self.read_call)
            await _read_text(reply)  # for the user, or the rest of a broken call

    async def read_call(self, reply: Reply) -> None:
        """Or any other message."""
        header = await reply.until(_MESSAGE)
        if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            reply.name_call(recipient[1] if reply.tools else "")
            await reply.expect(_MESSAGE)
            await reply.json(reply.write)
            await reply.spaces()
            if await reply.peek() and not await reply.sees(_END):
                raise Broken
            reply.end_call()
        elif not await reply.skip(_MESSAGE):
            reply.say("" if "<|" in header else header)  # a header that was cut off says nothing
        elif "analysis" in header:
            await reply.flow(reply.think, _END)

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        recipient, channel = rules.text(f" to=functions.{name}"), rules.text("<|channel|>", "commentary")
        header = either([f"{channel} {recipient}", f"{recipient} {channel}"])  # the model's order, and its template's
        kind = f'" " {rules.text("<|constrain|>")}? "json"'
        return f"{header} {kind} {rules.text(_MESSAGE)} {rules.arguments(schema)}"

    def calls(self, rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
        return super().calls(rules, tools, parallel=False)

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        def fitted(message: Message) -> Message:
            """Its template raises for a call that comes with both a thought and text."""
            if "tool_calls" not in message or "thinking" not in message:
                return message
            return message | {"content": "", "thinking": joined(message["thinking"], message["content"])}

        return list(map(fitted, with_single_calls(messages)))


async def _read_text(reply: Reply) -> None:
    await reply.flow(reply.say, _END)
    await reply.skip(_END)
