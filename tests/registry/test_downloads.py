"""Hugging Face, with the real client and a stand-in on loopback; S3, with SeaweedFS."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api, snapshot_download

from batching.registry.downloads import choose_files
from tests.gguf.support import RECITER
from tests.gguf.test_hub import PARTS
from tests.gguf.test_hub import Hub as Answering
from tests.registry.support import on_loopback
from tests.support.files import ANSWERS, COUNT, MODELS, ROOT, SMOLLM, TINY
from tests.support.server import serve, wait_until


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


EXTRAS = dict.fromkeys(["pytorch_model.bin", "modeling.py", "onnx/config.json", "consolidated.safetensors"], b"no")
EXL3 = json.dumps(json.loads(contents(TINY)["config.json"]) | {"quantization_config": {"quant_method": "exl3"}})
BRANCHES = {
    "main": contents(TINY) | EXTRAS,
    "4.0bpw": contents(MODELS / "tiny-exl2-high"),
    "exl3": contents(TINY) | {"config.json": EXL3.encode()},
    "gguf": {name: path.read_bytes() for name, path in (PARTS | {"tiny-Q4_K_M.gguf": RECITER}).items()},
}
COMMITS = {branch: hashlib.sha1(branch.encode()).hexdigest() for branch in BRANCHES}
TREES = {COMMITS[branch]: files for branch, files in BRANCHES.items()}


class Hub(Answering):
    def do_GET(self):
        route, _, rest = unquote(urlsplit(self.path).path).partition("/owner/repo")[2].strip("/").partition("/")
        revision, _, name = (rest or "main").partition("/")
        commit = COMMITS.get(revision, revision)
        if commit not in TREES:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif route == "tree":
            listed = [
                {"type": "file", "path": n, "size": len(data), "oid": commit} for n, data in TREES[commit].items()
            ]
            self.answer(200, json.dumps(listed).encode())
        elif route != "resolve":
            self.answer(200, json.dumps({"id": "owner/repo", "sha": commit}).encode())
        elif self.command == "GET" and name == self.server.stalls_on:
            self.answer(200, TREES[commit][name][:999], {"Content-Length": len(TREES[commit][name])})
            self.server.stalled.set()
            self.rfile.read()  # until the client is gone
        else:
            self.server.fetched += [name] * (self.command == "GET")
            self.answer(200, TREES[commit][name], {"X-Repo-Commit": commit})

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with on_loopback(Hub) as server:
        server.fetched, server.stalls_on, server.stalled = [], None, threading.Event()
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }.items():
            monkeypatch.setenv(name, str(value))
        # This process has read those already.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        yield server


def downloaded(create):
    files = create.registry.with_suffix(".downloads").rglob("*")
    return sorted(path.name for path in files if path.is_file() and path.suffix != ".lock")


def test_revisions_are_served_and_deleted_with_their_last_entry(create, hub):
    create("--model-dir", "owner/repo", "--revision", "4.0bpw", "exl2")
    create("--model-dir", "owner/repo@4.0bpw", "--system-prompt", "Hi", "same")
    assert sorted(hub.fetched) == sorted(BRANCHES["4.0bpw"])
    create("--model-dir", "owner/repo:q4_k_m@gguf", "gguf")
    assert "Deleted" not in create("--remove", "same")
    with serve(registry=create.registry) as server:
        assert server.say(COUNT, model="exl2") == server.say(COUNT, model="gguf") == ANSWERS[COUNT]
    (Path(create.stored["exl2"]["model_dir"]) / "notes.txt").write_text("Mine")
    create("--remove", "exl2")
    create("--model-dir", "owner/repo:F16@gguf", "gguf")
    assert "tiny-Q4_K_M.gguf" not in downloaded(create)
    create("--remove", "gguf")
    assert downloaded(create) == ["notes.txt"]


def test_what_the_user_had_in_the_cache_is_used_there_and_stays(create, hub):
    had = Path(snapshot_download("owner/repo", allow_patterns=["config.json", "model.safetensors"]))
    create("--model-dir", "owner/repo", "m")
    assert create.stored["m"]["model_dir"] == str(had) and hub.fetched.count("model.safetensors") == 1
    create("--remove", "m")
    assert contents(had) == contents(TINY)


@pytest.mark.parametrize(
    ("revision", "message"),
    [("exl3", "exl3, is not supported"), ("gguf", "Choose one"), ("nope", "Revision Not Found")],
)
def test_a_refusal_comes_before_the_weights(revision, message, create, hub):
    with pytest.raises(SystemExit, match=f"(?i){message}"):
        create("--model-dir", f"owner/repo@{revision}", "m")
    assert all(name.endswith(".json") for name in hub.fetched) and not downloaded(create) and not create.stored


def test_a_killed_download_does_not_count_and_is_taken_up_again(create, hub):
    hub.stalls_on = "model.safetensors"
    arguments = "--registry", create.registry, "--no-ollama", "--model-dir", "owner/repo", "m"
    with subprocess.Popen([sys.executable, ROOT / "create_model.py", *arguments]) as process:
        wait_until(lambda: hub.stalled.is_set() or process.poll() is not None)
        process.kill()
    assert hub.stalled.is_set() and not create.stored and "model.safetensors" not in downloaded(create)
    hub.stalls_on = None
    create(*arguments[3:])
    assert sorted(hub.fetched) == sorted(contents(TINY))
    assert (
        Path(create.stored["m"]["model_dir"], "model.safetensors").read_bytes() == contents(TINY)["model.safetensors"]
    )


def test_no_name_leads_out_of_the_folder():
    strays = [f"{start}x{end}" for start in ("../", "a/../../", "/", "..\\", "C:") for end in (".json", "-Q8_0.gguf")]
    small, weights = choose_files("x", [*contents(TINY), *strays], "")
    assert sorted(small + weights) == sorted(contents(TINY))
    assert choose_files("x", ["in/x-Q8_0.gguf", *strays], "Q8_0") == ([], ["in/x-Q8_0.gguf"])


@pytest.mark.slow
def test_a_real_id(create):
    create("--model-dir", f"{SMOLLM}@main", "m")
    assert "8,192 tokens" in create("--show", "m")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    from s3fs import S3FileSystem

    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("BATCHING_NEVER_SKIP") else pytest.skip)("SeaweedFS (weed) is not installed")
    with ExitStack() as held:
        services = [f"{name}.port{kind}" for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in services}
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "testsecret", "EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port.iceberg=0 -master.telemetry=false"
    flags += " -master.volumeSizeLimitMB=64 -volume.max=100"
    (tmp_path / "weed").mkdir()
    command = ["weed", "server", f"-dir={tmp_path}/weed", *flags.split(), *(f"-{n}={p}" for n, p in ports.items())]
    with subprocess.Popen(command, cwd=tmp_path) as process:

        def listens():
            assert process.poll() is None, "SeaweedFS did not start"
            with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                return True

        try:
            wait_until(listens)
            bucket = S3FileSystem(skip_instance_cache=True)
            bucket.mkdir("models")
            yield bucket
        finally:
            process.kill()


@pytest.mark.slow
def test_s3(create, s3, monkeypatch):
    from fsspec.callbacks import TqdmCallback

    for prefix, branch in {"tiny": "main", "tiny-exl3": "exl3", "gguf": "gguf"}.items():
        s3.pipe({f"models/{prefix}/{name}": data for name, data in BRANCHES[branch].items()})

    def interrupt(progress, size):
        if progress.size > 100_000:
            raise OSError("The link went down")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="link went down"):
        patch.setattr(TqdmCallback, "relative_update", interrupt)
        create("--model-dir", "s3://models/tiny/", "m")
    assert not create.stored and "model.safetensors.part" in downloaded(create)
    create("--model-dir", "s3://models/tiny/", "m")
    assert downloaded(create) == sorted([".downloaded", *contents(TINY)])
    create("--model-dir", "s3://models/gguf/tiny-Q4_K_M.gguf", "object")
    create("--model-dir", "s3://models/gguf:F16", "parts")
    with serve(registry=create.registry) as server:
        assert server.say(COUNT, model="m") == server.say(COUNT, model="object") == ANSWERS[COUNT]

    s3.pipe("models/tiny/generation_config.json", b'{"top_k": 3}')
    assert "Deleted" in create("--update", "m", "--model-dir", "s3://models/tiny")
    assert "generation_config.json" in downloaded(create)
    for prefix, message in {"tiny-exl3": "not supported", "tin": "nothing at", "gguf": "Choose one"}.items():
        with pytest.raises(SystemExit, match=message):
            create("--model-dir", f"s3://models/{prefix}", "refused")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(SystemExit, match="AWS_"):
        create("--model-dir", "s3://models/tiny", "refused")
    for name in create.stored:
        create("--remove", name)
    assert not downloaded(create)
