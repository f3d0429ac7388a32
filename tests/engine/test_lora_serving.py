"""Adapters as users register and call them."""

import asyncio
import dataclasses
import json
import shutil

import openai
import pytest
import torch

from batching.errors import ModelError, RegistryError, Unloaded
from batching.registry.catalog import Catalog
from batching.registry.store import Entry, read_registry
from batching.settings import ModelSettings
from tests.support.adapters import PROMPT, adapted, assert_match, dequantized, family_of, start_all
from tests.support.direct import describe, random_model, reference_model
from tests.support.families import family_model
from tests.support.files import ANSWERS, COUNT, TINY, edit_weights, register, variant
from tests.support.gated import GatedBackend
from tests.support.server import serve, wait_until

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def references(home):
    return family_of(home / "r.json", TINY, dequantized(TINY), a={}, b={"r": 8}, wide={"r": 32})


@pytest.fixture
def registry(home, references, tmp_path):
    return shutil.copy(home / "r.json", tmp_path / "r.json")


def parents(server):
    return {model.id: model.parent for model in server.openai.models.list()}


def test_one_registered_beside_its_loaded_base_shares_the_next_batch(create, home, references):
    create("base", "--model-dir", TINY, "--alias", "short", "--top-k", 7)
    with serve("base", registry=create.registry, backend=(backend := GatedBackend())) as server:
        assert "rank 16, on 14 projections" in create("a", "--parent", "short", "--lora", home / "a")
        create("b", "--model-dir", TINY, "--top-k", 7, "--lora", home / "b" / "adapter_model.safetensors")
        assert parents(server) == {"base": None, "short": None, "a": "base", "b": "base"}
        assert asyncio.run(server.engine.catalog.find("a")).settings.top_k == 7
        assert all(server.http.post("/load", json={"model": name}).is_success for name in "ab")
        assert_match(references, names := ["a", "base", "b"], start_all(server, names), 0.01)
        assert max(len(plan.work) for plan in backend.plans) == 3
        assert (backend.loaded, backend.started) == (["base"], ["base"])
        assert server.say(COUNT) == ANSWERS[COUNT] != server.say(COUNT, model="a", max_tokens=40)

        create("--update", "a", "--lora", home / "wide")
        assert_match(references, ["wide"], start_all(server, ["a"]), 0.01)
    with pytest.raises(SystemExit, match="base is the parent of a"):
        create("--remove", "base")


def test_the_flag_attaches_one_and_each_has_its_own_prefix_cache(home, references, registry):
    with serve("base", registry=registry, lora=str(home / "b")) as server:
        assert_match(references, ["b", "a"], start_all(server, ["base", "a"]), 0.01)
        prompt, cached = [7, *PROMPT], []
        for name in ("a", "wide", "a", "base", "b"):
            cached.append(server.complete(prompt, model=name, max_tokens=1).usage.prompt_tokens_details.cached_tokens)
        assert cached == [0, 0, 32, 0, 32]


def test_more_adapters_than_slots_take_turns_and_the_base_goes_past(references, registry):
    with serve("base", registry=registry, backend=(backend := GatedBackend()), lora_ranks=32) as server:
        assert server.engine.model_manager.grants()["adapters"] == 32 * 4 * 2 * (2 * 512 + 2 * 384 + 3 * 768)
        backend.steps.allow(0)
        first = start_all(server, ["a"])
        wait_until(lambda: backend.steps.held)
        later = start_all(server, names := ["wide", "a", "b", "base", "wide"])
        wait_until(lambda: len(server.core.waiters) == 6)
        assert [collector.request.model.name for collector in server.core.sequences] == ["a", "base"]
        backend.steps.allow(None)
        assert_match(references, ["a"], first, 0.01)
        assert_match(references, names, later, 0.01)
        admitted = [each.request.model.name for plan in backend.plans for each in plan.admissions]
        assert admitted == ["a", "base", "wide", "wide", "a", "b"]


def test_an_unload_ends_the_wait_for_a_slot(registry):
    with serve("base", registry=registry, backend=(backend := GatedBackend()), lora_ranks=16) as server:
        backend.steps.allow(0)
        first = start_all(server, ["a"])
        wait_until(lambda: backend.steps.held)
        waiting = start_all(server, ["b"])
        wait_until(lambda: len(server.core.waiters) == 2)
        unloading = asyncio.run_coroutine_threadsafe(server.engine.unload(), server.loop)
        assert isinstance(waiting.exception(), Unloaded) and isinstance(first.exception(), Unloaded)
        backend.steps.allow(None)
        unloading.result()


def test_a_step_without_adapters_calls_no_kernel_of_theirs(registry):
    with serve("base", registry=registry) as server:
        slots, calls = server.core.runner.buffers.adapters, []
        slots.kernels = dataclasses.replace(slots.kernels, adapt=lambda *arguments: calls.append(1))
        for name in ("base", "a", "base"):
            server.complete([5, 6], model=name, max_tokens=1)
        assert len(calls) == 2 * 4


def test_a_bad_one_fails_alone(home, references, registry, tmp_path):
    edit_weights(variant(tmp_path / "nan", home / "a"), lambda all: all[f"{QUERIES}.lora_B.weight"].fill_(torch.nan))
    for name, parent in {"nan": "base", "orphan": "gone", "grandchild": "a"}.items():
        register(registry, name, Entry(model_dir=tmp_path / "nan", parent=parent))
    problems = {"nan": "q_proj.* not finite", "wide": "rank 32.* 16 ranks.*--lora-ranks", "orphan": "gone, is not in"}
    with serve("base", registry=registry, lora_ranks=16) as server:
        assert set(parents(server)) == {*references, "nan"}
        for name, problem in problems.items():
            with pytest.raises(openai.APIStatusError, match=problem):
                server.say(COUNT, model=name)
        assert_match(references, ["a", "base"], start_all(server, ["a", "base"]), 0.01)


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [
        ({"intermediate_size": 160}, r"mlp.down_proj has matrices of \(16, 160\) and \(256, 16\), .* 512 inputs"),
        ({"num_hidden_layers": 3}, r"layers.2.mlp.down_proj, and the base has 2 layers"),
        ({"num_hidden_layers": 1}, r"for 1 layers, and the base has 2"),
    ],
)
def test_one_for_another_base_is_refused_with_the_mismatch(sizes, problem, create, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4} | sizes
    other = reference_model(random_model(tmp_path / "other", "llama", **sizes))
    adapted(other, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    create("base", "--model-dir", TINY)
    with pytest.raises(SystemExit, match=f"does not fit .*tiny-fp16, as it was made for .*other: .*{problem}"):
        create("tuned", "--parent", "base", "--lora", tmp_path / "adapter")
    assert list(create.stored) == ["base"]


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"modules_to_save": ["norm"]}, "holds .*norm.weight"),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds .*lm_head.lora_B"),
        ({"target_modules": ["embed_tokens"]}, "holds .*lora_embedding_A"),
        ({"init_lora_weights": "olora"}, "init_lora_weights = 'olora'"),
    ],
)
def test_what_is_not_supported_is_named(config, problem, references, tmp_path):
    adapted(references["base"], tmp_path, **config)
    with pytest.raises(ModelError, match=problem):
        describe(TINY, lora=str(tmp_path))


def test_folders_that_are_no_adapter_or_no_base(home, references, tmp_path):
    (variant(tmp_path / "cut", home / "a") / "adapter_model.safetensors").write_bytes(b"\x10\0\0")
    for base, adapter, problem in [
        (TINY, TINY, "no adapter_config.json"),
        (TINY, tmp_path / "cut", "damaged or incomplete"),
        (TINY, variant(tmp_path / "word", home / "a", adapter_config={"lora_alpha": "high"}), "lora_alpha: "),
        (home / "a", home / "a", "holds an adapter.*--lora"),
        (variant(tmp_path / "olmo", config={"model_type": "olmo"}), home / "a", "need a native family"),
    ]:
        with pytest.raises(ModelError, match=problem):
            describe(base, lora=str(adapter))


def test_some_layers_alone_and_a_vision_tower_that_was_never_trained_are_accepted(references, tmp_path):
    adapted(references["base"], tmp_path / "first", target_modules=["q_proj"], layers_to_transform=[0])
    assert len(describe(TINY, lora=str(tmp_path / "first")).adapter.parts) == 1
    base = family_model(tmp_path / "gemma", "gemma3", wrapped=True)
    adapted(base, tmp_path / "text", target_modules=["q_proj"], init_lora_weights=True)
    assert len(describe(tmp_path / "gemma", lora=str(tmp_path / "text")).adapter.parts) == 3


def test_a_program_registers_one_with_a_base_that_only_the_flag_named(home, references, tmp_path):
    catalog = Catalog(registry := tmp_path / "r.json", ModelSettings(load_in_8bit=True, top_k=3), str(TINY))
    for name, parent in [("a", "tiny-fp16"), ("a", "tiny-fp16"), ("b", "a")]:
        catalog.register_adapter(name, home / name, parent, owner="ann")
    assert asyncio.run(catalog.find("b")).weights == asyncio.run(catalog.find("tiny-fp16")).weights
    stored = json.loads(registry.read_bytes())["models"]
    assert stored["tiny-fp16"]["settings"] == {"load_in_8bit": True} and stored["b"]["parent"] == "tiny-fp16"
    with pytest.raises(RegistryError, match="registered already"):
        catalog.register_adapter("a", home / "b", "a", None)

    # Another folder of that name must not take over the adapters of the first.
    other = Catalog(registry, ModelSettings(), str(variant(tmp_path / "tiny-fp16")))
    other.register_adapter("c", home / "a", "tiny-fp16", None)
    entries = read_registry(registry)
    assert (entries[entries["c"].parent].model_dir, entries["tiny-fp16"].model_dir) == (tmp_path / "tiny-fp16", TINY)
