"""What one real GPU can check: its part beside the CPU's, and two parts on the same GPU."""

import pytest
import torch

from batching.memory.ledger import GIB
from batching.runtime.backend import TorchBackend
from batching.runtime.device import GPU, Device, open_devices
from batching.settings import Sampling, ServerSettings
from benchmarks.random_model import Shape, write
from tests.support.batches import mixed_prompts, run_all
from tests.support.direct import holds_nothing, shortfall
from tests.support.families import VOCABULARY, family_model
from tests.support.files import MODELS, SAID
from tests.support.pipeline import CUTS, CutBackend
from tests.support.server import serve

pytestmark = pytest.mark.gpu


def one_gpu_twice():
    """On one stream, as torch orders copies only between different GPUs."""
    first, second = GPU(0), GPU(0)
    first.stream = second.stream = torch.cuda.Stream(0)
    return first, second


def slow_paths(caplog):
    return [line for line in caplog.messages if "SLOW PATH" in line and "the CPU runs" not in line]


@pytest.mark.parametrize("case", ["mistral", "gemma3", "qwen3_5_moe"])
async def test_a_gpu_twice_and_the_cpu_stay_close_to_transformers(case, tmp_path, caplog):
    (cuts, changes), prompts = CUTS[case], mixed_prompts(12, VOCABULARY, 200)
    reference = family_model(tmp_path, case, **changes)
    backend = CutBackend([*one_gpu_twice(), Device()], cuts)
    settings = {"cache_tokens": 640, "dtype": "float16"}
    replies, scheduler = await run_all(tmp_path, backend, prompts, Sampling(temperature=0), **settings)
    # Rounding can send a token to another expert, so a few replies may stray further.
    assert sorted(shortfall(reference, *pair) for pair in zip(prompts, replies, strict=True))[-3] < 0.05
    assert holds_nothing(scheduler) and "could not be captured" not in caplog.text and "replaced" not in caplog.text


@pytest.mark.parametrize("beside", ["the CPU", "itself"])
def test_a_quantized_model_replays_graphs_on_the_gpu_before_and_after_a_sleep(beside, caplog):
    backend = CutBackend(one_gpu_twice() if beside == "itself" else [GPU(0), Device()], [1])
    with serve(MODELS / "tiny-gptq", backend=backend, speculation="ngram") as server:
        for _ in range(2):
            assert {question: server.say(question) for question in SAID} == SAID
            runner = server.core.runner
            assert runner.graphs.replays and runner.stages[0].graphs.replays
            assert server.http.post("/sleep").is_success
    assert not slow_paths(caplog)


def test_a_model_too_big_for_its_gpu_split_goes_on_to_the_cpu(tmp_path, caplog):
    write(tmp_path, Shape(layers=16, hidden=2048, feed_forward=8192, kv_heads=2, vocabulary=4096), "gptq")  # 0.47 GiB
    GPU(0).release_memory()
    devices = open_devices(ServerSettings(gpu_split=[1.85 + torch.cuda.memory_reserved() / GIB]))
    scores, prompt = [], list(range(300, 340))
    for backend in (TorchBackend(*devices), TorchBackend(GPU(0))):
        with serve(tmp_path, backend=backend, cache_tokens=1024, max_input_len=1024, lora_ranks=0) as server:
            scores.append(server.complete(prompt, max_tokens=8, echo=True, logprobs=0).choices[0].logprobs)
            assert server.core.runner.graphs.replays
    assert "SLOW PATH: the CPU runs" in caplog.text and not slow_paths(caplog)
    assert scores[0].token_logprobs[1:40] == pytest.approx(scores[1].token_logprobs[1:40], abs=0.1)
