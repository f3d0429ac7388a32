"""What each dialect's client sees while the device is held."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import pytest

from tests.support.dialects import anthropic_client, ollama_client
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.gated import GatedBackend
from tests.support.server import serve, user, wait_until


@pytest.fixture(scope="module")
def gated():
    backend = GatedBackend()
    with serve(TINY, backend=backend) as server:
        server.steps = backend.steps
        yield server


@pytest.fixture
def server(gated, monkeypatch):
    monkeypatch.setattr("batching.api.streaming.KEEP_ALIVE_S", 0.01)
    gated.steps.allow(0)
    yield gated
    gated.steps.allow(None)


def through_responses(server, meanwhile):
    with server.openai.responses.stream(model=server.model, input=COUNT, temperature=0) as stream:
        assert [next(stream).type for _ in range(3)] == ["response.created", *["response.in_progress"] * 2]
        meanwhile()
        *_, last = stream
    if last.type == "response.failed":
        raise RuntimeError(last.response.error.message)
    return last.response.output_text


def through_anthropic(server, meanwhile):
    fields = {"model": server.model, "messages": user(COUNT), "max_tokens": 99, "extra_body": {"temperature": 0}}
    with anthropic_client(server) as client, client.messages.stream(**fields) as stream:  # returns with the headers
        meanwhile()
        return stream.get_final_text()


def through_ollama(server, meanwhile, **fields):
    with ollama_client(server) as client:
        stream = client.chat(server.model, user(COUNT), stream=True, options={"temperature": 0}, **fields)
        assert next(stream).message.content == ""
        meanwhile()
        return "".join(line.message.content for line in stream)


CLIENTS = {through_responses: RuntimeError, through_anthropic: anthropic.APIError, through_ollama: ollama.ResponseError}


@pytest.mark.parametrize("through", CLIENTS)
def test_the_client_accepts_keep_alives(server, through):
    assert through(server, lambda: server.steps.allow(None)) == ANSWERS[COUNT]


@pytest.mark.parametrize(("through", "error"), CLIENTS.items())
def test_an_error_after_the_headers_reaches_the_client(server, through, error):
    def unload():
        wait_until(lambda: server.steps.held)
        threads.submit(server.http.post, "/unload")

    with ThreadPoolExecutor() as threads:
        try:
            with pytest.raises(error, match="unloaded"):
                through(server, unload)
        finally:
            server.steps.allow(None)


def test_an_empty_request_loads_and_keep_alive_0_unloads(server):
    server.steps.allow(None)
    with ollama_client(server) as client:
        for send, zero in ((client.generate, 0), (client.chat, "0m")):
            assert (send(server.model, keep_alive="10m").done_reason, len(client.ps().models)) == ("load", 1)
            assert (send(server.model, keep_alive=zero).done_reason, len(client.ps().models)) == ("unload", 0)
        assert client.generate(server.model, COUNT, keep_alive=0, options={"temperature": 0}).response == ANSWERS[COUNT]
        wait_until(lambda: not client.ps().models)


def test_keep_alive_0_lets_other_replies_end(server):
    def unload():
        wait_until(lambda: server.steps.held)
        threads.submit(server.http.post, "/api/generate", json={"keep_alive": 0})
        wait_until(lambda: server.is_draining)
        server.steps.allow(None)

    with ThreadPoolExecutor() as threads:
        assert through_ollama(server, unload) == ANSWERS[COUNT]
    assert not server.core
