"""/v1/responses, through OpenAI's client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.dialects import COLD, COMPARE, FUNCTION, LONG_ARGUMENTS, LONG_CALL, REASONING, SUM, THINK, WEATHER
from tests.support.files import ANSWERS, COUNT
from tests.support.server import user

TOOLS = [{"type": "function", **FUNCTION}]
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, tiny_server):
    """Every answer and event must fit the client's own types, which the client itself does not check."""

    def respond(input, **fields):
        fields = {"model": tiny_server.model, "input": input, "temperature": 0} | fields
        if request.param == "whole":
            return Response.model_validate(tiny_server.openai.responses.create(**fields).to_dict())
        events = [
            EVENTS.validate_python(e.to_dict()) for e in tiny_server.openai.responses.create(**fields, stream=True)
        ]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = "".join(event.delta for event in events if hasattr(event, "delta") and event.item_id == item.id)
            assert deltas == (getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text)
        return response

    return respond


def test_text_and_usage(respond, tiny_server):
    chat = tiny_server.chat("Greet the world.")
    response = respond("Greet the world.")
    assert (response.output_text, response.status) == (ANSWERS["Greet the world."], "completed")
    usage = response.usage
    assert (usage.input_tokens, usage.total_tokens) == (chat.usage.prompt_tokens, chat.usage.total_tokens)


def test_a_reply_that_is_cut_short_is_incomplete(respond):
    response = respond(COUNT, max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.usage.output_tokens) == ("incomplete", 3)


def test_reasoning_is_an_item_and_goes_back_to_the_template(respond, asked):
    response = respond(THINK, reasoning={"effort": "high"})
    assert (response.output[0].content[0].text.strip(), response.output_text) == (REASONING, SUM)
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    respond([*user(THINK), *response.output, *user(COUNT)])
    turn = asked[1].messages[1]
    assert (asked[0].reasoning_effort, turn["reasoning_content"].strip(), turn["content"]) == ("high", REASONING, SUM)


def test_tool_round_trip(respond):
    [call] = respond(WEATHER, tools=TOOLS).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "cold"}
    assert respond([*user(WEATHER), call, result], tools=TOOLS).output_text == COLD


def test_text_and_parallel_tool_calls_go_back_as_one_turn(respond, asked):
    text, *calls = output = respond(COMPARE, tools=TOOLS).output
    assert text.content[0].text.strip() == "Checking both."
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "cold"} for call in calls]
    respond([*user(COMPARE), *output, *results], tools=TOOLS, max_output_tokens=1)
    _, turn, *answers = asked[1].messages
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert [call["id"] for call in turn["tool_calls"]] == [answer["tool_call_id"] for answer in answers]


def test_the_stream_helper(tiny_server):
    with tiny_server.openai.responses.stream(model=tiny_server.model, input=COMPARE, tools=TOOLS, temperature=0) as s:
        snapshots = [event.snapshot for event in s if event.type == "response.function_call_arguments.delta"]
        assert [item.type for item in s.get_final_response().output] == ["message", "function_call", "function_call"]
    assert json.loads(snapshots[-1]) == {"city": "Lima"}


def test_long_arguments_arrive_as_they_are_written_and_a_broken_tool_call_is_incomplete(tiny_server, script):
    def stream():
        return list(tiny_server.openai.responses.create(input=WEATHER, tools=TOOLS, stream=True))

    script(LONG_CALL)
    deltas = [event.delta for event in stream() if event.type == "response.function_call_arguments.delta"]
    assert len(deltas) > 2 and json.loads("".join(deltas)) == LONG_ARGUMENTS
    script(LONG_CALL[:-30])
    call, text = stream()[-1].response.output
    assert (call.status, text.content[0].text) == ("incomplete", LONG_CALL[:-30])


def test_the_parse_helper(tiny_server):
    class Pick(pydantic.BaseModel):
        planet: Literal["Mars", "Venus"]

    response = tiny_server.openai.responses.parse(model=tiny_server.model, input=COUNT, text_format=Pick, temperature=0)
    assert isinstance(response.output_parsed, Pick)


def test_a_named_tool_is_enforced(respond):
    pick = {"type": "function", "name": "pick", "parameters": {"properties": {}, "additionalProperties": False}}
    output = respond(COUNT, tools=[*TOOLS, pick], tool_choice={"type": "function", "name": "pick"}).output
    assert output[0].name == "pick"


def test_allowed_tools_are_the_only_callable_ones(respond, asked):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "get_weather"}]}
    respond(WEATHER, tools=[{"type": "function", "name": "other"}, *TOOLS], tool_choice=choice)
    assert asked[0].callable_tools == ({"type": "function", "function": FUNCTION},)


def test_namespaces_are_flattened_and_restored_and_hosted_tools_skipped(respond, script, asked, warnings):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": TOOLS}]
    script('<tool_call>\n{"name": "mcp__sky__get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>')
    [call] = respond(WEATHER, tools=tools).output
    assert (call.namespace, call.name) == ("mcp__sky__", "get_weather")
    respond(
        [*user(WEATHER), call, {"type": "function_call_output", "call_id": call.call_id, "output": ""}], tools=tools
    )
    [offered], [called] = asked[1].tools, asked[1].messages[1]["tool_calls"]
    assert offered["function"]["name"] == called["function"]["name"] == "mcp__sky__get_weather"
    assert warnings("web_search") == 1


def test_a_custom_tool_takes_free_text(respond, script, asked):
    patch = '*** Begin Patch\n+say "hi"\n*** End Patch'
    tools = [{"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}]
    script(f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': {'input': patch}})}\n</tool_call>")
    [call] = respond("Edit.", tools=tools).output
    assert (call.type, call.input) == ("custom_tool_call", patch)
    respond([*user("Edit."), call, {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}])
    assert "a: b" in asked[0].tools[0]["function"]["description"]
    assert asked[1].messages[1]["tool_calls"][0]["function"]["arguments"] == {"input": patch}


def test_a_request_as_codex_sends_it(respond, asked, warnings):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    items = [message("developer", "Be brief."), {"type": "web_search_call", "id": "1"}, message("user", COUNT)]
    for _ in range(2):
        respond(items, instructions="Hi.", store=False, prompt_cache_key="k", reasoning=None, max_output_tokens=1)
    assert [tuple(each.values()) for each in asked[0].messages] == [
        ("system", "Hi."),
        ("system", "Be brief."),
        ("user", COUNT),
    ]
    assert warnings("prompt_cache_key") == warnings("web_search_call") == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "not found"),
        ({"background": True}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "No stored response"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "needs call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]}, "input_file"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs schema"),
        ({"tool_choice": {"type": "web_search"}}, "function"),
        ({"max_output_tokens": 0}, "greater"),
    ],
)
def test_a_bad_request_names_its_field(respond, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        respond(**{"input": COUNT} | fields)
    assert [caught.value.param] == list(fields)


def test_an_overflow_comes_before_any_stream(respond):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as caught:
        respond("x " * 3000)
    assert caught.value.code == "context_length_exceeded"
