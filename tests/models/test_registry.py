"""A family that differs from Llama in a detail is one file and one line, for safetensors and GGUF alike."""

import json
import subprocess
import sys
from unittest import mock

import gguf
import pytest
from safetensors.numpy import load_file

from batching import models
from batching.checkpoint.gguf.header import read_header
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from tests.support.direct import load, logits_at, random_model, reference_logits, reference_model, relative_error
from tests.support.gguf import ENDS, FIXTURES

PROMPT = list(range(100, 100 + ENDS[-1]))


@pytest.fixture(autouse=True)
def restored_registry():
    with mock.patch.dict(models.LANGUAGE_MODELS), mock.patch.dict(models.GGUF_ARCHITECTURES):
        yield


def convert_gemma(folder, path):
    """As llama.cpp's converter does, with its own table of names, and with the tokenizer of another fixture."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "gemma")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(read_header([FIXTURES / "mistral.gguf"]).metadata["tokenizer.ggml.tokens"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        stored = weight + 1 if name.endswith("norm.weight") else weight
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_one_file_and_one_line_add_a_family_in_both_formats(tmp_path):
    folder = random_model(tmp_path / "folder", "gemma", head_dim=16)
    converted = convert_gemma(folder, tmp_path / "model.gguf")
    expected = reference_logits(reference_model(folder), PROMPT)[[end - 1 for end in ENDS]]
    assert models.read_decoder_config(open_source(folder).config) is None
    with pytest.raises(ModelError, match="architecture, 'gemma', is not one of"):
        load(converted)

    models.register("tests.support.example_family")

    for path in (folder, converted):
        assert models.read_decoder_config(open_source(path).config) is not None  # so transformers does not run it
        assert relative_error(logits_at(load(path, dtype="float32"), PROMPT, ENDS), expected) < 1e-4


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="'llama' is already registered"):
        models.register("batching.models.llama")


def test_the_families_import_neither_torch_nor_numpy():
    script = "import sys, batching.models; print(sorted({'numpy', 'torch', 'transformers'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
