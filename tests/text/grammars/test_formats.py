"""Structured output and bans, through the server. The tiny model knows none of these formats."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest

from tests.support.files import ANSWERS, COUNT
from tests.support.gguf import RECITER
from tests.support.server import serve, user

THINK = "Think, then add 2 and 3."
SCHEMA = {
    "type": "object",
    "properties": {"sum": {"type": "integer", "minimum": 0, "maximum": 99}, "unit": {"enum": ["cm", "km"]}},
    "required": ["sum", "unit"],
    "additionalProperties": False,
}
AS_SCHEMA = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA, "strict": True}}
FITTING = r'\{\s*"sum"\s*:\s*\d\d?\s*,\s*"unit"\s*:\s*"[ck]m"\s*\}'
GBNF = 'root ::= ("yes" | "no") " " [0-9]'


class Sum(pydantic.BaseModel):
    even: bool
    unit: Literal["cm", "km"]


def test_the_parse_helper_gets_its_object(tiny_server):
    parse = tiny_server.openai.chat.completions.parse
    reply = parse(model=tiny_server.model, messages=user(COUNT), response_format=Sum, n=3, temperature=2, seed=0)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Sum] * 3


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": AS_SCHEMA}, FITTING),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, FITTING),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, FITTING),
        ({"guided_json": SCHEMA, "json_schema": SCHEMA, "grammar_string": ""}, FITTING),
        ({"structured_outputs": {"regex": "[a-c]{3}-[0-9]{2}"}}, "[a-c]{3}-[0-9]{2}"),
        ({"guided_regex": "é+?😀", "logit_bias": {"175": 50}}, "é+😀"),
        ({"guided_choice": ['say "a"', "😀"]}, 'say "a"|😀'),
        ({"structured_outputs": {"choice": ["red"]}}, "red"),
        ({"grammar_string": GBNF, "grammar": GBNF, "json_schema": {}}, r"(yes|no) \d"),
        ({"guided_grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
    ],
)
def test_a_reply_fits_its_format_and_then_ends(fields, pattern, tiny_server):
    [choice] = tiny_server.complete("Well", max_tokens=200, extra_body=fields).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_a_model_that_prefers_blanks_still_finishes_its_object(tiny_server):
    blanks = tiny_server.http.post("/tokenize", json={"prompt": " \n", "add_special_tokens": False}).json()["tokens"]
    bias = dict.fromkeys(map(str, blanks), 100)
    said = tiny_server.say(COUNT, response_format=AS_SCHEMA, logit_bias=bias, max_tokens=400)
    assert re.fullmatch(FITTING, said) and len(re.findall(r"\s", said)) > 4


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"guided_json": "{"}, "Expecting"),
        ({"guided_json": "[1]"}, "must be an object"),
        ({"guided_json": {"$ref": "#/$defs/none"}}, "none"),
        ({"guided_regex": "a(?=b)"}, "look-"),
        ({"guided_regex": "\ud83d"}, ""),
        ({"guided_grammar": "root ::= missing"}, "missing"),
        ({"response_format": {"type": "json_schema"}}, "needs `json_schema`"),
        ({"response_format": {"type": "yaml"}}, "json_object"),
        ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
        ({"guided_regex": "a", "guided_json": SCHEMA}, "guided_json asks for another format"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused(fields, words, tiny_server):
    answer = tiny_server.post("chat/completions", messages=user(COUNT), stream=True, **fields)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, next(iter(fields))) and words in error["message"]


def test_a_format_that_the_model_dislikes_does_not_push_it_into_reasoning(tiny_server):
    reply = tiny_server.chat(COUNT, n=16, temperature=2, seed=0, max_tokens=8, extra_body={"guided_choice": ["Z"]})
    assert {choice.message.content for choice in reply.choices} == {"Z"}


def test_a_model_thinks_freely_and_then_fits_the_schema(tiny_server):
    message = tiny_server.chat(THINK, response_format=AS_SCHEMA).choices[0].message
    assert message.reasoning_content.strip() == "Two and three make five."
    assert re.fullmatch(FITTING, message.content)


def test_a_dead_end_fails_its_own_request_only(tiny_server):
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(tiny_server.say, COUNT) for _ in range(3)]
        answer = tiny_server.post("completions", prompt="Well", guided_regex="[0-9]{3}7", bad_words=["7"])
    assert answer.status_code == 400 and "leave no token" in answer.json()["error"]["message"]
    assert [each.result() for each in others] == [ANSWERS[COUNT]] * 3


def test_a_matcher_that_gives_up_fails_its_request_with_the_reason(tiny_server):
    branches = "|".join(f'"x" rest{n}' for n in range(2500))
    rules = "".join(f'\nrest{n}: "y" "{n}"' for n in range(2500))
    answer = tiny_server.post(
        "completions", prompt="Well", guided_grammar=f'start: /[ab]/ "-" /[cd]/ wide\nwide: {branches}{rules}'
    )
    assert answer.status_code == 400 and "The reply's format cannot be enforced: " in answer.json()["error"]["message"]
    assert tiny_server.say(COUNT) == ANSWERS[COUNT]


def test_logprobs_are_the_models_own(tiny_server):
    def first(**fields):
        reply = tiny_server.chat(COUNT, max_tokens=1, logprobs=True, top_logprobs=3, extra_body=fields)
        return reply.choices[0].logprobs.content[0]

    free, held = first(), first(guided_choice=["Z"], repetition_penalty=5, repetition_range=9)
    assert held.top_logprobs[0].token == free.token != held.token == "Z" and held.logprob < -3
    assert [each.logprob for each in held.top_logprobs] == pytest.approx(
        [e.logprob for e in free.top_logprobs], abs=1e-3
    )


def test_min_tokens_holds_back_the_end_for_just_that_long(tiny_server):
    reply = tiny_server.complete("Well", logit_bias={"2": 100}, extra_body={"min_tokens": 5})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (6, "stop")
    reply = tiny_server.complete("Well", logit_bias={"2": 100}, extra_body={"ban_eos_token": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


@pytest.mark.parametrize("fields", [{"min_tokens": 9}, {"ban_eos_token": True}, {"ignore_eos": True}])
def test_a_complete_format_wins_over_a_delayed_end(fields, tiny_server):
    [choice] = tiny_server.complete("Well", extra_body={"guided_choice": ["red"]} | fields).choices
    assert (choice.text, choice.finish_reason) == ("red", "length" if "ignore_eos" in fields else "stop")


@pytest.mark.parametrize("field", ["banned_strings", "bad_words"])
def test_a_banned_string_is_not_finished(field, tiny_server):
    said = tiny_server.say(COUNT, max_tokens=40, extra_body={field: ["three, four"]})
    assert said.startswith("one, two, three,") and "three, four" not in said


def test_a_gguf_tokenizer_takes_a_schema():
    with serve(RECITER) as server:
        assert re.fullmatch(FITTING, server.say(COUNT, response_format=AS_SCHEMA))
