"""Weights that change between a request's arrival and the end of their load."""

import pytest

from batching.runtime.backend import TorchBackend
from batching.runtime.native_model import NativeModel
from tests.support.files import variant
from tests.support.registry import negate, overwrite_in_place
from tests.support.server import serve


@pytest.mark.parametrize(("owner", "step"), [(TorchBackend, "open"), (NativeModel, "load")])
def test_such_a_load_serves_nothing_and_leaves_no_pages(owner, step, tmp_path, monkeypatch):
    def after_a_change(*arguments):
        monkeypatch.undo()
        overwrite_in_place(folder / "model.safetensors", negate("model.layers.0.self_attn.v_proj.weight"))
        return getattr(owner, step)(*arguments)

    def ask():
        return server.post("completions", model="m", prompt=[5] * 200, max_tokens=1)

    folder = variant(tmp_path / "m")
    with serve(folder, cache_dir=tmp_path / "cache") as server:
        server.http.post("/unload")
        monkeypatch.setattr(owner, step, after_a_change)
        assert "changed while" in ask().text
        assert not server.engine.model_manager.managed_models and not list(tmp_path.rglob("*.kv"))
        assert ask().json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
