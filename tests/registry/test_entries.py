"""Listing, showing, updating, removing and aliases, as a running server sees them."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batching.checkpoint.gguf import source as gguf_source
from batching.registry.catalog import Catalog
from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.files import ANSWERS, COUNT, TINY, register, variant
from tests.support.gguf import RECITER
from tests.support.server import PATIENCE_S, serve


def test_a_running_server_follows_every_change(create):
    create("--model-dir", TINY, "--alias", "gpt-4", "--stop", ", three", "tiny")
    with serve("gpt-4", registry=create.registry) as server:
        assert server.say(COUNT, model="gpt-4") == server.say(COUNT, model="tiny") == "one, two"
        create("--update", "gpt-4", "--unset", "stop")
        create("--alias", "small:latest", "tiny")
        assert server.say(COUNT, model="small") == ANSWERS[COUNT]
        assert {model.id for model in server.openai.models.list()} == {"tiny", "gpt-4", "small"}
        create("--remove", "small")
        assert [server.post("completions", model=name, prompt="a").status_code for name in ("small", "tiny")] == [
            404,
            200,
        ]
        create("--remove", "tiny")
        assert server.post("completions", model="gpt-4", prompt="a").status_code == 404
    assert (TINY / "model.safetensors").exists()


async def test_an_alias_shares_the_load_even_with_the_flags_of_one_model(create):
    create("--model-dir", TINY, "--alias", "other", "tiny")
    catalog = Catalog(create.registry, ModelSettings(rope_alpha=2), "other")
    tiny, other = await catalog.all()
    assert (tiny.weights, other.name, tiny.settings.rope_alpha) == (other.weights, "other", 2)


def test_an_update_keeps_the_rest_and_a_replacement_keeps_only_the_aliases(create):
    create("--model-dir", TINY, "--top-k", 3, "--top-p", 0.5, "--alias", "a", "m")
    create("--update", "m", "--temperature", 0, "--unset", "top-k")
    assert create.stored["m"]["settings"] == {"top_p": 0.5, "temperature": 0}
    assert create("--list") == f"m (a)  {TINY}\n"
    shown = create("--show", "a")
    assert '"top_p": 0.5' in shown and "context" in shown
    create("--model-dir", TINY, "m")
    assert (create.stored["m"]["settings"], create.stored["m"]["aliases"]) == ({}, ["a"])


def test_updates_at_once_lose_nothing(create):
    create("--model-dir", TINY, "m")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: create("--update", "m", "--alias", f"a{n}"), range(8)))
    assert len(create.stored["m"]["aliases"]) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model-dir", TINY, "a"], "'a' cannot name both m and a"),
        (["--model-dir", TINY, "--alias", "m", "n"], "'m' cannot name both m and n"),
        (["--update", "nope"], "nope is not in"),
        (["--remove", "nope"], "nope is not in"),
        (["--update", "m", "--template", "ollama"], "no template was imported"),
        (["--update", "m", "--memory-limit", "0.0001"], "--memory-limit"),
        (["--update", "m", "--unset", "heat"], "neither a setting"),
        (["--list", "--top-k", "0"], "--top-k needs a name"),
        (["--model-dir", TINY, "--revision", "x", "n"], "--revision goes with a Hugging Face id"),
        (["--top-k", "2", "m"], "--model-dir is required"),
    ],
)
def test_a_mistake_changes_nothing(arguments, message, create, capsys):
    create("--model-dir", TINY, "--alias", "a", "m")
    before = create.registry.read_bytes()
    with pytest.raises(SystemExit) as stopped:
        create(*arguments)
    assert message in f"{stopped.value}{capsys.readouterr().err}" and create.registry.read_bytes() == before


def test_showing_says_why_a_model_cannot_be_served(create, tmp_path):
    create("--model-dir", variant(tmp_path / "m"), "m")
    assert "It cannot be served" in create("--show", "m", "--memory-limit", "0.0001")
    shutil.rmtree(tmp_path / "m")
    assert "does not exist" in create("--show", "m") and "(missing)" in create("--list")


def test_a_folder_that_is_still_being_copied_is_refused(create, tmp_path):
    weights = variant(tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(SystemExit, match="damaged or incomplete"):
        create("--model-dir", weights.parent, "m")


async def test_a_request_does_not_wait_for_the_listing_and_no_header_is_kept_or_read_twice(tmp_path, monkeypatch):
    for name in ("slow", "asked"):
        register(tmp_path / "r.json", name, Entry(model_dir=shutil.copy(RECITER, tmp_path / f"{name}.gguf")))
    reads, reading, proceed, read_header = [], threading.Event(), threading.Event(), gguf_source.read_header

    def gated(parts):
        reads.append(parts[0].stem)
        if parts[0].stem == "slow":
            reading.set()
            assert proceed.wait(PATIENCE_S)
        return read_header(parts)

    monkeypatch.setattr(gguf_source, "read_header", gated)
    catalog = Catalog(tmp_path / "r.json", ModelSettings(), None)
    listings = [asyncio.create_task(catalog.all()) for _ in range(40)]  # more than there are threads
    await asyncio.to_thread(reading.wait)
    assert (await catalog.find("asked")).name == "asked" and not any(each.done() for each in listings)
    proceed.set()
    assert {len(models) for models in await asyncio.gather(*listings)} == {2}
    register(tmp_path / "r.json", "slow", Entry(model_dir="slow.gguf", settings={"top_k": 2}))
    assert (await catalog.all())[0].settings.top_k == 2 and reads == ["slow", "asked"]
    assert gguf_source.GgufSource(tmp_path / "asked.gguf").config
    assert reads == ["slow", "asked", "asked"]  # a listing leaves no header in memory


async def test_listing_warns_once_and_notices_the_repair(tmp_path, caplog):
    (path := tmp_path / "r.json").write_text(json.dumps({"version": 1, "models": {"m": {"model_dir": "m"}}}))
    catalog = Catalog(path, ModelSettings(), None)
    path.write_text("{")
    assert await catalog.all() == await catalog.all() == [] and len(caplog.records) == 2
    variant(tmp_path / "m")
    assert [model.name for model in await catalog.all()] == ["m"]
