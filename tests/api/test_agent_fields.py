"""The fields and histories that agents and their proxies send, in each dialect that has them."""

import base64
import json

import pytest

from batching.api.common.billing_line import strip_billing_line
from batching.api.common.text_files import read_text_file
from tests.support.dialects import CITY, FUNCTION, REASONING, SUM, THINK, WEATHER, anthropic_client, ollama_client
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.server import serve, user

CHAT, RESPONSES, ANTHROPIC, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
CLOCK = {"name": "get_time", "description": "The time", "parameters": {"type": "object", "additionalProperties": False}}
TOOLS = {
    CHAT: [{"type": "function", "function": function} for function in (FUNCTION, CLOCK)],
    RESPONSES: [{"type": "function", **function} for function in (FUNCTION, CLOCK)],
    ANTHROPIC: [{"name": "get_weather", "description": FUNCTION["description"], "input_schema": CITY}],
    OLLAMA: [{"type": "function", "function": FUNCTION}],
}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def body_for(route, messages, **fields):
    return {"input" if route == RESPONSES else "messages": messages, "temperature": 0, "stream": False} | fields


@pytest.fixture
def prompt_of(tiny_server, monkeypatch):
    """The text that the model gets for a request."""
    requests, generate = [], tiny_server.engine.generate
    monkeypatch.setattr(tiny_server.engine, "generate", lambda request: requests.append(request) or generate(request))

    def prompt_of(route, messages, **fields):
        response = tiny_server.http.post(route, json=body_for(route, messages, max_tokens=1, **fields))
        assert response.status_code == 200, response.text
        return tiny_server.http.post("/detokenize", json={"tokens": requests[-1].prompt}).json()["prompt"]

    return prompt_of


def allowing(route, mode, *names):
    if route == RESPONSES:
        return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name} for name in names]}
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@BOTH_WAYS
@pytest.mark.parametrize(
    ("route", "choice"),
    [
        (CHAT, "none"),
        (RESPONSES, "none"),
        (ANTHROPIC, {"type": "none"}),
        (OLLAMA, "none"),
        (CHAT, allowing(CHAT, "auto", "get_time")),
        (RESPONSES, allowing(RESPONSES, "auto", "get_time")),
    ],
)
def test_a_narrower_choice_of_tools_keeps_the_prompt(route, choice, stream, prompt_of, script, tiny_server):
    fields = {"tools": TOOLS[route], "stream": stream}
    assert prompt_of(route, user(WEATHER), tool_choice=choice, **fields) == prompt_of(route, user(WEATHER), **fields)
    script('<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>')
    body = body_for(route, user(WEATHER), **fields)
    assert '"call_' in tiny_server.http.post(route, json=body).text
    assert '"call_' not in tiny_server.http.post(route, json=body | {"tool_choice": choice}).raise_for_status().text


def test_a_required_call_is_to_an_allowed_tool(tiny_server):
    fields = {"parallel_tool_calls": False, "temperature": 0}
    chat = tiny_server.chat(WEATHER, tools=TOOLS[CHAT], tool_choice=allowing(CHAT, "required", "get_time"), **fields)
    assert chat.choices[0].message.tool_calls[0].function.name == "get_time"
    choice = allowing(RESPONSES, "required", "get_time")
    response = tiny_server.openai.responses.create(input=WEATHER, tools=TOOLS[RESPONSES], tool_choice=choice, **fields)
    assert response.output[-1].name == "get_time"


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
@pytest.mark.parametrize(("names", "words"), [(["get_rich"], "get_rich"), ([], "allows no tool")])
def test_allowed_tools_must_be_tools(route, names, words, tiny_server):
    body = body_for(route, user("x"), tools=TOOLS[route], tool_choice=allowing(route, "required", *names))
    error = tiny_server.http.post(route, json=body).json()["error"]
    assert error["param"] == "tool_choice" and words in error["message"]


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", " "])
def test_a_cut_off_call_in_the_history_is_the_same_in_each_dialect(arguments, prompt_of, asked):
    function = {"name": "get_weather", "arguments": arguments}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    messages = [*user(WEATHER), call, {"role": "tool", "tool_call_id": "1", "content": "bad"}]
    items = [
        *user(WEATHER),
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": "bad"},
    ]
    assert prompt_of(CHAT, messages) == prompt_of(RESPONSES, items) == prompt_of(OLLAMA, messages)
    assert all(isinstance(each.messages[1]["tool_calls"][0]["function"]["arguments"], dict) for each in asked)


BILLING = "x-anthropic-billing-header: cc_version=2.1.9.e5; cc_entrypoint=cli; cch=a5145;"


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def system(content):
    return {"role": "system", "content": content}


@pytest.mark.parametrize("route", TOOLS)
def test_the_billing_line_is_dropped(route, prompt_of):
    forms = [[system(f"{BILLING}\nBe brief.")], [system(BILLING), system("Be brief.")]]
    if route != OLLAMA:
        forms.append([system(text_parts(BILLING, "Be brief."))])
    expected = prompt_of(route, [system("Be brief."), *user("x")])
    assert [prompt_of(route, [*form, *user("x")]) for form in forms] == [expected] * len(forms)
    assert BILLING in prompt_of(route, user(BILLING))


@pytest.mark.parametrize(
    ("route", "field"), [(RESPONSES, "instructions"), (ANTHROPIC, "system"), ("/api/generate", "system")]
)
def test_the_billing_line_is_dropped_from_a_system_field(route, field, prompt_of):
    fields = {field: f"{BILLING}\nBe brief."} | ({"prompt": "x"} if route == "/api/generate" else {})
    assert prompt_of(route, user("x"), **fields) == prompt_of(CHAT, [system("Be brief."), *user("x")])


@pytest.mark.parametrize(
    "line", [BILLING, BILLING + " ", BILLING[:-1] + "\r\n", "x-anthropic-billing-header: 123 4\n\n"]
)
def test_the_text_behind_the_billing_line_stays(line):
    assert strip_billing_line(line + "You are; a=b;\nkind.") == "You are; a=b;\nkind."


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize("route", [CHAT, RESPONSES, ANTHROPIC])
def test_text_parts_never_run_together(route, role, prompt_of):
    turn = {"role": role, "content": text_parts("Port 80", "80 requests failed")}
    separator = "\n\n" if role == "user" and route != CHAT else "\n"
    assert f"Port 80{separator}80 requests failed" in prompt_of(route, [*user("x"), turn, *user("x")])


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_text_parts_beside_an_image_do_not_either(route, tiny_server, asked):
    parts = [*text_parts("Port 80", "80"), {"type": "input_image", "image_url": "data:,"}]
    tiny_server.http.post(route, json=body_for(route, user(parts)))
    assert asked[0].messages[0]["content"][0]["text"].split() == ["Port", "80", "80"]


NOTES = base64.b64encode("Tromsø is cold.".encode()).decode()
NOTES_URL = f"data:text/plain;base64,{NOTES}"


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (CHAT, {"type": "file", "file": {"filename": "notes", "file_data": NOTES_URL}}),
        (RESPONSES, {"type": "input_file", "filename": "notes", "file_data": NOTES_URL}),
        (
            ANTHROPIC,
            {
                "type": "document",
                "title": "notes",
                "source": {"type": "base64", "media_type": "text/plain", "data": NOTES},
            },
        ),
        (
            ANTHROPIC,
            {"type": "document", "title": "notes", "source": {"type": "content", "content": "Tromsø is cold."}},
        ),
        (
            ANTHROPIC,
            {"type": "search_result", "title": "notes", "source": "x", "content": text_parts("Tromsø is cold.")},
        ),
    ],
)
def test_a_files_name_and_text_are_in_the_prompt(route, part, prompt_of):
    prompt = prompt_of(route, user([part]))
    assert "notes" in prompt and "Tromsø is cold." in prompt


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("data:,a=b%20%C3%B8_", "a=b ø_"),
        ("data:text/markdown;charset=ISO-8859-1;base64,+A==", "ø"),
        ("data:application/ld+json;base64,e3\n0=", "{}"),
        ("data:application/pdf;base64,e30=", None),
        ("data:text/plain;base64,+A==", None),
        ("data:text/plain;base64,!!!!", None),
        ("data:text/plain;charset=punycode,a", None),
        ("data:text/plain,100%", None),
        ("e30=", None),
    ],
)
def test_only_a_text_file_is_read(url, text):
    assert read_text_file(url) == text


def test_any_other_file_in_a_chat_is_refused(tiny_server):
    response = tiny_server.post("chat/completions", messages=user([{"type": "file", "file": {"file_id": "1"}}]))
    assert response.status_code == 400 and "text file" in response.text


@BOTH_WAYS
def test_a_chat_has_custom_tools(stream, tiny_server, script, asked):
    grammar = {"syntax": "lark", "definition": "a: b"}
    tool = {"type": "custom", "custom": {"name": "run_sql", "format": {"type": "grammar", "grammar": grammar}}}
    query = 'SELECT "a"\n' * 20
    script(f"<tool_call>\n{json.dumps({'name': 'run_sql', 'arguments': {'input': query}})}\n</tool_call>")
    answer = tiny_server.chat(
        "x", tools=[tool], tool_choice={"type": "custom", "custom": {"name": "run_sql"}}, stream=stream
    )
    messages = [chunk.choices[0].delta for chunk in answer] if stream else [answer.choices[0].message]
    [call] = [call.to_dict() for message in messages for call in message.tool_calls or ()]
    assert (call["type"], call["custom"]) == ("custom", {"name": "run_sql", "input": query})

    result = {"role": "tool", "tool_call_id": call["id"], "content": "1"}
    tiny_server.chat([*user("x"), {"role": "assistant", "tool_calls": [call]}, result], tools=[tool])
    assert asked[1].messages[1]["tool_calls"][0]["function"] == {"name": "run_sql", "arguments": {"input": query}}
    same_tool = {"type": "custom", "name": "run_sql", "format": {"type": "grammar", **grammar}}
    tiny_server.openai.responses.create(input="x", tools=[same_tool])
    assert asked[0].tools == asked[2].tools and asked[0].forced_tool == "run_sql"


def test_minus_one_is_no_limit_but_the_context():
    with serve(TINY, max_tokens=2, max_seq_len=64) as server:
        fields = {"ignore_eos": True, "max_tokens": -1}
        for route, body in {
            "/v1/completions": {"prompt": "x"},
            CHAT: {"messages": "x"},
            RESPONSES: {"input": "x", "max_tokens": None, "max_output_tokens": -1},
        }.items():
            assert server.http.post(route, json=fields | body).json()["usage"]["total_tokens"] == 64
        body = {"prompt": "x", "options": {"num_predict": -1}, "ignore_eos": True, "stream": False}
        assert len(server.http.post("/api/generate", json=body).json()["context"]) == 64


def test_ollamas_command_line_names_a_model_beside_an_empty_one(keyed_server):
    shown = keyed_server.by["ann"].post("/api/show", json={"model": "", "name": "b"}).json()
    assert shown["model_info"]["general.basename"].startswith("b")


@BOTH_WAYS
def test_a_chats_message_has_a_null_refusal(stream, tiny_server):
    answer = tiny_server.chat(COUNT, max_tokens=1, stream=stream)
    message = next(iter(answer)).choices[0].delta if stream else answer.choices[0].message
    assert message.to_dict()["refusal"] is None


def test_a_response_repeats_its_request(tiny_server):
    text = {"format": {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}}
    tools = [TOOLS[RESPONSES][0], TOOLS[RESPONSES][1] | {"strict": True}]
    fields = {"temperature": 0.5, "top_p": 0.9, "text": text}
    response = tiny_server.post("responses", input="x", max_output_tokens=1, tools=tools, **fields).json()
    assert {name: response[name] for name in fields} == fields
    assert [tool["strict"] for tool in response["tools"]] == [False, True]


@BOTH_WAYS
def test_anthropics_max_tokens_of_zero_fills_the_cache(stream, tiny_server):
    fields = {"model": tiny_server.model, "messages": user(COUNT * 5), "extra_body": {"cache_salt": f"zero {stream}"}}
    with anthropic_client(tiny_server) as client:
        if stream:
            with client.messages.stream(**fields, max_tokens=0) as events:
                warmed = events.get_final_message()
        else:
            warmed = client.messages.create(**fields, max_tokens=0)
        usage = client.messages.create(**fields, max_tokens=1).usage
    assert (warmed.content, warmed.usage.output_tokens, warmed.stop_reason) == ([], 0, "max_tokens")
    assert usage.input_tokens <= 16 < usage.cache_read_input_tokens


@pytest.mark.parametrize("num_ctx", [0, -1, 1])
def test_any_num_ctx_is_answered(num_ctx, tiny_server):
    answer = ollama_client(tiny_server).chat(
        tiny_server.model, user(COUNT), options={"num_ctx": num_ctx, "temperature": 0}
    )
    assert answer.message.content == ANSWERS[COUNT]


@BOTH_WAYS
def test_reasoning_stays_apart_after_an_ollama_context(stream, tiny_server, script):
    script(f"<think>\n{REASONING}\n</think>\n\n{SUM}")
    client = ollama_client(tiny_server)
    first = client.generate(tiny_server.model, THINK)
    answer = client.generate(tiny_server.model, THINK, context=first.context, stream=stream)
    lines = list(answer) if stream else [answer]
    assert "".join(line.thinking or "" for line in lines).strip() == REASONING
    assert "".join(line.response for line in lines) == SUM
    assert lines[-1].context[: len(first.context) + 1] == [*first.context, first.context[0]]
