"""Echo, prompt logprobs, token ids, best_of and beams, through the official client."""

import random

import pytest
import torch

from tests.support.completions import END, FORCED, THE, TOKENIZER, error_of
from tests.support.devices import HarshBackend
from tests.support.direct import reference_logits, reference_model
from tests.support.families import family_model
from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.server import serve, user

TEXT = "<|im_start|>user\nGreet é 👋 the world."
IDS = TOKENIZER.encode(TEXT).ids
CHAT = TOKENIZER.encode(f"<|im_start|>user\n{COUNT}<|im_end|>\n<|im_start|>assistant\n").ids
WITH_IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def tiny():
    return reference_model(TINY)


@pytest.fixture(scope="module", params=["mistral", "qwen3_5"])
def random_model(request, tmp_path_factory):
    """A server with a random model, whose beams differ from its greedy reply, and that model in transformers."""
    reference = family_model(folder := tmp_path_factory.mktemp("model"), request.param, eos_token_id=END)
    with serve(folder, backend=HarshBackend(), dtype="float32") as server:
        yield server, reference


def logprobs_of(reference, tokens):
    """From the second token on."""
    return reference_logits(reference, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()


@pytest.mark.parametrize("max_tokens", [0, 2])
@pytest.mark.parametrize("prompt", [TEXT, IDS])
def test_echo_scores_the_prompt_although_it_is_cached(prompt, max_tokens, tiny_server, tiny):
    tiny_server.complete(prompt, max_tokens=1)
    for _ in range(2):
        answer = tiny_server.complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens, n=2, **FORCED)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(IDS), 2 * max_tokens)
        for choice in answer.choices:
            found = choice.logprobs
            assert (choice.text, choice.finish_reason) == (TEXT + " the" * max_tokens, "length")
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            assert found.token_logprobs[1:] == pytest.approx(logprobs_of(tiny, IDS + [THE] * max_tokens), abs=1e-3)
            whole = [pair for pair in zip(found.tokens, found.text_offset, strict=True) if "\\x" not in pair[0]]
            assert len(whole) > 9 and all(choice.text.startswith(token, offset) for token, offset in whole)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_streamed_echo_joins_to_the_whole_one(max_tokens, tiny_server):
    asked = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, **FORCED}
    chunks = [chunk.choices[0] for chunk in tiny_server.complete([TEXT, "x"], stream=True, **asked)]
    for whole in tiny_server.complete([TEXT, "x"], **asked).choices:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert "".join(chunk.text for chunk in own) == whole.text == [TEXT, "x"][whole.index] + " the" * max_tokens
        assert [offset for chunk in own for offset in chunk.logprobs.text_offset] == whole.logprobs.text_offset


def test_stop_strings_do_not_look_at_an_echo(tiny_server):
    assert tiny_server.complete(TEXT, echo=True, stop=["world", "he"], **FORCED).choices[0].text == TEXT + " t"
    assert tiny_server.complete(TEXT, echo=True, max_tokens=0).choices[0].text == TEXT


def test_stop_strings_wait_for_min_tokens(tiny_server):
    answer = tiny_server.complete("x", stop="the", extra_body={"min_tokens": 2}, **FORCED)
    assert answer.choices[0].text == " the the "


def test_a_stop_token_ends_the_reply_and_special_tokens_can_be_shown(tiny_server):
    [comma] = TOKENIZER.encode(",").ids
    assert tiny_server.say(COUNT, extra_body={"stop_token_ids": [comma], "ignore_eos": True}) == "one"
    asked = {"max_tokens": 2, "logit_bias": {"1": 100}}
    assert tiny_server.complete("x", **asked).choices[0].text == ""
    shown = tiny_server.complete("x", extra_body={"skip_special_tokens": False}, **asked)
    assert shown.choices[0].text == "<|im_start|>" * 2


def test_prompt_logprobs_in_vllms_shape(tiny_server, tiny):
    asked = {"max_tokens": 1, "extra_body": {"prompt_logprobs": 2}}
    chat, completion = tiny_server.chat(COUNT, n=2, **asked), tiny_server.complete(CHAT, **asked).choices[0]
    assert completion.logprobs is None
    streamed = next(tiny_server.chat(COUNT, stream=True, **asked))
    for first, *entries in (chat.prompt_logprobs, completion.prompt_logprobs, streamed.prompt_logprobs):
        assert first is None
        for token, entry, row in zip(CHAT[1:], entries, reference_logits(tiny, CHAT)[:-1].log_softmax(1), strict=True):
            assert set(map(int, entry)) == {token, *row.topk(2).indices.tolist()}
            for other, each in entry.items():
                assert each["logprob"] == pytest.approx(float(row[int(other)]), abs=1e-3)
                assert each["rank"] == (row >= row[int(other)]).sum()
        assert entries[-1][str(CHAT[-1])]["decoded_token"] == "\n"


def test_token_ids_are_exact_streamed_or_not(tiny_server):
    question, asked = "Greet the world.", {"extra_body": WITH_IDS | {"return_tokens_as_token_ids": True}}
    prompt = tiny_server.http.post("/tokenize", json={"messages": user(question)}).json()["tokens"]
    reply = [*TOKENIZER.encode(ANSWERS[question]).ids, END]
    names = [f"token_id:{token}" for token in reply]

    chat = tiny_server.chat(question, logprobs=True, top_logprobs=1, **asked)
    assert (chat.prompt_token_ids, chat.choices[0].token_ids) == (prompt, reply)
    entries = chat.choices[0].logprobs.content
    assert [each.token for each in entries] == [each.top_logprobs[0].token for each in entries] == names
    [choice] = tiny_server.complete(prompt, max_tokens=99, logprobs=0, **asked).choices
    assert (choice.prompt_token_ids, choice.token_ids, choice.logprobs.tokens) == (prompt, reply, names)

    chunks = list(tiny_server.chat(question, stream=True, **asked))  # some of its tokens hold half a character
    assert [chunk.prompt_token_ids for chunk in chunks if hasattr(chunk, "prompt_token_ids")] == [prompt]
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == reply
    choices = [chunk.choices[0] for chunk in tiny_server.complete(prompt, max_tokens=99, stream=True, **asked)]
    assert choices[0].prompt_token_ids == prompt and [token for each in choices for token in each.token_ids] == reply
    assert not hasattr(tiny_server.chat(question, max_tokens=1).choices[0], "token_ids")


@pytest.mark.parametrize("stream", [False, True])
def test_best_of_keeps_the_likeliest_per_token(stream, tiny_server, tiny):
    asked = {"temperature": 4, "seed": 3, "max_tokens": 8, "extra_body": WITH_IDS}
    sampled = tiny_server.complete([CHAT, IDS], n=5, **asked)
    expected = []
    for prompt, own in [(CHAT, sampled.choices[:5]), (IDS, sampled.choices[5:])]:
        means = [torch.tensor(logprobs_of(tiny, prompt + each.token_ids)[len(prompt) - 1 :]).mean() for each in own]
        expected += [own[place].text for place in torch.stack(means).topk(2).indices]
    assert len(set(expected)) == 4

    if stream:
        asked |= {"stream": True, "stream_options": {"include_usage": True}}
    answer = tiny_server.complete([CHAT, IDS], n=2, best_of=5, **asked)
    chunks = list(answer) if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(each.text for each in choices if each.index == index) for index in range(4)] == expected
    assert chunks[-1].usage.total_tokens == sampled.usage.total_tokens and not any(each.logprobs for each in choices)


@pytest.mark.parametrize(("width", "length_penalty"), [(1, 1.0), (3, 1.0), (3, 0.0), (4, 2.0)])
def test_beams_are_those_of_transformers(width, length_penalty, random_model):
    (server, reference), prompt = random_model, random.Random(width).choices(range(3, 384), k=20)
    ends = [END, *range(10, 384, 12)]  # enough for beams to end at different lengths
    options = {"num_beams": width, "num_return_sequences": width, "eos_token_id": ends, "pad_token_id": 0}
    options |= {"length_penalty": length_penalty} if width > 1 else {}
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=10, **options)[:, 20:].tolist()
    expected = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in expected]

    fields = {"use_beam_search": True, "length_penalty": length_penalty, "stop_token_ids": ends} | WITH_IDS
    answer = server.complete(prompt, n=width, max_tokens=10, logprobs=1, extra_body=fields)
    assert [choice.token_ids for choice in answer.choices] == expected
    for choice, tokens in zip(answer.choices, expected, strict=True):
        assert choice.finish_reason == ("stop" if tokens[-1] in ends else "length")
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs_of(reference, prompt + tokens)[19:], abs=1e-3)
    [best] = server.complete(prompt, best_of=width, max_tokens=10, extra_body=fields).choices
    assert best.token_ids == expected[0]


def test_beams_chat_stream_echo_and_end_at_stop_strings(tiny_server):
    beams = {"use_beam_search": True, "best_of": 2}
    chunks = tiny_server.chat(COUNT, stream=True, stop=", four", extra_body=beams)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "one, two, three"
    [choice] = tiny_server.complete(CHAT, echo=True, logprobs=0, max_tokens=3, extra_body=beams).choices
    assert choice.text == TOKENIZER.decode(CHAT + TOKENIZER.encode(ANSWERS[COUNT]).ids[:3], skip_special_tokens=False)
    assert len(choice.logprobs.tokens) == len(CHAT) + 3


@pytest.mark.parametrize("fields", [{"n": 4}, {"best_of": 4}, {"n": 4, "use_beam_search": True}])
def test_choices_prefill_their_prompt_once(fields, random_model):
    server, prompt = random_model[0], random.Random(str(fields)).choices(range(3, 384), k=16 * 15 + 10)
    server.core.runner.plans.clear()
    answer = server.complete(prompt, max_tokens=2, extra_body=fields | {"ignore_eos": True})
    scheduled_tokens = sum(work.tokens for plan in server.core.runner.plans for work in plan.work)
    assert len(prompt) < scheduled_tokens <= len(prompt) + 4 * 11  # each repeats what does not fill a page
    assert answer.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"echo": True, "suffix": "x"}, "echo"),
        ({"use_beam_search": True, "min_tokens": 2}, "use_beam_search"),
        ({"use_beam_search": True, "frequency_penalty": 1}, "use_beam_search"),
    ],
)
def test_fields_that_cannot_go_together(fields, blamed, tiny_server):
    assert error_of(tiny_server.post("completions", prompt="x", **fields), 400)["param"] == blamed
