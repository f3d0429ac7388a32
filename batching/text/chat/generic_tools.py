"""Writes tools, tool calls and their results into the messages' text, for a chat template that leaves them out."""

from collections.abc import Sequence
from itertools import groupby

from batching.text.chat.history import join_all, join_contents, to_json_text, without
from batching.text.parsers.tool_calls.base import ToolParser
from batching.types.conversation import Message, Tool

MARKERS = ("<tools>", "</tools>", "<tool_response>", "</tool_response>")


def describe_tools(tools: Sequence[Tool]) -> str:
    listed = "\n".join(map(to_json_text, tools))
    return f"# Tools\n\nThese functions are at your disposal:\n<tools>\n{listed}\n</tools>"


def describe_syntax(tool_parser: ToolParser) -> str:
    example = tool_parser.write_tool_call("function_name", {"argument_name": "value"})
    return f"Write each call to a function like this:\n{example}"


def extend_system_prompt(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": join_contents(messages[0]["content"], text)}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def write_tool_calls(tool_parser: ToolParser, messages: Sequence[Message]) -> list[Message]:
    """Each tool call goes into its message's text, as the model writes it."""
    written = []
    for message in messages:
        if "tool_calls" in message:
            functions = [tool_call["function"] for tool_call in message["tool_calls"]]
            text = "\n".join(tool_parser.write_tool_call(each["name"], each["arguments"]) for each in functions)
            message = without(message, "tool_calls") | {"content": join_contents(message["content"], text, "\n")}
        written.append(message)
    return written


def write_results(messages: Sequence[Message]) -> list[Message]:
    """Each run of results becomes one turn of the user's."""
    written: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            written.append(_as_user_message(list(run)))
        else:
            written += run
    return written


def write_stray_results(messages: Sequence[Message]) -> list[Message]:
    """A result that does not follow its tool call becomes the user's. The ids must have been linked."""
    written = []
    unanswered_ids: set[str] = set()
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") not in unanswered_ids:
            message = _as_user_message([message])
        if message["role"] == "tool":
            unanswered_ids.remove(message["tool_call_id"])
        else:
            unanswered_ids = {tool_call["id"] for tool_call in message.get("tool_calls", ())}
        written.append(message)
    return written


def _as_user_message(results: Sequence[Message]) -> Message:
    contents = [join_contents("<tool_response>\n", result["content"], "") for result in results]
    contents = [join_contents(content, "\n</tool_response>", "") for content in contents]
    return {"role": "user", "content": join_all(contents, "\n")}
