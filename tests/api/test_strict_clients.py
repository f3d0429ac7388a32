"""Every dialect's replies and stream events fit the types of its official client."""

import json

import anthropic
import openai
import pytest
from openai.types import Completion

from batching.errors import QueueFull, TimedOut
from batching.types.request import Delta
from tests.support.dialects import (
    CITY,
    COMPARE,
    FUNCTION,
    LONG_CALL,
    REASONING,
    SUM,
    THINK,
    ollama_client,
)
from tests.support.files import ANSWERS, COUNT
from tests.support.server import user

CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
ANTHROPIC_TOOLS = [{"name": "get_weather", "description": FUNCTION["description"], "input_schema": CITY}]

# The question, whether it has tools, its limit in tokens, and words that the reply must have.
KINDS_OF_REPLY = pytest.mark.parametrize(
    ("question", "has_tools", "limit", "words"),
    [
        pytest.param(COUNT, False, 200, [ANSWERS[COUNT]], id="text"),
        pytest.param(THINK, False, 200, [REASONING, SUM], id="reasoning"),
        pytest.param(COMPARE, True, 200, ["Checking both.", "Oslo", "Lima"], id="tool calls"),
        pytest.param(COUNT, False, 3, [ANSWERS[COUNT][:2]], id="cut in text"),
        pytest.param(THINK, False, 8, [REASONING[:2]], id="cut in reasoning"),
    ],
)
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def strict_openai(tiny_server):
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none", _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def strict_anthropic(tiny_server):
    with anthropic.Anthropic(base_url=tiny_server.url, api_key="none", _strict_response_validation=True) as client:
        yield client


def strings_under(keys, value):
    """All strings in this JSON value that have one of these keys, joined."""
    if isinstance(value, list):
        return "".join(strings_under(keys, item) for item in value)
    if not isinstance(value, dict):
        return ""
    strings = [
        item if key in keys and isinstance(item, str) else strings_under(keys, item) for key, item in value.items()
    ]
    return "".join(strings)


def check_words(answer, stream, keys, words):
    objects = list(answer) if stream else [answer]
    said = strings_under(keys, [each.model_dump() for each in objects])
    assert all(word in said for word in words), said
    return objects


@KINDS_OF_REPLY
@BOTH_WAYS
def test_chat(question, has_tools, limit, words, stream, strict_openai, tiny_server):
    answer = strict_openai.chat.completions.create(
        model=tiny_server.model,
        messages=user(question),
        tools=CHAT_TOOLS * has_tools,
        max_tokens=limit,
        temperature=0,
        logprobs=True,
        top_logprobs=2,
        stream=stream,
        stream_options={"include_usage": True},
    )
    *_, last = check_words(answer, stream, {"content", "reasoning_content", "arguments"}, words)
    assert last.usage.completion_tokens > 0


@BOTH_WAYS
def test_completions(stream, strict_openai, tiny_server):
    fields = {"model": tiny_server.model, "prompt": "one, two", "max_tokens": 4, "logprobs": 2, "temperature": 0}
    if stream:  # the client's type has no room for the null `finish_reason` of a chunk
        chunks = [chunk.to_dict() for chunk in tiny_server.openai.completions.create(**fields, stream=True)]
        for chunk in chunks[:-1]:
            chunk["choices"][0]["finish_reason"] = "stop"
        answers = [Completion.model_validate(chunk) for chunk in chunks]
    else:
        answers = [strict_openai.completions.create(**fields)]
    assert sum(len(answer.choices[0].logprobs.tokens) for answer in answers) == 4


@KINDS_OF_REPLY
@BOTH_WAYS
def test_responses(question, has_tools, limit, words, stream, strict_openai):
    fields = {"tools": RESPONSES_TOOLS * has_tools, "max_output_tokens": limit, "temperature": 0, "stream": stream}
    answer = strict_openai.responses.create(input=question, **fields)
    *_, last = check_words(answer, stream, {"text", "arguments"}, words)
    response = last.response if stream else last
    assert strict_openai.responses.retrieve(response.id) == response


@BOTH_WAYS
@pytest.mark.parametrize(
    "fields",
    [
        {"text": {"format": {"type": "json_schema", "schema": CITY}}},
        {"text": {"format": {"type": "json_object"}}, "reasoning": {"effort": "turbo"}},
        {"tools": [{"type": "namespace", "name": "sky", "tools": RESPONSES_TOOLS}, {"type": "web_search"}]},
        {"tools": [{"type": "custom", "name": "sql"}], "tool_choice": {"type": "custom", "name": "sql"}},
        {"tools": RESPONSES_TOOLS, "tool_choice": {"type": "allowed_tools", "tools": RESPONSES_TOOLS}},
    ],
)
def test_a_response_fills_in_what_its_request_left_out(fields, stream, strict_openai):
    answer = strict_openai.responses.create(input=COUNT, max_output_tokens=1, stream=stream, **fields)
    response = list(answer)[-1].response if stream else answer
    assert response.status == "incomplete"


@pytest.mark.parametrize(("error", "code"), [(TimedOut, "server_error"), (QueueFull, "rate_limit_exceeded")])
def test_a_response_that_fails_midway(error, code, strict_openai, tiny_server, monkeypatch):
    async def generate(request):
        yield Delta((70,), (), 0, None)
        raise error("The cause.")

    monkeypatch.setattr(tiny_server.engine, "generate", generate)
    *_, last = strict_openai.responses.create(input=COUNT, stream=True)
    assert (last.type, last.response.error.code, last.response.error.message) == ("response.failed", code, "The cause.")


@KINDS_OF_REPLY
@BOTH_WAYS
def test_anthropic(question, has_tools, limit, words, stream, strict_anthropic, tiny_server):
    fields = {"tools": ANTHROPIC_TOOLS * has_tools, "max_tokens": limit, "extra_body": {"temperature": 0}}
    answer = strict_anthropic.messages.create(model=tiny_server.model, messages=user(question), stream=stream, **fields)
    check_words(answer, stream, {"text", "thinking", "partial_json", "city"}, words)


@KINDS_OF_REPLY
@BOTH_WAYS
def test_ollama(question, has_tools, limit, words, stream, tiny_server):
    """Its client always validates."""
    client = ollama_client(tiny_server)
    fields = {
        "options": {"temperature": 0, "num_predict": limit},
        "logprobs": True,
        "top_logprobs": 2,
        "stream": stream,
    }
    answer = client.chat(tiny_server.model, user(question), tools=CHAT_TOOLS * has_tools, **fields)
    assert check_words(answer, stream, {"content", "thinking", "city"}, words)[-1].done
    if not has_tools:
        answer = client.generate(tiny_server.model, question, **fields)
        assert check_words(answer, stream, {"response", "thinking"}, words)[-1].context


SHORT_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Lima"}}\n</tool_call>\n'
MALFORMED_CALL = LONG_CALL.replace('"}}', '"} oops }')


@pytest.fixture(
    params=[(LONG_CALL[:-30], 0), (MALFORMED_CALL, 0), (SHORT_CALL + MALFORMED_CALL, 1)],
    ids=["cut off", "malformed", "after a whole call"],
)
def whole_calls(request, script):
    """Has the model break off a call that is long enough to be streamed. It is the count of whole calls before it."""
    reply, count = request.param
    script(reply)
    return count


def count_json(texts):
    count = 0
    for text in texts:
        try:
            json.loads(text)
        except ValueError:
            continue
        count += 1
    return count


def test_a_broken_call_is_not_runnable_in_a_chat(whole_calls, strict_openai, tiny_server):
    fields = {"model": tiny_server.model, "messages": user("x"), "tools": CHAT_TOOLS}
    choices = [chunk.choices[0] for chunk in strict_openai.chat.completions.create(**fields, stream=True)]
    arguments = {}
    for call in (call for choice in choices for call in choice.delta.tool_calls or ()):
        arguments[call.index] = arguments.get(call.index, "") + call.function.arguments
    assert (len(arguments), count_json(arguments.values())) == (whole_calls + 1, whole_calls)
    assert choices[-1].finish_reason == "length"
    assert len(strict_openai.chat.completions.create(**fields).choices[0].message.tool_calls or ()) == whole_calls


def test_a_broken_call_is_not_runnable_in_a_response(whole_calls, strict_openai):
    events = list(strict_openai.responses.create(input="x", tools=RESPONSES_TOOLS, stream=True))
    calls = [item for item in events[-1].response.output if item.type == "function_call"]
    assert [call.status for call in calls] == ["completed"] * whole_calls + ["incomplete"]
    assert count_json(call.arguments for call in calls) == whole_calls
    assert sum(event.type == "response.function_call_arguments.done" for event in events) == whole_calls
    assert events[-1].type == "response.incomplete"


def test_a_broken_call_is_not_runnable_in_an_anthropic_message(whole_calls, strict_anthropic, tiny_server):
    fields = {"model": tiny_server.model, "messages": user("x"), "tools": ANTHROPIC_TOOLS, "max_tokens": 999}
    arguments = {}
    with strict_anthropic.messages.stream(**fields) as stream:
        for event in stream:
            if event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                arguments[event.index] = arguments.get(event.index, "") + event.delta.partial_json
        assert stream.get_final_message().stop_reason == "max_tokens"
    assert count_json(arguments.values()) == whole_calls
    assert sum(block.type == "tool_use" for block in strict_anthropic.messages.create(**fields).content) == whole_calls


def test_anthropics_eager_tool_runner_leaves_a_broken_call_alone(whole_calls, strict_anthropic, tiny_server):
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str = "nowhere") -> str:
        """Today's weather"""
        cities.append(city)
        return "cold"

    fields = {"model": tiny_server.model, "messages": user("x"), "max_tokens": 999, "max_iterations": 1}
    runner = strict_anthropic.beta.messages.tool_runner(
        **fields, tools=[get_weather], stream=True, run_tools_eagerly=True
    )
    for stream in runner:
        assert list(stream)
    assert cities == ["Lima"] * whole_calls


def test_an_anthropic_tool_can_ask_for_whole_calls(whole_calls, strict_anthropic, tiny_server):
    tools = [ANTHROPIC_TOOLS[0] | {"eager_input_streaming": False}]
    with strict_anthropic.messages.stream(
        model=tiny_server.model, messages=user("x"), tools=tools, max_tokens=999
    ) as stream:
        assert sum(block.type == "tool_use" for block in stream.get_final_message().content) == whole_calls


def test_a_broken_call_never_reaches_ollamas_client(whole_calls, tiny_server):
    lines = ollama_client(tiny_server).chat(tiny_server.model, user("x"), tools=CHAT_TOOLS, stream=True)
    assert sum(len(line.message.tool_calls or ()) for line in lines) == whole_calls


def test_a_broken_call_to_a_custom_tool_is_only_text(script, strict_openai, tiny_server):
    script(reply := LONG_CALL.replace("city", "input")[:-30])
    events = list(
        strict_openai.responses.create(input="x", tools=[{"type": "custom", "name": "get_weather"}], stream=True)
    )
    assert [item.type for item in events[-1].response.output] == ["message"]
    assert events[-1].response.output_text == reply
    chunks = tiny_server.chat("x", tools=[{"type": "custom", "custom": {"name": "get_weather"}}], stream=True)
    assert not any(chunk.choices[0].delta.tool_calls for chunk in chunks)
