"""Images of any shape are answered, and one that fails in the tower fails alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from PIL import Image

from batching.vision.checkpoint.find import find_tower
from batching.vision.meta_tower import preprocess
from tests.support.direct import describe, holds_nothing
from tests.support.gated import GatedBackend
from tests.support.images import distance
from tests.support.server import serve, wait_until
from tests.support.vision import picture, showing, vision_model
from tests.support.vision_reference import Reference
from tests.support.vision_requests import QUESTION, scored

SIZES = [(1, 1), (3, 3), (1, 3), (3, 1), (2, 9), (1, 60), (60, 1), (900, 2), (3, 5000), (100_000, 1)]
# The small Gemma 4 has too few positions for one long row of patches, where the real ones have 10,240.
TOWERS = {"qwen3_5": {}, "gemma3": {}, "gemma4 both ways": {"position_embedding_size": 256}}
TOWERS |= {"mistral3": {}, "idefics3": {}}


@pytest.mark.parametrize("case", TOWERS)
def test_every_shape_is_answered_within_the_limit_and_keeps_its_colour(case, tmp_path):
    vision_model(tmp_path, case, **TOWERS[case])
    tower = find_tower(describe(tmp_path).weights)
    with serve(tmp_path) as server:
        for size in SIZES:
            image = Image.new("RGB", size, (200, 100, 50))
            assert scored(server, showing(image), max_tokens=1)[0].prompt_token_ids.count(384) > 0
            results = preprocess(tower, image)
            assert (
                sum(part for part in tower.spec.layout(results) if isinstance(part, int)) <= tower.spec.max_image_tokens
            )
            colours, counts = np.unique(results["pixel_values"], return_counts=True)
            assert colours[-3:].tolist() == [50, 100, 200] and len(set(counts[-3:])) == 1, size


def test_mistral_s_image_of_one_token_matches_transformers(tmp_path):
    model, parts = vision_model(tmp_path, "mistral3"), [picture(0, 1, 1), QUESTION]
    with serve(tmp_path) as server:
        answer, tops = scored(server, showing(*parts))
    assert answer.prompt_token_ids.count(384) == 1
    # transformers fails on it too, for want of an axis to squeeze.
    model.model.multi_modal_projector.register_forward_hook(lambda module, given, features: features[None])
    assert distance(tops, Reference(model, tmp_path).logprobs(parts, answer.choices[0].token_ids)) < 1e-3


def raising(embeddings):
    raise IndexError("no such position")


@pytest.mark.parametrize(
    ("fault", "step_tokens"),
    [(raising, 512), (raising, 24), (lambda rows: rows[1:], 512), (lambda rows: rows * torch.nan, 24)],
    ids=["an error", "an error in a chunk", "too few embeddings", "not finite"],
)
def test_a_failure_in_the_tower_ends_that_request_alone(fault, step_tokens, qwen, monkeypatch):
    backend, parts = GatedBackend(), [picture(5, 16, 16), "or", picture(6), QUESTION]
    call = torch.func.functional_call

    def faulty(*given, **named):
        results = call(*given, **named)
        return [fault(rows) if len(rows) == 35 else rows for rows in results]  # the second image's

    with serve(qwen[0], backend=backend, max_input_len=step_tokens, stream_interval=0) as server:
        running = {"max_tokens": 60, "logit_bias": {384: -100}, "extra_body": {"ignore_eos": True}}
        expected = server.complete([70, 80], **running).choices[0].text
        backend.steps.allow(2)
        with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
            patch.setattr(torch.func, "functional_call", faulty)
            other = pool.submit(server.complete, [70, 80], **running)
            wait_until(lambda: backend.steps.held)
            failing = pool.submit(scored, server, showing(*parts))
            wait_until(lambda: len(server.scheduler.waiting) + len(server.scheduler.running) == 2)
            backend.steps.allow(None)
            with pytest.raises(openai.BadRequestError, match="Image 2 cannot be used: the model's vision tower failed"):
                failing.result()
            assert other.result().choices[0].text == expected
        wait_until(lambda: server.scheduler.idle)
        assert holds_nothing(server.scheduler) and len(backend.started) == 1

        # The steps that ran without the image have left nothing in the prefix cache.
        answer, tops = scored(server, showing(*parts))
        assert distance(tops, qwen[1].logprobs(parts, answer.choices[0].token_ids)) < 1e-3
