"""humming and exllamav2 need a GPU. These stand-ins read their arguments as those libraries' sources do."""

import json
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch

from batching.checkpoint.quant import exl2
from batching.errors import ModelError
from batching.ops.quantized import QuantizedMatrix, unpack
from tests.support.devices import HarshBackend, PaddingGPU
from tests.support.direct import load, logits_at, relative_error
from tests.support.files import MODELS, recorded
from tests.support.matrices import chooser, matrix, of_type


class HummingLayer(torch.nn.Module):
    def __init__(self, shape_n, shape_k, weight_config, torch_dtype, pad_n_to_multiple, pad_k_to_multiple):
        super().__init__()
        self.bits, self.group = int(weight_config["dtype"].removeprefix("uint")), weight_config["group_size"] or shape_k
        assert shape_n % 8 == 0
        shapes = {"weight": (shape_n, shape_k * self.bits // 32), "weight_scale": (shape_n, shape_k // self.group)}
        if weight_config["has_zero_point"]:
            assert shape_n * self.bits % 32 == 0
            shapes["zero_point"] = (shape_n * self.bits // 32, shape_k // self.group)
        for name, shape in shapes.items():
            empty = torch.empty(shape, dtype=torch_dtype if name == "weight_scale" else torch.int32)
            setattr(self, name, torch.nn.Parameter(empty, requires_grad=False))

    def load_from_tensors(self, tensors):
        self.load_state_dict(tensors)

    def transform(self):
        self.humming_config = "made by transform"

    def forward(self, x, tuning_config):
        assert sum(low < len(x) <= high for low, high, _ in json.loads(tuning_config)) == 1
        scales, zeros = self.weight_scale.float().repeat_interleave(self.group, 1), 1 << self.bits - 1
        if hasattr(self, "zero_point"):
            zeros = unpack(self.zero_point, self.bits).float().repeat_interleave(self.group, 1)
        return (x.float() @ ((unpack(self.weight.T, self.bits).T.float() - zeros) * scales).T).to(x.dtype)


class Exllamav2Extension:
    def __init__(self):
        self.matrices, self.ext_c = {}, self

    def make_q_matrix(self, w, temp_dq, max_dq_rows):
        assert all(tensor.is_contiguous() for tensor in w.values()) and "q_perm" not in w
        if "q_weight" in w:
            matrix = exl2.decode(w | {"q_invperm": torch.arange(1)}, 0, {}).dequantize()
        else:
            group = len(w["qweight"]) * 8 // len(w["scales"])
            zeros, scales = (
                part.float().repeat_interleave(group, 0) for part in (unpack(w["qzeros"].T, 4).T + 1, w["scales"])
            )
            matrix = (unpack(w["qweight"], 4) - zeros) * scales
        assert len(temp_dq) >= matrix.numel() and max_dq_rows >= len(matrix)
        self.matrices[id(matrix)] = matrix
        return id(matrix)

    def gemm_half_q_half(self, x, handle, out, force_cuda):
        out.copy_(x.float() @ self.matrices[handle])

    def free_q_matrix(self, handle):
        del self.matrices[handle]


@pytest.fixture
def install(monkeypatch):
    def install(name, **contents):
        module = ModuleType(name)
        vars(module).update(contents, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module if contents else None)

    wrappers = [f"batching.ops.matmul.{name}" for name in ("humming", "exllamav2")]
    for wrapper in wrappers:
        sys.modules.pop(wrapper, None)
    yield install
    for wrapper in wrappers:
        sys.modules.pop(wrapper, None)


def logit_error(name, kernels):
    runner, reference = load(MODELS / name, HarshBackend(), kernels=kernels).inner, recorded(name)
    return relative_error(logits_at(runner, reference["input_ids"].tolist(), [55, 56]), reference["logits"][-2:])


def test_humming_is_the_first_choice_for_gptq(install, caplog):
    caplog.set_level("INFO")
    install("humming", layer=SimpleNamespace())
    install("humming.layer", HummingLayer=HummingLayer)
    install("humming.tune", get_heuristics_config=lambda config, shape_m: {"for": shape_m})
    assert logit_error("tiny-gptq", "auto") < 0.01
    assert "14 quantized matrices run on humming's kernels" in caplog.text


@pytest.mark.parametrize(("bits", "has_zeros"), [(8, False), (4, True), (3, True)])
def test_humming_runs_any_count_of_outputs(bits, has_zeros, install):
    install("humming", layer=SimpleNamespace())
    install("humming.layer", HummingLayer=HummingLayer)
    install("humming.tune", get_heuristics_config=lambda config, shape_m: {})
    part, x = matrix(34, (bits, 32, 128, has_zeros)), torch.randn(3, 128).half()
    found = chooser(["humming"], PaddingGPU()).build([part])(x)
    assert found.shape == (3, 34) and found.is_contiguous()
    assert relative_error(found, x.float() @ part.dequantize()) < 1e-3


@pytest.mark.parametrize(("name", "matrices"), [("tiny-exl2-high", 15), ("tiny-gptq", 14)])
def test_exllamav2_can_be_selected(name, matrices, install, caplog):
    caplog.set_level("INFO")
    install("exllamav2", ext=Exllamav2Extension())
    assert logit_error(name, "exllamav2") < 0.01
    assert f"{matrices} quantized matrices run on exllamav2's kernels" in caplog.text


def test_kernels_that_were_asked_for_must_be_there(install):
    install("exllamav2")
    with pytest.raises(ModelError, match=r"not available.*\[exllamav2\]"):
        load(MODELS / "tiny-gptq", HarshBackend(), kernels="exllamav2")
    with pytest.raises(ModelError, match="needs a CUDA GPU"):
        load(MODELS / "tiny-gptq", kernels="exllamav2")


@pytest.mark.parametrize("backend", ["humming", "exllamav2"])
def test_the_libraries_decline_what_is_more_than_gptq(backend, install, caplog):
    install("humming", layer=SimpleNamespace())
    install("humming.layer", HummingLayer=HummingLayer)
    install("humming.tune", get_heuristics_config=lambda config, shape_m: {})
    install("exllamav2", ext=Exllamav2Extension())
    run = matrix(32, (4, 32, 256, True)).runs[0]
    run = replace(run, zeros=run.zeros.clamp(min=1))
    wide, tiny = (QuantizedMatrix((replace(run, scales=run.scales.bfloat16() * by),), None) for by in (1, 1e-7))
    matmuls = chooser([backend, "torch"], PaddingGPU())
    for part in of_type("Q4_K", 32, 256), of_type("Q4_1", 32, 256), of_type("NF4", 32, 256), tiny:
        matmuls.build([part])
    assert matmuls.used == {"torch": 4} and "minimums, block scales or a codebook" in caplog.text
    grid = of_type("IQ2_XS", 32, 256)
    matmuls.build([grid])
    assert matmuls.used == {"torch": 5} and "runs" not in vars(grid), "it was decoded to 8 bits"
    matmuls.build([wide])
    (probe,) = matmuls.probes.values()
    assert probe.backend_name == backend
    probe.run()
