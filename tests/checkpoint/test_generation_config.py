"""What generation_config.json and its stand-ins say, against transformers' reading of them."""

import json

import pytest
from transformers import GenerationConfig

from batching.cli.fit import describe_fit
from batching.errors import ModelError
from tests.support.direct import describe
from tests.support.files import COUNT, TINY, variant
from tests.support.gguf import RECITER, rewrite
from tests.support.server import serve
from tests.support.vision import vision_model


def without_generation_config(folder, outer, inner):
    config = json.loads((folder / "config.json").read_bytes())
    config |= {"eos_token_id": None} | outer
    config["text_config"] |= inner
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink(missing_ok=True)
    return GenerationConfig.from_model_config(config)


def test_tokens_that_only_the_text_config_names(tmp_path):
    vision_model(tmp_path, "mistral3")
    expected = without_generation_config(tmp_path, {}, {"eos_token_id": [70, 80], "suppress_tokens": [90]})
    model = describe(tmp_path)
    assert (sorted(model.end_tokens), [*model.suppressed_tokens]) == (expected.eos_token_id, expected.suppress_tokens)
    with serve(tmp_path) as server:
        answer = server.chat(COUNT, logit_bias={90: 100, 80: 60}, max_tokens=5)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", 1)

    expected = without_generation_config(tmp_path, {"eos_token_id": 60}, {})
    assert describe(tmp_path).end_tokens == {expected.eos_token_id} == {60}


def test_stop_strings_penalties_and_bad_words_apply(tmp_path):
    stated = {"stop_strings": [" three"], "presence_penalty": 0.1, "typical_p": 0.9, "bad_words_ids": [[70], [2]]}
    folder = variant(tmp_path / "m", generation_config=stated)
    with serve(folder) as server:
        assert server.say(COUNT) == "one, two,"
    model = describe(folder)
    assert (model.settings.presence_penalty, model.settings.typical_p) == (0.1, 0.9)
    assert model.suppressed_tokens == {70}  # transformers never bans the end token


def test_what_has_no_setting_is_named(tmp_path):
    stated = {"no_repeat_ngram_size": 3, "bad_words_ids": [[70, 71]], "min_length": 0, "sequence_bias": None}
    said = describe_fit(describe(variant(tmp_path / "m", generation_config=stated)), "cpu", None)
    assert "ask for no_repeat_ngram_size, bad_words_ids of several tokens, which this server does not apply" in said


def test_a_list_of_the_wrong_kind_is_named(tmp_path):
    with pytest.raises(ModelError, match="suppress_tokens"):
        describe(variant(tmp_path / "m", TINY, generation_config={"suppress_tokens": ["<pad>"]}))


@pytest.mark.parametrize(("last_n", "expected"), [(64, (1.25, 64)), (-1, (1.25, -1)), (0, (1, 0))])
def test_a_gguf_file_s_samplers(last_n, expected, tmp_path):
    stated = {"penalty_repeat": 1.25, "penalty_last_n": last_n, "xtc_probability": 0.5, "xtc_threshold": 0.2}
    keys = {f"general.sampling.{key}": value for key, value in stated.items()}
    settings = describe(rewrite(RECITER, tmp_path / "m.gguf", keys)).settings
    assert (settings.repetition_penalty, settings.repetition_range) == expected
    assert (settings.xtc_probability, settings.xtc_threshold) == (0.5, 0.2)
