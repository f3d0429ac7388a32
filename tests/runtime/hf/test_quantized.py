"""Quantized weights in a network that transformers runs."""

import logging

import pytest
import torch

from batching.errors import ModelError
from batching.models import LANGUAGE_MODELS
from batching.ops.quantized import pack
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from tests.support.direct import (
    InlineContext,
    describe,
    load,
    logits_at,
    random_model,
    reference_logits,
    reference_model,
    relative_error,
)
from tests.support.files import MODELS, edit_weights, variant
from tests.support.hf_models import written
from tests.support.quant import logit_error

TOKENS, ENDS = list(range(3, 25)), [20, 21, 22]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def as_gptq(folder, plain, is_chosen):
    """Rounds the chosen matrices of `plain` in place, and writes them into a copy as act-order GPTQ."""
    stored = {}

    def round_matrices(tensors):
        for name, weight in tensors.items():
            if weight.dim() == 2 and is_chosen(name):
                groups = torch.randperm(weight.shape[1]) // 32
                scales = torch.empty(len(groups) // 32, len(weight)).uniform_(0.03, 0.06).half()
                fields = (weight.T / scales[groups] + 8).round().clamp(0, 15).long()
                tensors[name] = ((fields - 8) * scales[groups].float()).T
                zeros = pack(torch.full(scales.T.shape, 7), 4).T
                stored[name] = {"qweight": pack(fields, 4), "qzeros": zeros, "scales": scales, "g_idx": groups.int()}

    def replace_matrices(tensors):
        for name, parts in stored.items():
            del tensors[name]
            tensors.update({name.removesuffix("weight") + part: tensor for part, tensor in parts.items()})

    edit_weights(plain, round_matrices)
    config = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    return edit_weights(variant(folder, plain, config=config), replace_matrices)


def error_against(folder, plain, **settings):
    found = logits_at(load(folder, dtype="float32", max_seq_len=64, **settings), TOKENS, ENDS)
    return relative_error(found, reference_logits(reference_model(plain), TOKENS)[[end - 1 for end in ENDS]])


@pytest.mark.parametrize(
    ("model_type", "config", "matrices"),
    [
        ("gpt_neox", {}, 9),  # its head has another name in the files
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}, 38),
        ("falcon", {}, 8),  # one sequence at a time
    ],
)
def test_gptq_gives_the_logits_of_its_dequantized_weights(model_type, config, matrices, tmp_path, caplog):
    def is_chosen(name):
        return "embed_out" in name or not any(word in name for word in ("embed", "gate.", "lm_head"))

    caplog.set_level(logging.INFO)
    plain = random_model(tmp_path / "plain", model_type, **config)
    assert error_against(as_gptq(tmp_path / "m", plain, is_chosen), plain) < 0.001
    assert f"{matrices} quantized matrices run on cpu's kernels" in caplog.text and "dequantized" not in caplog.text


def test_a_matrix_that_the_network_multiplies_by_itself_is_dequantized_with_a_warning(tmp_path, caplog):
    plain = random_model(tmp_path / "plain", "mamba", state_size=4, time_step_rank=32)
    folder = as_gptq(tmp_path / "m", plain, lambda name: name.endswith("_proj.weight"))
    assert error_against(folder, plain) < 0.001
    assert "dt_proj is dequantized" in caplog.text and "out_proj is dequantized" not in caplog.text


@pytest.mark.parametrize(
    "name",
    ["tiny-awq", "tiny-exl2-low", "formats/bitsandbytes-nf4", "formats/fp8-stacked", "formats/compressed-act-order"],
)
def test_files_of_real_quantizers_give_their_recorded_logits(name, monkeypatch):
    for model_type in list(LANGUAGE_MODELS):
        monkeypatch.delitem(LANGUAGE_MODELS, model_type)
    monkeypatch.setattr("batching.runtime.hf.causal_lm.SequentialRunner", None)
    assert logit_error(MODELS / name, name, dtype="float32", max_seq_len=64) < 0.005


def test_rounding_at_the_load_reads_conv1d_and_stays_near_the_original(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = written(tmp_path, "gpt2")
    assert 0.001 < error_against(folder, folder, load_in_8bit=True) < 0.05
    assert "8 quantized matrices run on cpu's kernels" in caplog.text


@pytest.mark.parametrize("is_stored_quantized", [False, True])
def test_the_estimate_is_near_what_the_load_holds(is_stored_quantized, tmp_path):
    folder = random_model(tmp_path / "plain", "gpt_neox", hidden_size=384, intermediate_size=1024)
    if is_stored_quantized:
        folder = as_gptq(tmp_path / "m", folder, lambda name: "layers" in name)
    model = TorchBackend(Device()).open(describe(folder, load_in_4bit=not is_stored_quantized), 1 << 30)
    estimate = model.weight_bytes
    with torch.no_grad():
        model.load(InlineContext())
    assert model.weight_bytes == pytest.approx(estimate, rel=0.1)


def test_a_quantized_matrix_that_transformers_would_rearrange_is_refused(tmp_path, monkeypatch):
    from transformers.core_model_loading import Transpose, WeightConverter

    rule = WeightConverter("dense.weight", "dense.weight", operations=[Transpose()])
    monkeypatch.setattr("batching.runtime.hf.matrix_modules.get_model_conversion_mapping", lambda network: [rule])
    folder = as_gptq(tmp_path / "m", random_model(tmp_path / "plain", "gpt_neox"), lambda name: "dense." in name)
    with pytest.raises(ModelError, match=r"rearranges .*dense .* 16-bit original"):
        load(folder)
