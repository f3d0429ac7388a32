"""How `user_config.models` reaches the ingress's catalog and the replicas'."""

import asyncio
import shutil

import pytest

from batching.cluster import catalogs
from batching.cluster.catalogs import IngressCatalog, ReplicaCatalog
from batching.errors import BatchingError, UnknownModel
from batching.settings import ModelSettings
from tests.support.adapters import adapted, dequantized
from tests.support.files import MODELS, TINY
from tests.support.hub import contents


async def catalog_of(folder, *entries):
    catalog = IngressCatalog(folder / "registry.json", ModelSettings())
    catalog.apply_user_config({"models": list(entries)})
    await catalog.wait_for_first_try()
    return catalog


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
        "aqlm": {"model_id": "aqlm", "model_source": "owner/repo@aqlm"},
        "The parent of orphan": {"model_id": "orphan", "model_source": str(tmp_path), "parent": "orphan"},
    }
    good = str(TINY), "owner/repo@4.0bpw", {"model_source": str(MODELS / "gguf/llama.gguf"), "max_seq_len": 32}
    catalog = await catalog_of(tmp_path, *good, *bad.values())
    assert await names(catalog) == {"tiny-fp16", "repo", "llama"}
    assert (await catalog.find("llama")).context_tokens == 32
    warnings = [record.getMessage() for record in caplog.records if "is skipped" in record.getMessage()]
    assert len(warnings) == len(bad) and all(any(words in each for each in warnings) for words in bad)
    with pytest.raises(BatchingError, match="under `models`"):
        catalog.apply_user_config({"model": []})
    catalog.apply_user_config({"models": [str(TINY)]})
    assert await names(catalog) == {"tiny-fp16"}


async def test_a_skipped_model_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogs, "RETRY_S", 0.01)
    catalog = await catalog_of(tmp_path, str(tmp_path / "late"))
    with pytest.raises(UnknownModel):
        await catalog.find("late")
    shutil.copytree(TINY, tmp_path / "late")
    while not await names(catalog):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert (await catalog.find("late")).weights.path == tmp_path / "late"


async def test_a_replica_without_the_ingress_s_files_fetches_what_it_is_asked_for(tmp_path, hub):
    catalog = await catalog_of(
        tmp_path / "ingress", "owner/repo", {"model_id": "b", "model_source": "owner/repo@4.0bpw"}
    )
    shutil.rmtree(tmp_path / "ingress")
    hub.fetched.clear()
    replica = ReplicaCatalog(tmp_path / "replica/registry.json", ModelSettings())
    replica.update(catalog.entries_json)
    await asyncio.gather(replica.fetch("repo"), replica.fetch("repo"))
    assert (await replica.find("repo")).weights.path.is_relative_to(tmp_path / "replica")
    assert sorted(hub.fetched) == sorted(contents(TINY))


@pytest.mark.slow
async def test_a_model_and_its_adapter_come_from_s3(tmp_path, s3):
    adapted(dequantized(TINY), tmp_path / "adapter")
    for prefix, folder in {"base": TINY, "tuned": tmp_path / "adapter"}.items():
        s3.pipe({f"models/{prefix}/{name}": data for name, data in contents(folder).items()})
    tuned = {"model_source": "s3://models/tuned", "parent": "base"}
    catalog = await catalog_of(tmp_path / "ingress", tuned, "s3://models/base", "s3://models/none")
    assert await names(catalog) == {"base", "tuned"}
    shutil.rmtree(tmp_path / "ingress")
    replica = ReplicaCatalog(tmp_path / "replica/registry.json", ModelSettings())
    replica.update(catalog.entries_json)
    await replica.fetch("tuned")
    model = await replica.find("tuned")
    assert model.weights == (await replica.find("base")).weights
    assert model.adapter.path.read_bytes() == (tmp_path / "adapter/adapter_model.safetensors").read_bytes()
