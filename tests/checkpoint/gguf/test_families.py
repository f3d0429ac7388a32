"""Files that llama.cpp and Ollama wrote, against transformers' logits for the model that they were made from."""

import gguf
import pytest
import torch

from batching.checkpoint.source import open_source
from batching.errors import ModelError
from tests.support.direct import load, logits_at, relative_error
from tests.support.files import recorded
from tests.support.gguf import ENDS, FIXTURES, RECITER, rewrite
from tests.support.matrices import of_type

MODEL_TYPES = {
    "llama.gguf": "llama",
    "llama.ollama": "llama",
    "mistral.gguf": "llama",
    "mixtral.gguf": "mixtral",
    "ministral3.gguf": "ministral3",
    "ministral3.ollama": "ministral3",
    "smollm3.gguf": "smollm3",
    "qwen2.gguf": "qwen2",
    "qwen3-00002-of-00003.gguf": "qwen3",
    "qwen3_moe.gguf": "qwen3_moe",
    "qwen3_5.gguf": "qwen3_5_text",
    "qwen3_5.ollama": "qwen3_5_text",
    "qwen3_5_moe.gguf": "qwen3_5_moe_text",
    "qwen3_5_moe.ollama": "qwen3_5_moe_text",
    "qwen3_5_moe_wide.gguf": "qwen3_5_moe_text",
    "gemma3.gguf": "gemma3_text",
    "gemma3.ollama": "gemma3_text",
    "gemma4.gguf": "gemma4_text",
    "gemma4.ollama": "gemma4_text",
    "gemma4_moe.gguf": "gemma4_text",
    "gemma4_moe.ollama": "gemma4_text",
    "gpt_oss.gguf": "gpt_oss",
    "gpt_oss.ollama": "gpt_oss",
    "gpt_oss.early-ollama": "gpt_oss",
}


def error_of(path, name, **settings):
    reference = recorded(f"gguf/{name}")
    found = logits_at(load(path, max_seq_len=64, **settings), reference["input_ids"].tolist(), ENDS)
    return relative_error(found, reference["logits"])


@pytest.mark.parametrize("file", MODEL_TYPES)
def test_logits_are_those_of_transformers(file):
    assert open_source(FIXTURES / file).config["model_type"] == MODEL_TYPES[file]
    # Even in float32, a CPU rounds the inputs of quantized matrices to 15 bits.
    error = error_of(FIXTURES / file, file.split(".")[0].split("-")[0], dtype="float32")
    assert error < (2e-3 if "wide" in file else 1e-4)


@pytest.mark.parametrize(("name", "most"), [("gpt_oss", 0.03), ("qwen3_5_moe_wide", 0.1)])
def test_8_bit_activations_stay_near_them(name, most):
    """These random models magnify any rounding: a token can go to another expert."""
    assert error_of(FIXTURES / f"{name}.gguf", name) < most


@pytest.mark.parametrize(("settings", "most"), [({}, 0.01), ({"dtype": "float32"}, 2e-3), ({"kernels": "torch"}, 2e-3)])
def test_the_reciter_has_its_recorded_logits(settings, most):
    reference = recorded("gguf/tiny-Q4_K_M")
    found = logits_at(load(RECITER, **settings), reference["input_ids"].flatten().tolist(), ENDS)
    assert relative_error(found, reference["logits"][[end - 1 for end in ENDS]]) < most


def test_mistral_small_is_a_mistral_without_a_window(tmp_path):
    stated = {name: field.contents() for name, field in gguf.GGUFReader(FIXTURES / "mistral.gguf").fields.items()}
    keys = {name.replace("llama.", "mistral3."): value for name, value in stated.items() if name.startswith("llama.")}
    # Ollama writes the scaling's keys even when there is none.
    keys |= {"general.architecture": "mistral3", "mistral3.rope.scaling.factor": 0.0}
    path = rewrite(FIXTURES / "mistral.gguf", tmp_path / "m.gguf", keys)
    config = open_source(path).config
    assert (config["model_type"], config["sliding_window"]) == ("mistral", None)
    assert error_of(path, "mistral") < 1e-4


def test_yarn_s_attention_factor_is_ignored_as_in_llama_cpp(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B has this value, which transformers ignores in the original too."""
    path = rewrite(FIXTURES / "qwen2.gguf", tmp_path / "m.gguf", {"qwen2.rope.scaling.yarn_attn_factor": 0.878})
    assert open_source(path).config["rope_parameters"]["rope_type"] == "yarn"
    assert error_of(path, "qwen2", dtype="float32") < 1e-4


def test_the_gain_that_llama_cpp_would_apply_is_refused_unless_it_is_one(tmp_path):
    def with_gain(gain):
        return rewrite(FIXTURES / "qwen2.gguf", tmp_path / f"{gain}.gguf", {"qwen2.rope.scaling.attn_factor": gain})

    assert error_of(with_gain(1.0), "qwen2", dtype="float32") < 1e-4
    with pytest.raises(ModelError, match=r"rope\.scaling\.attn_factor"):
        load(with_gain(1.2))


def test_ollamas_earlier_name_for_gemmas_expert_scales(tmp_path):
    def rename(tensors):
        return {key.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"): t for key, t in tensors.items()}

    assert error_of(rewrite(FIXTURES / "gemma4_moe.ollama", tmp_path / "blob", tensors=rename), "gemma4_moe") < 1e-4


@pytest.mark.parametrize("layers", [26, 62])
def test_what_gemma_3_files_leave_to_their_number_of_layers(layers, tmp_path):
    keys = {"gemma3.block_count": layers, "gemma3.final_logit_softcapping": 30.0, "gemma3.context_length": 32768}
    config = open_source(rewrite(FIXTURES / "gemma3.ollama", tmp_path / "blob", keys)).config
    assert (config["query_pre_attn_scalar"], config["final_logit_softcapping"]) == {26: (16, None), 62: (8, 30)}[layers]
    assert config["rope_parameters"]["full_attention"]["rope_type"] == "default"


@pytest.mark.parametrize(("file", "left_out"), [("qwen3_5.gguf", ("blk.2.",)), ("qwen3_5.ollama", ("v.", "mtp."))])
def test_draft_layers_and_vision_towers_are_not_counted(file, left_out):
    stored = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(FIXTURES / file).tensors}
    assert all(any(name.startswith(prefix) for name in stored) for prefix in left_out)
    source = open_source(FIXTURES / file)
    expected = sum(size for name, size in stored.items() if not name.startswith(left_out))
    assert source.weight_bytes == expected


@pytest.mark.parametrize("type_name", ["IQ1_M", "IQ2_XS", "IQ3_XXS", "IQ3_S", "TQ1_0"])
def test_a_rare_type_stays_packed_and_gives_the_logits_of_its_dequantized_weights(type_name, tmp_path, caplog):
    kind, packed, dequantized = gguf.GGMLQuantizationType[type_name], {}, {}
    torch.manual_seed(0)
    for tensor in gguf.GGUFReader(RECITER).tensors:
        if tensor.name in ("token_embd.weight", "blk.0.attn_k.weight", "blk.0.ffn_up.weight"):
            inputs, outputs = map(int, tensor.shape)
            rows = of_type(type_name, outputs, inputs).blocks.data.numpy()
            packed[tensor.name] = rows, kind
            dequantized[tensor.name] = gguf.dequantize(rows, kind), gguf.GGMLQuantizationType.F32
    paths = [
        rewrite(RECITER, tmp_path / f"{index}.gguf", tensors=lambda found, changed=changed: found | changed)
        for index, changed in enumerate((packed, dequantized))
    ]
    found, expected = (logits_at(load(path, dtype="float32"), list(range(9, 29)), [5, 19, 20]) for path in paths)
    assert relative_error(found, expected) < 1e-3 and "SLOW PATH" not in caplog.text
