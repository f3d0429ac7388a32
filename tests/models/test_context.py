"""No model answers from positions that it was never trained on, unless the operator asks for that."""

import openai
import pytest

from batching.registry.describe import describe_model
from batching.registry.importers.ollama.values import OllamaValues
from batching.registry.store import Entry
from batching.settings import ModelSettings
from tests.support.direct import describe
from tests.support.files import TINY, register, variant
from tests.support.gguf import RECITER
from tests.support.hf_models import written
from tests.support.registry import Command
from tests.support.server import serve

CUT = "is cut from 8,192 to 2,048 tokens, the most that it was trained for"


def test_a_server_s_flag_is_cut_for_each_model(tmp_path, caplog):
    longer = variant(tmp_path / "longer", config={"max_position_embeddings": 16384})
    registry = tmp_path / "registry.json"
    register(registry, "longer", Entry(model_dir=longer))
    with serve(TINY, registry=registry, max_seq_len=8192, allow_untrained_context=None) as server:
        listed = {model.id: model.max_model_len for model in server.openai.models.list()}
        assert listed == {server.model: 2048, "longer": 8192}
        assert server.http.post("/api/show", json={"model": server.model}).json()["parameters"] == "num_ctx 2048"
        with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
            server.complete([70] * 3000)
        answer = server.complete([70] * 2040, max_tokens=50, extra_body={"ignore_eos": True})
        assert answer.usage.total_tokens == 2048
    assert caplog.text.count(CUT) == 1


def test_create_model_says_so_and_keeps_what_was_asked_for(tmp_path, capsys):
    create = Command(tmp_path / "registry.json", capsys)
    said = create("--model-dir", TINY, "--max-seq-len", 8192, "tiny")
    assert CUT in said and "context      2,048 tokens\n" in said
    assert create.stored["tiny"]["settings"]["max_seq_len"] == 8192
    said = create("--update", "tiny", "--allow-untrained-context")
    assert "is cut" not in said and "context      8,192 tokens\n" in said


def test_a_context_imported_from_ollama_is_cut():
    model = describe_model("m", RECITER, 0, imported=OllamaValues(params={"num_ctx": 8192}))
    assert (model.context_tokens, model.weights.default_context, model.weights.settings.max_seq_len) == (
        2048,
        2048,
        None,
    )


def test_contexts_that_are_cut_alike_share_a_load():
    assert len({describe_model("m", TINY, 0, ModelSettings(max_seq_len=n)).weights for n in (2048, 4096, 8192)}) == 1


def scaling(kind, **parameters):
    return {"rope_scaling": {"rope_type": kind, "factor": 4.0, **parameters}}


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {"rope_scale": 2}, 4096),
        ({}, {"rope_alpha": 2.5}, 5120),
        ({}, {"rope_alpha": 2, "rope_scale": 1.5}, 6144),
        ({}, {"rope_scale": 0.5}, 2048),
        ({}, {"allow_untrained_context": True}, 100_000),
        # These are vLLM's limits.
        (scaling("linear"), {}, 8192),
        (scaling("dynamic"), {}, 8192),
        (scaling("yarn", original_max_position_embeddings=1024), {}, 4096),
        (scaling("llama3", original_max_position_embeddings=512), {}, 2048),
        (scaling("longrope", original_max_position_embeddings=512), {}, 2048),
        (scaling("linear") | {"model_type": "gemma3_text"}, {}, 2048),
        ({"max_position_embeddings": None, "model_type": "mamba"}, {}, 100_000),
    ],
)
def test_how_far_a_context_may_go(config, settings, expected, tmp_path):
    folder = variant(tmp_path / "m", config=config)
    assert describe(folder, max_seq_len=100_000, **settings).context_tokens == expected


def test_a_model_that_transformers_runs_gets_what_its_own_scaling_gives(tmp_path):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    folder = variant(tmp_path / "m", written(tmp_path / "plain", "vaultgemma"), config=rope)
    with serve(folder, max_seq_len=8192, allow_untrained_context=None) as server:
        assert server.complete([70] * 250, max_tokens=50, extra_body={"ignore_eos": True}).usage.total_tokens == 256
