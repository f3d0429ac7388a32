"""However a data set stores a conversation with tools, it trains on the tokens of OpenAI's form."""

import io
import json

import pytest

from batching.api.openai.chat import ChatCompletionRequest
from batching.errors import InvalidRequest
from batching.finetune.data import read_chats
from batching.finetune.examples import reply_examples
from tests.support.chat import Script, model_with_markers, read
from tests.support.dialects import FUNCTION
from tests.support.finetune import lines

TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO, LIMA = ({"name": "get_weather", "arguments": {"city": city}} for city in ("Oslo", "Lima"))
RESULT = '{"sky": "grå"}'


@pytest.fixture(scope="module", params=["chatml", "qwen3.5", "mistral"])
def trained(request, tmp_path_factory):
    script = Script(model_with_markers(tmp_path_factory.mktemp("records") / "model"), request.param)

    def examples(record):
        [(_, body)] = read_chats(io.BytesIO(lines(record)), 1 << 20)
        weights = [message.get("weight") for message in body["messages"]]
        return list(reply_examples(ChatCompletionRequest(**body).translate(), weights, script.model, script.replies))

    return examples


def openai_form(*calls, **reply):
    listed = [{"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}} for call in calls]
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": listed, **reply},
        *[{"role": "tool", "content": RESULT}] * len(calls),
        {"role": "assistant", "content": "Grey."},
    ]
    return {"messages": messages, "tools": TOOLS}


def sharegpt(*turns):
    turns = [("human", "Weather?"), *turns, ("gpt", "Grey.")]
    conversations = [{"from": role, "value": value} for role, value in turns]
    return {"conversations": conversations, "tools": json.dumps([FUNCTION])}


def test_nested_fields_may_be_json_strings_and_functions_bare(trained):
    record = openai_form(OSLO)
    expected = trained(record)
    assert len(expected) == 2 and expected != trained(record | {"tools": []})
    flat = {"type": "function", **FUNCTION}
    with_string = FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}
    for tools in (json.dumps(TOOLS), [json.dumps(TOOLS[0])], [FUNCTION], json.dumps(FUNCTION), [flat], [with_string]):
        assert trained(record | {"tools": tools}) == expected, tools
    assert trained(record | {"messages": json.dumps(record["messages"]), "chat_template_kwargs": "{}"}) == expected
    assert trained(openai_form(OSLO, tool_calls=json.dumps([OSLO]))) == expected
    for nothing in ("", "[]", "null", None):
        assert trained(record | {"tools": nothing}) == trained(record | {"tools": []})


def test_sharegpt_s_turns_are_tool_calls_and_results(trained):
    oslo, lima = (("function_call", json.dumps(call)) for call in (OSLO, LIMA))
    seen = "observation", RESULT
    expected = trained(openai_form(OSLO))
    assert trained(sharegpt(oslo, seen)) == expected
    assert trained(sharegpt(("tool_call", OSLO), ("tool_response", json.loads(RESULT)))) == expected

    expected = trained(openai_form(OSLO, LIMA))
    assert trained(sharegpt(("function_call", json.dumps([OSLO, LIMA])), seen, seen)) == expected
    assert trained(sharegpt(oslo, lima, seen, seen)) == expected
    assert trained(sharegpt(("gpt", "I will look."), oslo, seen)) == trained(openai_form(OSLO, content="I will look."))


def test_a_template_without_tools_trains_the_call_as_it_is_served(tmp_path):
    script = Script(model_with_markers(tmp_path / "model"), "alpaca")
    chat = ChatCompletionRequest(**openai_form(OSLO)).translate()
    example = next(reply_examples(chat, [None] * len(chat.messages), script.model, script.replies))
    [span] = example.loss_spans
    reply = script.tokenizer.backend.decode(example.tokens[span.start : -1].tolist(), skip_special_tokens=False)
    assert read(script.prompt("Weather?", tools=TOOLS), [reply])[2] == [("get_weather", {"city": "Oslo"})]


def test_reasoning_may_come_before_the_tool_call():
    record = sharegpt(("function_call", f"<think>\nLook.\n</think>\n\n{json.dumps(OSLO)}"), ("observation", RESULT))
    [(_, body)] = read_chats(io.BytesIO(lines(record)), 1 << 20)
    reply = body["messages"][1]
    assert (reply["reasoning_content"], reply["tool_calls"][0]["function"]) == ("Look.", OSLO)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (openai_form(OSLO) | {"tools": "[{"}, "tools: The string is not JSON, at character 3"),
        (openai_form(OSLO) | {"tools": "[" * 100_000}, "tools: The string's JSON is nested too deeply"),
        (sharegpt(("function_call", "get_weather(Oslo)")), "messages.1: The string is not JSON"),
        (sharegpt(("function_call", '{"city": "Oslo"}')), "messages.1: A tool call must be"),
        (sharegpt(("function_call", "[]")), "messages.1: The turn has no tool call"),
        (sharegpt(("observation", None)), "messages.1: The message has no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_refused_by_its_line_and_field(record, cause):
    with pytest.raises(InvalidRequest, match=f"Line 1: {cause}"):
        list(read_chats(io.BytesIO(lines(record)), 1 << 20))
