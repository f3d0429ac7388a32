"""Effort, template variables, continued messages and what the engine is told about the reasoning."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from batching.errors import InvalidRequest
from batching.text.chat import reply_cache
from batching.text.template import ChatTemplate
from batching.types.request import ReasoningMarkers
from tests.support.chat import Script, calling, model_with_markers, read
from tests.support.files import TINY, variant
from tests.support.server import serve, user

PICKY = """{% if reasoning_effort is defined and reasoning_effort not in ("low", "medium", "xhigh") %}
{{ raise_exception("No such level") }}{% endif %}{{ messages | length }} {{ reasoning_effort }} {{ enable_thinking }}"""
GO = "{{ .Prompt }}{{ if .IsThinkSet }} {{ .Think }} {{ .ThinkLevel }}{{ end }}"
ANY_JSON = {"type": "json_object"}


def test_an_effort_becomes_the_nearest_level_that_the_template_knows(scripts, tmp_path):
    (path := tmp_path / "picky.jinja").write_text(PICKY)
    expected = {None: " ", "none": "low False", "minimal": "low True", "high": "xhigh True", "max": "xhigh True"}
    assert {effort: scripts(path).text(reasoning_effort=effort)[2:] for effort in expected} == expected
    assert "Reasoning: high\n" in scripts("harmony").text(reasoning_effort="max")
    assert [scripts(GO).text(reasoning_effort=effort) for effort in (None, "low")] == ["Hi", "Hi True low"]
    overruled = scripts(path).text(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    assert overruled == "1 low False"


def test_reasoning_that_the_template_opens_or_closes(scripts):
    script, off = scripts("qwen3.5"), {"chat_template_kwargs": {"enable_thinking": False}}
    assert read(script.prompt(), "So.\n</think>\n\nYes.") == ("So.", "Yes.", [])
    assert read(script.prompt(**off), "Yes.") == ("", "Yes.", [])
    assert script.prompt(thinking_token_budget=5).reasoning == ReasoningMarkers(
        (), script.tokenizer.encode("</think>"), 5, script.tokenizer.encode("\n</think>\n\n")
    )
    assert script.prompt().reasoning is script.prompt(response_format=ANY_JSON, **off).reasoning is None


async def test_mistral_s_reasoning_goes_out_and_comes_back(tmp_path):
    script = Script(model_with_markers(tmp_path / "m", ["[THINK]", "[/THINK]"]), "mistral")
    assert await script.answer("[THINK]So.[/THINK]Yes.") == ("So.", "Yes.", [])
    talk = [*user("Hi"), {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}, *user("More")]
    assert "[/INST][THINK]Hm.[/THINK]No.</s>" in script.text(talk)


def test_ids_that_mistral_s_templates_accept(scripts):
    parser = scripts("mistral").prompt(tools=[{"function": {"name": "f"}}]).new_parser()
    ids = {call.id for call in parser.feed("[TOOL_CALLS]f[CALL_ID]123456789[ARGS]{}" * 2)}
    assert len(ids) == 2 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)


def test_a_result_gets_the_name_of_its_tool_call(scripts):
    message, first, second = calling(("first", {}), ("second", {}))
    unmarked = [{"role": "tool", "content": each["content"]} for each in (first, second)]
    for results in ([second, first], unmarked):
        text = scripts("gemma4").text([*user("Hi"), message, *results])
        assert sorted(re.findall(r"response:(\w+).*?result (\d)", text)) == [("first", "0"), ("second", "1")]


@pytest.mark.parametrize(
    ("template", "begun", "ending", "reply", "expected"),
    [
        ("qwen3.5", {"content": "It is "}, "</think>\n\nIt is ", " five", ("", " five")),
        ("qwen3.5", {"reasoning": "Two"}, "assistant\n<think>\nTwo", " and</think>5", (" and", "5")),
        ("chatml", {"content": "<think>Two"}, "assistant\n<think>Two", " and</think>5", (" and", "5")),
        ("harmony", {"content": "It is"}, "final<|message|>It is", " five", ("", " five")),
    ],
)
def test_a_continued_message(template, begun, ending, reply, expected, scripts):
    script, asked = scripts(template), {"messages": [*user("Hi"), {"role": "assistant", **begun}]}
    assert script.text(**asked, continue_final_message=True).endswith(ending)
    assert read(script.prompt(**asked, continue_final_message=True), reply)[:2] == expected


def test_a_format_cannot_begin_in_the_middle_and_a_turn_need_not_be_opened(scripts):
    messages = [*user("Hi"), {"role": "assistant", "content": "{"}]
    with pytest.raises(InvalidRequest, match="response_format"):
        scripts("chatml").prompt(messages, continue_final_message=True, response_format=ANY_JSON)
    assert scripts("chatml").text(messages, add_generation_prompt=False).endswith("{<|im_end|>\n")


def test_a_template_that_reads_only_parts_gets_plain_text_as_one(scripts, tmp_path):
    loop = "{% for each in messages %}{% for part in each.content %}{{ part.text }};{% endfor %}{% endfor %}"
    (path := tmp_path / "parts.jinja").write_text(loop)
    assert scripts(path).text([{"role": "system", "content": "Be brief"}, *user("Hi")]) == "Be brief;Hi;"


def test_abilities(scripts):
    expected = {"alpaca": set(), "llama3": {"tools"}, "chatml": {"tools", "thinking"}, "harmony": {"tools", "thinking"}}
    assert {
        name: scripts(name).replies.chat_renderer.capabilities(scripts(name).model) for name in expected
    } == expected
    plain = Script(TINY, "chatml")  # whose vocabulary has no <think>
    assert plain.replies.chat_renderer.capabilities(plain.model) == {"tools"} and "think" not in plain.text(
        reasoning_effort="none"
    )


def test_a_format_and_a_forced_tool_call_come_in_harmony_s_channels():
    tools = [{"function": {"name": "ring", "parameters": {"properties": {"loud": {"const": 1}}, "required": ["loud"]}}}]
    with serve(TINY, template="harmony", max_seq_len=1024) as server:
        budget = {"thinking_token_budget": 3}
        assert server.say("Hi", extra_body=budget | {"structured_outputs": {"choice": ["yes"]}}) == "yes"
        [call] = server.chat("Hi", tools=tools, tool_choice="required", extra_body=budget).choices[0].message.tool_calls
        assert (call.function.name, "".join(call.function.arguments.split())) == ("ring", '{"loud":1}')


async def test_a_follow_up_gains_no_space_from_a_tokenizer_that_adds_one(tmp_path):
    folder, template = variant(tmp_path / "m"), tmp_path / "t.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}</s>{% endfor %}")
    vocabulary = {piece: token for token, piece in enumerate(["a", "b", "</s>", "▁", "ab"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    script = Script(folder, template)
    await script.answer((0, 1), "b")
    talk = [*user("b"), {"role": "assistant", "content": "ab"}, *user("ab")]
    assert script.prompt(talk).tokens == (3, 1, 2, 0, 1, 2, 4, 2)


async def test_a_follow_up_finds_its_reply_among_those_that_open_alike(scripts):
    script = scripts("mistral")
    encode, calls = script.tokenizer.encode, [("first", {"word": "three"}), ("second", {"word": "three"})]
    tools = [{"function": {"name": name}} for name, _ in calls]
    replies = []
    for name, arguments in calls:
        spelled = [token for letter in json.dumps(arguments) for token in encode(letter)]
        replies.append((*encode(f"[TOOL_CALLS]{name}[ARGS]"), *spelled))
        await script.answer(replies[-1], "Which?", tools=tools)
    for call, reply in zip(calls, replies, strict=True):
        expected = script.prompt("Which?", tools=tools).tokens + reply
        assert script.prompt([*user("Which?"), *calling(call)], tools=tools).tokens[: len(expected)] == expected


def test_a_known_system_prompt_is_not_rendered_a_second_time(scripts, monkeypatch):
    script, system = scripts("chatml"), [{"role": "system", "content": "Be brief."}]
    shared = script.prompt([*system, *user("Hi")]).shared_tokens
    assert shared == len(script.tokenizer.encode("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user"))
    assert script.prompt([*system, *system, *user("Hi")]).shared_tokens > shared
    monkeypatch.delattr(ChatTemplate, "shared_prefix")
    assert script.prompt([*system, *user("Other words")]).shared_tokens == shared


@pytest.mark.parametrize(("limit", "value"), [("MAX_REPLIES", 2), ("MAX_TOKENS", 60)])
async def test_only_the_latest_replies_are_remembered(limit, value, monkeypatch):
    monkeypatch.setattr(reply_cache, limit, value)
    script = Script(TINY, "chatml")
    spelled = [token for letter in "three" for token in script.tokenizer.encode(letter)]
    for question in "abcd":
        await script.answer(spelled, question)
    lengths = [
        len(script.prompt([*user(q), {"role": "assistant", "content": "three"}, *user("x")]).tokens) for q in "ad"
    ]
    assert lengths[1] - lengths[0] == len(spelled) - len(script.tokenizer.encode("three")) > 0
