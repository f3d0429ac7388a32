"""The feed, the health check and the gauges."""

import asyncio
import dataclasses
import json
import socket
import time

import pytest

from batching.engine.status import ModelStatus, Status
from batching.metrics.request_log import RECENT_REQUESTS, RequestLog
from batching.metrics.status_feed import StatusFeed
from tests.support.files import COUNT, TINY
from tests.support.gated import Gate
from tests.support.server import PATIENCE_S, wait_until
from tests.support.status import NAME, listen, message_where, metrics, registry_of
from tests.support.swapping import Clock

IDLE = Status((), (), False, 0, 0, 0, 0, 0)


def health(server):
    response = server.http.get("/health")
    return response.status_code, response.json()["status"], response.json()["models"]


def is_charted(message):
    """A first message may come before the sample that has the last reply."""
    return max(message["rates"][0]["y"]) > 0


def test_messages_keep_the_fields_that_clients_know(start, backend, threads):
    backend.loads.allow(0)
    server = start(TINY, wait=False)
    wait_until(lambda: backend.loads.held)
    threads.submit(server.say, COUNT)
    loading = message_where(server, lambda message: message["queues"][1]["y"][-3:] == [1, 1, 1])
    assert (loading["model"], loading["status"]) == (f"{NAME} 0.0%", "loading")
    backend.loads.allow(None)
    message = message_where(server, lambda message: message["requests"] and is_charted(message))
    assert message["requests"][0]["queued_s"] > 0.09, "it waited for the load through two intervals at least"
    assert message["guesses"] == {"accepted": 0, "rejected": 0}
    names = {chart: [series["name"] for series in message[chart]] for chart in ("queues", "rates", "mems")}
    assert message["model"] == NAME and names == {"queues": ["run", "wait"], "rates": ["tok/s"], "mems": ["cpu"]}
    for series in (*message["queues"], *message["rates"], *message["mems"]):
        assert series.keys() == {"name", "x", "y"} and len(series["x"]) == len(series["y"]) > 1
        assert None not in series["y"] and series["x"][-1] == pytest.approx(time.time(), abs=PATIENCE_S)

    [device], gauges = message["devices"], metrics(server)
    held = [gauges["device_used_bytes", "cpu", use] for use in ("weight", "cache", "workspace")]
    assert held[:2] == [device["weight_bytes"], device["cache_bytes"]] and min(held[:2]) > 0
    assert message["mems"][0]["y"][-1] == pytest.approx(sum(held) / 2**30, abs=1e-3)
    server.http.post("/unload")
    message_where(server, lambda message: message["model"] is None and message["mems"][0]["y"][-1] == 0)


def test_the_first_message_comes_on_connecting(start, monkeypatch):
    monkeypatch.setattr("batching.metrics.status_feed.INTERVAL_S", 2 * PATIENCE_S)
    server = start()
    assert message_where(server, bool) == message_where(server, bool)


def test_a_client_that_reads_nothing_delays_nobody(start, monkeypatch):
    monkeypatch.setattr("batching.metrics.status_feed.INTERVAL_S", 0.005)
    monkeypatch.setattr("batching.metrics.status_feed.health", lambda *_: "x" * 500_000)  # soon fills the socket
    server = start()
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        with listen(server, sock=link, max_queue=1, compression=None, close_timeout=0) as stalled:
            first = len(json.loads(stalled.recv())["rates"][0]["x"])
            message_where(server, lambda message: len(message["rates"][0]["x"]) > first + 50)
            missed = 0
            while len(json.loads(stalled.recv())["rates"][0]["x"]) <= first + 50:
                missed += 1
            assert missed < 30, "the server queued messages for it"


async def test_history_is_kept_without_a_listener_and_bounded_and_outlives_a_failure(monkeypatch, caplog):
    monkeypatch.setattr("batching.metrics.status_feed.INTERVAL_S", 0)
    monkeypatch.setattr("batching.metrics.status_feed.HISTORY_SAMPLES", 5)
    requests, waiting, enough = RequestLog(), iter(range(20)), asyncio.Event()

    async def status():
        return IDLE

    async def activity():
        count = next(waiting, None)
        if count is None:
            enough.set()
            await asyncio.Event().wait()
        if count == 17:
            raise OSError("no figures")
        return dataclasses.replace(IDLE, models=(ModelStatus("a", "asleep", 8, 0, count),))

    feed = StatusFeed(status, activity, requests, asyncio.Event())
    for _ in range(RECENT_REQUESTS + 1):
        with requests.recording("a"):
            pass
    sampling = asyncio.create_task(feed.run())
    await enough.wait()
    received = asyncio.Queue()
    following = asyncio.create_task(feed.follow(received.put))
    message = json.loads(await received.get())
    sampling.cancel()
    following.cancel()
    assert message["queues"][1]["y"] == [14, 15, 16, 18, 19] and "no figures" in caplog.text
    assert [record["number"] for record in message["requests"]] == list(range(RECENT_REQUESTS + 1, 1, -1))


def test_health_follows_each_model_and_a_later_load_is_not_a_503(start, backend, threads, tmp_path):
    backend.loads.allow(0)
    server = start("a", registry=registry_of(tmp_path, "a", 'b"\\'), wait=False)
    wait_until(lambda: backend.loads.held)
    wait_until(lambda: health(server) == (503, "loading", {"a": "loading", 'b"\\': "unloaded"}))
    backend.loads.allow(1)
    wait_until(lambda: health(server) == (200, "ready", {"a": "loaded", 'b"\\': "unloaded"}))
    server.http.post("/sleep", json={"model": "a"})
    threads.submit(server.http.post, "/load", json={"model": 'b"\\'})
    wait_until(lambda: backend.loads.held)
    assert health(server) == (200, "ready", {"a": "asleep", 'b"\\': "loading"})
    gauges = metrics(server)
    assert {key[1:] for key, value in gauges.items() if key[0] == "model_state" and value} == {
        ("a", "asleep"),
        ('b"\\', "loading"),
    }
    assert gauges["host_used_bytes", "asleep"] > 0


def test_health_answers_during_a_download(start, monkeypatch):
    download = Gate()
    download.allow(0)
    monkeypatch.setattr("batching.registry.hub.download", lambda name, check: download.enter() or TINY)
    server = start("owner/tiny", wait=False)
    wait_until(lambda: download.held)
    during = health(server)
    download.allow(None)
    assert during == (503, "loading", {"owner/tiny": "loading"})


def test_health_answers_while_the_files_are_slow(start, threads, monkeypatch):
    server, disk = start(TINY), Gate()
    wait_until(lambda: health(server) == (200, "ready", {NAME: "loaded"}))
    disk.allow(0)
    monkeypatch.setattr("batching.registry.catalog.Catalog.all_blocking", lambda catalog: disk.enter() or [])
    threads.submit(server.http.get, "/v1/models")
    wait_until(lambda: disk.held)
    server.http.post("/unload")
    during = health(server)
    disk.allow(None)
    assert during == (200, "ready", {NAME: "unloaded"})


def test_a_step_that_hangs_is_stuck_until_it_ends(start, backend, threads):
    clock = Clock()
    server = start(TINY, clock=clock)
    backend.steps.allow(0)
    answer = threads.submit(server.say, COUNT)
    wait_until(lambda: backend.steps.held)
    clock.now = 601
    assert health(server)[:2] == (503, "stuck") and metrics(server)["stuck",] == 1
    message_where(server, lambda message: message["status"] == "stuck")
    backend.steps.allow(None)
    answer.result()
    assert health(server)[:2] == (200, "ready") and metrics(server)["stuck",] == 0


def test_the_page_is_served_and_nothing_beside_it(tiny_server):
    page, script = tiny_server.http.get("/"), tiny_server.http.get("/static/status.js")
    assert page.headers["content-type"].startswith("text/html") and "static/status.js" in page.text
    assert script.headers["content-type"].startswith("text/javascript")
    for path in ("/static/%2e%2e/pyproject.toml", "/static/", "/static/none.js", "/static/%00"):
        assert tiny_server.http.get(path).status_code == 404
