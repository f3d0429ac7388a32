"""Tools for a chat template that has no place for them: they go into the messages' text, in Hermes' format."""

from collections.abc import Sequence

from batching.text.chat.history import join_contents, to_json_text
from batching.types.conversation import Message, Tool

MARKERS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_INSTRUCTIONS = """# Tools

These functions are at your disposal:
<tools>
{}
</tools>

Write each call to one of them like this:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def write_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Moves the tools into the system prompt, tool calls into their message's text, and results into a user's turn."""
    rewritten: list[Message] = []
    previous_role = ""
    for message in messages:
        if message["role"] == "tool":
            result = join_contents("<tool_response>", message["content"], "\n")
            result = join_contents(result, "</tool_response>", "\n")
            earlier_results = rewritten.pop()["content"] if previous_role == "tool" else ""
            rewritten.append({"role": "user", "content": join_contents(earlier_results, result, "\n")})
        else:
            rewritten.append(_write_tool_calls_as_text(message))
        previous_role = message["role"]
    if not tools:
        return rewritten

    has_system_prompt = bool(rewritten) and rewritten[0]["role"] == "system"
    system = rewritten.pop(0) if has_system_prompt else {"role": "system", "content": ""}
    instructions = _INSTRUCTIONS.format("\n".join(map(to_json_text, tools)))
    return [system | {"content": join_contents(system["content"], instructions)}, *rewritten]


def _write_tool_calls_as_text(message: Message) -> Message:
    rewritten = dict(message)
    for tool_call in rewritten.pop("tool_calls", ()):
        function = {key: tool_call["function"][key] for key in ("name", "arguments")}
        rewritten["content"] = join_contents(
            rewritten["content"], f"<tool_call>\n{to_json_text(function)}\n</tool_call>", "\n"
        )
    return rewritten
