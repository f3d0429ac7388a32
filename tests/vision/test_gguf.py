"""Towers as llama.cpp and Ollama wrote them, against what transformers gave for the originals."""

import json
import math
import shutil

import pytest
from safetensors.torch import load_file

from batching.checkpoint.gguf.header import read_header
from batching.checkpoint.source import open_source
from batching.cli.fit import describe_fit
from batching.registry.downloads import choose_files
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.vision.checkpoint.find import accepts_images, find_tower
from tests.support.direct import describe
from tests.support.gguf import FIXTURES, rewrite
from tests.support.images import Bench, distance
from tests.support.server import serve
from tests.support.vision import showing
from tests.support.vision_reference import CONVERTED, SHOWN
from tests.support.vision_requests import scored

MODELS = sorted(path.relative_to(CONVERTED) for end in ("*/model.gguf", "*.ollama") for path in CONVERTED.glob(end))
GEMMA, MISTRAL = CONVERTED / "gemma3", CONVERTED / "mistral3"


def check(path, name):
    recorded = load_file(CONVERTED / f"{name}.reference.safetensors")
    limit = {"max_image_tokens": 70} if "gemma4" in name else {}  # no file records it
    [(sequence, _, tops)] = Bench(path, dtype="float32", **limit).run(SHOWN, tokens=1)
    assert list(sequence.request.prompt) == recorded["prompt"].tolist()
    assert distance(tops, recorded["logprobs"]) < 1e-3


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_a_converted_model_sees_what_the_original_does(model):
    check(CONVERTED / model, model.parts[0].removesuffix(".ollama"))


def test_an_older_projector_with_swapped_names(tmp_path):
    def swapped(tensors):
        return {n.replace("_up", "_?").replace("_down", "_up").replace("_?", "_down"): t for n, t in tensors.items()}

    rewrite(GEMMA / "mmproj.gguf", tmp_path / "mmproj-model-f16.gguf", tensors=swapped)
    check(shutil.copyfile(GEMMA / "model.gguf", tmp_path / "model.gguf"), "gemma3")


def as_llama(source, path):
    """As llama.cpp's converter writes Mistral Small 3.1 and 3.2 from Mistral's own format."""
    stated = read_header([source]).metadata
    keys = {
        name.replace("mistral3.", "llama."): value for name, value in stated.items() if name.startswith("mistral3.")
    }
    return rewrite(source, path, keys | {"general.architecture": "llama"})


def test_a_mistral_whose_file_says_llama_sees_as_when_it_says_mistral3(tmp_path):
    shutil.copy(MISTRAL / "mmproj.gguf", tmp_path)
    small = rewrite(MISTRAL / "model.gguf", tmp_path / "small.gguf", {"mistral3.attention.temperature_scale": None})
    found = []
    for path in (small, as_llama(small, tmp_path / "llama.gguf")):
        with serve(path) as server:
            found.append((open_source(path).config["model_type"], scored(server, showing(*SHOWN))[1]))
    assert [kind for kind, _ in found] == ["mistral", "llama"] and found[0][1] == found[1][1]


def test_pixtral_12b_s_projector_is_refused_by_name(tmp_path):
    def unmerged(tensors):
        return {name: each for name, each in tensors.items() if not name.startswith(("mm.patch_merger", "mm.input"))}

    rewrite(MISTRAL / "mmproj.gguf", tmp_path / "mmproj.gguf", {"clip.vision.spatial_merge_size": None}, unmerged)
    model = describe(as_llama(MISTRAL / "model.gguf", tmp_path / "model.gguf"))
    assert "Pixtral 12B" in str(find_tower(model.weights))


def test_a_folder_of_several_models(tmp_path):
    def chosen():
        tower = find_tower(describe(model).weights)
        return {each.stored[0].path.name for each in tower.tensors.values()} if hasattr(tower, "tensors") else tower

    folder = tmp_path / "Q4_K_M"
    folder.mkdir()
    model = shutil.copyfile(GEMMA / "model.gguf", folder / "medic-4b-Q4_K_M.gguf")
    assert chosen() is None
    shutil.copy(CONVERTED / "qwen3_5" / "mmproj.gguf", tmp_path / "mmproj-F16.gguf")
    assert "mmproj-F16.gguf is for another model" in str(chosen())
    for name in ("mmproj-gemma-4b-F16.gguf", "medic-4b.mmproj-Q8_0.gguf", "medic-4b.mmproj-f16.gguf"):
        shutil.copy(GEMMA / "mmproj.gguf", tmp_path / name)
    assert chosen() == {"medic-4b.mmproj-f16.gguf"}
    (tmp_path / "medic-4b.mmproj-f16.gguf").write_bytes((GEMMA / "mmproj.gguf").read_bytes()[:9000])
    assert "medic-4b.mmproj-f16.gguf is incomplete" in str(chosen())


def test_a_text_model_does_not_take_the_projector_of_one_that_has_its_shape(tmp_path):
    shutil.copy(CONVERTED / "idefics3" / "mmproj.gguf", tmp_path)
    assert not accepts_images(describe(shutil.copyfile(FIXTURES / "mistral.gguf", tmp_path / "text.gguf")).weights)


def test_a_projector_layer_in_ollama_s_store(tmp_path):
    digests = {"model": "a" * 64, "projector": "b" * 64}
    blobs = tmp_path / "blobs"
    blobs.mkdir()
    blob = blobs / f"sha256-{digests['model']}"
    shutil.copy(GEMMA / "model.gguf", blob)
    shutil.copy(GEMMA / "mmproj.gguf", blobs / f"sha256-{digests['projector']}")
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{d}"} for k, d in digests.items()]
    folder = tmp_path / "manifests" / "hf.co" / "owner" / "repo"
    folder.mkdir(parents=True)
    (folder / "damaged").write_text("{")
    (folder / "latest").write_text(json.dumps({"config": layers[0], "layers": layers}))
    check(blob, "gemma3")


def test_the_tower_counts_in_what_fits():
    def described(**settings):
        model = describe(GEMMA, **settings)
        return TorchBackend(Device()).open(model, 1 << 30), describe_fit(model, "cpu", None)

    (seeing, said), (blind, said_of_text) = described(), described(max_image_tokens=0)
    stored = sum(math.prod(each.shape) for each in read_header([GEMMA / "mmproj.gguf"]).tensors.values())
    assert seeing.weight_bytes - blind.weight_bytes == 4 * stored and said != said_of_text
    assert seeing.costs.image > blind.costs.image == 0


def test_a_download_brings_one_projector():
    names = ["../mmproj-F16.gguf", "mmproj-Q8_0.gguf", "mmproj-f16.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"]
    assert choose_files("repo", names, "Q8_0") == ([], ["m-Q8_0.gguf", "mmproj-f16.gguf"])
