"""What models really write as tool calls reaches each official client as the same calls, streamed or not."""

import json

import pytest

from batching.checkpoint.source import open_source
from batching.types.request import Delta
from tests.support.dialects import anthropic_client, ollama_client
from tests.support.files import TINY
from tests.support.server import serve, user

PROPERTIES = {"path": {"type": "string"}, "content": {"type": "string"}, "folders": {"type": "array"}}
SCHEMA = {"type": "object", "$ref": "#/$defs/file", "$defs": {"file": {"type": "object", "properties": PROPERTIES}}}
FUNCTION = {"name": "write_file", "description": "Writes a file", "parameters": SCHEMA}
FLAT_FUNCTION = FUNCTION | {"parameters": {"type": "object", "properties": PROPERTIES}}
ANSWER = "So.\n</think>\n\n"  # the template opens the reasoning
INNER_TAG = "End each value with </parameter> and go on."


def xml(name="write_file", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def chat(server, stream):
    fields = {"model": server.model, "messages": user("Go."), "tools": [{"type": "function", "function": FUNCTION}]}
    if stream:
        chunks = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**fields, stream=True)]
        pieces = [piece for chunk in chunks for piece in chunk.delta.tool_calls or ()]
        arguments = "".join(piece.function.arguments for piece in pieces)
        return [json.loads(arguments)] if chunks[-1].finish_reason == "tool_calls" else []
    message = server.openai.chat.completions.create(**fields).choices[0].message
    return [json.loads(call.function.arguments) for call in message.tool_calls or ()]


def responses(server, stream):
    answer = server.openai.responses.create(input="Go.", tools=[{"type": "function", **FUNCTION}], stream=stream)
    items = [event.item for event in answer if event.type == "response.output_item.done"] if stream else answer.output
    return [json.loads(item.arguments) for item in items if (item.type, item.status) == ("function_call", "completed")]


def anthropic(server, stream):
    fields = {"model": server.model, "messages": user("Go."), "max_tokens": 300}
    tools = [{"name": "write_file", "input_schema": SCHEMA}]
    messages = anthropic_client(server).messages
    if stream:
        with messages.stream(**fields, tools=tools) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**fields, tools=tools)
    return [block.input for block in message.content if block.type == "tool_use" and message.stop_reason == "tool_use"]


def ollama(server, stream):
    tools = [{"type": "function", "function": FLAT_FUNCTION}]  # its client drops a `$ref`
    answer = ollama_client(server).chat(server.model, user("Go."), tools=tools, stream=stream)
    lines = answer if stream else [answer]
    return [call.function.arguments for line in lines for call in line.message.tool_calls or ()]


@pytest.fixture(scope="module")
def server():
    with serve(TINY, template="qwen3.5", stream_interval=0, max_seq_len=4096, allow_untrained_context=True) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("ask", [chat, responses, anthropic, ollama])
@pytest.mark.parametrize(
    ("reply", "allowed"),
    [
        pytest.param("I will write.\n" + xml(path="a"), [[{"path": "a"}]], id="in unclosed reasoning"),
        pytest.param(
            ANSWER + xml(path="a.txt", content="hi").replace("</parameter>\n", "", 1),
            [[{"path": "a.txt", "content": "hi"}], []],
            id="a missing closing tag",
        ),
        pytest.param(ANSWER + xml(content=INNER_TAG), [[{"content": INNER_TAG}]], id="an inner closing tag"),
        pytest.param(f"{ANSWER}Like so:\n```\n{xml('example_function', a=1)}\n```", [[]], id="an example"),
        pytest.param(f"{ANSWER}Like so:\n```\n{xml(path='a')}\n```", [[]], id="a quoted call"),
        pytest.param(f"{ANSWER}Like so:\n{xml('example_function', path='a')}", [[]], id="an unquoted example"),
        pytest.param(
            ANSWER + xml("made_up", path="a"), [[{"path": "a"}]], id="a made-up tool, for the client to refuse"
        ),
        pytest.param(ANSWER + xml(folders=["src", "docs"]), [[{"folders": ["src", "docs"]}]], id="Python literals"),
        pytest.param(ANSWER + xml('"write_file"', **{'"path"': "a"}), [[{"path": "a"}]], id="quoted names"),
        pytest.param(ANSWER + xml(path=10115), [[{"path": "10115"}]], id="a string of digits"),
        pytest.param(ANSWER + xml(content="word " * 60)[:-60], [[]], id="broken off after it began to stream"),
    ],
)
def test_the_client_gets_the_calls_that_were_meant_or_none(reply, allowed, ask, stream, server, monkeypatch):
    async def generate(request):
        for token in open_source(TINY).tokenizer().encode(reply).ids:
            yield Delta((token,), (), 0, None)
        yield Delta((2,), (), 0, "stop")

    monkeypatch.setattr(server.engine, "generate", generate)
    assert ask(server, stream) in allowed
