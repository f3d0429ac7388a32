"""Each syntax against the built-in templates and, in the slow tests, against its family's published ones."""

import json
import random
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat import MARKERS, calling, read
from tests.support.server import user

BUILT_IN = ["chatml", "qwen3.5", "gemma3", "gemma4", "harmony", "llama3", "mistral"]
PUBLISHED = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
]
TURN_END = re.compile(r"\n?<\|im_end\|>|<\|eot_id\|>|</s>|<\|tool_response>|<\|call\|>|<end_of_turn>")

PROPERTIES = {
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
    "mode": {"type": "string", "enum": ["new", "7"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "text": {"type": "string"},
}
LINE = {"type": "object", "properties": {"at": {"type": "number"}, "is": {"type": "string"}}, "required": ["at"]}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["text"], "$defs": {"line": LINE}}
TOOLS = [
    {"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": SCHEMA}},
    {
        "type": "function",
        "function": {"name": "wait", "description": "Waits.", "parameters": {"type": "object", "properties": {}}},
    },
]
HARD = {
    "count": -3,
    "force": True,
    "lines": [{"at": 1.5, "is": "}]"}, {"at": 2}],
    "mode": "7",
    "note": None,
    "text": ' if a < b:\n\t print("é\\n 🌍", {x: [1]})\n',
}
CALLS = [("write", HARD), ("write", {"note": "none", "text": "12"}), ("write", {"text": ""}), ("wait", {})]


@pytest.fixture(scope="module", params=[*BUILT_IN, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)])
def script(request, scripts):
    if request.param in BUILT_IN:
        return scripts(request.param)
    return scripts(request.getfixturevalue("llama_cpp") / "models" / "templates" / f"{request.param}.jinja")


def written(script, *calls, **fields):
    """What the template writes for these tool calls, from where the model would begin."""
    history = script.text([*user("Hi"), *calling(*calls, **fields)], tools=TOOLS)
    prompt = script.text(tools=TOOLS).partition("Hi")[2].removesuffix("<|channel>thought\n<channel|>")
    return TURN_END.split(history.partition("Hi")[2].removeprefix(prompt))[0]


def after_reasoning(text):
    return text.rpartition("</think>")[2].lstrip("\n")


@pytest.mark.parametrize("call", CALLS, ids=["hard", "like other types", "empty", "no arguments"])
async def test_a_tool_call_parses_back_and_fits_its_grammar(call, script):
    text = written(script, call)
    assert await script.answer(text, tools=TOOLS, stream=True) == ("", "", [call])
    assert script.allows(script.prompt(tools=TOOLS, tool_choice="required"), after_reasoning(text))
    named = script.prompt(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wait"}})
    assert script.allows(named, after_reasoning(text)) == (call[0] == "wait")


def test_the_grammar_refuses_what_the_schema_does(script):
    prompt = script.prompt(tools=TOOLS, tool_choice="required")
    for wrong in ({"count": "many"}, {"mode": "old"}, {"force": 1}, {"lines": [{"is": "x"}]}, {"other": 1}):
        assert not script.allows(prompt, after_reasoning(written(script, ("write", wrong | {"text": "x"}))))
    assert not script.allows(prompt, after_reasoning(written(script, ("write", {"count": 1}))))


@settings(max_examples=15)
@given(text=st.text('ab \n"\\{}[]<>/:,é'), cuts=st.lists(st.integers(0, 400)))
def test_any_text_comes_back_for_any_split(text, cuts, script):
    call = ("write", HARD | {"text": text})
    reply, prompt = written(script, call), script.prompt(tools=TOOLS, stream=True)
    edges = [0, *sorted(cuts), len(reply)]
    pieces = [reply[start:end] for start, end in pairwise(edges)]
    assert read(prompt, pieces) == read(prompt, reply) == ("", "", [call])


SCRAPS = [*MARKERS, *' \n"\\{}[],:;<', "<function=wait>", "</parameter>", "null", "analysis", "thought", "word " * 25]


@pytest.mark.parametrize(
    "fields", [{}, {"tools": TOOLS}, {"tools": TOOLS, "stream": True}], ids=["text", "whole", "stream"]
)
@pytest.mark.parametrize("template", BUILT_IN)
def test_a_damaged_reply_reads_the_same_for_any_split(template, fields, scripts):
    script, chance = scripts(template), random.Random(0)
    prompt = script.prompt(**fields)
    replies = [written(script, *CALLS[first:], reasoning=reasoning) for first in (0, 2) for reasoning in ("", "So, é.")]
    replies += [f'[TOOL_CALLS] [{{"name": "write", "arguments": {json.dumps(HARD)}}}, {{"name": "wait"}}]', ""]
    for _ in range(150):
        reply = chance.choice(replies)
        for _ in range(chance.randrange(4)):
            at, dropped = chance.randint(0, len(reply)), chance.choice([0, 0, 1, 9, 999])
            reply = reply[:at] + "".join(chance.choices(SCRAPS, k=chance.randrange(4))) + reply[at + dropped :]
        edges = [0, *sorted(chance.choices(range(len(reply) + 1), k=9)), len(reply)]
        pieces = [reply[start:end] for start, end in pairwise(edges)]
        assert read(prompt, [reply]) == read(prompt, pieces) == read(prompt, reply), reply


def test_parallel_tool_calls(script):
    history = script.text([*user("Hi"), *calling(*CALLS[1:])], tools=TOOLS)
    assert all(f"result {place}" in history for place in range(3))
    text = written(script, *CALLS[1:])
    if "wait" not in text:  # Llama 3 and Harmony have one tool call in a turn
        assert history.rindex("result 1") < history.rindex("wait") < history.rindex("result 2")
        return
    assert read(script.prompt(tools=TOOLS), text)[2] == CALLS[1:]
    assert read(script.prompt(tools=TOOLS, parallel_tool_calls=False), text)[2] == CALLS[1:2]
    for parallel in (True, False):
        prompt = script.prompt(tools=TOOLS, tool_choice="required", parallel_tool_calls=parallel)
        assert script.allows(prompt, after_reasoning(text)) == parallel


def test_long_arguments_stream_and_a_tool_call_that_breaks_off_is_never_lost(script):
    text = written(script, ("write", {"text": "word " * 60}))
    broken = text[: text.rindex("word")]
    streaming = script.prompt(tools=TOOLS, stream=True)
    assert sum(part.arguments.count("word") for part in streaming.new_parser().feed(broken)) >= 58
    assert read(streaming, broken) == ("", after_reasoning(broken) if "</think>" in text else broken, [("write", None)])
    prompt = script.prompt(tools=TOOLS)
    for end in range(text.index("write") + 5, text.index("word") + 9):
        _, said, calls = read(prompt, [text[:end]])
        assert (said.lstrip("\n"), calls) == (after_reasoning(text[:end]), [])


def test_earlier_reasoning_reaches_a_template_that_supports_it(script):
    source = script.replies.chat_renderer.template(script.model).source
    for name in ("reasoning_content", "reasoning"):
        text = written(script, CALLS[3], **{name: "I should wait."})
        reasoning, _, calls = read(script.prompt(tools=TOOLS), text)
        if re.search(r"<think>|<\|channel", source):
            assert (reasoning, calls) == ("I should wait.", CALLS[3:])
        assert ("I should wait." in text) == bool(re.search(r"<think>|<\|channel", source)) or "[THINK]" in source


def test_what_agents_send_is_taken_and_keeps_its_prefix(script):
    def said(*words):
        return [{"role": {"S": "system", "U": "user", "A": "assistant"}[word[0]], "content": word} for word in words]

    messages = [
        *said("S1", "S2", "U3", "U4", "S5", "A6", "S7", "U8"),
        *calling(CALLS[3], content="Wait.", reasoning="So."),
    ]
    later = [*messages, *said("S9", "U0")]
    text, longer = (script.text(each, tools=TOOLS) for each in (messages, later))
    assert re.findall(r"(?:\b|\\n)[SUA](\d)\b", longer)[-8:] == list("34567890")
    assert text.partition("U3")[2].partition("A6")[0] == longer.partition("U3")[2].partition("A6")[0]


def test_a_format_beside_tools(script):
    prompt = script.prompt(tools=TOOLS, response_format={"type": "json_object"})
    text = script.text(tools=TOOLS)
    answer = ("<|channel|>final<|message|>" if "<|start|>" in text else "") + '{"name": "Ada"}'
    assert script.allows(prompt, answer) and script.allows(prompt, after_reasoning(written(script, CALLS[0])))
    assert not script.allows(prompt, answer.replace("{", "Sure: {"))
    assert read(prompt, "</think>" * text.endswith("<think>\n") + answer) == ("", '{"name": "Ada"}', [])


ONE = [("write", {"text": "a\nb"})]
ARGUMENTS = json.dumps(ONE[0][1])


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        ("chatml", '<tool_call>{"arguments": {"text": "a\nb"}, "name": "write"}', ("", "", ONE)),
        (
            "chatml",
            f'A\n<tool_call>{{"name": "write", "arguments": {json.dumps(ARGUMENTS)}}}</tool_call> B',
            ("", "A B", ONE),
        ),
        ("chatml", 'A <tool_call>{"name": "x", "arguments": {"a": NaN}}</tool_call>', None),
        ("chatml", " Write <tool_call> and <think> as they are.\n", None),
        (
            "chatml",
            '<tool_call>{oops}</tool_call><tool_call>{"name": "wait"}</tool_call>',
            ("", "<tool_call>{oops}</tool_call>", [("wait", {})]),
        ),
        ("chatml", "\n<think>\nNo <tool_call> yet", ("No <tool_call> yet", "", [])),
        ("qwen3.5", "So.</think>A<function=write><parameter=text>a\nb</parameter></function>", ("So.", "A", ONE)),
        (
            "qwen3.5",
            "</think><function=wait><parameter=a>[1]</parameter><parameter=b>c</parameter></function>",
            ("", "", [("wait", {"a": [1], "b": "c"})]),
        ),
        (
            "llama3",
            f'<|python_tag|>{{"type": "function", "name": "write", "parameters": {ARGUMENTS}}}; {{"name": "wait"}}',
            ("", "", [*ONE, ("wait", {})]),
        ),
        ("llama3", '{"name": "Ada", "parameters": {}}', None),
        ("mistral", f'A[TOOL_CALLS] [{{"name": "write", "arguments": {ARGUMENTS}}}]', ("", "A", ONE)),
        (
            "gemma4",
            '<|channel>thought\nSo.\n<channel|>A<|tool_call>call:write{text: "a\\nb"}<tool_call|>',
            ("So.", "A", ONE),
        ),
        ("gemma4", "<|tool_call>call:write{text:unquoted}<tool_call|>", None),
        (
            "harmony",
            "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>A",
            ("So.", "A", []),
        ),
        (
            "harmony",
            "<|channel|>commentary<|message|>A<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.write <|constrain|>json<|message|>{ARGUMENTS}",
            ("", "A", ONE),
        ),
        ("harmony", "<|channel|>analysis to=python<|message|>print(1)", None),
        ("harmony", "<|channel|>analysis<|message|>So.<|end|><|start|>", ("So.", "", [])),
    ],
)
async def test_what_models_write_besides(template, reply, expected, scripts):
    script = scripts(template)
    found = await script.answer(reply, tools=TOOLS)
    assert found == read(script.prompt(tools=TOOLS), reply) == (expected or ("", reply, []))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published", "start"),
    [
        ("gemma4", "google-gemma-4-31B-it", "<|turn>"),
        ("harmony", "openai-gpt-oss-120b", "<|start|>"),
        ("mistral", "mistralai-Ministral-3-14B-Reasoning-2512", "[SYSTEM_PROMPT]"),
        ("chatml", "Qwen-Qwen3-0.6B", "<|im_start|>user"),  # the words about tools are our own
        ("qwen3.5", "Qwen3.5-4B", "<|im_start|>user"),
    ],
)
def test_a_built_in_template_writes_a_round_trip_as_the_published_one(name, published, start, scripts, llama_cpp):
    schema = {
        "type": "object",
        "properties": {key: PROPERTIES[key] | {"description": key} for key in ("count", "mode")},
        "required": ["mode"],
    }
    tools = [{"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": schema}}]
    calls = calling(
        ("write", {"count": 1, "lines": [{"at": True}]}),
        ("write", {"mode": "new"}),
        reasoning="" if name == "mistral" else "So.",
    )
    talk = [{"role": "system", "content": "Be brief."}, *user("Hi"), *calls]
    theirs = scripts(llama_cpp / "models" / "templates" / f"{published}.jinja")
    for messages in (talk, [*talk, {"role": "assistant", "content": "Done."}, *user("More")]):
        for effort in ("none", "high"):
            ours, expected = (
                each.text(messages, tools=tools, reasoning_effort=effort) for each in (scripts(name), theirs)
            )
            assert ours.partition(start)[2] == expected.partition(start)[2] != ""
