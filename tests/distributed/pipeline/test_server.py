"""The real server on stand-in GPUs, which splits a model as their free memory says."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from batching.registry.store import Entry
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.settings import ModelSettings
from tests.support.adapters import assert_match, family_of, start_all
from tests.support.direct import random_model, reference_logits, reference_model
from tests.support.families import family_model
from tests.support.files import register
from tests.support.images import Bench
from tests.support.pipeline import BORROWING, CUTS, CutBackend, NumberedGPU
from tests.support.server import serve
from tests.support.swapping import states, status
from tests.support.vision import vision_model
from tests.support.vision_checks import QUESTION, TALL, WIDE, checked
from tests.support.vision_reference import Reference

PROMPT = list(range(10, 50))
SETTINGS = {"cache_tokens": None, "lora_ranks": 0, "dtype": "float32"}


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """Eight layers of 1 MiB each."""
    sizes = {"hidden_size": 128, "intermediate_size": 576, "num_attention_heads": 4, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("big")
    return random_model(folder, "llama", num_hidden_layers=8, max_position_embeddings=256, **sizes)


def gpus(*mibs):
    return [NumberedGPU(*each) for each in enumerate(mibs)]


def layers(server):
    return {share.device: share.layers for model in status(server).models for share in model.split}


def assert_scores_as_transformers(server, folder, **fields):
    scores = server.complete(PROMPT, max_tokens=1, echo=True, logprobs=0, **fields).choices[0].logprobs.token_logprobs
    expected = reference_logits(reference_model(folder), PROMPT).log_softmax(1)[range(39), PROMPT[1:]]
    assert scores[1:40] == pytest.approx(expected.tolist(), abs=1e-3)


def test_gpus_fill_evenly_and_each_sleeps_and_wakes(big, caplog):
    devices = gpus(5, 9)
    with serve(big, backend=TorchBackend(*devices, Device()), **SETTINGS) as server:
        assert layers(server) == {"gpu0": 2, "gpu1": 6} and "SLOW PATH: the CPU" not in caplog.text
        assert_scores_as_transformers(server, big)
        before, runner = server.complete(PROMPT, max_tokens=8), server.core.runner
        assert runner.graphs.replays and runner.stages[0].graphs.replays
        caches = [stage.buffers.caches for stage in (runner, *runner.stages)]
        assert [sum(pool.shape[0] for pool in cache.kinds[0]) for cache in caches] == [4, 12]
        now = status(server)
        [model], shown = now.models, now.devices
        assert [each.label for each in shown] == ["gpu0", "gpu1"]
        assert sum(each.cache_bytes for each in shown) == model.cache_bytes
        assert all(
            0 < each.weight_bytes + each.cache_bytes + each.workspace_bytes <= each.total_bytes for each in shown
        )
        assert 'batching_device_used_bytes{device="gpu1",use="cache"}' in server.http.get("/metrics").text

        [loaded_model], tables_bytes = server.engine.model_manager.managed_models.values(), devices[0].pinned_bytes
        server.http.post("/sleep")
        pinned = [devices[0].pinned_bytes - tables_bytes, devices[1].pinned_bytes]
        assert pinned == [share.weight_bytes for share in loaded_model.shares]
        assert not any(each.weight_bytes or each.cache_bytes for each in status(server).devices)
        assert not any(
            slab.untyped_storage().nbytes() for part in loaded_model.handle.stages for slab in part.weight_buffers.slabs
        )

        devices[1].taken_bytes = 5 << 20
        refusal = server.post("completions", prompt=PROMPT)
        assert "Not enough memory on GPU 1" in refusal.text and states(server) == {big.name: "asleep"}
        devices[1].taken_bytes = 0
        after = server.complete(PROMPT, max_tokens=8)
        assert after.choices[0].text == before.choices[0].text and after.usage.prompt_tokens_details.cached_tokens == 32


def test_the_cpu_takes_only_what_the_gpu_cannot_hold_and_says_so(big, caplog):
    with serve(big, backend=TorchBackend(*gpus(8), Device()), **SETTINGS) as server:
        assert layers(server) == {"gpu0": 6, "cpu": 2}
        assert "SLOW PATH: the CPU runs 2 of the 8 layers" in caplog.text
        assert [each.label for each in status(server).devices] == ["gpu0", "cpu"]
        assert_scores_as_transformers(server, big)
        [running] = server.http.get("/api/ps").json()["models"]
        assert 0 < running["size_vram"] < min(running["size"], 8 << 20)


def test_a_model_that_fits_leaves_the_other_devices_alone(big):
    devices = gpus(16, 16)
    with serve(big, backend=TorchBackend(*devices, Device()), **SETTINGS) as server:
        assert not layers(server) and not devices[1].measured


def test_what_fits_nowhere_is_refused_with_the_numbers(big, tmp_path):
    other = random_model(tmp_path / "other", "stablelm", hidden_size=384, intermediate_size=512)
    for name, folder in ("big", big), ("other", other):
        register(tmp_path / "r.json", name, Entry(model_dir=folder))
    with serve(registry=tmp_path / "r.json", backend=TorchBackend(*gpus(4, 4)), **SETTINGS) as server:
        said = server.post("completions", model="big", prompt="x").text
        assert "Not enough memory on GPU 0" in said and "if it is split, with layers on GPU 1 (0.00 GiB" in said
        said = server.post("completions", model="other", prompt="x").text
        assert "Not enough memory on GPU 0" in said and "through transformers cannot be split" in said


def test_a_small_model_stays_beside_a_split_one_and_two_split_ones_take_turns(big, tmp_path):
    small = random_model(tmp_path / "small", "llama", max_position_embeddings=64, num_hidden_layers=1)
    entries = {"a": Entry(model_dir=big), "small": Entry(model_dir=small)}
    entries["b"] = Entry(model_dir=big, settings=ModelSettings(max_seq_len=128))
    for name, entry in entries.items():
        register(tmp_path / "r.json", name, entry)
    devices = gpus(8, 12)
    with serve("a", registry=tmp_path / "r.json", backend=TorchBackend(*devices), **SETTINGS) as server:
        assert_scores_as_transformers(server, small, model="small")
        assert states(server) == {"a": "loaded", "small": "loaded", "b": "unloaded"}
        assert_scores_as_transformers(server, big, model="b")
        assert states(server) == {"a": "asleep", "small": "loaded", "b": "loaded"}
        with ThreadPoolExecutor(6) as pool:
            texts = pool.map(lambda name: server.complete(PROMPT, model=name, max_tokens=4).choices[0].text, "ababab")
        assert len(set(texts)) == 1
        model_manager = server.engine.model_manager
        assert all(device.free_bytes(model_manager.grants(index)) >= 0 for index, device in enumerate(devices))


def test_recurrent_snapshots_come_back_to_their_devices_after_a_sleep(tmp_path):
    family_model(tmp_path, "qwen3_5")
    with serve(tmp_path, backend=CutBackend([*gpus(64, 64), Device()], [1, 2]), cache_tokens=512) as server:
        before = server.complete(PROMPT, max_tokens=6, logprobs=0)
        server.http.post("/sleep")
        after = server.complete(PROMPT, max_tokens=6, logprobs=0)
    assert after.usage.prompt_tokens_details.cached_tokens == 32
    assert after.choices[0].logprobs.token_logprobs == pytest.approx(
        before.choices[0].logprobs.token_logprobs, abs=0.05
    )


def test_adapters_reach_the_layers_on_every_device(tmp_path):
    base = family_model(tmp_path / "model", BORROWING, **CUTS[BORROWING][1])
    references = family_of(tmp_path / "r.json", tmp_path / "model", base, tuned={"target_modules": "all-linear"})
    with serve("base", registry=tmp_path / "r.json", backend=CutBackend(gpus(64, 64), [1]), dtype="float32") as server:
        assert_match(references, references, start_all(server, references), 1e-3)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_images_keep_their_positions_and_sight_on_every_device(name, tmp_path):
    reference = Reference(vision_model(tmp_path, name), tmp_path)
    bench = Bench(tmp_path, CutBackend(gpus(256, 256), [1]), dtype="float32", max_input_len=40)
    checked(bench, reference, [QUESTION], [TALL, WIDE, "?"])
