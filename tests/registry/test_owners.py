"""Who sees and uses a model, whatever is done to its entry."""

import json
import shutil
from contextlib import contextmanager

import httpx
import pytest

from batching import Server
from batching.cluster.catalogs import IngressCatalog
from batching.errors import UnknownModel
from batching.registry.catalog import Catalog
from batching.settings import ModelSettings
from batching.types.caller import Caller, acting_as
from tests.support.files import TINY, variant
from tests.support.gguf import RECITER
from tests.support.registry import ollama_model, small_adapter, trained_adapter, write_registry
from tests.support.server import serve
from tests.support.status import listen
from tests.support.tenants import add_tenant, bearer

ALL = {"ann", "bob", "admin"}


@contextmanager
def shared(registry, *model, **settings):
    key_file = registry.with_name("keys.json")
    keys = {name: add_tenant(key_file, name) for name in ("ann", "bob")} | {"admin": "admin"}
    with serve(*model, registry=registry, key_file=key_file, api_key="admin", **settings) as server:
        server.headers = {name: bearer(key) for name, key in keys.items()}
        yield server


def users_of(server, model):
    """Those who find it. Nothing that the others can read has its name."""
    users = set()
    for user, headers in server.headers.items():
        answer = server.http.post(
            "/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 1}, headers=headers
        )
        assert answer.status_code in (200, 404), answer.text
        routes = "/v1/models", "/api/tags", "/api/ps", "/health", "/metrics", "/v1/models/none"
        shown = [server.http.get(route, headers=headers).text for route in routes]
        if answer.is_success:
            users.add(user)
            assert model in shown[0] and model in shown[1]
        else:
            shown.append(
                server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers).text
            )
            with listen(server, additional_headers=headers) as feed:
                shown.append(json.dumps(json.loads(feed.recv())["models"]))
            assert model not in "".join(shown)
    return users


async def owner_of(catalog, name):
    return (await catalog.find(name)).owner


def test_what_a_job_made_is_private_until_an_admin_shares_it(create, tmp_path):
    create("base", "--model-dir", TINY)
    admins, anns = trained_adapter(tmp_path, ""), trained_adapter(tmp_path, "ann", "ftjob-2")
    Catalog(create.registry, ModelSettings(), None).register_adapter("secret", admins, "base", "")
    with shared(create.registry) as server:
        assert users_of(server, "secret") == {"admin"}
        for arguments, users in [
            (("--update", "secret", "--share"), ALL),
            (("secret", "--parent", "base", "--lora", admins), ALL),
            (("secret", "--parent", "base", "--lora", anns), {"ann", "admin"}),
            (("secret", "--parent", "base", "--lora", anns, "--temperature", 0.5), {"ann", "admin"}),
            (("secret", "--model-dir", TINY), {"ann", "admin"}),
            (("--update", "secret", "--owner", "bob"), {"bob", "admin"}),
            (("--update", "secret", "--lora", anns), {"admin"}),  # Bob's name, with Ann's files
            (("--update", "secret", "--private"), {"admin"}),
        ]:
            said = create(*arguments)
            assert users_of(server, "secret") == users, arguments
            assert ("It is private" in said) == (users != ALL)
        create("--alias", "hidden", "secret")
        assert users_of(server, "hidden") == {"admin"}
    assert "(private to admins)" in create("--list")


async def test_a_new_name_for_a_jobs_files_is_its_tenants(create, tmp_path):
    adapter = trained_adapter(tmp_path, "ann")
    (tmp_path / "link").symlink_to(variant(adapter.with_name("merged")))
    create("base", "--model-dir", TINY)
    create("child", "--parent", "base", "--lora", adapter)
    create("flagged", "--model-dir", TINY, "--lora", adapter)
    create("merged", "--model-dir", tmp_path / "link")
    create("open", "--model-dir", tmp_path / "link", "--share")
    (tmp_path / "models.json").write_text('{"taken": {"model_dir": "link"}}')
    create("--import", tmp_path / "models.json")
    owners = {model.name: model.owner for model in await Catalog(create.registry, ModelSettings(), None).all()}
    assert owners == {"base": None, "open": None} | dict.fromkeys(["child", "flagged", "merged", "taken"], "ann")

    assert await owner_of(Catalog(create.registry, ModelSettings(), str(tmp_path / "link")), None) == "ann"
    (adapter.parent / "job.json").write_text("{")
    assert await owner_of(Catalog(create.registry, ModelSettings(), None), "taken") == ""


def test_a_jobs_adapter_on_the_command_line_makes_the_model_private(tmp_path):
    folder, adapter = variant(tmp_path / "secret"), trained_adapter(tmp_path, "ann")
    with shared(tmp_path / "r.json", folder, lora=str(adapter)) as server:
        assert users_of(server, "secret") == {"ann", "admin"}


async def test_an_adapter_is_no_more_open_than_its_parent(create, tmp_path):
    adapter = small_adapter(tmp_path / "a")
    create("base", "--model-dir", TINY)
    create("anns", "--parent", "base", "--lora", adapter, "--owner", "ann")
    create("plain", "--parent", "base", "--lora", adapter)
    create("flagged", "--model-dir", TINY, "--lora", adapter)
    create("--update", "base", "--private")
    catalog = Catalog(create.registry, ModelSettings(), None)
    found = {model.name: (model.owner, model.parent) for model in await catalog.all()}
    assert found == {"base": ("", None), "anns": ("", "base"), "plain": ("", "base"), "flagged": (None, None)}
    with pytest.raises(SystemExit, match="Share base first"):
        create("--update", "plain", "--share")
    create("plain", "--model-dir", TINY)
    assert await owner_of(catalog, "plain") == ""

    write_registry(create.registry, {"orphan": {"model_dir": adapter, "parent": "base"}})
    with acting_as(Caller("bob", is_admin=False)), pytest.raises(UnknownModel, match=r"Known models: none"):
        await catalog.find("orphan")


async def test_a_model_that_stands_in_for_a_private_one_is_private(create, tmp_path):
    for name in ("flag", "listed", "added", "saved"):
        create(name, "--model-dir", TINY, "--owner", "ann")
    assert await owner_of(Catalog(create.registry, ModelSettings(), str(variant(tmp_path / "flag"))), None) == "ann"

    listing = IngressCatalog(create.registry, ModelSettings())
    sources = [{"model_id": "listed"}, {"model_id": "bobs", "owner": "bob"}]
    listing.apply_user_config({"models": [each | {"model_source": str(TINY)} for each in sources]})
    await listing.wait_for_first_try()
    assert [await owner_of(listing, name) for name in ("listed", "bobs")] == ["ann", "bob"]

    key = add_tenant(tmp_path / "keys.json", "bob")
    async with Server(registry=create.registry, port=0, device="cpu", key_file=tmp_path / "keys.json") as server:
        await server.add_model("added", TINY, aliases=["more"])
        await server.add_model("saved", TINY, save=True)
        await server.add_alias("other", "saved", save=True)
        await server.add_model("open", TINY)
        async with httpx.AsyncClient(headers=bearer(key), trust_env=False) as bob:
            assert [each["id"] for each in (await bob.get(f"{server.url}/v1/models")).json()["data"]] == ["open"]
    assert create.stored["saved"]["owner"] == "ann"


def test_a_scan_that_follows_new_files_keeps_the_owner(create, tmp_path, monkeypatch):
    def pull(weights):
        shutil.rmtree(store, ignore_errors=True)
        manifest, blobs = ollama_model(model=weights)
        files = {"manifests/registry.ollama.ai/library/m/latest": manifest}
        for name, contents in (files | {f"blobs/{each.replace(':', '-')}": blobs[each] for each in blobs}).items():
            (store / name).parent.mkdir(parents=True, exist_ok=True)
            (store / name).write_bytes(contents)
        assert "1 registered" in create("--scan")

    store = tmp_path / "ollama"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    monkeypatch.setenv("HOME", str(tmp_path / "none"))
    monkeypatch.setattr("batching.registry.importers.scan.SYSTEM_OLLAMA", str(tmp_path / "none"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "none"))
    pull(RECITER.read_bytes())
    create("--update", "m", "--owner", "ann")
    pull(RECITER.read_bytes() + b"\0")
    assert create.stored["m"]["owner"] == "ann"


async def test_unregistering_a_folder_takes_every_name_of_its_files(create, tmp_path):
    adapter, other = trained_adapter(tmp_path, "ann"), trained_adapter(tmp_path, "ann", "ftjob-10")
    create("base", "--model-dir", TINY)
    create("child", "--parent", "base", "--lora", adapter, "--alias", "more")
    create("flagged", "--model-dir", TINY, "--lora", adapter)
    create("other", "--parent", "base", "--lora", other)
    catalog = Catalog(create.registry, ModelSettings(), str(variant(adapter.with_name("merged"))))
    catalog.unregister_adapters(adapter.parent)
    assert [model.name for model in await catalog.all()] == list(create.stored) == ["base", "other"]
