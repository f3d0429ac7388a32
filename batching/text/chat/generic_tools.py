"""Tools for a chat template that has no place for them: they go into the messages' text, in Hermes' syntax."""

from collections.abc import Sequence

from batching.text.chat.history import as_text, joined
from batching.types.conversation import Message, Tool

MARKS = "<tools></tools><tool_call></tool_call><tool_response></tool_response>"
_OFFER = """# Tools

These functions are at your disposal:
<tools>
{}
</tools>

Write each call to one of them like this:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    written: list[Message] = []
    previous_role = ""
    for message in messages:
        if message["role"] == "tool":
            result = joined(joined("<tool_response>", message["content"], "\n"), "</tool_response>", "\n")
            earlier = written.pop()["content"] if previous_role == "tool" else ""
            written.append({"role": "user", "content": joined(earlier, result, "\n")})
        else:
            written.append(_with_calls_as_text(message))
        previous_role = message["role"]
    if not tools:
        return written
    system = written.pop(0) if written and written[0]["role"] == "system" else {"role": "system", "content": ""}
    offer = _OFFER.format("\n".join(map(as_text, tools)))
    return [system | {"content": joined(system["content"], offer)}, *written]


def _with_calls_as_text(message: Message) -> Message:
    content = message["content"]
    for call in message.get("tool_calls", ()):
        function = {key: call["function"][key] for key in ("name", "arguments")}
        content = joined(content, f"<tool_call>\n{as_text(function)}\n</tool_call>", "\n")
    return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}
