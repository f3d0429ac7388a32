"""The tool calls of Qwen3-Coder and Qwen 3.5."""

import json
from typing import Any

from batching.text.grammars.builder import GrammarBuilder, one_of
from batching.text.parsers.scanner import ParseError, json_escape, parse_json
from batching.text.parsers.schemas import is_required, json_type, properties_of, variants_of, with_definitions
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.base import ToolParser
from batching.types.conversation import JsonSchema

_PARAMETER_END = "</parameter>"
_VALUE_ENDS = ("\n" + _PARAMETER_END, _PARAMETER_END)
_NULL_VALUES = tuple(word + end for word in ("null", "None") for end in _VALUE_ENDS)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as the chat templates print them


class QwenXmlToolParser(ToolParser):
    """A QwenXmlToolParser reads <tool_call><function=f><parameter=a>1</parameter></function></tool_call>.

    Strings have no quotes, so only the tool's schema gives a value its type.
    """

    signature = r"<tool_call>\s*<function=probe>"
    openings = ("<tool_call>", "<function=")  # models leave out the first at times
    special_tokens = ("<tool_call>", "</tool_call>")

    async def parse_tool_call(self, state: ParserState) -> None:
        await state.accept("<tool_call>")
        await state.expect("<function=")
        name = await state.read_until(">", "\n")
        state.set_tool_name(name)
        await state.expect(">")
        schema = state.tools.get(name.strip(), {})

        state.add_arguments("{")
        separator = ""
        while await state.accept("<parameter="):
            key = await state.read_until(">", "\n")
            await state.expect(">")
            await state.accept("\n", skip_whitespace=False)
            state.add_arguments(f'{separator}"{json_escape(key)}": ')
            variants = variants_of(properties_of(schema).get(key), schema)
            await _parse_value(state, {variant.get("type") for variant in variants})
            await state.expect(_PARAMETER_END)
            separator = ", "
        await state.expect("</function>")
        await state.accept("</tool_call>")
        state.add_arguments("}")
        state.end_tool_call()

    def tool_call_grammar(self, builder: GrammarBuilder, name: str, schema: JsonSchema) -> str:
        pieces = [builder.literals("<tool_call>", f"\n<function={name}>\n")]
        for key, value_schema in properties_of(schema).items():
            opening = builder.literals(f"<parameter={key}>\n")
            value = one_of(_value_grammar(builder, variant, schema) for variant in variants_of(value_schema, schema))
            newline = builder.literals("\n")
            quantifier = "" if is_required(key, schema) else "?"
            pieces.append(f"({opening} {value} {newline}){quantifier}")
        pieces.append(builder.literals("</function>\n", "</tool_call>"))
        return " ".join(pieces)


async def _parse_value(state: ParserState, types: set[str | None]) -> None:
    """Translates a value to JSON. It streams if its type is clear from the start."""
    is_string = types - {"null"} == {"string"}
    if is_string and "null" in types:
        is_string = not await state.is_next(*_NULL_VALUES)

    if is_string:
        state.add_arguments('"')
        await state.stream_until(lambda text: state.add_arguments(json_escape(text)), *_VALUE_ENDS)
        state.add_arguments('"')
    elif types <= {"array", "object", "null"} and await state.is_next("[", "{"):
        await state.stream_json(state.add_arguments)
    else:
        text = await state.read_until(*_VALUE_ENDS)
        state.add_arguments(json.dumps(_convert(text, types), ensure_ascii=False))


def _convert(text: str, types: set[str | None]) -> Any:
    """The value that a text stands for. One that is not JSON stays a string, for the client to object to."""
    try:
        value = parse_json(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ParseError:
        return text
    value_type = json_type(value)
    if value_type == "string":  # its quotes are part of it
        return text
    is_allowed = value_type in types or (value_type == "integer" and "number" in types)
    return value if is_allowed or "string" not in types else text


def _value_grammar(builder: GrammarBuilder, schema: JsonSchema, root: JsonSchema) -> str:
    """The grammar of a value with its closing tag."""
    value_type = schema.get("type", "string")
    end = "\n" + _PARAMETER_END
    if value_type == "string":
        return builder.literals(schema["const"] + end) if "const" in schema else builder.text_through(end)
    if value_type not in ("boolean", "null"):
        return f"{builder.json_value(with_definitions(schema, root))} {builder.literals(end)}"

    if "const" in schema:
        values = [schema["const"]]
    elif value_type == "boolean":
        values = [True, False]
    else:
        values = [None]
    spellings = [spelling for value in values for spelling in (str(value), json.dumps(value))]  # Python's and JSON's
    return one_of(builder.literals(spelling + end) for spelling in spellings)
