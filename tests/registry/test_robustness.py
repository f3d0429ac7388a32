"""A registry that is large, odd, unreadable for a while, or on a full disk."""

import errno
import json
import os
import resource
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from batching.api.ollama.models import model_entry
from batching.errors import RegistryError, UnknownModel
from batching.registry.catalog import Catalog
from batching.registry.store import Entry, read_registry
from batching.settings import ModelSettings
from tests.support.files import TINY, register, variant
from tests.support.registry import small_adapter, write_registry
from tests.support.server import serve
from tests.support.tenants import add_tenant


def work_of(job):
    """The lines of the project that it runs, and the folders that it lists."""
    work = {"lines": 0, "listings": 0}

    def trace(frame, event, argument):
        work["lines"] += event == "line"
        work["listings"] += event == "call" and frame.f_code is Path.glob.__code__
        return trace if frame.f_globals.get("__name__", "").startswith("batching.") else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(before)
    return work


def test_a_listing_grows_in_step_with_the_registry_and_a_look_up_not_at_all(tmp_path):
    def measure(count):
        def miss():
            with pytest.raises(UnknownModel):
                catalog.find_blocking("none")

        children = {f"a{n}": {"model_dir": adapter, "parent": "base"} for n in range(count)}
        flagged = {f"b{n}": {"model_dir": TINY, "settings": {"lora": adapter}} for n in range(count)}
        registry = write_registry(tmp_path / f"{count}.json", children | flagged | {"base": {"model_dir": TINY}})
        catalog = Catalog(registry, ModelSettings(), "base")
        jobs = (
            lambda: list(map(model_entry, catalog.all_blocking())),
            lambda: catalog.find_blocking("a1"),
            lambda: catalog.find_blocking("b1"),
            miss,
        )
        assert len(jobs[0]()) == 2 * count + 1
        return list(map(work_of, jobs))

    adapter = small_adapter(tmp_path / "a")
    (small_listing, *small_look_ups), (large_listing, *large_look_ups) = measure(30), measure(150)
    assert large_listing["lines"] <= 5 * small_listing["lines"]
    assert large_listing["listings"] == small_listing["listings"] == 0
    assert large_look_ups == small_look_ups


def test_one_odd_entry_breaks_no_list(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    not_utf8 = variant(tmp_path / os.fsdecode(b"\xff"))
    (tmp_path / "latin").symlink_to(not_utf8)
    times = [1798216923000, 1798216923000000, "1798216923000000000", 1798216923.5, "2026-12-25T16:42:03Z"]
    served = {f"t{place}": {"model_dir": TINY, "created": time} for place, time in enumerate(times)}
    odd = {
        "early": {"model_dir": TINY, "created": -(10**15)},
        "long": {"model_dir": TINY, "settings": {"max_seq_len": 10**30, "allow_untrained_context": True}},
        "loop": {"model_dir": "loop"},
        "latin": {"model_dir": "latin"},
        "nul": {"model_dir": "a\0b"},
        "endless": {"model_dir": "x" * 5000},
        "own-parent": {"model_dir": TINY, "parent": "own-parent"},
        "nul-adapter": {"model_dir": TINY, "settings": {"lora": "\0"}},
        "config": {"model_dir": variant(tmp_path / "config", config={"eos_token_id": [[1]]})},
        "template": {"model_dir": variant(tmp_path / "template", tokenizer_config={"chat_template": [7]})},
    }
    with serve(registry=write_registry(tmp_path / "r.json", odd | served)) as server:
        created = {model.id: model.created for model in server.openai.models.list()}
        assert [created[name] for name in served] == [1798216923] * len(times)
        modified = {model["name"]: model["modified_at"] for model in server.http.get("/api/tags").json()["models"]}
        assert len(modified) == len(created) and modified["t0:latest"] == times[-1]
        assert all(server.http.get(route).is_success for route in ("/api/ps", "/health", "/metrics"))
        assert server.http.get("/v1/models/none").status_code == 404


def test_a_time_that_means_nothing_is_reported_with_its_line(tmp_path):
    (tmp_path / "r.json").write_text('{"version": 1, "models": {"m": {"model_dir": "m",\n"created": "today"}}}')
    with pytest.raises(RegistryError, match=r"line 2: .*created"):
        read_registry(tmp_path / "r.json")


@contextmanager
def failing_to_read(name):
    def read_bytes(path, original=Path.read_bytes):
        if path.name == name:
            raise OSError(errno.EMFILE, "Too many open files")
        return original(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "read_bytes", read_bytes)
        yield


@pytest.mark.parametrize("unreadable", ["r.json", "config.json"])
def test_what_could_not_be_read_is_read_again(unreadable, tmp_path, caplog):
    with serve(registry=tmp_path / "r.json") as server:
        with failing_to_read(unreadable):
            register(tmp_path / "r.json", "m", Entry(model_dir=variant(tmp_path / "m")))
            assert server.openai.models.list().data == server.openai.models.list().data == []
        assert [model.id for model in server.openai.models.list()] == ["m"]
    assert caplog.text.count("Too many open files") == 1


def test_new_files_are_their_owners_alone_and_old_ones_keep_their_mode(create, tmp_path):
    def modes_after_adding(name):
        create(name, "--model-dir", TINY)
        add_tenant(paths[1], name)
        return [stat.S_IMODE(path.stat().st_mode) for path in paths]

    paths = create.registry, tmp_path / "keys.json"
    (tmp_path / "r.json.new").write_text("left by a crash")
    (tmp_path / "r.json.new").chmod(0o666)
    assert modes_after_adding("a") == [0o600, 0o600]
    for path in paths:
        path.chmod(0o640)
    assert modes_after_adding("b") == [0o640, 0o640]


def test_a_write_that_finds_no_room_loses_nothing(tmp_path):
    register(tmp_path / "r.json", "a", Entry(model_dir=TINY))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    large = Entry(model_dir=TINY, settings=ModelSettings(system_prompt="x" * 9_000_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (8_000_000, limits[1]))
    try:
        with pytest.raises(RegistryError, match="Cannot write"):
            register(tmp_path / "r.json", "b", large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(json.loads((tmp_path / "r.json").read_bytes())["models"]) == ["a"]
    assert not list(tmp_path.glob("*.new"))
