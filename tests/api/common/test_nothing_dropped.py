"""What a request asks for is done, or refused by name."""

import base64
import json

import pytest

from batching.text.reply_generator import ReplyGenerator
from tests.support.files import ANSWERS, COUNT
from tests.support.server import serve, user
from tests.support.vision import data_url, file_of, picture, vision_model

URL, BASE64 = data_url(picture()), base64.b64encode(file_of(picture())).decode()
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
QUESTIONS = {
    "/v1/chat/completions": {"messages": user(COUNT)},
    "/v1/completions": {"prompt": "x"},
    "/v1/responses": {"input": COUNT},
    "/v1/messages": {"messages": user(COUNT)},
    "/api/chat": {"messages": user(COUNT), "stream": False},
    "/api/generate": {"prompt": COUNT, "stream": False},
}


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory):
    vision_model(folder := tmp_path_factory.mktemp("vision_server"))
    with serve(folder) as server:
        yield server


def requests_of(server, monkeypatch):
    seen, generate = [], server.engine.generate
    monkeypatch.setattr(server.engine, "generate", lambda request: seen.append(request) or generate(request))
    return seen


def turn(role, **fields):
    return {"messages": [{"role": role, **fields}, *user("x")[: role != "user"]]}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", turn("user", content=[{"type": "image_url", "image_url": {"url": URL}, "text": ""}])),
        ("/v1/chat/completions", turn("user", content=[{"image_url": URL, "text": "Without a type."}])),
        ("/v1/chat/completions", turn("user", content="x", images=[BASE64])),
        ("/v1/chat/completions", turn("user", images=[{"type": "image_url", "image_url": {"url": URL}}])),
        ("/v1/chat/completions", turn("system", content=[{"type": "image_url", "image_url": URL}])),
        ("/v1/responses", {"input": user([{"type": "input_image", "image_url": URL, "text": ""}])}),
        (
            "/v1/responses",
            {"input": turn("assistant", content=[{"type": "input_image", "image_url": URL}])["messages"]},
        ),
        ("/v1/messages", turn("user", content=[BLOCK | {"text": ""}])),
        ("/v1/messages", turn("assistant", content=[BLOCK])),
        (
            "/v1/messages",
            turn("user", content=[{"type": "document", "source": {"type": "content", "content": [BLOCK]}}]),
        ),
    ],
)
def test_the_model_sees_an_image_wherever_it_is(route, body, vision_server, monkeypatch):
    requests = requests_of(vision_server, monkeypatch)
    vision_server.http.post(route, json=body | {"max_tokens": 1}).raise_for_status()
    assert len(requests[0].images) == 1


@pytest.mark.parametrize(("route", "field"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input")])
def test_a_text_in_an_images_part_is_kept(route, field, vision_server, asked):
    part = {"type": "input_image", "image_url": URL, "text": "A caption."}
    vision_server.http.post(route, json={field: user([part]), "max_tokens": 1}).raise_for_status()
    image, text = asked[0].messages[0]["content"]
    assert (image["type"], text) == ("image", {"type": "text", "text": "A caption."})


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("/v1/messages", {"system": [BLOCK]}, "system"),
        ("/v1/chat/completions", turn("user", content="x", images=[BASE64]), "takes only text"),
        ("/v1/chat/completions", turn("system", content=[{"type": "image_url", "image_url": URL}]), "takes only text"),
        ("/v1/chat/completions", turn("user", content=[{"type": "input_audio", "text": ""}]), "input_audio"),
        ("/v1/chat/completions", turn("user", content=[{"type": "image_url", "text": "x"}]), "image_url"),
        ("/v1/chat/completions", turn("user", content="x", audio={"id": "1"}), "audio"),
        ("/v1/chat/completions", {"truncate_prompt_tokens": 10}, "truncate_prompt_tokens"),
        ("/v1/chat/completions", {"modalities": ["text", "audio"]}, "modalities"),
        ("/v1/chat/completions", {"echo": True}, "echo"),
        ("/v1/completions", {"tools": [{"function": {"name": "f"}}]}, "tools"),
        ("/v1/completions", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("/v1/completions", {"truncate_prompt_tokens": 5, "suffix": "x"}, "truncate_prompt_tokens"),
        ("/v1/completions", {"allowed_token_ids": [384]}, "allowed_token_ids"),
        ("/v1/responses", {"input": user([{"type": "input_file", "text": ""}])}, "input_file"),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("/v1/responses", {"top_logprobs": 2}, "top_logprobs"),
        ("/v1/responses", {"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "guided_regex"),
        ("/v1/messages", {"n": 2}, "n: "),
        ("/api/chat", {"images": [BASE64]}, "images"),
        ("/api/chat", {"options": {"mirostat": 2}}, "mirostat"),
        ("/api/chat", {"tool_choice": "required"}, "tool_choice"),
        ("/api/generate", {"suffix": "x", "system": "x"}, "suffix"),
        *((route, {name: "x"}, name) for route in QUESTIONS for name in ("chat_template", "documents", "mirostat")),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(route, body, name, tiny_server):
    response = tiny_server.http.post(route, json=QUESTIONS[route] | body)
    assert response.status_code == 400 and name in response.text, response.text


@pytest.mark.parametrize("route", QUESTIONS)
def test_hints_unknown_fields_and_features_that_are_off_are_accepted(route, tiny_server):
    off = {"mirostat": 0, "n": 1, "echo": False, "documents": [], "template": "", "modalities": ["text"]}
    hints = {"prediction": {"content": "x"}, "user": "ann", "verbosity": "low", "invented": 1, "num_predict": -1}
    assert tiny_server.http.post(route, json=QUESTIONS[route] | off | hints).status_code == 200


@pytest.mark.parametrize("route", QUESTIONS)
def test_every_dialect_takes_the_fields_that_steer_a_reply(route, tiny_server, monkeypatch):
    requests = requests_of(tiny_server, monkeypatch)
    fields = {"seed": 7, "max_tokens": 9, "min_tokens": 3, "stop_token_ids": [9], "top_k": 4, "stop": "zz"}
    response = tiny_server.http.post(route, json=QUESTIONS[route] | fields | {"allowed_token_ids": [67]})
    [request] = requests
    assert "a" * 9 in response.text and request.sampling.stop == ("zz",)
    assert (request.seed, request.constraint.min_tokens, request.sampling.top_k, 9 in request.end_tokens) == (
        7,
        3,
        4,
        True,
    )


def test_only_allowed_tokens_come(tiny_server):
    fields = {"prompt": "x", "max_tokens": 40, "temperature": 50, "seed": 0, "return_token_ids": True}
    [choice] = tiny_server.post("completions", allowed_token_ids=[70, 71], **fields).json()["choices"]
    assert set(choice["token_ids"]) == {70, 71} and len(choice["token_ids"]) == 40


@pytest.mark.parametrize(("kept", "length", "expected"), [(10, 50, 10), (10, 5, 5), (-1, 3000, 2046)])
def test_a_truncated_prompt_keeps_its_end(kept, length, expected, tiny_server):
    tokens = [3 + place % 300 for place in range(length)]
    fields = {"max_tokens": 2, "truncate_prompt_tokens": kept, "return_token_ids": True}
    [choice] = tiny_server.post("completions", prompt=tokens, **fields).json()["choices"]
    assert choice["prompt_token_ids"] == tokens[-expected:]


def test_a_text_far_past_the_context_can_be_truncated(tiny_server):
    question = f"<|im_start|>user\n{COUNT}<|im_end|>\n<|im_start|>assistant\n"
    kept = tiny_server.http.post("/tokenize", json={"prompt": question}).json()["count"]
    answer = tiny_server.complete(
        "word " * 50_000 + question, max_tokens=99, extra_body={"truncate_prompt_tokens": kept}
    )
    assert answer.choices[0].text == ANSWERS[COUNT]


SKY = {"sky": "overcast"}
CALL = {"type": "function_call", "call_id": "1", "name": "f"}
FOUND = {"type": "search_result", "title": "Sky", "source": "notes", "content": [{"type": "text", "text": "grey"}]}


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        (
            "/v1/responses",
            {"input": [CALL, {"type": "function_call_output", "call_id": "1", "output": SKY}]},
            json.dumps(SKY),
        ),
        ("/v1/messages", turn("user", content=[{"type": "tool_result", "tool_use_id": "1", "content": SKY}]), '"sky"'),
        ("/v1/messages", turn("user", content=[FOUND]), "Sky\n\nnotes\n\ngrey"),
        ("/v1/chat/completions", turn("assistant", function_call={"name": "f", "arguments": "{}"}), '"name": "f"'),
        ("/v1/chat/completions", turn("assistant", refusal="I will not."), "I will not."),
        ("/v1/chat/completions", turn("user", content=[{"type": "text", "text": "kept", "image_url": {}}]), "kept"),
    ],
)
def test_the_model_gets_all_that_a_message_holds(route, body, expected, tiny_server, monkeypatch):
    requests = requests_of(tiny_server, monkeypatch)
    tiny_server.http.post(route, json=body | {"max_tokens": 1}).raise_for_status()
    assert expected in tiny_server.http.post("/detokenize", json={"tokens": requests[0].prompt}).json()["prompt"]


@pytest.mark.parametrize(
    ("route", "fields", "effort", "budget"),
    [
        ("/v1/chat/completions", {"reasoning": {"effort": "low", "max_tokens": 5}}, "low", 5),
        ("/v1/chat/completions", {"thinking": {"type": "disabled"}}, "none", None),
        ("/v1/chat/completions", {"think": True}, "on", None),
        *((route, {"enable_thinking": False}, "none", None) for route in QUESTIONS if route != "/v1/completions"),
        ("/v1/responses", {"reasoning_effort": "high", "thinking_token_budget": 3}, "high", 3),
    ],
)
def test_other_servers_ways_to_ask_for_reasoning_count(route, fields, effort, budget, tiny_server, monkeypatch):
    seen, reply = [], ReplyGenerator.reply
    monkeypatch.setattr(ReplyGenerator, "reply", lambda self, asked: seen.append(asked) or reply(self, asked))
    tiny_server.http.post(route, json=QUESTIONS[route] | fields | {"max_tokens": 1}).raise_for_status()
    assert (seen[0].reasoning_effort, seen[0].reasoning_budget) == (effort, budget)
