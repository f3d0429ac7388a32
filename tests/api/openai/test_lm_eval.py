"""lm-eval as a client, with the server's own tokenizer routes, against its transformers backend."""

import pytest

from tests.support.files import SMOLLM
from tests.support.server import serve

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small town in Peru"], "answer": 0},
    {"question": "1, 2, 3, 4,", "choices": ["9, 1", "5, 6"], "answer": 1},
    {"question": "Crème brûlée 🍮 is a kind of", "choices": ["dessert", "señor 👋"], "answer": 0},
    {"question": "The ship left at dawn. " * 6 + "The ship left at", "choices": ["dusk.", "dawn."], "answer": 1},
]


@pytest.mark.slow
def test_local_completions_gives_the_log_likelihoods_of_the_hf_backend():
    from datasets import Dataset, DatasetDict
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    config = {
        "task": "local",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(QUESTIONS)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def scores(model):
        samples = evaluate(model, {"local": ConfigurableTask(config=config)}, bootstrap_iters=0)["samples"]["local"]
        return list(zip(*(pair for sample in samples for pair in sample["filtered_resps"]), strict=True))

    expected, expected_greedy = scores(HFLM(SMOLLM, dtype="float32", device="cpu"))
    with serve(SMOLLM, dtype="float32", max_input_len=32) as server:
        client = LocalCompletionsAPI(f"{server.url}/v1/completions", model=server.model, batch_size=4)
        found, greedy = scores(client)
    assert client.tokenizer_backend == "remote"
    assert found == pytest.approx(expected, abs=0.01) and len(found) == 8
    assert greedy == expected_greedy and set(greedy) == {True, False}
