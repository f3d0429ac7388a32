"""Puts an assistant's text where the model wrote it, just before its tool calls, for a template that drops or moves it.

Such a template has no field that it writes there. So `hide` packs the text into the first tool's name, which it does
write, and `reveal` moves it from there to where that call begins.
"""

import re
import secrets
from collections.abc import Sequence

from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.template import TemplateRefusal
from batching.types.conversation import Message

_TAG = f"t{secrets.randbelow(10**12):012}x"  # random, so that no client can write it
_PACKET = re.compile(f"{_TAG}(?P<index>[0-9]+)x(?P<lead_in>[0-9a-f]*)x(?P<text>[0-9a-f]*)x")


def hide(tool_parser: ToolParser, messages: Sequence[Message]) -> list[Message]:
    example = tool_parser.write_tool_call(_TAG, {})
    lead_in = example.partition(_TAG)[0]  # what a tool call has before the name
    separator = "\n" if "\n" in example else ""
    hidden = []
    for index, message in enumerate(messages):
        text = message["content"]
        if "tool_calls" in message and text and isinstance(text, str):
            first, *others = message["tool_calls"]
            packet = f"{_TAG}{index}x{_to_hex(lead_in)}x{_to_hex(text + separator)}x"
            function = first["function"] | {"name": packet + first["function"]["name"]}
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
        hidden.append(message)
    return hidden


def reveal(prompt: str) -> str:
    pieces = []
    revealed = set()  # a template may write the name again, with the result
    position = 0
    for packet in _PACKET.finditer(prompt):
        before = prompt[position : packet.start()]
        position = packet.end()
        if packet["index"] not in revealed:
            revealed.add(packet["index"])
            lead_in = _from_hex(packet["lead_in"])
            if not before.endswith(lead_in):
                raise TemplateRefusal("The chat template has no place for the text before a tool call.", "messages")
            before = before.removesuffix(lead_in) + _from_hex(packet["text"]) + lead_in
        pieces.append(before)
    return "".join(pieces) + prompt[position:]


def _to_hex(text: str) -> str:
    """No template's quoting changes that."""
    return text.encode(errors="surrogatepass").hex()


def _from_hex(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="surrogatepass")
