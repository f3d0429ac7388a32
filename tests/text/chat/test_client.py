"""Tools, thinking and follow-ups, through the official client and a real server."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.files import ANSWERS, COUNT
from tests.support.server import user

OSLO, BOTH, THINK = "What is the weather in Oslo?", "Compare Oslo and Lima.", "Think, then add 2 and 3."


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("get_weather", city={"type": "string", "maxLength": 12})


class Weather(pydantic.BaseModel):
    city: str


class Sum(pydantic.BaseModel):
    total: Literal[4, 5, 6]


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def streamed(server, text, **fields):
    """The reply as the client's helper puts it together, and the deltas."""
    fields = {"model": server.model, "messages": user(text), "temperature": 0} | fields
    with server.openai.chat.completions.stream(**fields) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        return stream.current_completion_snapshot.choices[0], deltas


def whole(server, text, **fields):
    return server.chat(text, **fields).choices[0]


both_ways = pytest.mark.parametrize(
    "ask", [whole, lambda *given, **fields: streamed(*given, **fields)[0]], ids=["whole", "streamed"]
)


def test_a_round_trip_with_the_parse_helper(tiny_server):
    tools, messages = [openai.pydantic_function_tool(Weather, name="get_weather")], user(OSLO)
    asked = {"model": tiny_server.model, "temperature": 0, "tools": tools}
    [choice] = tiny_server.openai.chat.completions.parse(messages=messages, **asked).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.parsed_arguments == Weather(city="Oslo")
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "cold"}]
    [choice] = tiny_server.openai.chat.completions.parse(messages=messages, **asked).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is cold there today.")


@both_ways
def test_text_and_then_parallel_tool_calls(ask, tiny_server):
    choice = ask(tiny_server, BOTH, tools=[WEATHER])
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Checking both.")
    assert calls_of(choice.message) == [("get_weather", {"city": city}) for city in ("Oslo", "Lima")]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    single = ask(tiny_server, BOTH, tools=[WEATHER], parallel_tool_calls=False)
    assert calls_of(single.message) == [("get_weather", {"city": "Oslo"})]


def test_streamed_tool_calls_come_after_the_text_with_their_indices(tiny_server):
    _, deltas = streamed(tiny_server, BOTH, tools=[WEATHER])
    order = [
        call.index if call else "text"
        for each in deltas
        for call in [None] * bool(each.content) + (each.tool_calls or [])
    ]
    assert list(dict.fromkeys(order)) == ["text", 0, 1] and order[-2:] == [0, 1]


def test_long_arguments_arrive_as_they_are_written(tiny_server):
    text = "a long note " * 12
    choice, deltas = streamed(
        tiny_server, OSLO, tools=[tool("note", text={"const": text})], tool_choice="required", parallel_tool_calls=False
    )
    pieces = [call for delta in deltas for call in delta.tool_calls or ()]
    assert calls_of(choice.message) == [("note", {"text": text})]
    assert len(pieces) > 1 and [bool(piece.id or piece.function.name) for piece in pieces].count(True) == 1


@both_ways
def test_a_tool_call_that_is_cut_off_comes_back_as_text(ask, tiny_server):
    choice = ask(tiny_server, OSLO, tools=[WEATHER], max_tokens=tiny_server.chat(OSLO).usage.completion_tokens * 2 // 3)
    assert choice.finish_reason == "length" and not choice.message.tool_calls
    assert '"name"' in choice.message.content and ANSWERS[OSLO].startswith(choice.message.content)


def test_without_tools_a_tool_call_is_text(tiny_server):
    assert tiny_server.say(OSLO) == tiny_server.say(OSLO, tools=[WEATHER], tool_choice="none") == ANSWERS[OSLO]
    assert tiny_server.say(COUNT, tools=[WEATHER]) == ANSWERS[COUNT]


def test_a_required_and_a_named_tool_call_are_enforced(tiny_server):
    choice = whole(tiny_server, COUNT, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
    [(name, arguments)] = calls_of(choice.message)
    assert (name, list(arguments), choice.message.content) == ("get_weather", ["city"], None)
    tools, named = [WEATHER, tool("ring", loud={"type": "boolean"})], {"type": "function", "function": {"name": "ring"}}
    choice = whole(tiny_server, OSLO, tools=tools, tool_choice=named)
    assert calls_of(choice.message) in ([("ring", {"loud": loud})] for loud in (True, False))
    assert choice.finish_reason == "tool_calls"


@both_ways
def test_reasoning_that_the_template_never_mentions(ask, tiny_server):
    message = ask(tiny_server, THINK).message
    assert (message.reasoning_content, message.content) == ("Two and three make five.", "The sum is 5.")
    assert not hasattr(ask(tiny_server, COUNT).message, "reasoning_content")


def test_a_json_schema_on_a_model_that_thinks_first(tiny_server):
    parse = tiny_server.openai.chat.completions.parse
    message = (
        parse(model=tiny_server.model, messages=user(THINK), temperature=0, response_format=Sum).choices[0].message
    )
    assert message.reasoning_content == "Two and three make five." and isinstance(message.parsed, Sum)


def test_a_format_leaves_room_for_a_tool_call(tiny_server):
    format = {
        "type": "json_schema",
        "json_schema": {"name": "sum", "schema": Sum.model_json_schema() | {"additionalProperties": False}},
    }
    assert calls_of(whole(tiny_server, OSLO, tools=[WEATHER], response_format=format).message) == [
        ("get_weather", {"city": "Oslo"})
    ]
    assert Sum.model_validate_json(tiny_server.say(THINK, tools=[WEATHER], response_format=format))


def test_a_budget_ends_reasoning(tiny_server):
    choice = {"structured_outputs": {"choice": ["five"]}}
    message = whole(tiny_server, THINK, extra_body={"thinking_token_budget": 4} | choice).message
    assert message.content == "five" and "Two and three make".startswith(message.reasoning_content)
    message = whole(tiny_server, THINK, reasoning_effort="none", extra_body=choice).message
    assert message.content == "five" and not hasattr(message, "reasoning_content")


def test_a_final_message_is_continued(tiny_server):
    def continued(**begun):
        messages = [*user(THINK if "reasoning" in begun else COUNT), {"role": "assistant", **begun}]
        return whole(tiny_server, messages, extra_body={"continue_final_message": True}).message

    assert "one, two, three," + continued(content="one, two, three,").content == ANSWERS[COUNT]
    assert continued(content="").content == ANSWERS[COUNT]
    message = continued(reasoning="Two and")
    assert (message.reasoning_content, message.content) == (" three make five.", "The sum is 5.")


def test_messages_may_be_a_string(tiny_server):
    answer = tiny_server.post("chat/completions", messages=COUNT, temperature=0).json()
    assert answer["choices"][0]["message"]["content"] == ANSWERS[COUNT]


def test_a_follow_up_holds_the_tokens_that_were_generated(tiny_server):
    """At this temperature the tokens are random: many are not how their text is tokenized, and some are not UTF-8."""
    messages, expected = user("Hi"), []
    fields = {
        "temperature": 100,
        "max_tokens": 40,
        "logit_bias": dict.fromkeys("012", -100),
        "extra_body": {"return_token_ids": True},
    }
    for seed in range(3):
        answer = tiny_server.chat(messages, seed=seed, n=2, **fields)
        assert answer.prompt_token_ids[: len(expected)] == expected
        choice = answer.choices[seed % 2]
        whole_characters = choice.token_ids[:36]  # a client never sees part of a last character
        expected = answer.prompt_token_ids + whole_characters
        messages += [{"role": "assistant", "content": choice.message.content}, *user("More")]
    text = messages[1]["content"]
    assert "\ufffd" in text
    messages[1]["content"] = text[:-1] + "edited"
    edited = tiny_server.chat(messages, **fields).prompt_token_ids
    rendered = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    plain = tiny_server.complete(rendered + "<|im_start|>assistant\n", max_tokens=1, extra_body=fields["extra_body"])
    assert edited == plain.choices[0].prompt_token_ids


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("tools.0", {"tools": [{"type": "function"}]}),
        ("tools.0", {"tools": [{"function": {"name": "f", "parameters": "none"}}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tool_choice": "always", "tools": [WEATHER]}),
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "other"}}, "tools": [WEATHER]}),
        ("functions", {"functions": [WEATHER["function"]]}),
        ("reasoning_effort", {"reasoning_effort": "lots"}),
        ("thinking_token_budget", {"thinking_token_budget": -2}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"messages": []}}),
        ("messages", {"continue_final_message": True}),
        ("messages.0.content", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}),
    ],
)
def test_a_bad_value_names_its_field(field, fields, tiny_server):
    response = tiny_server.post("chat/completions", **{"messages": user(COUNT)} | fields)
    assert response.status_code == 400 and response.json()["error"]["message"].startswith(f"{field}: ")
