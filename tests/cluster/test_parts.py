"""What needs no running cluster."""

import asyncio
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from batching.cluster import models
from batching.cluster.affinity import Affinity
from batching.cluster.args import ClusterArgs
from batching.cluster.models import Listing, ReplicaCatalog
from batching.cluster.reports import Report, Reports
from batching.engine.status import ModelStatus, Status
from batching.errors import BatchingError, ContextOverflow, UnknownModel
from batching.registry.describe import describe_model
from batching.settings import ModelSettings, Sampling
from batching.types.request import Request
from tests.support.adapters import adapted, dequantized
from tests.support.files import ANSWERS, COUNT, MODELS, ROOT, TINY
from tests.support.hub import contents
from tests.support.server import server_process

MODEL = describe_model("tiny", TINY, 0)
HOLDS, HOLDS_ANOTHER = Report(held=frozenset({"tiny"})), Report(held=frozenset({"other"}))
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from batching.cli.server import main; main()"


def test_the_core_runs_without_ray():
    with server_process("--model", TINY, command=(sys.executable, "-c", WITHOUT_RAY)) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]


def test_the_ingress_starts_without_torch():
    check = "import sys, batching.cluster.app; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def asking(*prompt, model=MODEL, **fields):
    return Request(model, prompt, Sampling(), 0, None, frozenset(), **fields)


def best(affinity, request, reports, **loads):
    return affinity.rank(request, reports, dict.fromkeys(reports, 0) | loads)[0]


def test_a_model_is_sought_on_the_device_then_asleep_then_where_there_is_room():
    reports = {"a": HOLDS_ANOTHER, "b": Report(), "c": Report(asleep=frozenset({"tiny"})), "d": HOLDS}
    loads = {"a": 0, "b": 0, "c": 0, "d": 4}
    for model in (MODEL, replace(MODEL, name="tuned", parent="tiny")):
        assert Affinity(4).rank(asking(1, model=model), reports, loads) == ["d", "c", "b", "a"]
    assert Affinity(3).rank(asking(1), reports, loads) == ["c", "b", "a", "d"]


def test_a_conversation_stays_where_it_spilled():
    affinity, reports = Affinity(4), dict.fromkeys("abc", HOLDS)
    home = best(affinity, asking(*range(40)), reports)
    affinity.record(asking(*range(40)), home)
    assert best(affinity, asking(*range(90)), reports | dict.fromkeys("defghij", HOLDS), **{home: 4}) == home
    assert best(Affinity(4), asking(*range(90)), reports) == home  # through another ingress
    spilled = best(affinity, asking(*range(90)), reports, **{home: 5})
    assert spilled != home
    affinity.record(asking(*range(90)), spilled)
    assert best(affinity, asking(*range(300)), reports) == spilled


def test_conversations_with_one_system_prompt_spread():
    affinity, chosen = Affinity(1000), Counter()
    for n in range(90):
        request = asking(*range(500), *[n] * 40, shared_tokens=500)
        affinity.record(request, replica := best(affinity, request, dict.fromkeys("abc", HOLDS)))
        chosen[replica] += 1
    assert len(chosen) == 3 and min(chosen.values()) >= 15


def test_counts_outlast_their_replica():
    def report(state, running, tokens):
        status = Status((ModelStatus("tiny", state, 64, running, 0),), (), False, 5, 0, tokens, 0, 0, {"eager": 1})
        return Report.of(status, Counter())

    reports = Reports()
    reports.update({"a": report("asleep", 0, 10), "b": report("loaded", 2, 7), "c": report("loaded", 1, 0)})
    assert [(model.state, model.running) for model in reports.status([MODEL]).models] == [("loaded", 3)]
    reports.update({"a": report("asleep", 0, 10)})
    status = reports.status([MODEL])
    assert (status.generated_tokens, status.launches, status.asleep_bytes) == (17, {"eager": 3}, 5)


def test_an_error_crosses_whole():
    error = pickle.loads(pickle.dumps(original := ContextOverflow(9, 8)))
    assert (type(error), str(error), error.prompt_tokens) == (ContextOverflow, str(original), 9)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"port": 1}, "http_options"),
        ({"lora": "x"}, "one entry"),
        ({"api_key": "x"}, "key_file"),
        ({"tempo": 1}, "tempo"),
        ({"max_n": 0}, "max_n"),
    ],
)
def test_wrong_args_are_refused(given, words):
    with pytest.raises(BatchingError, match=words):
        ClusterArgs.parse(given)


async def listing_of(folder, *entries):
    listing = Listing(folder / "registry.json", ModelSettings())
    listing.change({"models": list(entries)})
    await listing.settled()
    return listing


async def names(catalog):
    return {model.name for model in await catalog.all()}


async def test_bad_entries_are_skipped(tmp_path, hub, caplog):
    bad = {
        "valid dictionary": 7,
        "model_source: Field required": {"model_id": "a"},
        "max_sequence": {"model_source": str(TINY), "max_sequence": 9},
        "earlier entry has the id tiny-fp16": f"{TINY}/",
        "without spaces": {"model_id": "a b", "model_source": str(TINY)},
        "config.json": {"model_id": "empty", "model_source": str(tmp_path)},
        "exl3": {"model_id": "exl3", "model_source": "owner/repo@exl3"},
        "The parent of orphan": {"model_id": "orphan", "model_source": str(tmp_path), "parent": "orphan"},
    }
    good = str(TINY), "owner/repo@4.0bpw", {"model_source": str(MODELS / "gguf/llama.gguf"), "max_seq_len": 32}
    listing = await listing_of(tmp_path, *good, *bad.values())
    assert await names(listing) == {"tiny-fp16", "repo", "llama"}
    assert (await listing.find("llama")).context_tokens == 32
    warnings = [record.getMessage() for record in caplog.records if "is skipped" in record.getMessage()]
    assert len(warnings) == len(bad) and all(any(words in each for each in warnings) for words in bad)
    with pytest.raises(BatchingError, match="under `models`"):
        listing.change({"model": []})
    listing.change({"models": [str(TINY)]})
    assert await names(listing) == {"tiny-fp16"}


async def test_a_skipped_model_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "RETRY_S", 0.01)
    listing = await listing_of(tmp_path, str(tmp_path / "late"))
    with pytest.raises(UnknownModel):
        await listing.find("late")
    shutil.copytree(TINY, tmp_path / "late")
    while not await names(listing):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert (await listing.find("late")).weights.path == tmp_path / "late"


async def test_a_replica_without_the_ingress_s_files_fetches_what_it_is_asked_for(tmp_path, hub):
    listing = await listing_of(
        tmp_path / "ingress", "owner/repo", {"model_id": "b", "model_source": "owner/repo@4.0bpw"}
    )
    shutil.rmtree(tmp_path / "ingress")
    hub.fetched.clear()
    replica = ReplicaCatalog(tmp_path / "replica/registry.json", ModelSettings())
    replica.update(listing.entries_json)
    await asyncio.gather(replica.fetch("repo"), replica.fetch("repo"))
    assert (await replica.find("repo")).weights.path.is_relative_to(tmp_path / "replica")
    assert sorted(hub.fetched) == sorted(contents(TINY))


@pytest.mark.slow
async def test_a_model_and_its_adapter_come_from_s3(tmp_path, s3):
    adapted(dequantized(TINY), tmp_path / "adapter")
    for prefix, folder in {"base": TINY, "tuned": tmp_path / "adapter"}.items():
        s3.pipe({f"models/{prefix}/{name}": data for name, data in contents(folder).items()})
    tuned = {"model_source": "s3://models/tuned", "parent": "base"}
    listing = await listing_of(tmp_path / "ingress", tuned, "s3://models/base", "s3://models/none")
    assert await names(listing) == {"base", "tuned"}
    shutil.rmtree(tmp_path / "ingress")
    replica = ReplicaCatalog(tmp_path / "replica/registry.json", ModelSettings())
    replica.update(listing.entries_json)
    await replica.fetch("tuned")
    model = await replica.find("tuned")
    assert model.weights == (await replica.find("base")).weights
    assert model.adapter.path.read_bytes() == (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
