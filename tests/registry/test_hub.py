"""`owner/repo:TAG`, with the real client and a stand-in for the hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from batching.checkpoint.gguf.files import by_tag
from tests.support.files import ANSWERS, COUNT, ROOT
from tests.support.gguf import RECITER
from tests.support.hub import COMMIT, FILES, PARTS, Hub
from tests.support.server import PATIENCE_S, server_process

FILES |= dict.fromkeys(["tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_XL.gguf", "mmproj-Q4_K_M.gguf", "mmproj-F16.gguf"], RECITER)
TAGS = "F16, Q4_K_M, UD-Q4_K_XL."
DOWNLOAD = """
import sys
from batching.errors import BatchingError
from batching.registry.hub import download
from batching.checkpoint.source import open_source
for name in sys.argv[1:]:
    try:
        print(open_source(download(name)).config["model_type"])
    except BatchingError as error:
        print(repr(error))
"""


class GgufHub(Hub):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.removeprefix(f"/owner/repo/resolve/{COMMIT}/")
        if name in FILES:
            self.server.fetched.add(name)
            self.answer(200, FILES[name].read_bytes())
        elif path.startswith("/api/models/owner/repo/tree/"):
            listed = [{"type": "file", "path": n, "size": f.stat().st_size, "oid": COMMIT} for n, f in FILES.items()]
            self.answer(200, json.dumps(listed).encode())
        elif path == "/api/models/owner/repo/revision/main":
            self.answer(200, json.dumps({"id": "owner/repo", "sha": COMMIT}).encode())
        else:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GgufHub) as server:
        server.fetched = set()
        server.env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        server.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        server.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download(hub, *names, **env):
    command = [sys.executable, "-c", DOWNLOAD, *names]
    return subprocess.check_output(command, cwd=ROOT, env=hub.env | env, text=True, timeout=PATIENCE_S).splitlines()


def test_a_tag_is_served_under_its_id_and_downloads_it_and_one_projector(hub, tmp_path):
    with server_process("--model", "owner/repo:Q4_K_M", "--registry", tmp_path / "r.json", env=hub.env) as server:
        assert (server.model, server.say(COUNT)) == ("owner/repo:Q4_K_M", ANSWERS[COUNT])
    assert hub.fetched == {"tiny-Q4_K_M.gguf", "mmproj-F16.gguf"}


def test_a_tag_brings_all_parts_and_then_works_offline(hub):
    assert download(hub, "owner/repo:f16", "owner/repo:Q4_K_XL") == ["qwen3", "llama"]
    assert hub.fetched == {*PARTS, "tiny-UD-Q4_K_XL.gguf", "mmproj-F16.gguf"}
    cached, absent = download(hub, "owner/repo:F16", "owner/repo:Q4_K_M", HF_HUB_OFFLINE="1")
    assert cached == "qwen3"
    assert "offline mode is enabled" in absent


def test_without_a_known_tag_the_error_lists_them(hub):
    untagged, unknown, missing = download(hub, "owner/repo", "owner/repo:Q4", "owner/other:Q4_K_M")
    assert f"Choose one as owner/repo:TAG, from {TAGS}" in untagged
    assert f"no tag Q4. Its tags are {TAGS}" in unknown
    assert "no such model" in missing
    assert not hub.fetched


def test_tags_of_names_as_publishers_write_them():
    expected = {
        "Q4_K_M": "Qwen3.5-27B-Q4_K_M.gguf",
        "IQ4_XS": "Qwen3.5-27B.i1-IQ4_XS.gguf",
        "q4_0": "gemma-3-4b-it-q4_0.gguf",
        "MXFP4_MOE": "gpt-oss-20b-MXFP4_MOE.gguf",
        "Q6_K": "Model-BF16-Q6_K/Model-BF16-Q6_K-00001-of-00002.gguf",
        "fp16": "qwen2.5-7b-instruct-fp16-00001-of-00004.gguf",
        "Q5_K_S": "Model-Q5_K_S-imatrix.gguf",
        "Q3_K_M": "Qwen3.6-27B-MTP-Q3_K_M.gguf",
        "model": "model.gguf",
        "a-Q8_0": "a-Q8_0.gguf",
        "b-Q8_0": "b-Q8_0.gguf",
    }
    assert by_tag([*expected.values(), "Model.imatrix.gguf", "mtp-Model-Q4_0.gguf", "README.md"]) == expected
