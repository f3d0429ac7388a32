"""{"name": "f", "parameters": {"a": 1}} with no mark, so it is a call only at the start and to a known tool."""

from collections.abc import Mapping, Sequence

from batching.text.chat.history import with_single_calls
from batching.text.grammars.rules import Rules
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.tool_calls.base import Syntax, json_call, read_json_call
from batching.types.conversation import Message

_TAG = "<|python_tag|>"  # which some models put first


class Llama3(Syntax):
    sign = r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"'
    openings = specials = (_TAG,)
    ends = ("<|eom_id|>",)

    async def read(self, reply: Reply, *, in_text: bool) -> None:
        if reply.tools and not in_text and await reply.sees("{"):
            await reply.attempt(self.read_call)
        await super().read(reply, in_text=in_text)

    async def read_call(self, reply: Reply) -> None:
        await reply.skip(_TAG)
        while True:
            await read_json_call(reply, known_only=True)
            reply.end_call()
            await reply.skip(";", ",")
            if not await reply.sees("{"):
                return

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        return f'{json_call(rules, name, schema, "parameters")} "}}"'

    def calls(self, rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
        return super().calls(rules, tools, parallel=False)

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        return with_single_calls(messages)
