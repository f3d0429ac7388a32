"""Each limit on a request lets its own size in, and refuses more by name."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from pydantic import ValidationError

from batching.api.client_limits import drop_stalled_readers
from batching.api.openai.chat import ChatCompletionRequest
from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.registry.paths import TEMPLATES
from batching.text.template import load_template
from batching.text.tokenizer import Tokenizer
from tests.support.embeddings import FIXTURES
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.gated import GatedBackend
from tests.support.server import PATIENCE_S, serve, user, wait_until
from tests.support.status import metrics
from tests.support.tenants import add_tenant, bearer

LOW_LIMITS = {
    "max_body_size": 0.25,
    "max_json_depth": 8,
    "max_json_values": 1000,
    "max_json_strings": 400,
    "max_queue": 6,
    "max_n": 3,
    "max_logprobs": 30,
    "max_stops": 2,
    "max_banned_strings": 3,
    "max_stop_length": 5,
    "max_schema_size": 100,
    "max_template_steps": 50,
    "max_counted_size": 300,
    "max_upload_size": 1,
}
CHAT = {"messages": user("x"), "max_tokens": 1}
RAW = {"prompt": "x", "max_tokens": 1}
ONE = {"num_predict": 1}


@pytest.fixture(scope="module")
def limited_server():
    with serve(TINY, **LOW_LIMITS) as server:
        yield server


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def padded(value, size):
    """Its empty description grows until its compact JSON has that size."""
    text = json.dumps(value, separators=(",", ":"))
    return json.loads(text.replace('"description":""', f'"description":"{"x" * (size - len(text))}"'))


TOOLS = [{"type": "function", "function": {"name": "f", "description": ""}}]
SCHEMA = {"type": "object", "description": ""}


@pytest.mark.parametrize(
    ("limit", "route", "body_of"),
    [
        ("max_json_depth", "/v1/completions", lambda n: RAW | {"x": nested(n - 1)}),
        ("max_json_values", "/v1/completions", lambda n: RAW | {"prompt": [5] * (n - 1)}),
        ("max_json_strings", "/v1/completions", lambda n: RAW | {"x": [[], {}] + ["a"] * (n - 8)}),
        ("max_queue", "/v1/completions", lambda n: RAW | {"prompt": ["x"] * n}),
        ("max_n", "/v1/chat/completions", lambda n: CHAT | {"n": n}),
        ("max_n", "/v1/completions", lambda n: RAW | {"best_of": n}),
        ("max_logprobs", "/v1/completions", lambda n: RAW | {"logprobs": n}),
        ("max_logprobs", "/v1/completions", lambda n: RAW | {"prompt_logprobs": n}),
        ("max_logprobs", "/v1/chat/completions", lambda n: CHAT | {"top_logprobs": n}),
        ("max_logprobs", "/api/chat", lambda n: CHAT | {"logprobs": True, "top_logprobs": n, "options": ONE}),
        ("max_stops", "/v1/messages", lambda n: CHAT | {"stop_sequences": list("abcdef"[:n])}),
        ("max_stops", "/v1/completions", lambda n: RAW | {"dry_sequence_breakers": list("abcdef"[:n])}),
        ("max_stop_length", "/api/chat", lambda n: CHAT | {"options": ONE | {"stop": ["é" * n]}}),
        ("max_banned_strings", "/v1/completions", lambda n: RAW | {"bad_words": list("abcdef"[:n])}),
        ("max_schema_size", "/v1/completions", lambda n: RAW | {"guided_regex": "a" * n}),
        ("max_schema_size", "/v1/completions", lambda n: RAW | {"guided_json": padded(SCHEMA, n)}),
        ("max_schema_size", "/v1/chat/completions", lambda n: CHAT | {"tools": padded(TOOLS, n)}),
        ("max_counted_size", "/tokenize", lambda n: {"prompt": "x" * n}),
        ("max_counted_size", "/v1/token/encode", lambda n: {"text": "x" * n}),
    ],
)
def test_a_limit_lets_its_own_size_in_and_names_itself_one_past_it(limit, route, body_of, limited_server):
    at, past = (limited_server.http.post(route, json=body_of(LOW_LIMITS[limit] + more)) for more in (0, 1))
    assert at.status_code == 200, at.text
    assert past.status_code == 400 and f"(--{limit.replace('_', '-')})" in past.text, past.text


@pytest.mark.parametrize("field", ["messages", "stop", "stop_token_ids", "tools"])
def test_a_list_of_wrong_values_is_read_up_to_the_first(field):
    with pytest.raises(ValidationError) as raised:
        ChatCompletionRequest.model_validate(CHAT | {field: [1.5] * 1000})
    assert [error["loc"] for error in raised.value.errors()] == [(field, 0)]


def test_a_raised_limit_is_served_in_full(limited_server):
    [alternatives] = limited_server.chat("x", max_tokens=1, logprobs=True, top_logprobs=30).choices[0].logprobs.content
    assert len(alternatives.top_logprobs) == 30


def test_counting_a_chat_has_the_same_limits(limited_server):
    for messages, flag in ((user("x" * 300), "--max-counted-size"), (user("x") * 60, "--max-template-steps")):
        response = limited_server.http.post("/v1/messages/count_tokens", json={"messages": messages})
        assert response.status_code == 400 and flag in response.text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_body_size(is_chunked, limited_server):
    for more, status in ((0, 200), (1, 413)):
        body = json.dumps(RAW).encode().ljust((1 << 18) + more)
        response = limited_server.http.post(
            "/v1/completions", content=iter([body[:9], body[9:]]) if is_chunked else body
        )
        assert response.status_code == status
    assert "0.25 MiB (--max-body-size)" in response.json()["error"]["message"]
    assert limited_server.say(COUNT) == ANSWERS[COUNT]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_upload_has_a_size_of_its_own(is_chunked, limited_server):
    stored = len(limited_server.openai.files.list().data)
    for size, status in ((1_000_000, 200), (1 << 20, 413)):
        form = limited_server.http.build_request(
            "POST", "/v1/files", data={"purpose": "fine-tune"}, files={"file": b"x" * size}
        )
        body, headers = form.read(), {"content-type": form.headers["content-type"]}
        response = limited_server.http.post("/v1/files", content=iter([body]) if is_chunked else body, headers=headers)
        assert response.status_code == status
    assert "1 MiB (--max-upload-size)" in response.text and len(limited_server.openai.files.list().data) == stored + 1


@contextmanager
def raw_post(server, body, head=None, receive_bytes=None):
    with socket.socket() as client:
        if receive_bytes:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        client.settimeout(PATIENCE_S)
        client.connect(("127.0.0.1", server.http.base_url.port))
        head = head or f"content-length: {len(body)}"
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n{head}\r\n\r\n".encode() + body)
        yield client


def test_the_refusal_does_not_wait_for_the_rest_of_the_body(limited_server):
    chunk = b"40001\r\n" + b" " * 0x40001 + b"\r\n"
    for body, head in ((b"", "content-length: 1000000000"), (chunk, "transfer-encoding: chunked")):
        with raw_post(limited_server, body, head) as client:
            assert client.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_never_ends_times_out():
    with serve(timeout=0.05) as server, raw_post(server, b"{", "content-length: 2") as client:
        assert client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be"])
def test_a_body_is_measured_in_its_own_encoding(encoding, limited_server):
    for depth, status in ((7, 200), (8, 400)):
        body = json.dumps(RAW | {"prompt": '•\\"' + "[" * 20, "x": nested(depth)}, ensure_ascii=False)
        assert limited_server.http.post("/v1/completions", content=body.encode(encoding)).status_code == status


@pytest.mark.parametrize("depth", [300, 900, 100_000])
def test_deep_json_inside_a_string_is_no_server_error(depth, tiny_server):
    deep = '{"a":' * depth + "1" + "}" * depth
    called = [*user("x"), {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": deep}}]}]
    for fields in ({"guided_json": deep}, {"dry_sequence_breakers": deep}, {"messages": called}):
        assert tiny_server.post("chat/completions", **CHAT | fields).status_code in (200, 400)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in messages %}{% for b in messages if b.role == 'none' %}{% endfor %}{% endfor %}",
        "{% for a in messages %}{{ messages | selectattr('role') | list | length }}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ range .Messages }}{{ range $.Messages }}{{ end }}{{ end }}",
    ],
)
def test_a_template_that_runs_on_is_stopped(source, tmp_path):
    (file := tmp_path / "slow.jinja").write_text(source + "{{ messages[0].content }}")
    template = load_template(source if ".Messages" in source else str(file))
    with pytest.raises(InvalidRequest, match=r"1,000 steps \(--max-template-steps\)"):
        template.render([*user("x"), {"role": "assistant", "content": "y"}] * 50, (), {}, 1000)


@pytest.mark.parametrize("file", sorted(TEMPLATES.glob("*.jinja")), ids=lambda file: file.stem)
def test_a_built_in_template_takes_a_few_steps_for_each_message(file):
    call = {"id": "123456789", "function": {"name": "f", "arguments": {}}}
    turn = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "name": "f", "content": "r"}]
    assert load_template(file.stem).render([*user("x"), *turn * 500], (), {}, 10_000)


@pytest.mark.parametrize("written", ["'x' * 10**10", "10**10 * [0]", "9**(9**9)"])
def test_a_template_cannot_fill_the_memory_in_one_step(written, tmp_path):
    (file := tmp_path / "large.jinja").write_text("{{ messages }}{{ " + written + " }}")
    with pytest.raises(InvalidRequest, match="--max-template-steps"):
        load_template(str(file)).render(user("x"), (), {})


@pytest.mark.parametrize(
    ("route", "body_of"),
    [
        ("/v1/completions", lambda text: {"prompt": text}),
        ("/v1/completions", lambda text: {"prompt": "x", "suffix": text}),
        ("/v1/chat/completions", lambda text: {"messages": [{"role": "system", "content": text}, *user("x")]}),
        ("/api/generate", lambda text: {"prompt": text, "context": [5]}),
        ("/v1/messages/count_tokens", lambda text: {"messages": user(text)}),
        ("/v1/token_check", lambda text: {"prompts": [{"prompt": text}]}),
    ],
)
def test_a_20_mb_prompt_is_refused_after_its_start(route, body_of, tiny_server, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    response = tiny_server.http.post(route, json=body_of("word " * 4_000_000))
    assert response.status_code == 400 and sum(lengths) < 100_000
    assert "maximum context length is 2048" in response.text or "--max-counted-size" in response.text


def test_a_20_mb_input_is_embedded_from_its_start(monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    text = "One two three. " * 1_400_000
    with serve(FIXTURES / "bert") as server:
        [whole, start] = server.http.post("/api/embed", json={"input": [text, text[:9000]]}).json()["embeddings"]
        assert server.post("embeddings", input=text).json()["error"]["code"] == "context_length_exceeded"
    assert whole == pytest.approx(start, abs=1e-5) and sum(lengths) < 300_000


def test_a_long_text_of_few_tokens_still_fits():
    tokenizer = Tokenizer(open_source(TINY))
    tokenizer.backend.add_tokens(["=" * 256])
    text = "=" * 256 * 2000
    assert tokenizer.overflow_offset(text, 2000) == len(text) > tokenizer.overflow_offset(text, 1000)


def test_a_full_queue_is_a_429_for_that_tenant_alone(tmp_path):
    keys = {name: bearer(add_tenant(tmp_path / "keys.json", name)) for name in ("ann", "bob")}
    backend = GatedBackend()
    with serve(TINY, backend=backend, max_queue=3, key_file=tmp_path / "keys.json") as server:
        server.http.headers.update(keys["ann"])
        backend.steps.allow(0)
        with ThreadPoolExecutor() as threads:
            held = [threads.submit(server.post, "completions", **RAW | {"prompt": ["x", "y"]})]
            wait_until(lambda: len(server.core.sequences) == 2)
            for route, body in (("completions", RAW | {"n": 2, "stream": True}), ("embeddings", {"input": ["x", "y"]})):
                refused = server.post(route, **body)
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
                assert "--max-queue" in refused.text
            other = RAW | {"prompt": ["x"] * 3}
            held.append(threads.submit(server.http.post, "/v1/completions", json=other, headers=keys["bob"]))
            wait_until(lambda: len(server.core.sequences) == 5)
            backend.steps.allow(None)
            assert [each.result().status_code for each in held] == [200, 200]
        assert server.post("completions", **other | {"logit_bias": {"-1": 1}}).status_code == 400
        assert server.post("completions", **other).status_code == 200  # every place came back
        assert metrics(server)["requests_total", "", "queue_full"] == 2


STALLING = CHAT | {"max_tokens": 150, "ignore_eos": True, "stream": True, "logprobs": True, "top_logprobs": 20}
STALLING |= {"return_token_ids": True}  # so that special tokens have their logprobs too


@pytest.fixture
def small_buffers(monkeypatch):
    """So that a short reply fills them."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    monkeypatch.setattr("tests.support.server.listen", lambda settings: listener)


def test_a_client_that_stops_reading_holds_no_page_and_loses_nothing(small_buffers):
    with (
        serve(TINY, stream_interval=0) as server,
        raw_post(server, json.dumps(STALLING).encode(), None, 4096) as client,
    ):
        wait_until(lambda: metrics(server)["generated_tokens_total",] >= 150)
        assert metrics(server)["cache_in_use_ratio", server.model] == 0
        assert server.http.post("/sleep").status_code == 200
        assert ("requests_total", server.model, "length") not in metrics(server)  # so the stream did stall
        received = b""
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += client.recv(1 << 20)
    assert received.count(b'"top_logprobs"') == 150
    assert received.count(b"data: ") < 150  # what piled up came as one


def test_a_client_that_never_reads_again_is_dropped(small_buffers, monkeypatch, caplog):
    monkeypatch.setattr("batching.api.app.drop_stalled_readers", lambda app, _: drop_stalled_readers(app, 0.1))
    with serve(TINY, stream_interval=0, max_queue=1) as server:
        with raw_post(server, json.dumps(STALLING | {"max_tokens": 2000}).encode(), None, 4096):
            wait_until(lambda: "read nothing" in caplog.text)
            assert server.say(COUNT, stop=",") == "one"  # in its place
        assert metrics(server)["requests_total", server.model, "disconnected"] == 1
