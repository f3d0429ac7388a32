"""API keys, the key file, and what a key lets its tenant do and see."""

import base64
import errno
import json
import logging
import re
from contextlib import contextmanager
from pathlib import Path

import anthropic
import ollama
import openai
import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from batching.api.key_file import Keyring
from batching.checkpoint.source import open_source
from batching.cli import keys
from batching.errors import BatchingError
from batching.settings import ServerSettings
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.server import PATIENCE_S, serve, user
from tests.support.status import listen
from tests.support.tenants import ADMIN_KEY, add_tenant, bearer


def protocols(key):
    return ["batching", "bearer." + base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")]


def complete(client, **fields):
    return client.post("/v1/completions", json={"model": "b", "prompt": "x", "max_tokens": 1} | fields)


def test_every_route_but_health_and_the_page_needs_a_key(monkeypatch):
    """The table is the application's own, so a new route is walked too."""
    apps = []
    monkeypatch.setattr("batching.api.app.FastAPI", lambda **given: apps.append(FastAPI(**given)) or apps[0])
    with serve(api_key="right") as server:
        let_in, walked = set(), set()
        for route in iter_route_contexts(apps[0].routes):
            template = route.path or route.original_route.path
            path = re.sub(r"\{.*?\}", "style.css", template)
            for method in route.methods or ["websocket"]:
                walked.add((method, template))
                for headers in ({}, bearer("wrong"), {"x-api-key": "righ"}, bearer(""), {"authorization": "right"}):
                    headers = {name: value.strip() for name, value in headers.items()}
                    if method == "websocket":
                        with pytest.raises(InvalidStatus) as raised:
                            connect(server.url.replace("http", "ws") + path, additional_headers=headers, proxy=None)
                        response = raised.value.response
                    else:
                        response = server.http.request(method, path, headers=headers)
                    if response.status_code == 401:
                        assert response.headers["www-authenticate"].startswith("Bearer")
                    else:
                        let_in.add(template)
        assert let_in == {"/", "/health", "/static/{path:path}"}
        assert walked >= {("websocket", "/ws/status"), ("GET", "/metrics"), ("GET", "/docs"), ("POST", "/api/chat")}
        assert server.http.get("/static/%2e%2e/metrics").status_code == 404


def test_each_official_client_sends_its_key_and_understands_the_refusal(keyed_server):
    def through_openai(key):
        with openai.OpenAI(base_url=f"{keyed_server.url}/v1", api_key=key) as client:
            return client.chat.completions.create(model="a", messages=user(COUNT), temperature=0).choices[0].message

    def through_anthropic(key):
        with anthropic.Anthropic(base_url=keyed_server.url, api_key=key) as client:
            return client.messages.create(model="a", messages=user(COUNT), max_tokens=1)

    def through_ollama(key):
        return ollama.Client(keyed_server.url, headers=bearer(key)).chat("a", user(COUNT), options={"num_predict": 1})

    key = keyed_server.keys["ann"]
    assert through_openai(key).content == ANSWERS[COUNT]
    assert through_anthropic(key).usage.output_tokens == through_ollama(key).eval_count == 1
    with pytest.raises(openai.AuthenticationError, match="API key") as raised:
        through_openai(key[:-1])
    assert raised.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError, match="API key"):
        through_anthropic(key[:-1])
    with pytest.raises(ollama.ResponseError, match="API key"):
        through_ollama(key[:-1])


def test_one_good_header_is_enough(keyed_server):
    for headers in ({"authorization": f"bearer  {ADMIN_KEY}"}, bearer("placeholder") | {"x-api-key": ADMIN_KEY}):
        assert keyed_server.http.get("/v1/models", headers=headers).status_code == 200
    assert keyed_server.http.get("/v1/models", headers={b"x-api-key": b"\xff\xfe"}).status_code == 401


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/load", {}),
        ("/sleep", {}),
        ("/unload", {}),
        ("/api/generate", {"keep_alive": 0}),
        ("/api/chat", {"keep_alive": "0s", "messages": user("x"), "options": {"num_predict": 1}}),
    ],
)
def test_only_an_admin_moves_models(route, body, keyed_server):
    assert complete(keyed_server.by["ann"]).status_code == 200  # which may load it
    refused = keyed_server.by["ann"].post(route, json=body | {"model": "b"})
    assert refused.status_code == 403 and "admin" in refused.text
    assert keyed_server.by["ann"].get("/health").json()["models"]["b"] == "loaded"
    assert keyed_server.by["root" if body else "admin"].post(route, json=body | {"model": "b"}).status_code == 200


def test_a_limited_tenant_learns_of_no_other_model(keyed_server):
    bob = keyed_server.by["bob"]
    assert complete(keyed_server.by["ann"], model="a").status_code == complete(bob).status_code == 200
    assert (
        [model["id"] for model in bob.get("/v1/models").json()["data"]] == ["b"] == [bob.get("/v1/model").json()["id"]]
    )
    for route in ("/api/tags", "/api/ps"):
        assert [model["name"] for model in bob.get(route).json()["models"]] == ["b:latest"]
    assert list(bob.get("/health").json()["models"]) == ["b"]
    assert keyed_server.http.get("/health").json()["models"] == {}
    assert set(re.findall('model="(.+?)"', bob.get("/metrics").text)) == {"b"}
    assert set(re.findall('model="(.+?)"', keyed_server.by["admin"].get("/metrics").text)) == {"a", "b"}
    assert complete(bob, model=None).status_code == 404


@pytest.mark.parametrize("name", ["a", "a:latest", str(TINY), "../tiny-fp16", "owner/repository"])
def test_a_model_is_only_ever_one_that_the_list_has(name, keyed_server):
    chat, raw, given = {"messages": user("x"), "max_tokens": 1}, {"prompt": "x"}, {"input": "x"}
    bodies = {
        **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/api/chat"), chat),
        **dict.fromkeys(("/v1/completions", "/api/generate", "/tokenize"), raw),
        **dict.fromkeys(("/v1/responses", "/v1/embeddings", "/api/embed"), given),
        "/api/show": {},
    }
    for route, body in bodies.items():
        response = keyed_server.by["bob"].post(route, json=body | {"model": name})
        assert response.status_code == 404 and "Known models: b." in response.text, route
    if not name.startswith("a"):
        assert keyed_server.by["admin"].post("/load", json={"model": name}).status_code == 404


def test_each_tenant_has_its_own_prefix_cache(keyed_server):
    def cached(name):
        usage = complete(keyed_server.by[name], prompt=list(range(100, 165))).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(name) for name in ("ann", "bob", "ann", "bob")] == [0, 0, 64, 64]
    keyed_server.by["admin"].post("/sleep").raise_for_status()  # so that it comes from the host's copy
    assert [cached(name) for name in ("root", "ann")] == [0, 64]


def test_requests_share_cached_tokens_only_if_their_salts_are_equal(keyed_server):
    text = "Some words that fill a few pages. " * 4
    chat = {"model": "b", "messages": user(text), "max_tokens": 1}

    def cached(route, body, salt):
        usage = keyed_server.by["ann"].post(route, json=body | {"cache_salt": salt}).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return bool(details.get("cached_tokens") or usage.get("cache_read_input_tokens"))

    bodies = {
        "/v1/completions": {"model": "b", "prompt": text, "max_tokens": 1},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"model": "b", "input": text, "max_output_tokens": 1},
    }
    for route, body in bodies.items():
        assert [cached(route, body, route + name) for name in ("ann", "bob", "ann")] == [False, False, True]
    keyed_server.by["ann"].post("/api/chat", json=chat | {"cache_salt": "ollama"}).raise_for_status()
    assert [cached("/v1/messages", chat, salt) for salt in ("ollama", None)] == [True, False]


def test_a_reply_shapes_no_tokens_of_another_tenant_or_salt(keyed_server):
    def chat(name, salt, messages, **fields):
        body = {"model": "b", "messages": messages, "max_tokens": 2, "return_token_ids": True, "cache_salt": salt}
        return keyed_server.by[name].post("/v1/chat/completions", json=body | fields).json()

    letters = [token for letter in "er" for token in open_source(TINY).tokenizer().encode(letter).ids]  # also one token
    first = chat("ann", "", user("Spell."), allowed_token_ids=letters, logit_bias={letters[0]: 100}, bad_words=["ee"])
    talk = [*user("Spell."), first["choices"][0]["message"], *user("x")]
    own, *others = (chat(*scope, talk)["prompt_token_ids"] for scope in (("ann", ""), ("bob", ""), ("ann", "salt")))
    assert own != others[0] == others[1]


def test_the_feed_shows_a_tenant_only_its_own(keyed_server):
    def seen_by(name):
        with listen(keyed_server, subprotocols=protocols(keyed_server.keys[name]), max_queue=None) as socket:
            assert socket.subprotocol == "batching"
            message = next(json.loads(text) for text in socket if '"model":"last"' in text)
        return {each["tenant"] for each in message["requests"]}, {each["name"] for each in message["models"]}

    complete(keyed_server.by["ann"], model="a")
    complete(keyed_server.by["bob"], model="last")
    assert seen_by("bob") == ({"bob"}, {"b"})
    tenants, models = seen_by("admin")
    assert tenants >= {"ann", "bob"} and models == {"a", "b"}


def test_the_server_follows_the_file(keyed_server, capsys):
    key = add_tenant(keyed_server.key_file, "cy@example.test", "--model", "a, b")
    assert (
        key not in keyed_server.key_file.read_text() and json.loads(keyed_server.key_file.read_text())["version"] == 1
    )
    assert keyed_server.http.get("/v1/models", headers=bearer(key)).status_code == 200
    keys.main([str(keyed_server.key_file), "list"])
    assert [line.split(None, 2) for line in capsys.readouterr().out.splitlines()] == [
        ["ann", "tenant", "all models"],
        ["bob", "tenant", "b"],
        ["root", "admin", "all models"],
        ["cy@example.test", "tenant", "a, b"],
    ]
    with listen(keyed_server, additional_headers=bearer(key), max_queue=None) as socket:
        socket.recv(PATIENCE_S)
        keys.main([str(keyed_server.key_file), "remove", "cy@example.test"])
        assert keyed_server.http.get("/v1/models", headers=bearer(key)).status_code == 401
        with pytest.raises(ConnectionClosed, match="1008"):
            for _ in range(200):
                socket.recv(PATIENCE_S)


@contextmanager
def restoring(file):
    before = file.read_text()
    try:
        yield before
    finally:
        file.write_text(before)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda text: text[:-3], r"line \d+"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace('"models"', '"model"'), r"line \d+: .*model: Extra inputs"),
        (lambda text: re.sub("[0-9a-f]{64}", "sk-in-the-clear", text), "sha256"),
        (lambda text: re.sub("[0-9a-f]{64}", "a" * 64, text), "bob has the same key as ann"),
        (lambda text: text.replace('"bob"', '""'), "pattern"),
        (None, "Cannot read"),
    ],
)
def test_a_broken_file_admits_no_tenant(edit, problem, keyed_server, caplog):
    with restoring(keyed_server.key_file) as text:
        keyed_server.key_file.write_text(edit(text)) if edit else keyed_server.key_file.unlink()
        assert [keyed_server.by[name].get("/api/version").status_code for name in ("ann", "admin")] == [401, 200]
        assert re.search(problem, caplog.text) and caplog.text.count("until the key file is mended") == 1
        health = keyed_server.http.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "locked")
        with pytest.raises(BatchingError, match=problem):
            Keyring(ServerSettings(key_file=keyed_server.key_file))
    assert keyed_server.by["ann"].get("/api/version").status_code == 200


def test_a_file_that_could_not_be_read_is_read_again(keyed_server, monkeypatch):
    def out_of_descriptors(path):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", out_of_descriptors)
        keyed_server.key_file.write_text(keyed_server.key_file.read_text() + "\n")
        assert keyed_server.by["ann"].get("/api/version").status_code == 401
    assert keyed_server.by["ann"].get("/api/version").status_code == keyed_server.http.get("/health").status_code == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_works(encoding, keyed_server):
    with restoring(keyed_server.key_file) as text:
        text = re.sub("[0-9a-f]{64}", lambda found: found[0].upper(), text)  # as Get-FileHash prints it
        keyed_server.key_file.write_text(text, encoding, newline="\r\n")
        assert keyed_server.by["ann"].get("/api/version").status_code == 200


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [(["add", "ann"], "has a key already"), (["add", "a b"], "no tenant's name"), (["remove", "x"], "ann, bob, root")],
)
def test_the_command_refuses_and_changes_nothing(arguments, problem, keyed_server):
    before = keyed_server.key_file.read_bytes()
    with pytest.raises(SystemExit, match=problem):
        keys.main([str(keyed_server.key_file), *arguments])
    assert keyed_server.key_file.read_bytes() == before


def test_the_variable_is_an_admins_key_and_an_empty_key_is_an_error(monkeypatch):
    with pytest.raises(BatchingError, match="empty"):
        Keyring(ServerSettings(api_key=[""]))
    with pytest.raises(BatchingError, match="empty"):
        Keyring(ServerSettings(api_key=""))
    monkeypatch.setenv("BATCHING_API_KEY", "from-a-file\r")
    with serve() as server:
        assert server.http.post("/unload").status_code == 401
        assert server.http.post("/unload", headers=bearer("from-a-file")).status_code == 200
    monkeypatch.setenv("BATCHING_API_KEY", "")
    with pytest.raises(BatchingError, match="empty"):
        Keyring(ServerSettings())


def test_a_refused_websocket_logs_no_error(keyed_server, caplog):
    with pytest.raises(InvalidStatus, match="401"):
        listen(keyed_server, subprotocols=["batching", "bearer.x", "bearer._-8"])
    keyed_server.http.get("/health")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
