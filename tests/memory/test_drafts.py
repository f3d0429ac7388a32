"""Which draft a model gets, what it costs, and what is said when it gets none."""

import shutil

import pytest
import torch

from batching.cli.fit import describe_fit
from batching.errors import ModelError
from batching.memory.drafts import for_speculation
from batching.memory.ledger import GIB
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.types.memory import DeviceSpace
from benchmarks.random_gguf import SHAPES, write
from tests.support.devices import PaddingGPU
from tests.support.direct import InlineContext, describe, load
from tests.support.drafts import DRAFTS, TINY_MTP, TINY_MTP_GGUF, draft_logits
from tests.support.files import TINY, edit_weights, variant
from tests.support.gguf import FIXTURES, RECITER
from tests.support.pipeline import NumberedGPU


def opened(path, room_bytes=GIB, backend=None, **settings):
    return (backend or TorchBackend(Device())).open(describe(path, **settings), room_bytes)


@pytest.mark.parametrize(
    ("path", "draft_model"),
    [(TINY_MTP, None), (TINY_MTP_GGUF, None), (TINY_MTP, TINY), (FIXTURES / "gemma4.gguf", DRAFTS / "mtp-gemma4.gguf")],
)
def test_the_estimate_counts_a_draft_and_its_pages(path, draft_model):
    def sizes(**settings):
        handle = opened(path, **settings)
        estimate = handle.weight_bytes, handle.costs.cached_token
        handle.load(InlineContext())
        held = handle.weight_buffers.size_bytes - sum(map(len, handle.weight_buffers._tails))
        return torch.tensor([*estimate, held, load(path, **settings).slot_bytes[0] // 16]), handle.cache_root

    (drafting, root), (plain, plain_root) = (
        sizes(draft_model=draft_model and str(draft_model)),
        sizes(draft_model="none"),
    )
    weights, token_bytes, held, held_token_bytes = (drafting - plain).tolist()
    assert weights == pytest.approx(held, rel=0.05, abs=8192) and weights > 0
    assert token_bytes == held_token_bytes
    assert root != plain_root


def test_the_27b_keeps_its_head_unless_the_context_needs_the_room(tmp_path):
    path = tmp_path / "model.gguf"
    write(path, SHAPES["27b"], sparse=True)

    def fit(**settings):
        return describe_fit(describe(path, cache_tokens=None, **settings), "cuda", 24)

    assert f"with the MTP head in {path}" in fit()
    assert f"with the MTP head in {path}" in fit(max_seq_len=64000)
    assert "The MTP head of model.gguf is left out" in fit(max_seq_len=92000)


def test_a_head_that_does_not_fit_is_left_out_and_a_named_one_refused(caplog):
    settings = {"max_seq_len": 1024, "cache_tokens": None, "max_input_len": 16, "lora_ranks": 0}
    plain = opened(TINY_MTP, draft_model="none", **settings)
    room_bytes = plain.weight_bytes + 1200 * plain.costs.cached_token + 16 * plain.costs.step_token + 100_000
    assert opened(TINY_MTP, 2 * room_bytes, **settings).load_plan.draft
    assert not caplog.text
    assert opened(TINY_MTP, room_bytes, **settings).weight_bytes == plain.weight_bytes
    assert "The MTP head of tiny-mtp is left out" in caplog.text and "context of 1,024 tokens" in caplog.text
    with pytest.raises(ModelError, match=r"--draft-model .* cannot be used, as .* do not hold it"):
        opened(TINY_MTP, room_bytes, draft_model=str(TINY), **settings)


def test_a_head_beside_a_gguf_file_is_the_one_that_fits(tmp_path, caplog):
    path = shutil.copy(FIXTURES / "qwen3_5_moe.gguf", tmp_path / "model-Q4_K_M.gguf")
    stamp = describe(path).weights.stamp
    assert opened(path).load_plan.draft is None and not caplog.text

    shutil.copy(DRAFTS / "mtp-gemma4.gguf", tmp_path / "mtp-model-Q8_0.gguf")
    assert opened(path).load_plan.draft is None
    assert "runs without a draft head. mtp-model-Q8_0.gguf cannot draft for it" in caplog.text

    head = shutil.copy(DRAFTS / "mtp-qwen3_5_moe.gguf", tmp_path / "mtp-other-name.gguf")
    assert opened(path).load_plan.draft.stored.path == head
    assert describe(path).weights.stamp != stamp


def test_a_quantized_model_with_an_undeclared_head_in_bf16(tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if name.startswith("model.layers") and name.endswith("_proj.weight")]:
            scales = tensors[name].float().abs().amax(dim=1, keepdim=True) / 448
            tensors |= {name: (tensors[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}

    config = {"quantization_config": {"quant_method": "fp8"}, "mtp_num_hidden_layers": 0}
    folder = edit_weights(variant(tmp_path / "fp8", TINY_MTP, config=config), quantize)
    found, expected = (draft_logits(load(each)).log_softmax(1) for each in (folder, TINY_MTP))
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_a_damaged_head_does_not_stop_its_model(tmp_path, caplog):
    folder = edit_weights(variant(tmp_path / "m", TINY_MTP), lambda tensors: tensors.pop("mtp.norm.weight"))
    handle, plain = opened(folder), opened(folder, draft_model="none")
    handle.load(InlineContext())
    assert "The MTP head of m is left out, as its weights cannot be read" in caplog.text
    assert handle.parts.decoder.draft is None
    assert (handle.costs, handle.cache_root) == (plain.costs, plain.cache_root)


@pytest.mark.parametrize(
    ("target", "draft_model", "problem"),
    [
        (TINY, FIXTURES / "mistral.gguf", r"vocabulary is another: token \d+ is .* there, and .* in the model"),
        (TINY, TINY_MTP, "recurrent layers"),
        (TINY, DRAFTS / "nothing", "no folder or GGUF file"),
        (TINY, DRAFTS / "mtp-qwen3_5_moe.gguf", "only serves the GGUF model that it was made for"),
        (TINY_MTP_GGUF, DRAFTS / "mtp-qwen3_5_moe.gguf", "another architecture or size"),
        (RECITER, DRAFTS / "mtp-gemma4.gguf", "hidden states of 32 numbers, not 256"),
        (FIXTURES / "qwen2.gguf", DRAFTS / "mtp-gemma4.gguf", "KV cache of sliding_attention"),
    ],
)
def test_a_draft_model_that_cannot_draft_is_refused(target, draft_model, problem):
    with pytest.raises(ModelError, match=f"--draft-model .* cannot draft for {target.name}.*{problem}"):
        opened(target, draft_model=str(draft_model))


def test_an_assistant_is_no_model():
    with pytest.raises(ModelError, match="only drafts tokens for another model"):
        describe(DRAFTS / "mtp-gemma4.gguf")


@pytest.mark.parametrize("speculation", ["ngram", "off"])
def test_only_auto_loads_a_draft(speculation):
    assert TorchBackend(Device()).open(for_speculation(describe(TINY_MTP), speculation), GIB).load_plan.draft is None
    with pytest.raises(ModelError, match=f"--speculation {speculation} rules out the --draft-model"):
        for_speculation(describe(TINY, draft_model=str(TINY)), speculation)


def test_tensor_parallelism_leaves_a_head_out(caplog):
    opened(TINY_MTP, tensor_parallel=2)
    assert "The MTP head of tiny-mtp is left out, as --tensor-parallel rules it out." in caplog.text
    with pytest.raises(ModelError, match="cannot be used, as --tensor-parallel rules it out"):
        opened(TINY, tensor_parallel=2, draft_model=str(TINY))


def test_a_split_leaves_a_head_out(caplog):
    devices = [NumberedGPU(index) for index in range(2)]
    backend = TorchBackend(*devices)
    settings = {"max_seq_len": 1024, "cache_tokens": None, "max_input_len": 16, "lora_ranks": 0, "kernels": "torch"}
    whole = opened(TINY_MTP, backend=backend, **settings)

    def split(room_bytes):
        spaces = [DeviceSpace(device.name, True, device.defaults, room_bytes) for device in devices]
        return backend.split(describe(TINY_MTP, **settings), whole, spaces, GIB)

    assert split(GIB) is whole and whole.load_plan.draft
    assert [stage.load_plan.config.draft for stage in split(whole.weight_bytes * 3 // 4).stages] == [None, None]
    assert "The MTP head of tiny-mtp is left out, as the model is split across devices." in caplog.text


def test_a_head_sleeps_and_wakes_with_its_model():
    backend = TorchBackend(PaddingGPU(), eager=True)
    handle = opened(TINY_MTP, backend=backend, kernels="torch")
    handle.load(InlineContext())
    capacity = load(TINY_MTP).capacity
    before = draft_logits(handle.start(capacity))
    handle.sleep()
    assert not any(slab.untyped_storage().size() for slab in handle.weight_buffers.slabs)
    handle.wake()
    assert torch.equal(draft_logits(handle.start(capacity)), before)
