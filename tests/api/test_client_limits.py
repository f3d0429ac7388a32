"""No client can take the server's connections, memory or threads from the others."""

import gc
import http.client
import json
import resource
import select
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batching.budget import Budget
from batching.errors import InvalidRequest, QueueFull
from batching.text.chat.renderer import ChatRenderer
from batching.vision.decode import decode
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.gated import Gate, GatedBackend
from tests.support.server import PATIENCE_S, serve, server_process, user, wait_until
from tests.support.status import metrics
from tests.support.tenants import add_tenant, bearer
from tests.support.vision import picture, showing, vision_model

RAW = {"prompt": "x", "max_tokens": 1}


@pytest.fixture
def keys(tmp_path):
    """Each tenant's headers, and the file."""
    file = tmp_path / "keys.json"
    return {name: bearer(add_tenant(file, name)) for name in ("ann", "bob")} | {"file": file}


@pytest.fixture
def connect():
    """Opens a connection to a server, and sends it some bytes."""
    with ExitStack() as stack:

        def opened(server, sent=b"", receive_bytes=None):
            client = stack.enter_context(socket.socket())
            if receive_bytes:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
            client.settimeout(PATIENCE_S)
            client.connect(("127.0.0.1", server.http.base_url.port))
            with suppress(ConnectionError):
                client.sendall(sent)
            return client

        yield opened


@pytest.fixture
def small_send_buffer(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    monkeypatch.setattr("tests.support.server.listen", lambda settings: listener)


def head(length, route="/v1/completions", headers=None):
    lines = {"host": "localhost", "content-length": length, **(headers or {})}
    fields = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
    return f"POST {route} HTTP/1.1\r\n{fields}\r\n".encode()


def until_closed(client):
    received = b""
    with suppress(ConnectionError):
        while more := client.recv(1 << 16):
            received += more
    return received


@contextmanager
def more_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_idle_and_stalled_connections_do_not_use_up_the_descriptors(keys, connect, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHING_API_KEY", "none")
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))}
    flags = "--registry", tmp_path / "registry.json", "--model", TINY, "--key-file", keys["file"]
    with more_open_files(), server_process(*flags, **limited) as server:
        kept = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=PATIENCE_S)

        def ask(headers):
            kept.request("POST", "/v1/completions", json.dumps(RAW), headers)
            with kept.getresponse() as response:
                return response.read() and response.status

        assert ask(keys["bob"]) == 200
        for sent in (b"", b"GET / HT", head(9, headers=keys["ann"]) + b"{"):
            clients = [connect(server, sent) for _ in range(1100)]
            assert until_closed(clients[0]) == b""
            new_key = bearer(add_tenant(keys["file"], f"new{len(sent)}"))
            assert ask(keys["bob"]) == ask(new_key) == 200
            with server.openai.with_options(default_headers={"connection": "close"}).chat.completions.create(
                model=server.model, messages=user(COUNT), temperature=0, stream=True
            ) as stream:
                assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == ANSWERS[COUNT]
            for client in clients:
                client.close()
        kept.close()


def test_one_tenants_running_requests_leave_connections_for_the_others(keys):
    backend = GatedBackend()
    with (
        serve(TINY, backend=backend, key_file=keys["file"], max_connections=32) as server,
        ThreadPoolExecutor(40) as pool,
    ):
        backend.steps.allow(0)
        held = []
        for count in range(1, 28):
            held.append(pool.submit(server.http.post, "/v1/completions", json=RAW, headers=keys["ann"]))
            wait_until(lambda count=count: len(server.core.sequences) == count)
        refused = server.http.post("/v1/completions", json=RAW, headers=keys["ann"])
        assert refused.status_code == 429 and "--max-connections" in refused.text
        assert server.http.get("/v1/models", headers=keys["bob"]).status_code == 200
        assert server.http.get("/health", headers=keys["ann"]).status_code == 200
        backend.steps.allow(None)
        assert {each.result().status_code for each in held} == {200}


def test_a_client_that_stops_sending_at_any_point_is_dropped(connect):
    form = {"content-type": "multipart/form-data; boundary=b"}
    upload = head(999, "/v1/files", form) + b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\nx'
    with serve(timeout=0.05, max_body_size=0.001) as server:
        after_a_request = connect(server, b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        after_a_refusal = connect(server, head(9999))
        for client, status in ((after_a_request, b"200"), (after_a_refusal, b"413")):
            assert client.recv(12)[-3:] == status
            client.sendall(b"GE")
        silent = [connect(server), connect(server, b"POST /v1/files HTTP/1.1\r\nhos"), after_a_request, after_a_refusal]
        answer = until_closed(connect(server, upload))
        assert answer.startswith(b"HTTP/1.1 408") and b"--timeout" in answer
        assert not any(b"HTTP/1.1" in until_closed(client) for client in silent)
        assert server.openai.files.list().data == []


def test_headers_have_a_size(connect, tiny_server):
    assert tiny_server.http.get("/health", headers={"cookie": "x" * 30_000}).status_code == 200
    client = connect(tiny_server, b"GET / HTTP/1.1\r\ncookie: " + b"x" * 70_000)
    assert b"larger than 64 KiB" in until_closed(client)


def test_a_client_that_does_not_read_a_large_answer_holds_its_memory_and_is_dropped(
    connect, small_send_buffer, monkeypatch
):
    held, add = [0], Budget.add
    monkeypatch.setattr(Budget, "add", lambda self, *given: held.append(held[-1] + given[1]) or add(self, *given))
    body = json.dumps({"prompt": "x" * 300_000, "return_token_strs": True}).encode()
    with serve(TINY, timeout=1) as server:
        client = connect(server, head(len(body), "/tokenize") + body, receive_bytes=4096)
        wait_until(lambda: max(held) > 2_000_000 and held[-1] == 0)
        port = client.getsockname()[1]
        wait_until(lambda: port not in [each.raddr.port for each in psutil.Process().net_connections() if each.raddr])
        assert len(until_closed(client)) < 100_000


def test_bodies_share_one_budget_and_small_ones_still_get_in(keys, connect):
    mib, ann = 1 << 20, keys["ann"]
    with serve(TINY, key_file=keys["file"], max_body_memory=48) as server:
        clients = [connect(server, head(2 * mib + 9, headers=ann) + b" " * 2 * mib) for _ in range(8)]
        for client in clients:
            client.sendall(b" ")
        wait_until(lambda: len(select.select(clients, [], [], 0)[0]) >= 5)  # Ann's 24 MiB hold three, and room for one
        refusals = [client.recv(999) for client in select.select(clients, [], [], 0)[0]]
        assert all(each.startswith(b"HTTP/1.1 429") and b"retry-after" in each for each in refusals)
        assert server.http.post("/v1/completions", json=RAW, headers=ann).status_code == 200
        large = json.dumps(RAW).ljust(2 * mib)
        assert server.http.post("/v1/completions", content=large, headers=keys["bob"]).status_code == 200
        for client in clients:
            client.close()
        wait_until(lambda: server.http.post("/v1/completions", content=large.ljust(3 * mib), headers=ann).is_success)
        for hopeless in (large.ljust(5 * mib), json.dumps(RAW | {"x": [[]] * 90_000})):
            response = server.http.post("/v1/completions", content=hopeless, headers=ann)
            assert response.status_code == 400 and "--max-body-memory" in response.text


def test_logprobs_share_one_budget(keys):
    backend, scored = GatedBackend(), {"prompt": [5] * 80, "max_tokens": 0, "echo": True, "logprobs": 20}
    with serve(TINY, backend=backend, key_file=keys["file"], max_request_memory=4) as server:
        server.http.headers.update(keys["ann"])
        for hopeless in ({"prompt": [[5] * 80] * 2}, {"n": 2}, {"echo": False, "max_tokens": 99, "ignore_eos": True}):
            response = server.post("completions", **scored | hopeless)
            assert response.status_code == 400 and "--max-request-memory" in response.text
        wait_until(lambda: server.core.idle)
        backend.steps.allow(0)
        with ThreadPoolExecutor() as pool:
            held = [pool.submit(server.post, "completions", **scored)]
            wait_until(lambda: server.core.sequences)
            refused = server.post("completions", **scored)
            assert refused.status_code == 429 and "--max-request-memory" in refused.text
            held.append(
                pool.submit(server.http.post, "/v1/completions", json=scored | {"logprobs": 9}, headers=keys["bob"])
            )
            wait_until(lambda: len(server.core.sequences) == 2)
            backend.steps.allow(None)
            assert [each.result().status_code for each in held] == [200, 200]
        assert server.post("completions", **scored).status_code == 200


def test_logprobs_that_nobody_reads_are_bounded(connect, small_send_buffer, monkeypatch):
    monkeypatch.setattr("batching.text.input_processor.BYTES_PER_LOGPROB", 0)  # so that only the unread ones count
    body = json.dumps(RAW | {"max_tokens": 2000, "ignore_eos": True, "stream": True, "logprobs": 20}).encode()
    with serve(TINY, max_request_memory=1, stream_interval=0) as server:
        client = connect(server, head(len(body), headers={"connection": "close"}) + body, receive_bytes=4096)
        wait_until(lambda: metrics(server)["generated_tokens_total",] and server.core.idle)
        assert metrics(server)["generated_tokens_total",] < 2000
        assert b"--max-request-memory" in until_closed(client)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 300), st.booleans()), max_size=60))
def test_a_budget_is_never_overdrawn_and_comes_back_whole(steps):
    budget, claims = Budget(1000, "things", "--things"), []
    for tenant, amount, frees in steps:
        with suppress(QueueFull, InvalidRequest):
            (claim := budget.claim(tenant)).take(amount)
            claims.append((claim, tenant, amount))
        if frees and claims:
            claims.pop(0)[0].release()
        assert sum(amount for *_, amount in claims) < 1000
        assert sum(amount for _, holder, amount in claims if holder == tenant) <= 500
    for claim, *_ in claims:
        claim.release()
    budget.claim("a").take(250)


@pytest.mark.parametrize(
    "body_of",
    [
        lambda text: {"chat_template_kwargs": {"note": text}},
        lambda text: {"cache_salt": text},
        lambda text: {text: 1},
        lambda text: {"model": text},
        lambda text: {"messages": [{"role": "system", "content": "x", "note": text}, *user("x")]},
        lambda text: {"messages": user(text)},
        lambda text: {"messages": user(text), "stream": True},
        lambda text: {"temperature": text},
        lambda text: {"note": text, "logit_bias": {"999999": 1}},
        lambda text: {"note": text, "guided_regex": "("},
        lambda text: {"note": text, "stream": True},
        lambda text: {"note": text, "n": 2, "stop": "e"},
    ],
)
def test_an_ended_request_leaves_nothing_large_behind(body_of, tiny_server):
    def send(text):
        body = {"messages": user("x"), "max_tokens": 1} | body_of(text)
        with connect_to(tiny_server) as client:
            client.request("POST", "/v1/chat/completions", json.dumps(body))
            client.getresponse().read()

    assert_nothing_stays(send, tiny_server)


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_request_leaves_nothing_large_behind(stream):
    def send(text):
        body = RAW | {"max_tokens": 500, "ignore_eos": True, "stream": stream, "note": text}
        backend.steps.allow(0)
        with connect_to(server) as client:
            client.request("POST", "/v1/completions", json.dumps(body))
            wait_until(lambda: server.core.sequences)
        wait_until(lambda: not server.core.waiters)
        backend.steps.allow(None)
        wait_until(lambda: server.core.idle)

    backend = GatedBackend()
    with serve(TINY, backend=backend) as server:
        assert_nothing_stays(send, server)


def connect_to(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.http.base_url.port))


def assert_nothing_stays(send, server):
    """Without the cycle collector, which runs rarely in a server and never sees what a load has frozen."""
    send("0" * (1 << 20))
    gc.disable()
    tracemalloc.start()
    try:
        for number in range(1, 6):
            send(str(number) * (1 << 20))
        server.say("x", max_tokens=1)  # a worker thread keeps its last request
        assert tracemalloc.get_traced_memory()[0] < 1.5 * (1 << 20)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_one_tenants_slow_work_takes_no_thread_from_the_others(keys, monkeypatch):
    gate, render = Gate(), ChatRenderer.render

    def slowly(self, asked, *given, **named):
        if asked.messages[0]["content"] == "slow":
            gate.enter()
        return render(self, asked, *given, **named)

    monkeypatch.setattr(ChatRenderer, "render", slowly)
    monkeypatch.setattr("os.cpu_count", lambda: 2)  # which gives a pool six threads
    gate.allow(0)
    with serve(TINY, key_file=keys["file"]) as server, ThreadPoolExecutor(12) as pool:
        server.http.headers.update(keys["bob"])
        slow = [pool.submit(server.chat, "slow", max_tokens=1, extra_headers=keys["ann"]) for _ in range(12)]
        wait_until(lambda: gate.held >= 6)
        try:
            assert server.say(COUNT, extra_headers=keys["bob"]) == ANSWERS[COUNT]
            assert server.http.get("/v1/models").json()["data"] and not gate.passed
        finally:
            gate.allow(None)
        assert all(each.result().choices for each in slow)


def test_tenants_take_turns_image_by_image_and_share_none(keys, tmp_path, monkeypatch):
    gate, decoded, waiting = Gate(), [], threading.Semaphore(0)

    def watched(data, most_pixels):
        gate.enter()
        decoded.append((image := decode(data, most_pixels)).width)
        return image

    submit = ThreadPoolExecutor.submit

    def counted(self, job, *given):
        if getattr(job, "__module__", "") == "batching.vision.loader":
            waiting.release()
        return submit(self, job, *given)

    monkeypatch.setattr("batching.vision.loader.decode", watched)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", counted)
    vision_model(folder := tmp_path / "model")
    with serve(folder, key_file=keys["file"]) as server, ThreadPoolExecutor() as pool:

        def show(name, *images):
            return server.chat([showing(*images, "x")], max_tokens=1, extra_headers=keys[name])

        gate.allow(0)
        anns = [
            pool.submit(lambda first=first: show("ann", *map(picture, range(first, first + 4)))) for first in (0, 4, 8)
        ]
        try:
            assert waiting.acquire(timeout=PATIENCE_S)
            bobs = pool.submit(show, "bob", picture(0, 24))
            assert waiting.acquire(timeout=PATIENCE_S)
            assert server.say("x", max_tokens=1, extra_headers=keys["ann"]) is not None  # text does not wait
        finally:
            gate.allow(None)
        assert all(each.result().choices for each in (*anns, bobs))
        assert decoded.index(24) == 1 and len(decoded) == 13
        show("ann", picture(0))
        assert len(decoded) == 13
        show("bob", picture(0))
        assert len(decoded) == 14


def test_images_count_against_the_memory_for_requests(tmp_path):
    vision_model(tmp_path)
    with serve(tmp_path, max_request_memory=0.5) as server:
        assert server.chat([showing(picture(), "x")], max_tokens=1).choices
        response = server.post("chat/completions", messages=[showing(*map(picture, range(16)))], max_tokens=1)
        assert response.status_code == 400 and "--max-request-memory" in response.text
