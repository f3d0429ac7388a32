"""A model's `suppress_tokens` are never sampled, however a token is chosen."""

import pytest
import torch

from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from tests.support.direct import reference_model
from tests.support.files import COUNT, TINY, variant
from tests.support.gguf import RECITER, rewrite
from tests.support.hf_models import written
from tests.support.pipeline import CutBackend
from tests.support.prompts import TOKENIZER
from tests.support.server import serve, user
from tests.support.speculation import fates

pytestmark = pytest.mark.usefixtures("eager_drafts")

PROMPT = TOKENIZER.encode("<|im_start|>user\nCount to twelve.<|im_end|>\n<|im_start|>assistant\n").ids
COMMA, A, B = map(TOKENIZER.token_to_id, ",ab")
SUPPRESSED = [COMMA, A]  # the model counts with commas


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stated = {"suppress_tokens": [*SUPPRESSED, 9999], "eos_token_id": 2}
    return variant(tmp_path_factory.mktemp("suppressed") / "model", generation_config=stated)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, dtype="float32") as server:
        yield server


def replies(server, prompt=PROMPT, **fields):
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "return_token_ids": True} | fields
    return [choice["token_ids"] for choice in server.post("completions", **body).raise_for_status().json()["choices"]]


def generated(folder, **options):
    """transformers reads the folder's generation_config.json by itself."""
    found = reference_model(folder).generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, **options)
    return found[:, len(PROMPT) :].tolist()


def test_a_greedy_reply_is_that_of_transformers(server, folder):
    assert COMMA in generated(TINY)[0]
    assert replies(server) == generated(folder)


def test_beams_are_those_of_transformers(server, folder):
    expected = generated(folder, num_beams=2, num_return_sequences=2, eos_token_id=None)
    assert replies(server, use_beam_search=True, n=2, ignore_eos=True) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.5, "top_k": 1},
        {"temperature": 1.5, "top_p": 0.5, "min_p": 0.5, "repetition_penalty": 1.1, "frequency_penalty": -1},
        {"temperature": 1.5, "typical_p": 0.5, "top_n_sigma": 1, "dry_multiplier": 0.1},
        {"temperature": 1.5, "guided_regex": "[ab]{20}"},
        {"min_tokens": 4, "logprobs": 2},
    ],
    ids=lambda fields: " ".join(fields) or "greedy",
)
def test_no_sampler_and_no_bias_brings_one_back(fields, server):
    assert replies(server, logit_bias={A: 100, B: 60}, n=2, **fields) == [[B] * 12] * 2


def test_logprobs_stay_the_model_s_own(server):
    choice = server.chat(COUNT, max_tokens=4, logprobs=True, top_logprobs=1).choices[0]
    assert "," in [place.top_logprobs[0].token for place in choice.logprobs.content]
    assert "," not in [place.token for place in choice.logprobs.content]


def test_a_format_that_needs_one_is_a_400_and_a_complete_one_ends(server):
    answer = server.post("chat/completions", messages=user(COUNT), guided_regex="a")
    assert answer.status_code == 400 and "leave no token" in answer.text
    assert server.say(COUNT, extra_body={"guided_regex": "ba*", "min_tokens": 5}) == "b"


def test_drafts_go_on_and_a_suppressed_one_is_rejected(server):
    before = fates(server)
    [reply] = replies(server, [B, B, B, B, A] * 8, logit_bias={A: 100, B: 60}, max_tokens=40)
    assert reply == [B] * 40
    assert all(count > before[fate] for fate, count in fates(server).items())


def test_the_sampling_kernel_in_a_graph(folder, tuned_device, short_warmup):
    with serve(folder, backend=TorchBackend(tuned_device), max_input_len=8, max_batch_size=1) as server:
        assert replies(server, PROMPT[:2], logit_bias={A: 100, B: 60}, temperature=1.5, top_k=1, max_tokens=3) == [
            [B] * 3
        ]
        assert server.core.runner.graphs.replays


def test_a_gguf_file(tmp_path):
    with serve(rewrite(RECITER, tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": SUPPRESSED})) as server:
        assert replies(server, logit_bias={A: 100, B: 60}) == [[B] * 12]


def test_a_model_that_transformers_runs(tmp_path):
    folder = variant(tmp_path / "m", written(tmp_path / "gpt2", "gpt2"), generation_config={"suppress_tokens": [A]})
    with serve(folder) as server:
        assert replies(server, logit_bias={A: 100, B: 60}) == [[B] * 12]


def test_a_split_model(folder):
    with serve(folder, backend=CutBackend([Device(), Device()], [1]), dtype="float32") as server:
        assert replies(server) == generated(folder)


def test_tensor_parallel_workers(folder):
    with serve(folder, tensor_parallel=2, dtype="float32") as server:
        assert replies(server) == generated(folder)
