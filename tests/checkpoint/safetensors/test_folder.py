"""Whatever the layout of its files, a folder gives the tensors that transformers holds in memory."""

import pytest
import torch

from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.safetensors.source import read_json
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from tests.support.files import edit_weights

CPU = torch.device("cpu")
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 16}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": False}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS = {
    "mixtral": TEXT | {"num_local_experts": 3},
    "qwen3_moe": TEXT | EXPERTS,
    "gpt_oss": TEXT | {"num_local_experts": 3, "intermediate_size": 32},  # square: no shape shows a transposition
    "mistral3": {"text_config": TEXT, "vision_config": VISION, "tie_word_embeddings": False},
    "qwen3_5_moe": {"text_config": TEXT | EXPERTS, "vision_config": VISION | {"depth": 1, "num_heads": 1}},
}


def saved(folder, model_type, **saving):
    """Returns the language model's tensors, with each projection of the experts as [experts, outputs, inputs]."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    wrapped = "text_config" in CONFIGS[model_type]
    auto = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(model_type, **CONFIGS[model_type]))
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(folder, **saving)
    found = (model.model.language_model if wrapped else model.model).state_dict(prefix="model.")
    for name in [name for name in found if ".experts." in name]:
        stack, apart = found.pop(name), name.replace("_bias", ".bias")
        stack = stack.mT if model_type == "gpt_oss" and stack.dim() == 3 else stack
        if "gate_up" not in name:
            found[apart] = stack
            continue
        halves = (stack[:, ::2], stack[:, 1::2]) if model_type == "gpt_oss" else stack.chunk(2, dim=1)
        found |= {apart.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
    return found | {"lm_head.weight": model.lm_head.weight.data}


def assert_holds(folder, expected):
    checkpoint = SafetensorsCheckpoint(open_source(folder))
    for name, tensor in expected.items():
        if name.endswith("_proj"):
            count, outputs, inputs = tensor.shape
            [piece] = checkpoint.experts(name, count, inputs, outputs)(CPU)
            assert torch.equal(piece, tensor.flatten(0, 1)) and piece.is_contiguous(), name
            assert (f"{name}.bias" in checkpoint) == (f"{name}.bias" in expected)
        else:
            assert name in checkpoint and torch.equal(checkpoint.read(name, *tensor.shape), tensor), name
    stored_bytes = sum(stored.size_bytes for stored in checkpoint.headers.values())
    assert stored_bytes == sum(tensor.nbytes for tensor in expected.values())
    assert not checkpoint.formats


@pytest.mark.parametrize("original", [True, False], ids=["as published", "as in memory"])
@pytest.mark.parametrize("model_type", CONFIGS)
def test_names_and_experts_are_those_of_the_text_model_in_memory(model_type, original, tmp_path):
    assert_holds(tmp_path, saved(tmp_path, model_type, save_original_format=original))


def test_tensors_that_the_decoder_never_reads_are_not_counted(tmp_path):
    expected = saved(tmp_path, "qwen3_moe")
    extra = "model.visual.merger.norm.weight", "layers.0.attention.wq.weight", "model.audio_tower.norm.weight"
    assert_holds(edit_weights(tmp_path, lambda tensors: tensors.update({n: torch.ones(9) for n in extra})), expected)


def test_a_missing_shard_is_named_whatever_its_tensors_are_called(tmp_path):
    saved(tmp_path, "mixtral", max_shard_size="8KB")
    shards = read_json(tmp_path / "model.safetensors.index.json")["weight_map"]
    shard = shards["model.layers.0.block_sparse_moe.experts.1.w2.weight"]
    (tmp_path / shard).unlink()
    with pytest.raises(ModelError, match=f"Its file, {shard}, is missing"):
        SafetensorsCheckpoint(open_source(tmp_path)).experts("model.layers.0.mlp.experts.down_proj", 3, 48, 32)
