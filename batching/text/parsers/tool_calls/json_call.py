"""Reads a tool call that is one JSON object, such as {"name": "f", "arguments": {"a": 1}}."""

import re

from batching.text.parsers.markers import GAP, NAME_PATTERN, any_of
from batching.text.parsers.scanner import ParseError, parse_json
from batching.text.parsers.state import ParserState
from batching.text.parsers.tool_calls.syntax import JsonKeys

# Models mix up the keys of their families.
_NAME_KEYS = ("name",)
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("id", "type")


async def parse_json_call(state: ParserState, keys: JsonKeys, *, is_marked: bool) -> None:
    """Consumes the object, with its keys in any order. The caller ends the tool call.

    JSON that no marker comes before may well be an answer, so it is given up at the first sign of that.
    """
    await state.expect("{")
    first_key = await state.read_json_string()
    await state.expect(":")
    may_hold_strings = await state.is_next('"', "{", "[")  # which a placeholder in prose does not
    try:
        await _parse_members(state, keys, first_key, is_marked)
    except ParseError:
        if is_marked and may_hold_strings:
            state.distrust_rest()
        raise


async def _parse_members(state: ParserState, keys: JsonKeys, key: str, is_marked: bool) -> None:
    """Consumes all from the first key's value on."""
    has_arguments = False
    while True:
        if key in (keys.name, *_NAME_KEYS):
            name = await state.read_json_string()
            if not is_marked and name not in state.tools:
                raise ParseError
            state.set_tool_name(name)
        elif key in (keys.arguments, *_ARGUMENTS_KEYS) and not has_arguments:
            has_arguments = True
            await _parse_arguments(state)
        elif key in (*keys.others, *_OTHER_KEYS):
            await state.read_json_string()  # the model's ids repeat, so clients get the server's
        else:
            raise ParseError
        if not await state.accept(","):
            break
        key = await state.read_json_string()
        await state.expect(":")
    await state.expect("}")


async def _parse_arguments(state: ParserState) -> None:
    if await state.is_next('"'):  # the model encoded them twice
        arguments = (await state.read_json_string()).strip()
        if arguments:
            parse_json(arguments)  # or a stream could get whole arguments, and then what spoils them
        state.add_arguments(arguments)
    else:
        await state.stream_json(state.add_arguments)


def json_head_pattern(keys: JsonKeys) -> str:
    """A regex for the object up to its arguments, where the name comes before those."""

    def key(*names: str) -> str:
        return f'{GAP}"{any_of(map(re.escape, names))}"{GAP}:'

    others = f'(?:{key(*keys.others, *_OTHER_KEYS)}{GAP}"[^"]{{0,64}}"{GAP},){{0,2}}'
    name = f'{key(keys.name, *_NAME_KEYS)}{GAP}"(?P<name>{NAME_PATTERN})"{GAP},'
    return rf"\{{{others}{name}{others}{key(keys.arguments, *_ARGUMENTS_KEYS)}"
