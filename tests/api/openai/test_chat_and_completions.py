"""What /v1/chat/completions and /v1/completions answer, through the official client."""

import json
import math

import pytest

from tests.support.completions import END, FORCED, THE, TOKENIZER
from tests.support.direct import reference_logits, reference_model
from tests.support.files import ANSWERS, COUNT, MODELS, QUANTIZED, SAID, TINY
from tests.support.server import serve, user


def streamed(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    return "".join(choice.text for choice in choices), [
        choice.finish_reason for choice in choices if choice.finish_reason
    ]


@pytest.mark.parametrize("name", ["tiny-fp16", *QUANTIZED])
def test_each_format_recites_its_answers(name):
    with serve(MODELS / name) as server:
        assert {question: server.say(question) for question in SAID} == SAID


def test_a_chat_answer_and_its_usage(tiny_server):
    answer = tiny_server.chat(COUNT)
    prompt = len(TOKENIZER.encode(f"<|im_start|>user\n{COUNT}<|im_end|>\n<|im_start|>assistant\n"))
    reply = len(TOKENIZER.encode(ANSWERS[COUNT])) + 1
    assert (answer.object, answer.model, answer.choices[0].finish_reason) == ("chat.completion", "tiny-fp16", "stop")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, reply, prompt + reply)


def test_a_repeated_prompt_reports_cached_tokens(tiny_server):
    answers = [tiny_server.complete([7, 8] * 25, max_tokens=1) for _ in range(2)]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 48]


def test_a_stream_never_splits_a_character_and_ends_with_usage(tiny_server):
    *chunks, last = tiny_server.chat("Greet the world.", stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant" and deltas[0].content
    assert "".join(delta.content or "" for delta in deltas) == ANSWERS["Greet the world."]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.choices == [] and last.usage.completion_tokens == 53
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_the_stream_helper_and_continuous_usage(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with tiny_server.openai.chat.completions.stream(
        model="tiny-fp16", messages=user(COUNT), temperature=0, stream_options=options
    ) as stream:
        counts = [event.chunk.usage.completion_tokens for event in stream if event.type == "chunk"]
        assert stream.get_final_completion().choices[0].message.content == ANSWERS[COUNT]
    assert counts == sorted(counts) and counts[0] >= 1


def test_no_part_of_a_stop_string_is_sent(tiny_server):
    assert streamed(tiny_server.complete("x", stop=["he th"], stream=True, **FORCED)) == (" t", ["stop"])
    assert tiny_server.complete("x", stop="he th", **FORCED).usage.completion_tokens == 2
    assert (
        tiny_server.say("Write three lines.", stop=["", "a", "b", "zz", "qq", "\nEND"]) == "first line\n\nsecond line"
    )


def test_held_back_text_is_released(tiny_server):
    chunks = tiny_server.complete("x", stop=[" the end"], max_tokens=3, stream=True, **FORCED)
    assert streamed(chunks) == (" the the the", ["length"])


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [("<|im_end|>", "twelve.", "stop"), ("ve.<|im_end|>", "twel", "stop"), ("<|im_end|>never", "twelve.", "length")],
)
def test_stop_strings_see_special_tokens(stop, text, finish, tiny_server):
    choice = tiny_server.chat(COUNT, stop=stop, max_tokens=42, extra_body={"ignore_eos": True}).choices[0]
    assert (choice.message.content.split()[-1], choice.finish_reason) == (text, finish)


def test_ignore_eos_runs_to_max_tokens(tiny_server):
    answer = tiny_server.complete("x", max_tokens=9, logit_bias={str(END): 100}, extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (9, "length")


def test_lengths_and_their_defaults():
    endless = {"extra_body": {"ignore_eos": True}}
    with serve(TINY, max_seq_len=64) as server:
        assert server.complete("x", **endless).usage.completion_tokens == 16
        assert server.chat(COUNT, max_tokens=9, max_completion_tokens=4).usage.completion_tokens == 4
        assert server.chat(COUNT, **endless).usage.total_tokens == 64
        for prompt, max_tokens in [(60, 4), (60, 1000), (63, 1)]:
            answer = server.complete([5] * prompt, max_tokens=max_tokens, **endless)
            assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (64, "length")


def test_n_streamed_gives_each_choice_one_finish(tiny_server):
    chunks = list(tiny_server.chat(COUNT, n=3, stream=True))
    assert all(len(chunk.choices) == 1 for chunk in chunks)
    for index in range(3):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content or "" for choice in own) == ANSWERS[COUNT]
        assert own[0].delta.role == "assistant"
        assert [choice.finish_reason for choice in own if choice.finish_reason] == ["stop"]


def test_prompts_as_text_ids_or_lists_of_them(tiny_server):
    text = f"<|im_start|>user\n{COUNT}<|im_end|>\n<|im_start|>assistant\n"
    ids = TOKENIZER.encode(text).ids
    for prompt, choices in [(text, 2), (ids, 2), ([text, text], 4), ([ids], 2)]:
        answer = tiny_server.complete(prompt, max_tokens=99, n=2)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate([ANSWERS[COUNT]] * choices))
        assert answer.usage.prompt_tokens == len(ids) * choices // 2


def test_seeds(tiny_server):
    def texts(seed, **more):
        answer = tiny_server.complete("x", temperature=50, seed=seed, extra_body={"ignore_eos": True}, **more)
        return [choice.text for choice in answer.choices]

    assert texts(0) == texts(0) == texts(0, n=3)[:1]
    assert len({*texts(0, n=3), *texts(1), *texts(1 << 32), *texts(-1), *texts(-1), *texts(None)}) == 8


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-9},
        {"temperature": 1e-4, "top_k": -1},
        {"temperature": 50, "top_k": 1},
        {"temperature": 50, "top_p": 0},
        {"temperature": 50, "min_p": 1},
        {"temperature": 1, "top_a": 1, "top_k": 10**9},
    ],
)
def test_samplers_that_leave_one_token_give_the_greedy_reply(fields, tiny_server):
    assert tiny_server.say(COUNT, extra_body=fields) == ANSWERS[COUNT]


def test_penalties_and_bias_follow_their_formulas(tiny_server):
    prompt, bias, reference = [1, 50, 60, THE], {THE: 9.0, END: -100.0}, reference_model(TINY)
    reply = []
    for _ in range(30):
        logits = reference_logits(reference, prompt + reply)[-1]
        for token in {*prompt, *reply}:
            logits[token] = logits[token] / 1.3 if logits[token] > 0 else logits[token] * 1.3
            logits[token] -= 1.5 * (token in reply) + 0.8 * reply.count(token)
        for token, amount in bias.items():
            logits[token] += amount
        reply.append(int(logits.argmax()))
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.8, "extra_body": {"repetition_penalty": 1.3}}
    found = tiny_server.complete(prompt, max_tokens=30, logit_bias=bias, **penalties).choices[0].text
    assert (
        found
        == TOKENIZER.decode(reply).rstrip("\ufffd")
        != tiny_server.complete(prompt, max_tokens=30, logit_bias=bias).choices[0].text
    )


def test_completion_logprobs_are_the_models_own(tiny_server):
    expected = reference_logits(reference_model(TINY), [1, 50, THE, THE])[1:].log_softmax(1)
    found = tiny_server.complete([1, 50], max_tokens=3, logprobs=2, temperature=2, **FORCED).choices[0].logprobs
    assert (found.tokens, found.text_offset) == ([" the"] * 3, [0, 4, 8])
    assert found.token_logprobs == pytest.approx(expected[:, THE].tolist(), abs=1e-3)
    for top, chosen, row in zip(found.top_logprobs, found.token_logprobs, expected, strict=True):
        assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
        assert top[" the"] == chosen


def test_chat_logprobs_carry_the_bytes_of_each_token(tiny_server):
    asked = {"logprobs": True, "top_logprobs": 3}
    whole = tiny_server.chat("Greet the world.", **asked).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in whole).decode() == ANSWERS["Greet the world."]
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in whole)
    assert all(math.exp(entry.logprob) > 0.5 for entry in whole)
    chunks = tiny_server.chat("Greet the world.", stream=True, **asked)
    assert [e.token for chunk in chunks for e in chunk.choices[0].logprobs.content] == [e.token for e in whole]
    assert tiny_server.chat(COUNT).choices[0].logprobs is None


def test_a_request_as_people_type_it(tiny_server, caplog):
    body = {"messages": user(COUNT), "temperature": "0", "stop": None, "n": None, "stream_options": None, "wibble": 1}
    for headers in ({}, {"content-type": "application/x-www-form-urlencoded"}, {"content-type": "text/plain"}):
        content = json.dumps(body, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
        answer = tiny_server.http.post("/v1/chat/completions", content=content, headers=headers).json()
        assert answer["choices"][0]["message"]["content"] == ANSWERS[COUNT]
    assert caplog.text.count("'wibble'") == 1
