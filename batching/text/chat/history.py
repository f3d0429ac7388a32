"""Rewrites of a conversation, for chat templates that cannot take it as clients send it. `quirks.py` chooses them.

No message is changed in place, and no text is dropped. Wherever it can, a rewrite looks only backwards, so that a
conversation's prompt stays a prefix of its next.
"""

import hashlib
import json
import re
from collections.abc import Callable, Container, Sequence
from itertools import chain, islice, takewhile
from typing import Any

from batching.types.conversation import Message

Rewrite = Callable[[Sequence[Message]], list[Message]]
_ToolCall = dict[str, Any]  # an item of a message's `tool_calls`

_SHORT_ID_LENGTH = 9
_MAX_SEARCHED_TOOL_CALLS = 128  # for each result, or a huge turn would take quadratic time
_NO_RESULT = "(no result)"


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


def join_all(contents: Sequence[Any], separator: str = "\n\n") -> Any:
    """One or more contents as one. Joining halves keeps a long run from taking quadratic time."""
    if len(contents) == 1:
        return contents[0]
    middle = len(contents) // 2
    return join_contents(join_all(contents[:middle], separator), join_all(contents[middle:], separator), separator)


def leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def without(message: Message, *fields: str) -> Message:
    return {field: value for field, value in message.items() if field not in fields}


# Fields


def link_tool_results(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call an id of its own, and each result the id and the name of the tool call that it answers."""
    linked: list[Message] = []
    used_ids: set[str] = set()
    unanswered: dict[str, _ToolCall] = {}  # as the client sent them, by their new ids
    for message_index, message in enumerate(messages):
        if "tool_calls" in message:
            unanswered = {}
            for index, tool_call in enumerate(message["tool_calls"]):
                call_id = tool_call.get("id")
                if not call_id or call_id in used_ids:
                    call_id = f"call_{message_index}_{index}"
                while call_id in used_ids:  # the client's own ids may look like these
                    call_id += "_"
                used_ids.add(call_id)
                unanswered[call_id] = tool_call
            message = message | {"tool_calls": [each | {"id": call_id} for call_id, each in unanswered.items()]}
        elif message["role"] == "tool" and unanswered:
            call_id = _answered_id(message, unanswered)
            called_name = unanswered.pop(call_id)["function"]["name"]
            message = message | {"tool_call_id": call_id, "name": message.get("name") or called_name}
        linked.append(message)
    return linked


def _answered_id(result: Message, unanswered: dict[str, _ToolCall]) -> str:
    """That of the oldest tool call with the result's id, or else with its name, or else of the oldest."""
    sent_id: str = result.get("tool_call_id", "")
    if sent_id in unanswered:
        return sent_id
    name = result.get("name")
    oldest = list(islice(unanswered.items(), _MAX_SEARCHED_TOOL_CALLS))
    by_id = (call_id for call_id, each in oldest if sent_id and each.get("id") == sent_id)
    by_name = (call_id for call_id, each in oldest if name and each["function"]["name"] == name)
    return next(chain(by_id, by_name, unanswered))


def alias_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Puts earlier reasoning under each name that templates read."""
    aliased = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            message = message | {"reasoning": reasoning, "thinking": reasoning}
        aliased.append(message)
    return aliased


def add_empty_reasoning(messages: Sequence[Message]) -> list[Message]:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]


def serialize_arguments(messages: Sequence[Message]) -> list[Message]:
    def serialize(tool_call: _ToolCall) -> _ToolCall:
        function = tool_call["function"]
        return tool_call | {"function": function | {"arguments": to_json_text(function["arguments"])}}

    return [_map_tool_calls(message, serialize) for message in messages]


def null_empty_text_of_tool_calls(messages: Sequence[Message]) -> list[Message]:
    return [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]


def shorten_ids(messages: Sequence[Message]) -> list[Message]:
    """Makes each id of a tool call nine letters or digits."""
    shortened = []
    for message in messages:
        if "tool_call_id" in message:
            message = message | {"tool_call_id": _short_id(message["tool_call_id"])}
        shortened.append(_map_tool_calls(message, lambda tool_call: tool_call | {"id": _short_id(tool_call["id"])}))
    return shortened


def _short_id(call_id: str) -> str:
    if re.fullmatch(f"[A-Za-z0-9]{{{_SHORT_ID_LENGTH}}}", call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _map_tool_calls(message: Message, change: Callable[[_ToolCall], _ToolCall]) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [change(tool_call) for tool_call in message["tool_calls"]]}


def move_text_into_reasoning(messages: Sequence[Message]) -> list[Message]:
    """For templates that take a tool call with reasoning or with text, but not with both."""
    moved = []
    for message in messages:
        if "tool_calls" in message and message.get("reasoning_content"):
            reasoning = join_contents(message["reasoning_content"], message["content"])
            message = message | {"reasoning_content": reasoning, "content": ""}
        moved.append(message)
    return moved


def move_reasoning_into_text(opening: str, closing: str, messages: Sequence[Message]) -> list[Message]:
    moved = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            content = join_contents(opening + reasoning + closing, message["content"], "")
            message = without(message, "reasoning_content", "reasoning", "thinking") | {"content": content}
        moved.append(message)
    return moved


def fill_empty_messages(messages: Sequence[Message]) -> list[Message]:
    """A space says as little as nothing does."""
    return [each if each["content"] or "tool_calls" in each else each | {"content": " "} for each in messages]


# Roles


def merge_user_messages(messages: Sequence[Message]) -> list[Message]:
    return _merge(messages, {"user"}, into="user")


def merge_into_results(messages: Sequence[Message]) -> list[Message]:
    return _merge(messages, {"user", "system"}, into="tool")


def merge_system_messages(messages: Sequence[Message]) -> list[Message]:
    return _merge(messages, {"system"}, into="system")


def _merge(messages: Sequence[Message], roles: Container[str], into: str) -> list[Message]:
    """Merges each message of these roles into the one before it, if that has the role `into`."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and message["role"] in roles and groups[-1][0]["role"] == into:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_joined(group) for group in groups]


def _joined(group: Sequence[Message]) -> Message:
    """The first message, with the content of all."""
    return group[0] | {"content": join_all([message["content"] for message in group])}


def fold_system_prompt(messages: Sequence[Message]) -> list[Message]:
    """The system prompt opens the first turn of the user."""
    count = len(leading_system_messages(messages))
    if count == 0:
        return list(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        count += 1
    return [_joined(messages[:count]) | {"role": "user"}, *messages[count:]]


def fold_late_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Each joins the user's message or the result before it. After the assistant, it opens the user's turn."""
    system_prompt = leading_system_messages(messages)
    groups: list[list[Message]] = []
    awaits_user = False  # the last group is a user's turn that holds only system messages so far
    for message in messages[len(system_prompt) :]:
        role = message["role"]
        if role == "system" and groups[-1][0]["role"] == "assistant":
            groups.append([message | {"role": "user"}])
            awaits_user = True
            continue
        if role == "system" or (role == "user" and awaits_user):
            groups[-1].append(message)
        else:
            groups.append([message])
        awaits_user = awaits_user and role == "system"
    return [*system_prompt, *map(_joined, groups)]


def open_with_user(messages: Sequence[Message]) -> list[Message]:
    """Adds an empty message of the user's after the system prompt, unless the user speaks first."""
    count = len(leading_system_messages(messages))
    if count < len(messages) and messages[count]["role"] == "user":
        return list(messages)
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def separate_assistant_messages(messages: Sequence[Message]) -> list[Message]:
    """Puts an empty message of the user's between two of the assistant's."""
    separated: list[Message] = []
    for message in messages:
        if separated and message["role"] == separated[-1]["role"] == "assistant":
            separated.append({"role": "user", "content": ""})
        separated.append(message)
    return separated


# Tool calls, whose ids must have been linked


def split_parallel_tool_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives each tool call a turn of its own, just before its result. Those without a result come last."""
    split: list[Message] = []
    postponed: dict[str, _ToolCall] = {}  # by id
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            split += map(_turn_of, postponed.values())
            postponed = {}
        elif tool_call := postponed.pop(message.get("tool_call_id", ""), None):
            split.append(_turn_of(tool_call))
        if "tool_calls" in message:
            postponed = {tool_call["id"]: tool_call for tool_call in message["tool_calls"]}
            following = messages[index + 1] if index + 1 < len(messages) else {}
            first = postponed.get(following.get("tool_call_id", ""), message["tool_calls"][0])
            message = message | {"tool_calls": [postponed.pop(first["id"])]}
        split.append(message)
    return [*split, *map(_turn_of, postponed.values())]


def _turn_of(*tool_calls: _ToolCall) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(tool_calls)}


def split_text_from_tool_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives the text before a tool call a turn of its own."""
    split = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            split += [without(message, "tool_calls"), _turn_of(*message["tool_calls"])]
        else:
            split.append(message)
    return split


def split_text_from_past_tool_calls(messages: Sequence[Message]) -> list[Message]:
    """The same, but only before the last answer, where a template would drop that text as if it were reasoning."""
    answers = [index for index, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each]
    last_answer = max(answers, default=0)
    return [*split_text_from_tool_calls(messages[:last_answer]), *messages[last_answer:]]


def close_unanswered_tool_calls(messages: Sequence[Message]) -> list[Message]:
    """Where a conversation went on without the result of a tool call, adds a result that says so."""
    closed: list[Message] = []
    unanswered: dict[str, _ToolCall] = {}  # by id
    for message in messages:
        if message["role"] == "tool":
            unanswered.pop(message.get("tool_call_id", ""), None)
        else:
            closed += map(_missing_result, unanswered.values())
            if unanswered and message["role"] != "assistant":  # or the user's words might be merged into that result
                closed.append({"role": "assistant", "content": ""})
            unanswered = {tool_call["id"]: tool_call for tool_call in message.get("tool_calls", ())}
        closed.append(message)
    return closed


def close_final_tool_calls(messages: Sequence[Message]) -> list[Message]:
    """The same for a last message, which some templates would take for the start of the reply, without its calls."""
    final_tool_calls = messages[-1].get("tool_calls", ()) if messages else ()
    return [*messages, *map(_missing_result, final_tool_calls)]


def _missing_result(tool_call: _ToolCall) -> Message:
    name = tool_call["function"]["name"]
    return {"role": "tool", "content": _NO_RESULT, "tool_call_id": tool_call["id"], "name": name}
