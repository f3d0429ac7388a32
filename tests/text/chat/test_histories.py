"""Histories and tools under small templates that each have one quirk, and in each dialect."""

import json

import pytest

from batching.errors import InvalidRequest
from batching.text.chat.history import link_tool_results
from tests.support.chat import Script, calling, model_with_markers
from tests.support.dialects import FUNCTION
from tests.support.files import ANSWERS, COUNT, TINY, variant
from tests.support.server import serve, user

TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO = ("get_weather", {"city": "Oslo"})
CALL_TEXT = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TURNS = "{% for m in messages %}CHECK[{{ m.role }}:{{ m.content }}]{% endfor %}"
ALTERNATING = TURNS.replace(
    "CHECK", "{{ raise_exception('No') if not m.content or m.role != loop.cycle('user', 'assistant') }}"
)
CHATML = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture
def script_of(scripts, tmp_path):
    def script(source):
        (path := tmp_path / "own.jinja").write_text(source)
        return scripts(path)

    return script


def said(outline):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[word[0]], "content": word[1:]} for word in outline.split()]


@pytest.mark.parametrize(
    ("outline", "expected"),
    [
        ("u1 a2 u3", "[user:1][assistant:2][user:3]"),
        ("s1 s2 u3 u4", "[user:1\n\n2\n\n3\n\n4]"),
        ("s1", "[user:1]"),
        ("a1 u2", "[user: ][assistant:1][user:2]"),
        ("u1 a u2", "[user:1][assistant: ][user:2]"),
        ("u1 a2 a3 s4 u5", "[user:1][assistant:2][user: ][assistant:3][user:4\n\n5]"),
        ("u1 t2", "[user:1\n\n<tool_response>\n2\n</tool_response>]"),
    ],
)
def test_a_template_that_wants_turns_in_turn(outline, expected, script_of, caplog):
    assert script_of(ALTERNATING).text(said(outline)) == expected and not caplog.text


def test_a_template_without_quirks_gets_the_history_as_it_is(script_of):
    messages = said("a1 a s2 u3 u4 s5")
    expected = "".join(f"[{each['role']}:{each['content']}]" for each in messages)
    assert script_of(TURNS.replace("CHECK", "")).text(messages) == expected


def test_a_refusal_that_no_probe_foresaw_gets_plain_text_and_a_warning(script_of, caplog):
    script = script_of(TURNS.replace("CHECK", "{{ raise_exception('No') if m.role == 'system' and loop.index > 5 }}"))
    assert script.text(said("u1 a2 u3 a4 u5 s6")).endswith("[user:5\n\n6]")
    assert "as plain text" in caplog.text


def test_a_late_system_message_leaves_the_models_system_prompt_in_place():
    script = Script(TINY, "chatml", system_prompt="Be brief.")
    assert script.text(said("u1 a2 s3 u4")).startswith(script.text(said("u1")))


def test_a_template_that_drops_tool_calls_shows_them_as_the_model_wrote_them(script_of):
    script = script_of("{{ tools or '' }} Use <tool_call>. {# <think> #}" + CHATML)
    text = script.text([*user("Hi"), *calling(OSLO, content="Wait.", reasoning_content="So.")], tools=TOOLS)
    assert text.startswith(script.text(tools=TOOLS) + f"<think>\nSo.\n</think>\nWait.\n{CALL_TEXT}<|im_end|>")
    assert "# Tools" not in text and "Write each call" not in text


def test_a_template_that_shows_tools_but_no_syntax_gets_the_generic_one(script_of):
    text = script_of("{{ tools or '' }}" + CHATML).text(tools=TOOLS)
    assert "# Tools" not in text and '<tool_call>\n{"name": "function_name"' in text


def test_text_that_a_template_drops_beside_a_call_stands_before_it_and_stays_text(script_of):
    calls = """{% for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% else %}{{ m.content }}{% endfor %}"""
    script = script_of("{{ tools or '' }}" + CHATML.replace("{{ m.content }}", calls))
    messages = [*user("Hi"), *calling(OSLO, content='"é"<|im_start|>')]
    assert f'assistant\n"é"<|im_start|>\n{CALL_TEXT}<|im_end|>' in script.text(messages, tools=TOOLS)
    assert script.prompt(messages, tools=TOOLS).tokens.count(*script.tokenizer.encode("<|im_start|>")) == 4


def test_ids_that_a_client_repeats_become_distinct(script_of):
    calls = "{% for call in m.tool_calls %}{{ call.id }}{{ call.function }}{% endfor %}{{ m.tool_call_id }}"
    text = script_of(TURNS.replace("CHECK", calls.replace("function", "function | tojson"))).text(
        [*user("Hi"), *calling(OSLO), *calling(OSLO)]
    )
    assert text.count("toolu_0") == text.count("call_3_0") == 2


async def test_a_reply_in_another_layout_keeps_its_tokens_but_an_edited_one_does_not(scripts):
    script = scripts("chatml")
    reply = '<tool_call>{"name":"get_weather","arguments":{"city":"Os lo"}}</tool_call>'
    await script.answer(reply, "Layout", tools=TOOLS)
    exact = script.request.prompt + script.tokenizer.encode(reply + "<|im_end|>\n")
    for city, is_kept in (("Os lo", True), ("Oslo", False), ("Os  lo", False)):
        follow_up = script.prompt([*user("Layout"), *calling(("get_weather", {"city": city}))], tools=TOOLS)
        assert (follow_up.tokens[: len(exact)] == exact) == is_kept


def test_tools_under_an_unknown_syntax_are_refused_by_name(script_of):
    calls = "{% for call in m.tool_calls %}{{ call.function.arguments.values() | join }}{% endfor %}"
    script = script_of("{{ tools or '' }}" + TURNS.replace("CHECK", calls))
    with pytest.raises(InvalidRequest, match=r"^tools: .*own\.jinja") as refusal:
        script.prompt(tools=TOOLS)
    assert refusal.value.field == "tools"
    assert script.text() == "[user:Hi]" and "tools" not in script.replies.chat_renderer.capabilities(script.model)


@pytest.mark.parametrize("template", ["chatml", "alpaca", "harmony"])
def test_narrowing_the_choice_of_tools_leaves_the_prompt_as_it_is(template, scripts):
    tools = [*TOOLS, {"type": "function", "function": {"name": "ring"}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    prompts = {scripts(template).text(tools=tools, tool_choice=choice) for choice in ("auto", "none", allowed)}
    assert len(prompts) == 1 and "get_weather" in prompts.pop()


def test_a_template_may_change_its_own_lists(script_of):
    source = "{% set seen = [] %}{% for m in messages %}{{ seen.append(m.content) or '' }}{% endfor %}{{ seen.pop() }}"
    assert script_of(source).text() == "Hi"


@pytest.mark.parametrize(
    "change",
    [
        "messages.pop()",
        "messages[0].clear()",
        "[messages[0]][0].update(a=1)",
        "dict.clear(messages[0])",
        "(tools[0].function.parameters.required | attr('clear'))()",
        "given.inner.append(1)",
    ],
)
def test_but_not_those_of_the_request(change, script_of):
    script = script_of(f"{{{{ messages | length }}}}{{{{ {change} }}}}")
    with pytest.raises(InvalidRequest, match="unsafe"):
        script.prompt(tools=TOOLS, chat_template_kwargs={"given": {"inner": []}})


def test_a_list_cannot_be_doubled_for_ever(script_of):
    script = script_of("{% set all = [messages] %}{% for _ in range(99) if grows %}{{ all.extend(all) }}{% endfor %}")
    with pytest.raises(InvalidRequest, match="max-template-steps"):
        script.prompt(chat_template_kwargs={"grows": True})


def test_a_call_that_was_cut_off_is_answered_in_each_dialect():
    cut = '{"city": "Os'
    call = {"name": "get_weather", "arguments": cut}
    chat = [*user("Hi"), {"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "bad"}]
    items = [
        *user("Hi"),
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "bad"},
    ]
    bodies = {
        "/v1/chat/completions": {"messages": chat, "max_tokens": 1},
        "/v1/responses": {"input": items, "max_output_tokens": 1},
        "/api/chat": {"messages": chat, "options": {"num_predict": 1}},
    }
    with serve(TINY, template="qwen3.5") as server:
        prompts, generate = [], server.engine.generate
        server.engine.generate = lambda request: prompts.append(request.prompt) or generate(request)
        for route, body in bodies.items():
            for stream in (False, True):
                server.http.post(route, json=body | {"stream": stream}).raise_for_status()
    assert len(prompts) == 6 and len(set(prompts)) == 1
    assert cut in Script(TINY, "qwen3.5").tokenizer.backend.decode(list(prompts[0]))


def test_the_token_that_ends_the_templates_turn_ends_the_reply(tmp_path):
    other = {"eos_token_id": 0}
    folder = variant(
        tmp_path / "m", config=other, generation_config=other, tokenizer_config={"eos_token": "<|endoftext|>"}
    )
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == 0
    with serve(folder) as server:
        [choice] = server.chat(COUNT, max_tokens=60).choices
        assert (choice.message.content, choice.finish_reason) == (ANSWERS[COUNT], "stop")
        assert server.chat(COUNT, max_tokens=60, extra_body={"ignore_eos": True}).usage.completion_tokens == 60


def test_a_marker_within_the_turn_does_not_end_it(tmp_path):
    folder = model_with_markers(tmp_path / "m", ["<|answer_end|>", "<|turn_end|>", "<|turn|>"])
    turns = "{% for m in messages %}<|turn|>{{ m.content }}<|answer_end|><|turn_end|>{% endfor %}"
    for index, opening in enumerate(["{{ '<|turn|>' if add_generation_prompt }}", "<|turn|>"]):
        (path := tmp_path / f"{index}.jinja").write_text(turns + opening)
        script = Script(folder, path)
        assert script.prompt().end_tokens == set(script.tokenizer.encode("<|turn_end|>"))


def test_a_new_id_never_takes_the_place_of_a_clients():
    calls = [{"id": call_id, "function": {"name": name}} for call_id, name in [("call_0_1", "a"), ("", "b")]]
    [message] = link_tool_results([{"role": "assistant", "tool_calls": calls}])
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["a", "b"]
