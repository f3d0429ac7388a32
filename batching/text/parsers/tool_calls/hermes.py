"""<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"""

from batching.text.grammars.rules import Rules
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.tool_calls.base import Syntax, close, json_call, read_json_call


class Hermes(Syntax):
    sign = r'<tool_call>\s*\{\s*"name"'
    openings = ("<tool_call>",)
    specials = ("<tool_call>", "</tool_call>")

    async def read_call(self, reply: Reply) -> None:
        await reply.expect("<tool_call>")
        await read_json_call(reply)
        await close(reply, "</tool_call>")
        reply.end_call()

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        opening, closing = rules.text("<tool_call>", "\n"), rules.text("}\n", "</tool_call>")
        return f"{opening} {json_call(rules, name, schema)} {closing}"
