"""<tool_call><function=f><parameter=a>1</parameter></function></tool_call>. Only the schema gives a value its type."""

import json
from typing import Any

from batching.text.grammars.rules import Rules, either
from batching.text.parsers.reply import Reply, Schema, parsed
from batching.text.parsers.scanner import Broken, escaped
from batching.text.parsers.schemas import is_required, kind_of, properties, standalone, variants
from batching.text.parsers.tool_calls.base import Syntax

_END = "</parameter>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates print them


class QwenXml(Syntax):
    sign = r"<tool_call>\s*<function=probe>"
    openings = ("<tool_call>", "<function=")  # models leave out the first at times
    specials = ("<tool_call>", "</tool_call>")

    async def read_call(self, reply: Reply) -> None:
        await reply.skip("<tool_call>")
        await reply.expect("<function=")
        reply.name_call(name := await reply.until(">", "\n"))
        await reply.expect(">")
        schema, comma = reply.tools.get(name.strip(), {}), ""
        reply.write("{")
        while await reply.skip("<parameter="):
            key = await reply.until(">", "\n")
            await reply.expect(">")
            await reply.skip("\n", spaced=False)
            reply.write(f'{comma}"{escaped(key)}": ')
            await _read_value(reply, {each.get("type") for each in variants(properties(schema).get(key), schema)})
            await reply.expect(_END)
            comma = ", "
        await reply.expect("</function>")
        await reply.skip("</tool_call>")
        reply.write("}")
        reply.end_call()

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        pieces = [rules.text("<tool_call>", f"\n<function={name}>\n")]
        for key, value in properties(schema).items():
            values = either(_value(rules, each, schema) for each in variants(value, schema))
            head, tail = rules.text(f"<parameter={key}>\n"), rules.text("\n")
            pieces.append(f"({head} {values} {tail}){'' if is_required(key, schema) else '?'}")
        return " ".join([*pieces, rules.text("</function>\n", "</tool_call>")])


async def _read_value(reply: Reply, kinds: set[str | None]) -> None:
    nulls = [word + gap + _END for word in ("null", "None") for gap in ("\n", "")]
    if kinds - {"null"} == {"string"} and not ("null" in kinds and await reply.sees(*nulls)):
        reply.write('"')
        await reply.flow(lambda text: reply.write(escaped(text)), "\n" + _END, _END)
        reply.write('"')
    elif kinds <= {"array", "object", "null"} and await reply.sees("[", "{"):
        await reply.json(reply.write)
    else:
        reply.write(json.dumps(_typed(await reply.until("\n" + _END, _END), kinds), ensure_ascii=False))


def _typed(text: str, kinds: set[str | None]) -> Any:
    """Text that is of none of the kinds stays a string, for the client to object to."""
    try:
        value = parsed(_PYTHON.get(text.strip(), text))
    except Broken:
        return text
    return value if kind_of(value) != "string" and ("string" not in kinds or _fits(value, kinds)) else text


def _fits(value: Any, kinds: set[str | None]) -> bool:
    return kind_of(value) in kinds or (kind_of(value) == "integer" and "number" in kinds)


def _value(rules: Rules, schema: Schema, root: Schema) -> str:
    """With its closing tag."""
    kind, end = schema.get("type", "string"), "\n" + _END
    if kind == "string":
        return rules.text(schema["const"] + end) if "const" in schema else rules.up_to(end)
    if kind in ("boolean", "null"):
        values = [schema["const"]] if "const" in schema else [True, False] if kind == "boolean" else [None]
        return either(rules.text(spell(value) + end) for value in values for spell in (str, json.dumps))
    return f"{rules.json(standalone(schema, root))} {rules.text(end)}"
