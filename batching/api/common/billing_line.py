"""Drops the line that opens Claude Code's system prompt. It changes each time, so no prefix would be cached."""

import re
from collections.abc import Iterable

from batching.api.common.message_parts import text_part
from batching.types.conversation import Message

# It ends with its last `name=value;`, since some proxies put the prompt right behind that.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?:(?: *[\w.-]+=[^;\s]*;?)++ *|.*)[\r\n]*")


def strip_billing_line(text: str) -> str:
    match = _BILLING_LINE.match(text)
    return text[match.end() :] if match else text


def without_billing_lines(messages: Iterable[Message]) -> tuple[Message, ...]:
    """A system message that held nothing else goes too, unless it is the only message."""
    kept: list[Message] = []
    emptied: list[Message] = []
    for message in messages:
        if message["role"] == "system" and message["content"]:
            message = _strip_message(message)
            if not message["content"]:
                emptied.append(message)
                continue
        kept.append(message)
    return tuple(kept or emptied)


def _strip_message(message: Message) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": strip_billing_line(content)}
    parts = [text_part(strip_billing_line(part["text"])) if part["type"] == "text" else part for part in content]
    return message | {"content": parts}
