import pydoc_data.topics

import gguf
import pytest
import torch
from safetensors.torch import load_file

from batching.checkpoint.quant import packing
from batching.checkpoint.quant.round_to_nearest import RoundedCheckpoint
from batching.checkpoint.safetensors.checkpoint import SafetensorsCheckpoint
from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.registry.hub import download
from tests.support.direct import load, logits_at, random_model, reference_logits, reference_model, relative_error
from tests.support.files import MODELS, SAID, SMOLLM, TINY, edit_weights, recorded, variant
from tests.support.server import serve

CPU = torch.device("cpu")
Q4_K_M = MODELS / "gguf" / "tiny-Q4_K_M.gguf"
TOKENS = recorded("tiny-gptq")["input_ids"].tolist()


def rounded(folder, bits):
    return RoundedCheckpoint(SafetensorsCheckpoint(open_source(folder)), bits)


def logit_change(folder, **settings):
    ends = range(8, len(TOKENS), 8)
    return relative_error(logits_at(load(folder, **settings), TOKENS, ends), logits_at(load(folder), TOKENS, ends))


@pytest.mark.parametrize("flag", ["load_in_4bit", "load_in_8bit"])
def test_a_rounded_model_recites_its_answers(flag):
    with serve(TINY, **{flag: True}) as server:
        assert {question: server.say(question) for question in SAID} == SAID


@pytest.mark.parametrize("bits", [4, 8])
def test_each_matrix_is_as_close_as_ggmls_rounding(bits, monkeypatch):
    monkeypatch.setattr(packing, "SLICE_WEIGHTS", 100 * 256)
    checkpoint = rounded(TINY, bits)
    for name, weight in load_file(TINY / "model.safetensors").items():
        if weight.dim() == 2:
            matrix = checkpoint.matrix(name.removesuffix(".weight"), *reversed(weight.shape))(CPU)
            [run] = matrix.runs
            assert run.bits == (bits if "layers" in name else 8)
            kind = gguf.GGMLQuantizationType[f"Q{run.bits}_0"]
            theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), kind), kind))
            assert relative_error(matrix.dequantize().T, weight) < 1.01 * relative_error(theirs, weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_groups_of_zeros_of_one_sign_and_of_tiny_weights(bits, tmp_path):
    name = "model.layers.0.self_attn.q_proj"
    weight = torch.rand(256, 256, generator=torch.Generator().manual_seed(0))
    weight[:4] *= torch.tensor([0, 1e-9, -1, 1e4])[:, None]
    folder = edit_weights(variant(tmp_path / "m"), lambda tensors: tensors.update({f"{name}.weight": weight}))
    found = rounded(folder, bits).matrix(name, 256, 256)(CPU).dequantize().T
    assert ((found - weight).abs().amax(1) <= weight.abs().amax(1) / 2 ** (bits - 1) + 1e-8).all()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_experts_are_rounded(model_type, tmp_path):
    sizes = {"num_experts" if model_type == "qwen3_moe" else "num_local_experts": 2, "num_experts_per_tok": 2}
    folder = random_model(tmp_path, model_type, moe_intermediate_size=160, head_dim=16, **sizes)
    [piece] = rounded(folder, 4).experts("model.layers.0.mlp.experts.up_proj", 2, 96, 160)(CPU)
    assert (piece.runs[0].bits, piece.outputs) == (4, 320)
    assert 0.002 < logit_change(folder, load_in_8bit=True) < 0.05


def test_a_16_bit_gguf_file_is_rounded(tmp_path):
    path = tmp_path / "f16.gguf"
    reader = gguf.GGUFReader(Q4_K_M)
    writer = gguf.GGUFWriter(path, "llama")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type).astype("float16"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert 0.001 < logit_change(path, load_in_8bit=True) < 0.02


def test_a_width_that_makes_no_whole_groups_is_left_and_named(tmp_path, caplog):
    assert 0.002 < logit_change(random_model(tmp_path, "llama", intermediate_size=144), load_in_8bit=True) < 0.05
    assert caplog.text.count("Matrices of 144 inputs") == 1


@pytest.mark.parametrize(
    ("path", "flags", "message"),
    [
        (TINY, ["load_in_4bit", "load_in_8bit"], "Choose one"),
        (MODELS / "tiny-gptq", ["load_in_8bit"], "already quantized, and --load-in-8bit"),
        (Q4_K_M, ["load_in_4bit"], "already quantized, and --load-in-4bit"),
    ],
)
def test_flags_that_cannot_apply_are_refused(path, flags, message):
    with pytest.raises(ModelError, match=message):
        load(path, **dict.fromkeys(flags, True))


@pytest.mark.slow
def test_smollm_stays_close_to_fp32():
    folder = download(SMOLLM)
    tokens = open_source(folder).tokenizer().encode(" ".join(pydoc_data.topics.topics["objects"].split())).ids[:256]
    ends = range(8, 257, 8)
    expected = reference_logits(reference_model(SMOLLM), tokens)[7::8].log_softmax(-1)
    for flag, most in (("load_in_8bit", 0.004), ("load_in_4bit", 0.3)):
        found = logits_at(load(folder, **{flag: True}), tokens, ends).log_softmax(-1)
        divergence = torch.kl_div(found, expected, log_target=True).sum(-1).mean()
        print(f"{flag}: KL {divergence:.4f}")
        assert most / 10 < divergence < most


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "most"), [("load_in_8bit", 1e-5), ("load_in_4bit", 0.006)])
def test_the_cpus_rounding_of_activations_costs_smollm_far_less_than_that_of_its_weights(flag, most):
    folder = download(SMOLLM)
    tokens = open_source(folder).tokenizer().encode(" ".join(pydoc_data.topics.topics["objects"].split())).ids[:96]
    found, exact = (
        logits_at(load(folder, **{flag: True}, kernels=each), tokens, [48, 96]) for each in ("cpu", "torch")
    )
    divergence = torch.kl_div(found.double().log_softmax(-1), exact.double().log_softmax(-1), log_target=True).sum(-1)
    print(f"KL {divergence.mean():.1e}, largest change of a logit {(found - exact).abs().max():.4f}")
    assert 0 < divergence.mean() < most
