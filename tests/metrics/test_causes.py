"""Who is told why the cache missed, and why a reply was ended."""

import json
import logging

from tests.support.files import TINY
from tests.support.server import PATIENCE_S, user
from tests.support.status import LOOPING, listen, records, timestamped
from tests.support.tenants import ADMIN_KEY, add_tenant, bearer


def test_a_miss_is_explained_to_its_tenant_and_only_placed_for_others(start, tmp_path, caplog):
    keys = {name: add_tenant(tmp_path / "keys.json", name) for name in ("ann", "bob")}
    server = start(TINY, key_file=tmp_path / "keys.json", api_key=ADMIN_KEY)
    caplog.set_level(logging.INFO, "batching")

    def ask(tenant, time, **fields):
        body = {"messages": timestamped(time), "max_tokens": 1} | fields
        server.http.post("/v1/chat/completions", json=body, headers=bearer(keys[tenant])).raise_for_status()

    def feed(key):
        with listen(server, additional_headers=bearer(key)) as socket:
            return socket.recv(PATIENCE_S)

    ask("ann", "dawn")
    ask("bob", "noon")
    ask("ann", "dusk", cache_salt="other")
    ask("ann", "midnight")
    own, others, admins = (feed(key) for key in (keys["ann"], keys["bob"], ADMIN_KEY))

    found, *earlier = (record["divergence"] for record in json.loads(own)["requests"])
    assert earlier == [None, None] and found["earlier_request"] == 1
    assert found["words"]["earlier"].startswith("dawn") and found["words"]["current"].startswith("midnight")
    assert [record["divergence"] for record in json.loads(others)["requests"]] == [None]
    assert json.loads(admins)["requests"][0]["divergence"] == found | {"words": None}
    assert f"diverged_at={found['position']} diverged_from=1" in caplog.messages[-1]
    for text in (others, admins, caplog.text):
        assert "dawn" not in text and "midnight" not in text


def test_without_keys_the_words_are_shown_and_a_hit_is_not_explained(start, monkeypatch):
    monkeypatch.setattr("batching.text.prompt_divergence.MAX_PROMPTS_PER_SCOPE", 1)
    server = start(TINY)
    for time in ("dawn", "dusk", "dawn"):
        server.chat(timestamped(time), max_tokens=1)
    _, missed, hit = records(server, 3)
    assert missed["divergence"]["words"]["current"].startswith("dusk")
    assert missed["cached_tokens"] <= missed["divergence"]["position"]
    assert hit["cached_tokens"] > 100 and hit["divergence"] is None


def test_a_model_that_loops_is_stopped(start, short_loops):
    server = start(TINY)
    answer = server.chat(user("Hi"), **LOOPING)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 96)
    [record] = records(server, 1)
    assert (record["outcome"], record["cause"]) == ("length", "repetition")
