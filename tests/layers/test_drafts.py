"""A draft's logits are those of transformers on the same weights, from every kind of file."""

import pytest
import torch
from safetensors.torch import load_file

from batching.errors import ModelError
from tests.support import drafts
from tests.support.direct import load, random_model, reference_logits, reference_model, relative_error
from tests.support.drafts import DRAFTS, TINY_MTP, TINY_MTP_GGUF, TOKENS, draft_logits
from tests.support.families import FULL, LINEAR, family_model
from tests.support.files import MODELS, TINY
from tests.support.gguf import FIXTURES


def exact_logits(path, **settings):
    return draft_logits(load(path, dtype="float32", **settings))


@pytest.fixture(scope="module")
def trained_logits():
    model = reference_model(TINY_MTP)
    return drafts.reference_mtp_logits(model, drafts.load_mtp_head(model, TINY_MTP))


def test_the_trained_head_in_both_formats(trained_logits):
    assert relative_error(exact_logits(TINY_MTP), trained_logits) < 1e-4
    assert relative_error(exact_logits(TINY_MTP_GGUF), trained_logits) < 0.05


def test_a_rounded_head_stays_close(trained_logits):
    error = relative_error(draft_logits(load(TINY_MTP)).log_softmax(1), trained_logits.log_softmax(1))
    assert 1e-4 < error < 0.05


def test_an_mtp_head_with_experts(tmp_path):
    # transformers takes the kind of the head's norms from the last layer.
    model = family_model(
        tmp_path, "qwen3_5_moe", num_hidden_layers=2, layer_types=[LINEAR, FULL], tie_word_embeddings=True
    )
    head = drafts.random_mtp_head(model)
    drafts.save_with_head(model, head, tmp_path)
    assert relative_error(exact_logits(tmp_path), drafts.reference_mtp_logits(model, head)) < 1e-4


@pytest.mark.parametrize("case", ["gemma4 with layer inputs and shared caches", "gemma4 with experts"])
def test_an_assistant_beside_its_model(case, tmp_path):
    model = family_model(tmp_path / "gemma", case)
    assistant = drafts.random_assistant(model)
    assistant.save_pretrained(tmp_path / "gemma-assistant")
    assert relative_error(exact_logits(tmp_path / "gemma"), drafts.reference_assistant_logits(model, assistant)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gemma4_moe"])
def test_a_head_in_a_gguf_file_of_its_own(name):
    found = exact_logits(FIXTURES / f"{name}.gguf", draft_model=str(DRAFTS / f"mtp-{name}.gguf"))
    assert relative_error(found, load_file(DRAFTS / "logits.safetensors")[name]) < 1e-4


def test_ollama_stores_the_head_that_llama_cpp_does():
    assert relative_error(exact_logits(FIXTURES / "qwen3_5.ollama"), exact_logits(FIXTURES / "qwen3_5.gguf")) < 1e-3


def test_a_small_model_with_a_window_and_more_padding(tmp_path):
    small = random_model(tmp_path, "mistral", vocab_size=400, sliding_window=12)
    expected = reference_logits(reference_model(small), TOKENS)[:, :384]
    assert relative_error(exact_logits(TINY, draft_model=str(small)), expected) < 1e-4


@pytest.mark.parametrize("name", ["tiny-gptq", "tiny-exl2-low", "gguf/tiny-Q4_K_M.gguf"])
def test_a_quantized_output_head_is_cut_to_the_likely_tokens(name, monkeypatch):
    expected = exact_logits(TINY, draft_model=str(MODELS / name))
    monkeypatch.setattr("batching.layers.draft_specs._LEAST_SCORED_TOKENS", 256)
    monkeypatch.setattr("batching.memory.drafts._WIDE_HIDDEN", 256)
    runner = load(TINY, draft_model=str(MODELS / name))
    token_ids = runner.decoder.draft.token_ids
    assert token_ids.dtype == torch.int64 and len(token_ids) == 256 < token_ids.max()
    assert relative_error(draft_logits(runner).log_softmax(1), expected[:, token_ids].log_softmax(1)) < 0.1


@pytest.mark.parametrize(
    ("setting", "cause"), [("cache_4bit", "multiple of 16, not 24"), ("deterministic", "--deterministic.*rows of 24")]
)
def test_a_draft_model_that_a_setting_rules_out_is_refused_at_the_load(setting, cause, tmp_path):
    small = random_model(tmp_path, "mistral", vocab_size=400, head_dim=24)
    with pytest.raises(ModelError, match=cause):
        load(TINY, draft_model=str(small), **{setting: True})
