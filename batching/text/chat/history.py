"""Reshapes a conversation for chat templates that cannot take it as clients send it. No message is changed in place."""

import json
from collections.abc import Container, Sequence
from typing import Any

from batching.types.conversation import Message

_ToolCall = dict[str, Any]  # an item of a message's `tool_calls`


def to_json_text(value: Any) -> str:
    """JSON, as it is written into a message's text."""
    return json.dumps(value, ensure_ascii=False)


def join_contents(first: Any, second: Any, separator: str = "\n\n") -> Any:
    """Two messages' contents as one. Each is a string, a list of parts, or empty."""
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    parts = []
    for content in (first, separator, second):
        if isinstance(content, list):
            parts += content
        elif content:
            parts.append({"type": "text", "text": content})
    return parts


def link_tool_results(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call an id, and each tool result the id and the name of the tool call that it answers."""
    linked: list[Message] = []
    unanswered: list[_ToolCall] = []
    for message_index, message in enumerate(messages):
        if "tool_calls" in message:
            unanswered = [
                tool_call | {"id": tool_call.get("id") or f"call_{message_index}_{index}"}
                for index, tool_call in enumerate(message["tool_calls"])
            ]
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            tool_call = _answered_by(message, unanswered)
            unanswered.remove(tool_call)
            name = message.get("name") or tool_call["function"]["name"]
            message = message | {"tool_call_id": tool_call["id"], "name": name}
        linked.append(message)
    return linked


def _answered_by(result: Message, unanswered: Sequence[_ToolCall]) -> _ToolCall:
    """The tool call with the result's id, or else the oldest with its name, or else the oldest."""
    by_id = [tool_call for tool_call in unanswered if tool_call["id"] == result.get("tool_call_id")]
    by_name = [tool_call for tool_call in unanswered if tool_call["function"]["name"] == result.get("name")]
    return (by_id or by_name or unanswered)[0]


def merge_messages(messages: Sequence[Message], roles: Container[str]) -> list[Message]:
    """Merges each message of these roles into the one before it, so that the prompt's earlier text stays as it is.

    Nothing is merged into an assistant's message: a system message after one opens the user's turn instead. Nor is a
    user's message merged into the system prompt.
    """
    merged: list[Message] = []
    awaits_user = False  # the last message is a user's turn that holds only system messages so far
    for message in messages:
        role = message["role"]
        previous_role = merged[-1]["role"] if merged else ""
        previous_can_take_it = previous_role in ("user", "tool") or previous_role == role == "system"
        if (role in roles and previous_can_take_it) or (role == "user" and awaits_user):
            merged[-1] = merged[-1] | {"content": join_contents(merged[-1]["content"], message["content"])}
            awaits_user = awaits_user and role == "system"
        elif role == "system" and role in roles and merged:
            merged.append(message | {"role": "user"})
            awaits_user = True
        else:
            merged.append(message)
            awaits_user = False
    return merged


def split_parallel_tool_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call a turn of its own, just before its result. The ids must have been linked."""
    split: list[Message] = []
    postponed: dict[str, _ToolCall] = {}  # by id
    for index, message in enumerate(messages):
        tool_calls = message.get("tool_calls", ())
        if len(tool_calls) > 1:
            following = messages[index + 1] if index + 1 < len(messages) else {}
            answered_next = [each for each in tool_calls if each["id"] == following.get("tool_call_id")]
            first = (answered_next or tool_calls)[0]
            postponed = {each["id"]: each for each in tool_calls if each is not first}
            message = message | {"tool_calls": [first]}
        elif tool_call := postponed.pop(message.get("tool_call_id", ""), None):
            split.append({"role": "assistant", "content": "", "tool_calls": [tool_call]})
        split.append(message)
    return split
