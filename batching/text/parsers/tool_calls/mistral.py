"""[TOOL_CALLS]f[ARGS]{"a": 1} for each call or, in older models, [TOOL_CALLS] and a JSON list of calls."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from batching.text.grammars.rules import GAP, Rules, either
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.tool_calls.base import Syntax, close, json_call, read_json_call
from batching.types.conversation import Message

_ID = "[A-Za-z0-9]{9}"


class Mistral(Syntax):
    sign = r"\[TOOL_CALLS\]probe"
    openings = ("[TOOL_CALLS]",)
    specials = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    async def read_call(self, reply: Reply) -> None:
        await reply.expect("[TOOL_CALLS]")
        if await reply.skip("["):
            return await _read_list(reply)
        reply.name_call(await reply.until("[", "{"))
        if await reply.skip("[CALL_ID]"):  # the model's ids repeat, so clients get ours
            await reply.until("[", "{")
        await reply.skip("[ARGS]")
        await reply.json(reply.write)
        return reply.end_call()

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        head = f"{rules.text('[TOOL_CALLS]', name)} ({rules.text('[CALL_ID]')} /{_ID}/)? {rules.text('[ARGS]')}"
        return f"{head} {rules.arguments(schema)}"

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        def fitted(message: Message) -> Message:
            if "tool_calls" in message:
                return message | {
                    "tool_calls": [call | {"id": self.call_id(call["id"])} for call in message["tool_calls"]]
                }
            if "tool_call_id" in message:
                return message | {"tool_call_id": self.call_id(message["tool_call_id"])}
            return message

        return list(map(fitted, messages))

    def call_id(self, given: str) -> str:
        """Its templates raise for an id of another form."""
        return given if re.fullmatch(_ID, given) else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


class MistralList(Mistral):
    sign = r"\[TOOL_CALLS\]\s*\["

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        return f'{json_call(rules, name, schema)} ("}}" | /, "id": "{_ID}"\\}}/)'

    def calls(self, rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
        call = rules.rule(either(self.call(rules, *tool) for tool in tools.items()))
        others = f'(", " {call})*' if parallel else ""
        return f'{rules.text("[TOOL_CALLS]")} {GAP} "[" {call} {others} "]"'


async def _read_list(reply: Reply) -> None:
    while True:
        await read_json_call(reply)
        reply.end_call()
        if not await reply.skip(","):
            return await close(reply, "]")
