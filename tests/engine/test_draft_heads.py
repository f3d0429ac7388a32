"""Trained drafts through the real server. A broken one still gives the right text, so these count what is accepted."""

import json
import shutil

import pytest

from batching.registry.downloads import choose_files
from tests.support.adapters import adapted
from tests.support.direct import reference_model
from tests.support.drafts import TINY_MTP, TINY_MTP_GGUF
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.gguf import RECITER
from tests.support.server import serve

QUESTIONS = COUNT, "Name the planets.", "Greet the world."  # their replies repeat nothing that n-grams could draft


def assert_most_drafts_are_accepted(server, **fields):
    accepted = rejected = generated = 0
    for question in QUESTIONS:
        reply = server.chat(question, **fields)
        assert reply.choices[0].message.content == ANSWERS[question]
        details = reply.usage.completion_tokens_details
        accepted += details.accepted_prediction_tokens
        rejected += details.rejected_prediction_tokens
        generated += reply.usage.completion_tokens
    assert accepted > 2 * rejected
    assert accepted > generated / 3


@pytest.mark.parametrize("path", [TINY_MTP, TINY_MTP_GGUF], ids=["safetensors", "gguf"])
def test_a_trained_mtp_head_drafts_with_no_flag(path, eager_drafts):
    with serve(path) as server:
        assert_most_drafts_are_accepted(server)
        assert server.http.post("/sleep").is_success
        assert_most_drafts_are_accepted(server)


def test_a_registry_entry_names_its_draft_model(create, tmp_path, eager_drafts):
    draft_model = shutil.copy(RECITER, tmp_path / "small.gguf")
    assert f"with the draft model in {draft_model}" in create("big", "--model-dir", TINY, "--draft-model", draft_model)
    assert create.stored["big"]["settings"] == {"draft_model": str(draft_model)}

    relative = {"model_dir": str(TINY), "settings": {"draft_model": "small.gguf"}}
    create.registry.write_text(json.dumps({"version": 1, "models": {"big": relative}}))
    with serve("big", registry=create.registry) as server:
        assert_most_drafts_are_accepted(server)


def test_a_head_is_downloaded_with_its_gguf_model():
    names = ["Q4_K_M/m-Q4_K_M.gguf", "F16/mtp-m-Q8_0.gguf", "mtp-m-BF16.gguf", "mtp-m-Q8_0.gguf", "m-Q6_K.gguf"]
    assert choose_files("owner/m", names, "Q4_K_M") == ([], ["Q4_K_M/m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"])
    assert choose_files("owner/m", names[1:2] + names[4:], "Q6_K") == ([], ["m-Q6_K.gguf"])


def test_an_adapter_runs_beside_a_head(tmp_path, eager_drafts):
    """The head ignores the adapter, and the reply does not depend on the head."""
    adapter = tmp_path / "adapter"
    adapted(reference_model(TINY_MTP), adapter, lora_alpha=1)
    replies = []
    for speculation in ("auto", "off"):
        with serve(TINY_MTP, lora=str(adapter), dtype="float32", speculation=speculation) as server:
            replies.append(server.chat(COUNT, max_tokens=24, logprobs=True))
    drafted, plain = ([each.logprob for each in reply.choices[0].logprobs.content] for reply in replies)
    assert drafted == pytest.approx(plain, abs=1e-3)
    assert replies[0].usage.completion_tokens_details.accepted_prediction_tokens
