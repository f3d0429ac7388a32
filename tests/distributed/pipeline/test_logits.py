"""A split model computes what transformers does, whatever its caches and wherever it is cut."""

import pytest
import torch

from batching.runtime.device import Device
from batching.settings import Sampling
from tests.support.batches import mixed_prompts, run_all
from tests.support.devices import InterpretedGPU
from tests.support.direct import holds_nothing, load, logits_at, reference_logits, relative_error, shortfall
from tests.support.families import VOCABULARY, family_model
from tests.support.pipeline import CUTS, CutBackend, NumberedGPU


@pytest.mark.parametrize("case", CUTS)
async def test_batched_cached_and_preempted_requests_stay_close_to_transformers(case, tmp_path):
    (cuts, changes), prompts = CUTS[case], mixed_prompts(6, VOCABULARY, 90)
    reference = family_model(tmp_path, case, **changes)
    backend = CutBackend([*map(NumberedGPU, range(len(cuts))), Device()], cuts)
    replies, scheduler = await run_all(tmp_path, backend, prompts, Sampling(temperature=0), cache_tokens=160)
    assert max(shortfall(reference, *pair) for pair in zip(prompts, replies, strict=True)) < 0.001
    assert holds_nothing(scheduler) and backend.launches["graph"]


def test_each_gpu_replays_true_recordings_of_the_triton_kernels(triton, short_warmup, tmp_path, caplog):
    """Each size of step comes twice, so that the second replays the first's graphs."""
    if torch.cuda.is_available():
        pytest.skip("the GPU runs a test of its own instead")
    reference, prompt, ends = family_model(tmp_path, "qwen3_5"), list(range(9, 17)), [3, 6, 7, 8]
    backend = CutBackend([InterpretedGPU(), InterpretedGPU(), Device()], [1, 2])
    runner = load(tmp_path, backend, dtype="float16", max_input_len=3)
    expected = reference_logits(reference, prompt)[[end - 1 for end in ends]]
    assert relative_error(logits_at(runner, prompt, ends), expected) < 0.02
    assert runner.graphs.replays >= 4 and runner.stages[0].graphs.replays >= 2 and "is replaced" not in caplog.text
