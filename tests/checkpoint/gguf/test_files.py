"""The ways to name a GGUF model, and files that cannot be served."""

import json
import os
import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from batching.checkpoint.gguf import source as gguf_source
from batching.checkpoint.gguf.header import read_header
from batching.checkpoint.source import open_source
from batching.errors import ModelError, UnknownModel
from batching.registry.catalog import Catalog
from batching.settings import ModelSettings
from batching.text.tokenizer import Tokenizer
from tests.support.direct import describe, load
from tests.support.files import ANSWERS, COUNT, SAID, TINY
from tests.support.gguf import FIXTURES, RECITER, rewrite
from tests.support.server import run_script, serve

PARTS = sorted(FIXTURES.glob("qwen3-*.gguf"))
SMALL = FIXTURES / "mistral.gguf"


def catalog_of(path, tmp_path):
    return Catalog(tmp_path / "r.json", ModelSettings(), str(path))


def copies(folder, *paths):
    folder.mkdir()
    return [folder / shutil.copy(path, folder) for path in paths]


def test_a_file_recites_through_the_server_under_its_name():
    with serve(RECITER) as server:
        assert [model.id for model in server.openai.models.list()] == ["tiny-Q4_K_M"]
        assert {question: server.say(question) for question in SAID} == SAID


def test_a_blob_is_registered_without_torch_and_served(tmp_path):
    blob, registry = shutil.copy(RECITER, tmp_path / "sha256-0123"), tmp_path / "r.json"
    arguments = "tiny", "--no-ollama", "--model-dir", blob, "--registry", registry
    done = run_script("create_model.py", *arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"tokenizers", "torch", "transformers"} == {"tokenizers"}
    with serve(registry=registry) as server:
        assert server.say(COUNT, model="tiny") == ANSWERS[COUNT]


async def test_any_part_names_the_whole_model(tmp_path):
    models = [await catalog_of(part, tmp_path).find(None) for part in PARTS]
    assert {(model.name, model.weights.path) for model in models} == {("qwen3", PARTS[0])}
    assert len({model.weights for model in models}) == 1


async def test_links_lead_to_the_other_parts_even_when_those_link_to_nameless_blobs(tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, part in enumerate(PARTS):
        (snapshot / part.name).symlink_to(shutil.copy(part, tmp_path / f"blob{number}"))
    (tmp_path / "mine.gguf").symlink_to(f"snapshot/{PARTS[1].name}")
    for path, name in (snapshot / PARTS[2].name, "qwen3"), (tmp_path / "mine.gguf", "mine"), (snapshot, "snapshot"):
        model = await catalog_of(path, tmp_path).find(None)
        assert (model.name, model.weights.path) == (name, snapshot / PARTS[0].name)


def test_a_folder_stands_for_its_one_model(tmp_path):
    folder = tmp_path / "m"
    model, _ = copies(folder, RECITER, TINY / "config.json")
    for companion in ("mmproj-F16.gguf", "imatrix_unsloth.gguf", f"._{model.name}"):
        (folder / companion).touch()
    assert describe(folder).weights.path == model
    shutil.copy(SMALL, folder)
    with pytest.raises(ModelError, match=r"Name one of them: mistral.gguf, tiny-Q4_K_M.gguf\.$"):
        describe(folder)
    shutil.copy(TINY / "model.safetensors", folder)
    assert describe(folder).weights.path == folder


async def test_the_header_is_read_again_only_when_a_file_changes(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(gguf_source, "read_header", lambda parts: reads.append(parts) or read_header(parts))
    [path] = copies(tmp_path / "m", SMALL)
    (tmp_path / "r.json").write_text(json.dumps({"version": 1, "models": {"m": {"model_dir": "m/mistral.gguf"}}}))
    catalog = catalog_of("m", tmp_path)
    assert await catalog.find("m") is await catalog.find("m")
    load(path)
    assert len(reads) == 1
    rewrite(SMALL, path, {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95})
    settings = (await catalog.find("m")).settings
    assert (settings.temperature, settings.top_k, settings.top_p, len(reads)) == (0.6, 20, 0.95, 2)


@pytest.mark.parametrize("path", [RECITER, FIXTURES / "gemma4.ollama"])
def test_the_header_is_what_the_gguf_package_reads(path):
    reader, header = gguf.GGUFReader(path), read_header([path])
    ours = {name: list(value) if isinstance(value, tuple) else value for name, value in header.metadata.items()}
    assert ours == {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert {name: (t.type_name, t.shape, t.read()) for name, t in header.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data.tobytes()) for t in reader.tensors
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture, 'rwkv7', is not one of llama.*safetensors original"),
        ({"general.architecture": "clip", "general.type": None}, r"\(mmproj\). Name the model's own file"),
        ({"general.type": "adapter"}, "LoRA adapter. Download"),
        ({"llama.pooling_type": 4}, "ranking model"),
        ({"llama.attention.causal": False}, "looks both ways"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope.*safetensors original"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"tokenizer.ggml.model": "rwkv"}, "tokenizer, 'rwkv', is not supported"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "novel"}, "tokenizer, 'novel', is not supported"),
        ({"llama.embedding_length": None}, "has no 'llama.embedding_length'"),
        ({"llama.block_count": "two"}, "damaged"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name_from_its_header(keys, message, tmp_path):
    with pytest.raises(ModelError, match=f"m.gguf.*{message}"):
        describe(rewrite(SMALL, tmp_path / "m.gguf", keys))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("blk.0.attn_q.scale", np.ones(2, "f"), r"scale of .*q_proj.* has shape \(2,\)"),
        ("blk.0.attn_q.novel", np.ones(1, "f"), "blk.0.attn_q.novel is not supported"),
        ("blk.1.ffn_up.weight", None, "no tensor for model.layers.1.mlp.up_proj"),
        ("blk.1.ffn_up.weight", np.ones((32, 48), "f"), r"shape \(32, 48\), but the header implies \(48, 32\)"),
        ("blk.1.ffn_up.weight", np.ones((48, 32), "i"), "holds I32"),
        ("blk.1.attn_q.weight", np.ones((63, 32), "f"), "q_proj.* is damaged"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, data, message, tmp_path):
    def edit(tensors):
        return {key: each for key, each in (tensors | {name: (data, None)}).items() if each[0] is not None}

    with pytest.raises(ModelError, match=message):
        load(rewrite(SMALL, tmp_path / "m.gguf", tensors=edit))


def with_unknown_type(whole):
    place = whole.index(b"output_norm.weight") + len("output_norm.weight") + 12
    return whole[:place] + struct.pack("<I", 99) + whole[place + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "not a GGUF file"),
        (lambda whole: b"version https://git-lfs", "not a GGUF file"),
        (lambda whole: whole[:4] + whole[4:8][::-1] + whole[8:], "little-endian"),
        (lambda whole: whole[:3000], "damaged or incomplete"),
        (lambda whole: whole[:-64], "incomplete: it has 103,040 of 103,104 bytes. Download it again"),
        (with_unknown_type, "output_norm.weight .* unknown ggml type 99"),
    ],
)
def test_a_damaged_file_is_reported(damage, message, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(damage(SMALL.read_bytes()))
    with pytest.raises(ModelError, match=message):
        describe(path)


def test_no_damage_to_a_header_escapes_as_another_error(tmp_path):
    whole, rng, refused = (FIXTURES / "qwen3_5.gguf").read_bytes(), random.Random(0), 0
    header_bytes = gguf.GGUFReader(FIXTURES / "qwen3_5.gguf").data_offset
    # The keys and the list of tensors, more than the vocabulary between them.
    for number, place in enumerate(rng.sample([*range(1500), *range(header_bytes - 3500, header_bytes)], 400)):
        path = tmp_path / f"{number}.gguf"
        path.write_bytes(whole[:place] + rng.randbytes(1) + whole[place + 1 :])
        try:
            Tokenizer(open_source(describe(path).weights.path))
        except ModelError:
            refused += 1
        path.unlink()
    assert refused > 200


def test_a_file_cut_short_after_it_was_opened(tmp_path):
    [path] = copies(tmp_path / "m", SMALL)
    stored = open_source(path).tensors["model.norm.weight"]
    path.write_bytes(b"")
    with pytest.raises(ModelError, match="cut short"):
        stored.read()


def test_parts_that_are_missing_renamed_or_mixed_up(tmp_path):
    first, second, third = copies(tmp_path / "m", *PARTS)
    with pytest.raises(ModelError, match=r"one of 3 parts.*-00001-of-00003\.gguf"):
        describe(tmp_path / shutil.copy(second, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(ModelError, match="do not belong together"):
        describe(first)
    second.unlink()
    with pytest.raises(ModelError, match=f"lacks {second.name}. Download all 3 parts"):
        describe(third)


def test_a_mistyped_file_is_not_taken_for_a_hugging_face_id(tmp_path):
    with pytest.raises(UnknownModel, match="a GGUF file"):
        catalog_of("models/mistyped.gguf", tmp_path)
    with pytest.raises(ModelError, match=r"Cannot read .*gone\.gguf"):
        describe(tmp_path / "gone.gguf")
