"""Turns one record of a training file, in OpenAI's form or ShareGPT's, into the body of a chat request."""

import json
import re
from typing import Any

from batching.errors import InvalidRequest

_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_TOOL_CALL_ROLES = "function_call", "tool_call"
_TOOL_RESULT_ROLES = "observation", "function_response", "tool_response"
_TEMPLATE_FIELDS = "tools", "chat_template_kwargs", "reasoning_effort"
# Arrow and Parquet need one type for a column, so data sets store those whose shape varies as JSON strings.
_NESTED_FIELDS = "messages", "conversations", "tools", "chat_template_kwargs"
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)

# Fields of other trainers' data that would change what is learnt, each with what to do instead.
_MEDIA = dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "Only text is trained.")
_RECORD_REFUSALS = {
    **_MEDIA,
    **dict.fromkeys(("chosen", "rejected", "kto_tag"), "Only supervised training is supported."),
    **dict.fromkeys(("weight", "loss_mask"), "Give each assistant's message a `weight` of 0 or 1."),
    "functions": "This older form is not supported. Use `tools`.",
}
_MESSAGE_REFUSALS = {
    **_MEDIA,
    **dict.fromkeys(("train", "training", "train_detail", "loss", "loss_mask", "mask"), "Use a `weight` of 0 or 1."),
    "function_call": "This older form is not supported. Use `tool_calls`.",
}


def to_chat_body(record: Any) -> dict[str, Any]:
    """Raises InvalidRequest for a record that cannot be trained as it was meant."""
    if not isinstance(record, dict):
        raise InvalidRequest("A record must be a JSON object.")
    record = record | {name: _from_json_string(record[name], name) for name in _NESTED_FIELDS if name in record}
    turns = record.get("messages") or record.get("conversations")
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise InvalidRequest("A record needs `messages` or `conversations`, as a list of objects.")
    _refuse_fields(record, _RECORD_REFUSALS, "")
    messages = _to_messages(turns)
    if record.get("system"):
        system_prompts = [message["content"] for message in messages if message["role"] == "system"]
        if not system_prompts:
            messages.insert(0, {"role": "system", "content": record["system"]})
        elif record["system"] not in system_prompts:
            raise InvalidRequest("system: The messages have another system prompt. Keep one of the two.")
    body = {"messages": messages} | {name: record[name] for name in _TEMPLATE_FIELDS if record.get(name)}
    if "tools" in body:
        body["tools"] = [_to_tool(tool, f"tools.{index}") for index, tool in enumerate(_as_list(body["tools"]))]
    return body


def _to_messages(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for index, turn in enumerate(turns):
        field = f"messages.{index}"
        message = {_SHAREGPT_FIELDS.get(name, name): value for name, value in turn.items()}
        _refuse_fields(message, _MESSAGE_REFUSALS, f"{field}.")
        role = str(message.get("role")).strip().lower()
        message["role"] = _ROLES.get(role, role)
        # A chat would take it as empty, and the job learn from that.
        if message.get("content") is None and message["role"] != "assistant":
            raise InvalidRequest(f"{field}: The message has no `content` or `value`.")
        if "tool_calls" in message:
            message["tool_calls"] = _to_tool_calls(message["tool_calls"], f"{field}.tool_calls")

        if role in _TOOL_RESULT_ROLES:
            message = _to_tool_result(message)
        elif role in _TOOL_CALL_ROLES:
            message = _to_calling_message(message, field)
            if messages and _is_same_reply(messages[-1], message):
                earlier_calls = messages[-1].get("tool_calls") or []
                message = messages.pop() | {"tool_calls": earlier_calls + message["tool_calls"]}
        messages.append(message)
    return messages


def _to_calling_message(turn: dict[str, Any], field: str) -> dict[str, Any]:
    """ShareGPT's turn holds a tool call or a list of them, perhaps after the reasoning."""
    message = turn | {"role": "assistant", "content": ""}
    calls = turn["content"]
    reasoning = _LEADING_REASONING.match(calls) if isinstance(calls, str) else None
    if reasoning:
        message["reasoning_content"] = reasoning[1].strip()
        calls = calls[reasoning.end() :]
    message["tool_calls"] = _to_tool_calls(calls, field)
    if not message["tool_calls"]:
        raise InvalidRequest(f"{field}: The turn has no tool call.")
    return message


def _is_same_reply(previous: dict[str, Any], calling: dict[str, Any]) -> bool:
    """ShareGPT gives a reply's text and each of its tool calls a turn of its own."""
    has_same_weight = previous.get("weight") == calling.get("weight")
    return previous["role"] == "assistant" and has_same_weight and not calling.get("reasoning_content")


def _to_tool_result(turn: dict[str, Any]) -> dict[str, Any]:
    result = turn["content"]
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return turn | {"role": "tool", "content": text}


def _to_tool_calls(calls: Any, field: str) -> list[dict[str, Any]]:
    """Each may be in OpenAI's form, or a bare {"name", "arguments"}."""
    tool_calls = []
    for listed in _as_list(_from_json_string(calls, field)):
        call = _from_json_string(listed, field)
        if not isinstance(call, dict) or not (call.get("function") or call.get("name")):
            raise InvalidRequest(f'{field}: A tool call must be an object such as {{"name": …, "arguments": …}}.')
        if not call.get("function"):
            arguments = call.get("arguments") or call.get("parameters") or {}  # the second is Llama's name for them
            call = {"id": call.get("id"), "function": {"name": call["name"], "arguments": arguments}}
        tool_calls.append(call)
    return tool_calls


def _to_tool(listed: Any, field: str) -> Any:
    """It may be in OpenAI's form, or a bare function. The order of its fields stays, since templates print it."""
    tool = _from_json_string(listed, field)
    if isinstance(tool, dict) and "name" in tool and not tool.get("function"):
        function = {name: value for name, value in tool.items() if name not in ("type", "function")}
        tool = {"type": "function", "function": function}
    match tool:
        case {"function": {"parameters": str(parameters)} as function}:
            parameters = _from_json_string(parameters, f"{field}.function.parameters")
            return tool | {"function": function | {"parameters": parameters}}
    return tool  # the chat request's validation refuses what is no tool


def _from_json_string(value: Any, field: str) -> Any:
    """What a string holds as JSON, and None for an empty one. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"{field}: The string is not JSON, at character {error.pos + 1}: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InvalidRequest(f"{field}: The string's JSON is nested too deeply, or has too long a number.") from None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _refuse_fields(fields: dict[str, Any], refusals: dict[str, str], prefix: str) -> None:
    for name, value in fields.items():
        if name in refusals and value not in (None, "", []):
            raise InvalidRequest(f"{prefix}{name}: {refusals[name]}")
