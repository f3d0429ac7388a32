"""Reshapes a conversation for templates that cannot take it as clients send it."""

import json
from collections.abc import Container, Sequence
from typing import Any

from batching.text.parsers.reasoning import ReasoningSyntax
from batching.types.conversation import Message


def as_text(value: Any) -> str:
    """JSON, as a message's text holds it."""
    return json.dumps(value, ensure_ascii=False)


def joined(first: Any, second: Any, between: str = "\n\n") -> Any:
    """Two messages' contents as one."""
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + between + second
    given = filter(None, (first, between, second))
    pieces = (piece if isinstance(piece, list) else [{"type": "text", "text": piece}] for piece in given)
    return [part for piece in pieces for part in piece]


def with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Each result names its tool and its call. One without an id answers the oldest open call of that name."""
    named: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            waiting = [call | {"id": call.get("id") or f"call_{len(named)}_{place}"} for place, call in calls]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool":
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            for call in (by_id or by_name or waiting)[:1]:
                waiting.remove(call)
                name = message.get("name") or call["function"]["name"]
                message = message | {"tool_call_id": call["id"], "name": name}
        named.append(message)
    return named


def with_thoughts(messages: Sequence[Message], thought: ReasoningSyntax) -> list[Message]:
    """Under each name that templates read."""

    def placed(message: Message) -> Message:
        if not (text := message.get("reasoning_content")):
            return message
        if thought.in_content:
            content = joined(thought.opening + text + thought.closing, message["content"], "")
            return message | {"content": content, "reasoning_content": ""}
        return message | {"reasoning": text, "thinking": text}

    return list(map(placed, messages))


def folded(messages: Sequence[Message], roles: Container[str]) -> list[Message]:
    """A message of these roles joins the one before it, so that earlier text stays as it is.

    After an assistant's it opens the user's turn instead, and a user never joins the system prompt.
    """
    kept: list[Message] = []
    awaits_user = False
    for message in messages:
        role, before = message["role"], kept[-1]["role"] if kept else ""
        follows = before in ("user", "tool") or before == role == "system"
        if (role in roles and follows) or (role == "user" and awaits_user):
            kept[-1] = kept[-1] | {"content": joined(kept[-1]["content"], message["content"])}
            awaits_user = awaits_user and role == "system"
        else:
            awaits_user = role == "system" and role in roles and bool(kept)
            kept.append(message | {"role": "user"} if awaits_user else message)
    return kept


def with_single_calls(messages: Sequence[Message]) -> list[Message]:
    """Parallel calls become turns of their own, each after the result of the one before."""
    single: list[Message] = []
    later: dict[str, Message] = {}
    for place, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) > 1:
            following = messages[place + 1] if place + 1 < len(messages) else {}
            first = next((call for call in calls if call["id"] == following.get("tool_call_id")), calls[0])
            later = {call["id"]: call for call in calls if call is not first}
            message = message | {"tool_calls": [first]}
        elif call := later.pop(message.get("tool_call_id", ""), None):
            single.append({"role": "assistant", "content": "", "tool_calls": [call]})
        single.append(message)
    return single
