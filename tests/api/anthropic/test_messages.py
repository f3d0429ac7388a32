"""/v1/messages, through Anthropic's client."""

import re
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.support.dialects import (
    CITY,
    COLD,
    COMPARE,
    LONG_ARGUMENTS,
    LONG_CALL,
    REASONING,
    SUM,
    THINK,
    WEATHER,
    anthropic_client,
)
from tests.support.files import ANSWERS, COUNT
from tests.support.server import user

TOOLS = [{"name": "get_weather", "description": "Today's weather", "input_schema": CITY}]


@pytest.fixture(scope="module")
def client(tiny_server):
    with anthropic_client(tiny_server) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client, tiny_server):
    def ask(messages, extra_body=None, **fields):
        fields = {"model": tiny_server.model, "max_tokens": 200} | fields
        fields["messages"] = user(messages) if isinstance(messages, str) else messages
        fields["extra_body"] = {"temperature": 0} | (extra_body or {})
        if request.param == "whole":
            return anthropic.types.Message.model_validate(client.messages.create(**fields).to_dict())
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_text_usage_and_count_tokens(ask, client, tiny_server):
    message, chat = ask("Greet the world."), tiny_server.chat("Greet the world.")
    assert (message.content[0].text, message.stop_reason) == (ANSWERS["Greet the world."], "end_turn")
    assert prompt_tokens(message) == chat.usage.prompt_tokens
    assert message.usage.output_tokens == chat.usage.completion_tokens
    fields = {"system": "Be brief.", "tools": TOOLS}
    counted = client.messages.count_tokens(model=tiny_server.model, messages=user(WEATHER), **fields)
    assert counted.input_tokens == prompt_tokens(ask(WEATHER, **fields)) > chat.usage.prompt_tokens


def test_stop_reasons(ask):
    assert ask(COUNT, max_tokens=2).stop_reason == "max_tokens"
    message = ask(COUNT, stop_sequences=["nine", ", three"])
    assert (message.content[0].text, message.stop_reason) == ("one, two", "stop_sequence")
    assert message.stop_sequence == ", three"


def test_a_final_assistant_message_is_continued(ask):
    message = ask([*user(COUNT), {"role": "assistant", "content": "one, two,"}])
    assert "one, two," + message.content[0].text == ANSWERS[COUNT]


def test_reasoning_is_a_block_and_goes_back_to_the_template(ask, asked):
    reasoning, text = content = ask(THINK, thinking={"type": "enabled", "budget_tokens": 1024}).content
    assert (reasoning.thinking.strip(), bool(reasoning.signature), text.text) == (REASONING, True, SUM)
    ask([*user(THINK), {"role": "assistant", "content": content}, *user(COUNT)], thinking={"type": "disabled"})
    assert [(each.reasoning_effort, each.reasoning_budget) for each in asked] == [("on", 1024), ("none", None)]
    assert asked[1].messages[1] == {"role": "assistant", "content": SUM, "reasoning_content": reasoning.thinking}


def test_tool_round_trip(ask):
    message = ask(WEATHER, tools=TOOLS)
    [call] = message.content
    assert (call.name, call.input, message.stop_reason) == ("get_weather", {"city": "Oslo"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "cold"}]}
    history = [*user(WEATHER), {"role": "assistant", "content": [call]}, *user([result])]
    assert ask(history, tools=TOOLS).content[0].text == COLD


def test_text_and_parallel_tool_calls(ask):
    text, oslo, lima = ask(COMPARE, tools=TOOLS).content
    assert (text.text.strip(), oslo.input, lima.input) == ("Checking both.", {"city": "Oslo"}, {"city": "Lima"})
    assert oslo.id != lima.id


def test_long_arguments_arrive_as_they_are_written(client, tiny_server, script):
    script(LONG_CALL)
    with client.messages.stream(model=tiny_server.model, max_tokens=999, messages=user(WEATHER), tools=TOOLS) as stream:
        assert sum(event.type == "input_json" for event in stream) > 2
        assert stream.get_final_message().content[0].input == LONG_ARGUMENTS


def test_a_named_tool_is_enforced(ask):
    pick = {"name": "pick", "input_schema": {"type": "object", "properties": {}, "additionalProperties": False}}
    choice = {"type": "tool", "name": "pick", "disable_parallel_tool_use": True}
    [call] = ask(COUNT, tools=[*TOOLS, pick], tool_choice=choice).content
    assert (call.name, call.input) == ("pick", {})


def test_the_parse_helper(client, tiny_server):
    class Pick(pydantic.BaseModel):
        planet: Literal["Mars", "Venus"]

    fields = {"model": tiny_server.model, "max_tokens": 99, "thinking": {"type": "disabled"}}
    message = client.messages.parse(messages=user(COUNT), output_format=Pick, extra_body={"temperature": 0}, **fields)
    assert isinstance(message.parsed_output, Pick)


def test_a_request_as_claude_code_sends_it(ask, asked, warnings):
    def send(billing):
        system = [f"x-anthropic-billing-header: cch={billing};", "You are helpful, and you answer in a few words."]
        return ask(
            [*user([{"type": "text", "text": COUNT}]), {"role": "system", "content": "Be brief."}],
            system=[{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
            tools=[{"type": "web_search_20250305", "name": "web_search"}],
            max_tokens=20_000,
            stop_sequences=list(" ,."),
            thinking={"type": "adaptive"},
            output_config={"effort": "xhigh"},
            extra_body={"context_management": {"edits": []}},
            extra_query={"beta": "true"},
        )

    first, second = send("1"), send("22222")
    assert prompt_tokens(first) == prompt_tokens(second) > 32 and second.usage.input_tokens <= 16
    assert (asked[0].reasoning_effort, asked[0].tools) == ("xhigh", ())
    assert warnings("context_management") == warnings("web_search") == 1


def test_a_result_comes_before_the_words_beside_it_and_a_pdf_in_it_does_not_end_the_conversation(ask, asked):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    found = {"type": "tool_reference", "tool_name": "look"}
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {"page": None}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [pdf, found]}
    ask([*user("Read."), {"role": "assistant", "content": [call]}, *user([result, {"type": "text", "text": COUNT}])])
    _, turn, answer, words = asked[0].messages
    assert turn["tool_calls"][0]["function"]["arguments"] == {"page": None}
    assert answer["content"] == "Error:\n\n[document left out]\n\nThe tool look can be called now."
    assert [words] == user(COUNT)
    with pytest.raises(anthropic.BadRequestError, match="document is not supported"):
        ask(user([pdf]))


def test_errors_have_anthropics_shape(ask, client):
    def error(kind, call):
        with pytest.raises(kind) as caught:
            call()
        assert caught.value.body["type"] == "error"
        return "{type}: {message}".format(**caught.value.body["error"])

    overflow = error(anthropic.BadRequestError, lambda: ask("x " * 3000))
    assert re.fullmatch(r"invalid_request_error: prompt is too long: \d{4} tokens > 2048 maximum", overflow)
    assert "messages.0.content.0" in error(anthropic.BadRequestError, lambda: ask(user([{"type": "text"}])))
    assert error(anthropic.NotFoundError, lambda: ask(COUNT, model="no")).startswith("not_found_error: The model 'no'")
    assert error(anthropic.NotFoundError, client.messages.batches.list) == "not_found_error: Not Found"
