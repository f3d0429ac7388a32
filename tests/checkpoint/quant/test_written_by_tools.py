"""The folders in tests/data/formats, each quantized and decoded by its format's own tools."""

import logging

import pytest
import torch

from batching.checkpoint.quant import packing
from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.ops.quantized import QuantizedMatrix
from tests.support.direct import load
from tests.support.files import MODELS, edit_weights, variant
from tests.support.quant import logit_error

FORMATS = MODELS / "formats"
NAMES = sorted(path.parent.name for path in FORMATS.glob("*/config.json"))
CPU = torch.device("cpu")
EXPERTS = "model.layers.0.mlp.experts"


def opened(folder):
    return SafetensorsCheckpoint(open_source(folder))


@pytest.mark.parametrize("name", NAMES)
def test_logits_match_those_of_the_tools_own_weights(name, monkeypatch):
    monkeypatch.setattr(packing, "SLICE_WEIGHTS", 24 * 64)
    # By default a CPU rounds the inputs of NVFP4 to 8 bits.
    assert logit_error(FORMATS / name, f"formats/{name}", dtype="float32") < 0.003


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name.endswith(("experts", "stacked", "mxfp4-gpt-oss", "bits"))]
)
def test_experts_stay_packed_in_one_piece(name):
    checkpoint = opened(FORMATS / name)
    [piece] = checkpoint.experts(f"{EXPERTS}.up_proj", 4, 64, 96 if "oss" in name else 64)(CPU)
    [run] = piece.runs
    assert run.bits == (8 if "fp8" in name else 2 if "2-bits" in name else 4)
    assert 8 * sum(tensor.nbytes for tensor in run.tensors.values()) <= (run.bits + 1) * 64 * piece.outputs


def test_experts_with_orders_of_their_own_stay_apart():
    pieces = opened(FORMATS / "compressed-act-order").experts(f"{EXPERTS}.gate_proj", 3, 64, 96)(CPU)
    assert len({tuple(piece.order.tolist()) for piece in pieces}) == 3


def test_an_expert_left_in_16_bits_is_a_piece_of_its_own(tmp_path):
    name, source = f"{EXPERTS}.2.gate_proj", FORMATS / "fp8-experts"

    def dequantize(tensors):
        del tensors[f"{name}.weight_scale_inv"]
        tensors[f"{name}.weight"] = opened(source).read(f"{name}.weight", 64, 64).half()

    folder = edit_weights(variant(tmp_path / "m", source), dequantize)
    pieces = opened(folder).experts(f"{EXPERTS}.gate_proj", 4, 64, 64)(CPU)
    assert [isinstance(piece, QuantizedMatrix) and piece.outputs for piece in pieces] == [128, False, 64]
    assert logit_error(folder, "formats/fp8-experts") < 0.003


def test_biases_of_experts_stored_one_by_one_are_stacked(tmp_path):
    biases = torch.randn(4, 64)
    named = {f"{EXPERTS}.{index}.up_proj.bias": bias.clone() for index, bias in enumerate(biases)}
    checkpoint = opened(edit_weights(variant(tmp_path / "m", FORMATS / "fp8-experts"), lambda all: all.update(named)))
    assert f"{EXPERTS}.up_proj.bias" in checkpoint and f"{EXPERTS}.gate_proj.bias" not in checkpoint
    assert torch.equal(checkpoint.read(f"{EXPERTS}.up_proj.bias", 4, 64), biases)


@pytest.mark.parametrize(
    ("name", "times"),
    [("fp8-ministral", 1), ("compressed-mixed", 1), ("nvfp4-modelopt-mixed", 1), ("bitsandbytes-nf4", 0)],
)
def test_the_log_says_that_activations_are_not_quantized(name, times, caplog):
    with caplog.at_level(logging.INFO):
        load(FORMATS / name)
    assert caplog.text.count("quantized activations") == times


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


Q = "model.layers.0.self_attn.q_proj"
UP = f"{EXPERTS}.1.up_proj"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("fp8-experts", without(f"{Q}.weight_scale_inv"), "q_proj.weight in .* holds F8_E4M3 values"),
        ("fp8-stacked", without(f"{EXPERTS}.down_proj_scale_inv"), "down_proj in .* holds F8_E4M3 values"),
        ("bitsandbytes-int8", without(f"{Q}.SCB"), "holds I8 values"),
        ("bitsandbytes-fp4", without(f"{Q}.weight.absmax"), r"q_proj.weight in .* has shape"),
        ("fp8-experts", changed(f"{Q}.weight", lambda t: t.view(torch.float8_e5m2)), "holds F8_E5M2 values"),
    ],
)
def test_quantized_weights_are_never_read_as_plain_ones(name, edit, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(edit_weights(variant(tmp_path / "m", FORMATS / name), edit))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("fp8-experts", changed(f"{Q}.weight_scale_inv", lambda t: t[[0, 1, 1]]), "3 rows of scales do not fit 64"),
        ("fp8-experts", changed(f"{UP}.weight_scale_inv", lambda t: t[:, [0, 1, 1]]), "3 scales make no equal groups"),
        ("fp8-experts", changed(f"{UP}.weight", lambda t: t[:, :32]), r"has shape \(32, 64\)"),
        ("fp8-stacked", changed(f"{EXPERTS}.down_proj", lambda t: t[:3]), r"has shape \(3, 64, 64\)"),
        ("fp8-stacked", changed(f"{EXPERTS}.down_proj_scale_inv", lambda t: t[:3]), "down_proj: "),
        ("auto-round-gptq-experts", changed(f"{Q}.scales", lambda t: t[:, :32]), "scales or zero points"),
        ("auto-round-gptq-experts", without(f"{UP}.qzeros"), "has no tensor .*1.up_proj.qzeros"),
        ("auto-round-awq-experts", changed(f"{Q}.scales", lambda t: t[:, :32]), "q_proj: "),
        ("auto-round-awq-experts", changed(f"{Q}.qweight", lambda t: t[:20]), "q_proj"),
        ("compressed-act-order", changed(f"{Q}.weight_g_idx", torch.zeros_like), "groups of unequal size"),
        ("bitsandbytes-nf4", without(f"{Q}.weight.nested_absmax"), "quant_state is missing or damaged"),
        ("bitsandbytes-nf4", changed(f"{Q}.weight", lambda t: t[:100]), "100 bytes and 64 scales"),
        ("bitsandbytes-int8", changed(f"{Q}.weight_format", torch.ones_like), "tiled for one kind of GPU"),
        ("mxfp4-gpt-oss", changed(f"{EXPERTS}.down_proj_scales", lambda t: t.half()), "so it is not MXFP4"),
        ("nvfp4-compressed", without(f"{Q}.weight_global_scale"), "so it is not MXFP4"),
        ("nvfp4-compressed", changed(f"{Q}.weight_global_scale", torch.zeros_like), "q_proj: .* no finite number"),
        ("nvfp4-compressed", changed(f"{Q}.weight_global_scale", lambda t: t.repeat(3)), "3 global scales, and not 1"),
        ("nvfp4-modelopt-moe", without(f"{UP}.weight_scale_2"), "holds U8 values"),
        ("nvfp4-modelopt-moe", changed(f"{Q}.weight_scale", lambda t: t[:, :2]), "not one for each 16"),
        ("nvfp4-modelopt-moe", lambda all: all.update({f"{Q}.pre_quant_scale": torch.ones(64)}), "smoothing of inputs"),
        ("exl3-mixed", without(f"{Q}.suh"), "q_proj: Its trellis has no suh"),
        ("exl3-mixed", changed(f"{Q}.svh", lambda t: t[:64]), "not one for each of 128 inputs and 128 outputs"),
        ("exl3-mixed", changed(f"{Q}.trellis", lambda t: t[..., :20]), "none of EXL3's widths"),
        ("exl3-mixed", changed(f"{Q}.trellis", lambda t: t.repeat(2, 1, 1)), "no EXL3 matrix of 64 inputs"),
        ("exl3-mixed", lambda all: all.update({"model.embed_tokens.signs": torch.ones(1)}), "of embeddings"),
    ],
)
def test_damaged_tensors_are_named(name, edit, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(edit_weights(variant(tmp_path / "m", FORMATS / name), edit))
