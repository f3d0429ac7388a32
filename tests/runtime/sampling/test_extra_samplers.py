"""The extra samplers, against transformers' and against the figures in llama.cpp's tests/test-sampling.cpp."""

import json
import math

import pytest
import torch
import transformers

from batching.checkpoint.source import open_source
from batching.ops.kernels import REFERENCE_KERNELS, triton_kernels
from batching.registry.importers.ollama.values import OllamaValues
from batching.runtime.sampling.extra_samplers import Truncation, apply_penalties, truncation_mask
from batching.settings import Sampling
from batching.text.dry_breakers import dry_breakers
from batching.text.tokenizer import Tokenizer
from batching.types.step import NO_TOKEN
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.sampling import PLAIN, draw, state_for
from tests.support.server import serve, user

# What SillyTavern sends with every sampler off, for the API types that send most.
TAVERN = {
    **dict.fromkeys(("max_new_tokens", "max_tokens", "n_predict", "num_predict"), 60),
    **dict.fromkeys(("top_p", "typical_p", "typical", "tfs", "tfs_z", "num_beams", "length_penalty"), 1),
    **dict.fromkeys(("repetition_penalty", "rep_pen", "repeat_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("rep_pen_slope", "smoothing_curve", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "top_k", "top_a", "frequency_penalty", "presence_penalty", "skew", "min_keep"), 0),
    **dict.fromkeys(("min_length", "min_tokens", "smoothing_factor", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("mirostat", "mirostat_mode", "no_repeat_ngram_size", "penalty_alpha", "repetition_decay"), 0),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repeat_last_n", "nsigma", "top_n_sigma"), 0),
    **dict.fromkeys(("dry_multiplier", "dry_penalty_last_n", "xtc_probability", "max_tokens_second"), 0),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "temperature_last", "do_sample"), True),
    **dict.fromkeys(("ban_eos_token", "ignore_eos", "early_stopping"), False),
    **dict.fromkeys(("custom_token_bans", "negative_prompt", "grammar_string"), ""),
    "stop": [],
    "stopping_strings": [],
    "banned_strings": [],
    "json_schema": {},
    "seed": -1,
    "sampler_seed": -1,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_sequence_breakers": json.dumps(["\n", ":", '"', "*"]),
    "xtc_threshold": 0.1,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "adaptive_target": -0.01,
    "temperature": 0,
}


def kept(scores, seed=0, **fields):
    cuts = Truncation.at(Sampling(**{"temperature": 1} | fields), seed, 0)
    return ~truncation_mask(scores, torch.tensor([cuts] * len(scores)), cuts.typical_p < 1)


@pytest.mark.parametrize(
    ("masses", "fields", "left"),
    [
        ([0.4, 0.3, 0.2, 0.1], {"xtc_probability": 1, "xtc_threshold": 0.09}, [3]),
        ([0.4, 0.3, 0.2, 0.1], {"xtc_probability": 1, "xtc_threshold": 0.19}, [2, 3]),
        ([0.4, 0.3, 0.2, 0.1], {"xtc_probability": 1, "xtc_threshold": 0.29}, [1, 2, 3]),
        ([0.4, 0.3, 0.2, 0.1], {"xtc_probability": 1, "xtc_threshold": 0.39}, [0, 1, 2, 3]),
        ([0.97, 0.01, 0.01, 0.01], {"typical_p": 0.5}, [0]),
        ([0.4, 0.2, 0.2, 0.2], {"typical_p": 0.5}, [1, 2, 3]),
        ([0.1, 0.2, 0.3, 0.4], {"top_n_sigma": 1}, [2, 3]),
        ([0.1, 0.2, 0.3, 0.4], {"top_n_sigma": 0}, [0, 1, 2, 3]),
        ([0.1, 0.2, 0.3, 0.4], {"top_n_sigma": 3}, [0, 1, 2, 3]),
    ],
)
def test_truncation_leaves_what_llama_cpp_leaves(masses, fields, left):
    scores = torch.tensor([[*masses, 0]]).log()  # the last is masked, and must change nothing
    assert kept(scores, **fields)[0].nonzero().flatten().tolist() == left


@pytest.mark.parametrize("temperature_last", [False, True])
@pytest.mark.parametrize("typical_p", [0.2, 0.9])
def test_a_chain_of_truncations_leaves_what_transformers_leaves(typical_p, temperature_last):
    scores = expected = torch.randn(16, 500, generator=torch.Generator().manual_seed(0)) * 2
    for warper in (
        transformers.TemperatureLogitsWarper(1.0 if temperature_last else 1.7),
        transformers.TopKLogitsWarper(200),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.02),
        transformers.TypicalLogitsWarper(typical_p),
    ):
        expected = warper(None, expected)
    fields = {"temperature": 1.7, "top_k": 200, "top_p": 0.9, "min_p": 0.02, "typical_p": typical_p}
    found = kept(scores, temperature_last=temperature_last, **fields)
    assert found.equal(expected > -math.inf)


def test_the_kernel_draws_as_its_reference_from_masked_logits(tuned_device):
    controls = [PLAIN, PLAIN._replace(top_k=20), PLAIN._replace(top_k=2, top_p=0.7), PLAIN._replace(min_p=0.3), PLAIN]
    logits = torch.full((5, 100), -math.inf)
    logits[:4, [3, 50, 51, 99]] = torch.tensor([0.0, 0.5, -0.5, 0.2])
    expected = draw(REFERENCE_KERNELS, logits, state_for(controls, 100))
    with tuned_device.torch:
        found = draw(triton_kernels(8), logits.to(tuned_device.torch), state_for(controls, 100))
    assert found == expected and set(found[:4]) <= {3, 50, 51, 99} and found[4] == NO_TOKEN


def test_xtc_acts_as_often_as_asked():
    acted = [Truncation.at(Sampling(xtc_probability=0.3), 7, position).xtc_threshold < 1 for position in range(2000)]
    assert sum(acted) / 2000 == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(
    ("tokens", "multiplier", "allowed", "breakers", "masses"),
    [
        ([0, 1], 1, 2, [], [0.25] * 4),
        ([0, 1, 2, 0, 1], 1, 2, [], [0.296923, 0.296923, 0.109232, 0.296923]),
        ([0, 1, 3, 4, 0, 1], 1, 2, [3], [0.2] * 5),
        ([0, 1, 2, 0, 1], 2, 2, [], [0.241818, 0.241818, 0.032727, 0.241818, 0.241818]),
        ([0, 1, 2, 3, 4, 0, 1], 1, 4, [], [0.2] * 5),
    ],
)
def test_dry_gives_llama_cpps_probabilities(tokens, multiplier, allowed, breakers, masses):
    logits, flags = torch.zeros(len(masses)), torch.tensor([token in breakers for token in range(len(masses))])
    sampling = Sampling(dry_multiplier=multiplier, dry_base=1.1, dry_allowed_length=allowed)
    apply_penalties(logits, torch.tensor(tokens), sampling, flags)
    assert logits.softmax(0).tolist() == pytest.approx(masses, abs=1e-5)


@pytest.mark.parametrize(
    ("tokens", "last_n", "penalties"),
    [
        ([0], 0, {}),
        ([0, 1, 2, 3, 4, 1, 2, 3, 0, 1, 2, 3], 0, {4: 4, 0: 2}),
        ([0, 1, 2, 3, 4, 1, 2, 3, 0, 1, 2, 3], 10, {4: 1, 0: 2}),
        ([0, 5, 2, 3, 4, 0, 5, 2, 3], 0, {4: 1}),
        ([1] * 300, -1, {1: 1e4}),
    ],
)
def test_dry_grows_with_a_repeat_as_far_back_as_a_breaker_or_its_range(tokens, last_n, penalties):
    logits, sampling = torch.zeros(6).half(), Sampling(dry_multiplier=1, dry_base=2, dry_penalty_last_n=last_n)
    apply_penalties(logits, torch.tensor(tokens), sampling, torch.arange(6) == 5)
    assert (-logits).tolist() == [penalties.get(token, 0) for token in range(6)]


def test_breakers_are_the_tokens_that_hold_one_or_end_one():
    tokenizer = Tokenizer(open_source(TINY))
    found = dry_breakers(Sampling(dry_multiplier=1, dry_sequence_breakers='["{", "Zqx"]'), tokenizer)
    pieces = {tokenizer.piece(token) for token in found}
    assert {piece for piece in pieces if b"{" not in piece} == {b"x"} and len(pieces) > 2


def test_a_ranged_repetition_penalty_is_transformers_on_the_last_tokens():
    logits, tokens = torch.linspace(-3, 3, 12), torch.tensor([0, 11, 1, 10, 10, 2])
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(tokens[None, -4:], logits[None].clone())
    apply_penalties(
        logits, tokens, Sampling(repetition_penalty=1.5, repetition_range=4), torch.zeros(12, dtype=torch.bool)
    )
    assert logits.equal(expected[0])


def tavern(server, **fields):
    answer = server.post("chat/completions", messages=user(COUNT), **TAVERN | fields).json()
    return answer.get("error") or answer["choices"][0]["message"]["content"]


def test_sillytaverns_off_values_change_nothing(tiny_server):
    assert tavern(tiny_server) == ANSWERS[COUNT]


def test_a_range_that_holds_all_tokens_is_the_kernels_own_penalty(tiny_server):
    whole = tavern(tiny_server, repetition_penalty=9)
    assert tavern(tiny_server, repetition_penalty=9, repetition_penalty_range=500) == whole != ANSWERS[COUNT]
    assert tavern(tiny_server, repetition_penalty=9, repetition_penalty_range=1) != whole


def test_dry_stops_a_loop_unless_its_token_is_a_breaker(tiny_server):
    forced = {"logit_bias": {"67": 100}, "max_tokens": 12, "dry_multiplier": 100, "dry_base": 9}
    assert "aaaaa" not in tavern(tiny_server, **forced)
    assert tavern(tiny_server, **forced, dry_sequence_breakers='["a"]') == "a" * 12


def test_truncation_sees_the_bias_and_reaches_the_draw(tiny_server):
    forced = {"logit_bias": {"67": 100, "68": 80}, "max_tokens": 12, "temperature": 30, "temperature_last": False}
    assert set(tavern(tiny_server, **forced, top_k=2, xtc_probability=1)) == {"b"}


def test_custom_token_bans_come_as_text(tiny_server):
    said = tavern(tiny_server, logit_bias={"67": 100, "68": 90, "69": 60}, custom_token_bans="67,68", max_tokens=3)
    assert said == "ccc"


@pytest.mark.parametrize("fields", [{"mirostat_mode": 2}, {"tfs": 0.9}, {"dynamic_temperature": True}])
def test_a_sampler_that_is_lacking_is_refused_when_it_is_on(fields, tiny_server):
    error = tavern(tiny_server, **fields)
    assert [error["param"]] == list(fields) and "lacks that sampler" in error["message"]


def test_ollamas_parameters_become_settings_unless_they_say_off():
    def settings(**params):
        return OllamaValues(params=params).settings.model_dump(exclude_unset=True)

    on = settings(num_predict="9", seed=0, repeat_last_n=64, typical_p=0.5)
    assert on == {"max_tokens": 9, "seed": 0, "repetition_range": 64, "typical_p": 0.5}
    off = settings(num_predict=-1, seed="-1", repeat_last_n="0", repeat_penalty=1.3)
    assert off == {"repetition_range": 0, "repetition_penalty": 1}


def test_a_models_seed_and_limit_hold_where_a_request_has_none():
    with serve(TINY, seed=3, max_tokens=9) as server:
        first, second, fresh = (server.chat(COUNT, temperature=50, seed=seed) for seed in (None, None, -1))
        assert first.choices == second.choices != fresh.choices and first.usage.completion_tokens == 9
        assert server.chat(COUNT, max_tokens=11).usage.completion_tokens == 11
