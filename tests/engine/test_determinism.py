"""Whatever else runs, no bit of a reply changes."""

import dataclasses

import pytest
import torch

from batching.checkpoint.source import open_source
from batching.errors import ModelError
from batching.ops.kernels import REFERENCE_KERNELS
from batching.registry.support import check_config
from batching.report.random_load import RandomLoad
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.runtime.native_model import NativeModel
from batching.settings import Loading
from tests.support.direct import load
from tests.support.dtypes import compiles_kernels
from tests.support.files import MODELS, TINY
from tests.support.random_loads import CASES, random_load
from tests.support.server import serve


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("case", CASES)
async def test_a_random_load_changes_no_bit_on_the_cpu_by_default(case, tmp_path):
    backend = TorchBackend(Device())
    backend.release_memory = lambda thoroughly: None  # full collections would take most of the time
    outcome = await random_load(case, tmp_path).run(backend)
    assert not outcome.changes
    assert all(outcome.events.values()), outcome


async def test_the_load_finds_the_changes_of_plain_torch():
    outcome = await RandomLoad(TINY, {"kernels": "torch"}, requests=3, reply_tokens=6).run(TorchBackend(Device()))
    assert outcome.changes


def test_a_seeded_reply_is_the_same_alone_and_among_others_through_the_server():
    fields = {"temperature": 1.3, "seed": 5, "logprobs": 3, "max_tokens": 12}
    prompt = list(range(9, 60))
    with serve(MODELS / "gguf/qwen3_5_moe_wide.gguf", deterministic=True, max_input_len=20) as server:
        [alone] = server.complete(prompt, **fields).choices
        first, *_ = server.complete([prompt, prompt[::-1], prompt[:7]], **fields).choices
    assert first.logprobs == alone.logprobs


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("llama", {"kernels": "humming"}, "--kernels humming"),
        ("llama", {"kernels": "torch"}, "--kernels torch"),
        ("llama", {"tensor_parallel": 2}, "--tensor-parallel"),
        ("gpt2", {}, "only run through transformers"),
    ],
)
def test_settings_that_cannot_be_deterministic_are_refused(model_type, settings, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        check_config(open_source(TINY).config | {"model_type": model_type}, Loading(deterministic=True, **settings))
    assert "--deterministic" in str(refusal.value)


def test_a_model_that_falls_back_to_plain_torch_is_refused():
    with pytest.raises(ModelError, match=r"--deterministic.*rows of 8 in"):
        load(MODELS / "gguf/qwen2.gguf", deterministic=True)


def test_a_load_refuses_a_reference_and_a_kernel_that_follows_the_batch(monkeypatch):
    def by_batch(x, *arguments):
        return REFERENCE_KERNELS.add_norm(x, *arguments) * (1 + 1e-6 * len(x))

    real = NativeModel.candidate_kernels
    for add_norm, cause in ((REFERENCE_KERNELS.add_norm, "stands in for the add_norm"), (by_batch, "chunked")):
        monkeypatch.setattr(
            NativeModel, "candidate_kernels", lambda self, own=add_norm: dataclasses.replace(real(self), add_norm=own)
        )
        with pytest.raises(ModelError, match=cause):
            load(TINY, deterministic=True)


@pytest.mark.skipif(not compiles_kernels(), reason="the sums of Triton's interpreter follow the batch")
@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("case", CASES)
async def test_a_random_load_changes_no_bit_on_compiled_kernels(case, tuned_device, tmp_path):
    sizes = {} if torch.cuda.is_available() else {"requests": 4, "prompt_tokens": 36, "reply_tokens": 14}
    outcome = await random_load(case, tmp_path, {"deterministic": True}, **sizes).run(TorchBackend(tuned_device))
    print(outcome)
    assert not outcome.changes
