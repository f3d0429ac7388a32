"""Request records, as the log, the feed and the metrics show them."""

import json
import logging
import re
import socket

import pytest

from tests.support.files import COUNT, TINY
from tests.support.server import user, wait_until
from tests.support.status import NAME, message_where, metrics, records


def test_a_request_has_one_record_that_agrees_with_its_usage(start, caplog):
    server = start(TINY)
    caplog.set_level(logging.INFO, "batching")
    secret = "a secret that fills several pages of the cache " * 3
    usages = [server.chat(COUNT, n=3).usage, *(server.complete(secret, max_tokens=4).usage for _ in range(2))]
    assert usages[2].prompt_tokens_details.cached_tokens > 0

    found, lines = records(server, 3), [line for line in caplog.messages if line.startswith("Request")]
    assert [record["outcome"] for record in found] == ["stop", "length", "length"]
    for record, usage, line in zip(found, usages, lines, strict=True):
        tokens = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        assert (record["prompt_tokens"], record["cached_tokens"], record["completion_tokens"]) == tokens
        assert record["queued_s"] >= 0 and 0 < record["first_token_s"] < record["total_s"]
        assert f"model='{NAME}' outcome={record['outcome']} " in line
        assert "prompt={} cached={} completion={} ".format(*tokens) in line
        assert re.search(r"queued=[\d.]+s first_token=[\d.]+s total=[\d.]+s", line)
    later_tokens = found[0]["tokens_per_s"] * (found[0]["total_s"] - found[0]["first_token_s"])
    assert 0 < later_tokens < usages[0].completion_tokens and "tok/s=" in lines[0]
    assert "secret" not in caplog.text

    counted = metrics(server)
    assert (counted["requests_total", NAME, "stop"], counted["requests_total", NAME, "length"]) == (1, 2)
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        assert counted[f"{name}_total", NAME] == sum(record[name] for record in found)
    for name, field in {"queue": "queued_s", "first_token": "first_token_s", "request": "total_s"}.items():
        assert counted[f"{name}_seconds_sum", NAME] == pytest.approx(sum(record[field] for record in found))
    assert counted["generated_tokens_total",] >= counted["completion_tokens_total", NAME]


def test_failures_are_recorded_and_a_clients_name_is_neither_a_line_nor_a_label(start, caplog, monkeypatch):
    server = start(TINY)
    caplog.set_level(logging.INFO, "batching")
    names = ["x\nRequest 9: model='forged'", "\r\x1b[2J\u2028", "long" * 10_000]
    assert [server.post("completions", model=name, prompt="x").status_code for name in names] == [404] * 3
    assert server.post("completions", prompt=[1] * 3000, stream=True).status_code == 400
    assert len(caplog.messages) == 4 and all(line.isprintable() and len(line) < 250 for line in caplog.messages)
    monkeypatch.setattr("batching.text.reply_generator.process_inputs", None)
    assert server.post("completions", prompt="x").status_code == 500

    found = records(server, 5)
    assert [record["outcome"] for record in found] == ["unknown_model"] * 3 + ["context_overflow", "server_error"]
    assert found[0]["model"] == names[0] and {record["first_token_s"] for record in found} == {None}
    assert {key[1:]: value for key, value in metrics(server).items() if key[0] == "requests_total"} == {
        ("", "unknown_model"): 3,
        (NAME, "context_overflow"): 1,
        (NAME, "server_error"): 1,
    }


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_recorded(stream, start, backend):
    server = start(TINY, stream_interval=0)
    backend.steps.allow(4)
    body = json.dumps({"messages": user(COUNT), "temperature": 0, "stream": stream})
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: backend.steps.held)
        message_where(server, lambda message: message["generated_tokens"])
    [record] = records(server, 1)
    assert record["outcome"] == "disconnected" and 0 < record["completion_tokens"] <= 4


def test_an_unload_shows_in_the_outcomes(start, backend, threads):
    server = start(TINY, max_batch_size=1)
    backend.steps.allow(3)
    running = server.chat(COUNT, stream=True)
    threads.submit(server.post, "completions", prompt="x")
    message_where(server, lambda message: [series["y"][-1] for series in message["queues"]] == [1, 1])
    assert metrics(server)["requests_running", NAME] == metrics(server)["requests_waiting", NAME] == 1
    threads.submit(server.http.post, "/unload")
    list(running)
    assert {record["outcome"] for record in records(server, 2)} == {"canceled", "unloaded"}
