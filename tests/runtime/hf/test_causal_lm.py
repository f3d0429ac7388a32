"""Architectures that transformers runs, under our scheduler."""

import pytest

from batching.errors import ModelError
from batching.runtime.backend import TorchBackend
from batching.runtime.device import Device
from batching.settings import Sampling
from tests.support.batches import mixed_prompts, run_all
from tests.support.direct import describe, holds_nothing, load, reference_model, shortfall
from tests.support.files import edit_weights, variant
from tests.support.hf_models import CASES, written
from tests.support.server import serve


@pytest.mark.parametrize("model_type", CASES)
async def test_a_chunked_batch_with_preemption_gives_transformers_own_tokens(model_type, tmp_path, caplog):
    folder, prompts = written(tmp_path, model_type), mixed_prompts(5, 384, 40) * 2
    replies, scheduler = await run_all(
        folder, TorchBackend(Device()), prompts, Sampling(temperature=0), cache_tokens=128, max_input_len=12
    )
    reference = reference_model(folder)
    assert max(shortfall(reference, *pair) for pair in zip(prompts, replies, strict=True)) < 0.001
    assert len({token for reply in replies for token in reply}) > 10, "a constant reply would prove nothing"
    assert scheduler.preemptions and holds_nothing(scheduler)
    assert f"SLOW PATH: {model_type} is not a native family" in caplog.text


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "house_blend", "auto_map": {"AutoConfig": "code.Config"}}, {}, "'house_blend', is no language"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, {}, "is no causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "Download its 16-bit original"),
        ({"n_layer": "two"}, {}, "transformers cannot read its config.json"),
        ({}, {"load_in_4bit": True}, "--load-in-4bit does not work"),
        ({}, {"max_seq_len": 129, "allow_untrained_context": True}, "--max-seq-len can be at most 128"),
    ],
)
def test_what_cannot_run_is_refused_before_a_weight_is_read(config, settings, message, tmp_path):
    folder = variant(tmp_path / "m", written(tmp_path / "source", "gpt2"), config=config)
    (folder / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(ModelError, match=message):
        TorchBackend(Device()).open(describe(folder, **settings), 1 << 30)


def test_a_missing_tensor_is_not_made_up(tmp_path):
    edit_weights(written(tmp_path, "gpt2"), lambda tensors: tensors.pop("transformer.ln_f.bias"))
    with pytest.raises(ModelError, match=r"has no tensor transformer\.ln_f\.bias"):
        load(tmp_path)


@pytest.mark.slow
def test_gpt2_from_the_hub_answers_as_transformers_does():
    from transformers import AutoTokenizer

    name, prompt = "distilbert/distilgpt2", "The capital of France is"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    expected = reference_model(name).generate(tokens, max_new_tokens=12, do_sample=False)[0, tokens.shape[1] :]
    with serve(name) as server:
        assert [each.text for each in server.complete(prompt, max_tokens=12, n=2).choices] == [
            tokenizer.decode(expected)
        ] * 2
