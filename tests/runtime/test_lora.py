"""A base and several adapters in one batch, each against PEFT."""

import pytest
import torch

from batching.ops.reference import lora
from batching.runtime.backend import TorchBackend
from batching.runtime.device import GPU
from tests.support.adapters import assert_match, dequantized, family_of, start_all
from tests.support.batches import assert_nothing_stood_in
from tests.support.devices import HarshBackend
from tests.support.direct import random_model, relative_error
from tests.support.families import family_model
from tests.support.files import MODELS, TINY
from tests.support.server import serve

ADAPTERS = {
    "all": {},
    "some": {"r": 4, "target_modules": ["v_proj", "up_proj", "o_proj"], "use_rslora": True, "lora_alpha": 3},
    "patterned": {"r": 24, "rank_pattern": {"k_proj": 2, r"0\.mlp.down_proj": 40}, "alpha_pattern": {"q_proj": 40}},
}
# Act-order, an order for each matrix, and llama.cpp's reordering of rows and of a recurrent layer's heads.
FORMATS = ["tiny-fp16", "tiny-gptq", "tiny-exl2-low", "gguf/tiny-Q4_K_M.gguf", "gguf/qwen3_5.gguf"]


def check(registry, references, tolerance, **settings):
    with serve("base", registry=registry, **settings) as server:
        assert_match(references, references, start_all(server, references), tolerance)
        assert len(server.engine.model_manager.managed_models) == 1
        return server.core.runner.kernels, server.engine.backend.launches


@pytest.mark.parametrize("name", FORMATS)
def test_on_each_format(name, tmp_path):
    references = family_of(tmp_path / "r.json", MODELS / name, dequantized(MODELS / name), **ADAPTERS)
    check(tmp_path / "r.json", references, 0.03, max_seq_len=64, dtype="float32")


@pytest.mark.parametrize(
    ("case", "wrapped", "targets"),
    [
        ("qwen3_5_moe", True, r".*(linear_attn\.\w+_proj\w*|self_attn\.\w_proj|shared_expert(_gate|\.\w+_proj))"),
        ("gemma4 with layer inputs and shared caches", False, "all-linear"),
        ("gemma4 with experts", False, r".*(\.\w+_proj|router\.proj)"),
    ],
)
def test_on_every_kind_of_block(case, wrapped, targets, tmp_path):
    base = family_model(tmp_path / "model", case, wrapped)
    references = family_of(tmp_path / "r.json", tmp_path / "model", base, tuned={"target_modules": targets})
    check(tmp_path / "r.json", references, 1e-3)


def test_with_the_padded_and_late_steps_of_a_gpu_and_across_a_sleep(tmp_path):
    references = family_of(tmp_path / "r.json", TINY, dequantized(TINY), **ADAPTERS)
    with serve("base", registry=tmp_path / "r.json", backend=HarshBackend(), dtype="float32", lora_ranks=64) as server:
        for names in ([*references] * 2, [*reversed(references)]):
            assert_match(references, names, start_all(server, names), 1e-3)
            assert server.http.post("/sleep").is_success


@pytest.mark.usefixtures("short_warmup")
def test_one_graph_serves_whichever_adapters_the_slots_hold(tuned_device, tmp_path, caplog):
    folder, backend = (
        random_model(tmp_path / "model", "llama", torch.float16, num_hidden_layers=1),
        TorchBackend(tuned_device),
    )
    strong = {"target_modules": ["k_proj", "down_proj"], "lora_alpha": 64}
    references = family_of(tmp_path / "r.json", folder, dequantized(folder), one=strong, other=strong)
    with serve("base", registry=tmp_path / "r.json", backend=backend, lora_ranks=16) as server:
        for name in ("one", "other"):
            eager = backend.launches["eager"]
            assert_match(references, [name], start_all(server, [name], (9, 8, 7), tokens=2, scored=False), 0.02)
        assert backend.launches["eager"] == eager
        assert_nothing_stood_in(server.core.runner, caplog)


@pytest.mark.parametrize(("inputs", "widths"), [(600, (648, 16, 24)), (20, (6, 1))])
def test_the_kernels_agree_with_their_reference(inputs, widths, tuned_device, monkeypatch):
    from batching.ops.triton import lora as adapters_triton

    monkeypatch.setattr(adapters_triton, "PROGRAMS", 1)  # so that both kernels loop
    monkeypatch.setattr(adapters_triton, "MOST_INPUT_SPLITS", 2)
    torch.manual_seed(0)
    with tuned_device.torch:
        factors = lora.LoRAWeights(
            torch.randn(7, len(widths), 16, inputs).half() / 50, torch.randn(7, 16, sum(widths)).half()
        )
        factors.down[2], factors.up[2] = torch.nan, torch.nan  # a slot that was never filled
        owners = [0, 4, 1, 0] + [4] * 12 + [7, 0, 4]
        choice = lora.LoRAMapping(
            *(torch.tensor(each).int() for each in (owners, [0, 3, 5, 1, 6, 0], [1, 4, 4, 4, 7, -1]))
        )
        x, before = torch.randn(19, inputs).half(), torch.randn(19, sum(widths)).half()
    found = before.clone()
    adapters_triton.adapt(x, found, factors, choice, *widths)
    expected = before.clone()
    lora.adapt(x, expected, factors, choice, *widths)
    assert relative_error(found - before, expected - before) < 0.005
    assert (found == before).all(dim=1).tolist() == [not owner for owner in owners]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [*((name, "float16", 0.15) for name in FORMATS), ("tiny-fp16", "bfloat16", 0.6), ("tiny-fp16", "float32", 0.1)],
)
def test_on_a_gpu(name, dtype, tolerance, tmp_path, caplog):
    references = family_of(tmp_path / "r.json", MODELS / name, dequantized(MODELS / name), **ADAPTERS)
    with serve("base", registry=tmp_path / "r.json", backend=TorchBackend(GPU(0)), dtype=dtype) as server:
        for names in ([*references] * 5, [*reversed(references)]):
            assert server.http.post("/sleep").is_success
            assert_match(references, names, start_all(server, names, tokens=12), tolerance)
        assert_nothing_stood_in(server.core.runner, caplog)
