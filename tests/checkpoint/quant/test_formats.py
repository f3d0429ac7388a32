import re

import pytest
import torch
from safetensors.torch import load_file

from batching.checkpoint.quant import exl2, gptq
from batching.errors import ModelError
from batching.ops.quantized import pack, unpack
from tests.support.direct import load, logits_at, relative_error
from tests.support.files import MODELS, QUANTIZED, edit_weights, recorded, variant
from tests.support.quant import logit_error

GPTQ = MODELS / "tiny-gptq"


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", QUANTIZED)
def test_logits_match_those_recorded(name, kernels):
    assert logit_error(MODELS / name, name, kernels=kernels) < 0.005


@pytest.mark.parametrize("name", QUANTIZED[:2])
def test_exl2_weights_match_the_quantizers_own(name):
    decoder = load(MODELS / name).decoder
    linears = {("lm_head",): decoder.head, **decoder.linears}
    found = {}
    for names, linear in linears.items():
        matrix = linear.dequantize(torch.float32, torch.device("cpu"))
        parts = matrix.split([256, 128, 128], dim=1) if len(names) == 3 else matrix.chunk(len(names), dim=1)
        found |= {f"{name}.first_columns": part[:, :8] for name, part in zip(names, parts, strict=True)}
    expected = {key: value for key, value in recorded(name).items() if key.endswith("first_columns")}
    assert found.keys() == expected.keys()
    assert max(relative_error(found[key], expected[key]) for key in expected) < 0.002


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_column_is_one_little_endian_bit_stream(bits):
    values = torch.randint(1 << bits, (64, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(bits))
    stream = sum(value << (bits * place) for place, value in enumerate(values.flatten().tolist()))
    words = torch.frombuffer(bytearray(stream.to_bytes(8 * bits, "little")), dtype=torch.int32)[:, None]
    assert torch.equal(unpack(words, bits), values)
    assert torch.equal(pack(values, bits), words)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("grouping", ["act-order", "no g_idx", "one group"])
def test_gptq_widths_and_zero_points_of_zero(bits, version, grouping):
    torch.manual_seed(bits)
    groups = {"act-order": torch.randperm(96) // 32, "no g_idx": torch.arange(96) // 32}.get(
        grouping, torch.zeros(96).long()
    )
    count = int(groups.max()) + 1
    fields, zeros = torch.randint(1 << bits, (96, 32)), torch.randint(1 << bits, (count, 32))
    zeros[:, ::3], scales = 0, torch.rand(count, 32).half()
    stored = pack(zeros.T, bits).T
    if version == "gptq":  # as gptqmodel converts them
        ones = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
        stored = stored - ones[bits] if bits in ones else pack((zeros.T - 1) & 7, 3).T
    tensors = {"qweight": pack(fields, bits), "qzeros": stored, "scales": scales}
    matrix = gptq.decode(
        tensors | ({} if grouping == "no g_idx" else {"g_idx": groups}), 96, {"checkpoint_format": version}
    )
    expected = (fields - zeros[groups]) * scales[groups].float()
    assert torch.equal(matrix.dequantize(), expected if matrix.order is None else expected[matrix.order])


def test_exl2_runs_end_at_a_change_of_width_or_group_size():
    tensors = load_file(MODELS / "tiny-exl2-low" / "output.safetensors")
    name = "model.layers.0.mlp.down_proj."
    matrix = exl2.decode({key.removeprefix(name): value for key, value in tensors.items() if name in key}, 512, {})
    assert [(run.bits, run.group_size, run.rows) for run in matrix.runs] == [(6, 32, 32), (3, 64, 128), (2, 64, 352)]


def test_projections_with_different_orders_or_formats_are_not_fused(tmp_path):
    def shuffle_keys_and_dequantize_values(tensors):
        name = "model.layers.0.self_attn.v_proj"
        matrix = gptq.decode(
            {part: tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")}, 256, {}
        )
        tensors[f"{name}.weight"] = matrix.dequantize()[matrix.order.argsort()].T.half()
        name = "model.layers.1.self_attn.k_proj"
        tensors[f"{name}.g_idx"] = 3 - tensors[f"{name}.g_idx"]
        for part in ("qzeros", "scales"):
            tensors[f"{name}.{part}"] = tensors[f"{name}.{part}"].flip(0)

    assert (
        logit_error(edit_weights(variant(tmp_path / "m", GPTQ), shuffle_keys_and_dequantize_values), "tiny-gptq")
        < 0.005
    )


def test_an_exl2_head_padded_past_the_vocabulary_is_trimmed(tmp_path):
    folder = variant(tmp_path / "m", MODELS / "tiny-exl2-high", config={"vocab_size": 380})
    name = "model.embed_tokens.weight"
    edit_weights(folder, lambda tensors: tensors.update({name: tensors[name][:380]}))
    whole, trimmed = (logits_at(load(each), [1, 2, 3], [3]) for each in (MODELS / "tiny-exl2-high", folder))
    assert torch.equal(trimmed, whole[:, :380])


def test_an_exl2_folder_may_keep_the_index_of_its_source(tmp_path):
    stale = {"model.safetensors.index": {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}}
    assert logit_error(variant(tmp_path / "m", MODELS / "tiny-exl2-low", **stale), "tiny-exl2-low") < 0.005


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "house_blend"}, "architecture, 'house_blend', is no language model"),
        ({"quantization_config": {"quant_method": "hqq"}}, "format, hqq, is not supported"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "packed as marlin"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE scaling, 'spiral'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "has no 'factor'"),
        ({"hidden_act": "gelu"}, "activation is 'gelu'"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        (
            {"intermediate_size": 768},
            re.escape("model.safetensors has shape (256, 512), but config.json implies (256, 768)"),
        ),
    ],
)
def test_what_cannot_load_is_refused_by_name(config, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        load(variant(tmp_path / "m", GPTQ, config=config))


def test_a_truncated_file_is_named(tmp_path):
    path = variant(tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        load(path.parent)
