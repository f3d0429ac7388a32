"""Whatever history a client sends renders, with all of its text, under each of llama.cpp's published templates."""

import json
import random
import re
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from batching.api.openai.chat import ChatCompletionRequest
from batching.errors import InvalidRequest
from batching.settings import Limits
from batching.text.chat.prompt_writer import PromptWriter
from tests.support.chat import MARKERS, Script, calling, model_with_markers
from tests.support.files import SMOLLM
from tests.support.server import user

pytestmark = pytest.mark.slow

NOT_FOR_CHATS = re.compile(r"-tts|translategemma")  # these want a script to speak, or a pair of languages
MARKUP = re.compile(r"<[|｜][^<>\s'\"{}]+[|｜]>|<\w+_of_turn>|\[e~\[|<seed:eos>|</?tool_response>")
SAID = re.compile(r"said\d+x")
ARGUMENT = re.compile(r"given\d+x")
HISTORIES = 40  # for each template

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Tells it.", "parameters": CITY}}]
ODD_PARAMETERS = [
    {"type": "integer", "enum": [1, 2, 3], "default": 2},
    {"type": ["string", "null"], "default": None},
    {"anyOf": [{"type": "number"}, {"type": "null"}]},
    {"oneOf": [{"type": "string", "default": 1}, {"const": 2}], "default": 2},
    {"type": "array"},
    {"type": "array", "items": [{"type": "string"}, True]},
    {"type": "object", "additionalProperties": {"type": "integer"}, "required": ["any"]},
    {"type": "string", "description": None, "examples": "one"},
    {},
    True,
]
ODD_SCHEMAS = [
    *({"type": "object", "properties": {"odd_key": parameter}} for parameter in ODD_PARAMETERS),
    {"$ref": "#/$defs/A", "$defs": {"A": {"type": "object", "properties": {"odd_key": {"type": "string"}}}}},
    {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"properties": {"odd_key": {"type": "string"}}}}},
    {"oneOf": [{"properties": {"odd_key": {"type": "string"}}}, {"properties": {}}]},
    {"type": "object", "properties": {"odd_key": {"type": "string"}}, "required": ["odd_key", "unlisted"]},
]


@pytest.fixture(scope="module")
def templates(llama_cpp):
    files = sorted((llama_cpp / "models" / "templates").glob("*.jinja"))
    return {file.stem: file for file in files if not NOT_FOR_CHATS.search(file.name)}


@pytest.fixture(scope="module")
def published(templates, tmp_path_factory):
    """A script for a template's name. Its model has the markup of all templates as special tokens."""
    markup = {marker for file in templates.values() for marker in MARKUP.findall(file.read_text("utf-8"))}
    folder = model_with_markers(tmp_path_factory.mktemp("published") / "model", [*MARKERS, *sorted(markup)])
    return cache(lambda name: Script(folder, templates[name]))


def odd_history(chance, with_reasoning):
    numbers = count()

    def text():
        return "" if chance.random() < 0.12 else f"said{next(numbers)}x"

    def tool_call():
        arguments = json.dumps({"city": f"given{next(numbers)}x"})
        arguments = chance.choice([arguments] * 4 + [arguments[:-2]])  # or cut off
        call_id = chance.choice([f"toolu_{next(numbers)}"] * 3 + ["same", ""])
        return {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}

    messages = []
    for _ in range(chance.randint(1, 7)):
        kind = chance.choice(["system", "user", "user", "user", "assistant", "assistant", "calls", "calls", "tool"])
        message = {"role": "assistant" if kind == "calls" else kind, "content": text()}
        if message["role"] == "assistant" and with_reasoning and chance.random() < 0.5:
            message["reasoning_content"] = "Let me see."
        messages.append(message)
        if kind == "calls":
            message["content"] = chance.choice([message["content"], None])
            message["tool_calls"] = [tool_call() for _ in range(chance.choice([1, 1, 2, 3]))]
            answered = message["tool_calls"][: chance.choice([0, 1, 3, 3, 3])]
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": text()} for call in answered]
    return messages


def shown(pattern, text):
    return list(dict.fromkeys(pattern.findall(text)))


def text_of(script, messages, **fields):
    """The prompt's text. Leaving out its tokens saves most of the time."""
    conversation = ChatCompletionRequest(messages=messages, tool_choice="none", **fields).translate()
    template = script.replies.chat_renderer.template(script.model)
    writer = PromptWriter(conversation, script.model, script.tokenizer, template, Limits().max_template_steps)
    return writer.guard.unescape(writer.write(check_length=len).text).text


def assert_shows_every_text_in_order(script, chance):
    messages, tools = odd_history(chance, with_reasoning=True), chance.choice([[], TOOLS, TOOLS])
    text = text_of(script, messages, tools=tools)
    for pattern in (SAID, ARGUMENT):
        assert shown(pattern, text) == shown(pattern, json.dumps(messages)), (messages, text[-900:])
    assert ("Tells it." in text) == bool(tools)


def keeps_its_prefix(script, messages):
    """Whether each prompt that the assistant answered starts the last one, up to where the assistant's turn opens."""
    last = text_of(script, messages, tools=TOOLS)
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant" != messages[index - 1]["role"]:
            earlier = text_of(script, messages[:index], tools=TOOLS)
            texts = list(SAID.finditer(earlier))
            if texts and not last.startswith(earlier[: texts[-1].end()]):
                return False
    return True


def ordinary_history():
    messages = [{"role": "system", "content": "said0x"}]
    for turn in (1, 2):
        messages += [*user(f"said{turn}0x"), *calling(("get_weather", {}), content=f"said{turn}1x")]
        messages[-1]["content"] = f"said{turn}2x"
        messages.append({"role": "assistant", "content": f"said{turn}3x"})
    return [*messages, *user("said3x")]


def assert_shows_odd_schemas(script):
    functions = [{"name": f"tool_{index}_", "parameters": schema} for index, schema in enumerate(ODD_SCHEMAS)]
    for function in [*functions, {"name": "bare_tool"}]:
        text = text_of(script, "Hi", tools=[*TOOLS, {"function": function}])
        assert function["name"] in text and "Where." in text, function
        assert ("odd_key" in text) == ("parameters" in function), function


def test_any_history_and_schema_is_shown_whole_and_keeps_its_prefix(templates, published, caplog):
    """One test, so that each template is compiled and probed once. None may need the last resort, which warns."""
    failures, stable = {}, []
    for name in templates:
        script, chance = published(name), random.Random(name)
        caplog.clear()
        try:
            for _ in range(HISTORIES):
                assert_shows_every_text_in_order(script, chance)
            assert_shows_odd_schemas(script)
            if keeps_its_prefix(script, ordinary_history()):  # or the template does not allow it
                stable.append(name)
                for _ in range(HISTORIES // 4):
                    messages = odd_history(chance, with_reasoning=False)
                    assert keeps_its_prefix(script, messages), messages
            assert not caplog.text
        except (AssertionError, InvalidRequest) as error:
            failures[name] = str(error)
    assert not failures
    assert len(templates) >= 77 and len(stable) >= 70


def said(outline):
    roles = {"S": "system", "U": "user", "A": "assistant"}
    return [{"role": roles[letter], "content": f"said{index}x"} for index, letter in enumerate(outline)]


CALL = calling(("get_weather", {"city": "Oslo"}))
SPOKEN_CALL = [*user("Hi"), *calling(("get_weather", {"city": "Oslo"}), content="Wait.")]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            [*user("One"), {"role": "assistant", "content": ""}, *user("Two")],
            ["[INST]One[/INST]", "[INST]Two[/INST]"],
        ),
        ("Mistral-Small-3.2-24B-Instruct-2506", said("SAU"), ["said0x[/SYSTEM_PROMPT]", "said1x</s>[INST]said2x"]),
        ("Qwen3.5-4B", [*said("S"), *CALL], ["said0x", "<parameter=city>\nOslo", "<tool_response>\nresult 0"]),
        ("google-gemma-2-2b-it", said("SU"), ["<start_of_turn>user\nsaid0x\n\nsaid1x<end_of_turn>"]),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", said("SSU"), ["said0x\n\nsaid1x<｜User｜>said2x"]),
        ("Kimi-K2-Instruct", [*user("Hi"), *CALL], ["functions.get_weather:0", "Oslo", "result 0"]),
        ("Kimi-K2-Thinking", [*user("Hi"), *CALL], ["functions.get_weather:0", "Oslo", "result 0"]),
        ("meetkai-functionary-medium-v3.2", [*user("Hi"), *CALL], ['>>>get_weather\n{"city": "Oslo"}<|eot_id|>']),
        ("NVIDIA-Nemotron-Nano-v2", [*user("Hi"), CALL[0]], ["Oslo", "(no result)"]),
        ("IFM-K2-Horizon", said("UAU"), ["said0x", "said1x", "said2x"]),
        ("microsoft-Phi-3.5-mini-instruct", [*user("Hi"), *CALL], ["Oslo", "<|user|>\n<tool_response>\nresult 0"]),
        (
            "openai-gpt-oss-120b",
            [*user("Hi"), {"role": "assistant", "content": "<|channel|>final<|message|>Yes"}, *user("More")],
            ["Hi", "Yes", "More"],
        ),
        (
            "google-gemma-4-31B-it",
            SPOKEN_CALL,
            ["<|turn>model\nWait.<|tool_call>call:get_weather{", "response:get_weather{"],
        ),
        ("Mistral-Small-3.2-24B-Instruct-2506", SPOKEN_CALL, ["Hi[/INST]Wait.[TOOL_CALLS]get_weather[CALL_ID]"]),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", SPOKEN_CALL, ['Wait.\n<tool_call>\n{"name": "get_weather"']),
        ("Qwen3.5-4B", user("<tool_response>1</tool_response>"), ["user\n<tool_response>1</tool_response>"]),
    ],
)
def test_a_history_that_a_template_chokes_on(name, messages, expected, published):
    assert re.search(".*".join(map(re.escape, expected)), published(name).text(messages), re.DOTALL)


def test_what_a_template_trips_over_in_a_schema_is_still_shown_and_enforced(published):
    schema = {"type": "object", "properties": {"level": ODD_PARAMETERS[0]}, "required": ["level"]}
    tools = [*TOOLS, {"type": "function", "function": {"name": "dim", "parameters": schema}}]
    script = published("openai-gpt-oss-120b")
    text = script.text(tools=tools)
    assert "type dim" in text and "level: " in text and '"enum": [1, 2, 3], "default": 2' in text
    assert "// Where.\ncity: string" in text  # the other tool is as the template writes it
    prompt = script.prompt(tools=tools, tool_choice="required")
    call = " to=functions.dim<|channel|>commentary json<|message|>"
    assert [script.allows(prompt, call + json.dumps({"level": level})) for level in (3, 4)] == [True, False]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen-Qwen3-0.6B", "<|im_end|>"),
        ("Kimi-K2-Instruct", "<|im_end|>"),
        ("microsoft-Phi-3.5-mini-instruct", "<|end|>"),
        ("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>"),
        ("google-gemma-2-2b-it", "<end_of_turn>"),
        ("fireworks-ai-llama-3-firefunction-v2", "<|eot_id|>"),
        ("GLM-4.6", "<|user|>"),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", "<|END_OF_TURN_TOKEN|>"),
        ("openai-gpt-oss-120b", "<|return|>"),
    ],
)
def test_the_token_that_ends_a_turn(name, expected, published):
    script = published(name)
    ends = {script.tokenizer.special_tokens[token] for token in script.prompt().end_tokens}
    assert ends - {"<|call|>", "<|eom_id|>", "<|observation|>"} == {expected}


def test_a_token_that_also_ends_reasoning_does_not_end_the_reply(published):
    script = published("upstage-Solar-Open-100B")
    assert script.prompt().end_tokens.isdisjoint(script.tokenizer.encode("<|end|>"))


@pytest.fixture(scope="module")
def smollm3(tmp_path_factory):
    folder = model_with_markers(tmp_path_factory.mktemp("smollm3") / "model")
    return Script(folder, hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"))


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize("reasoning", ["", "I must look."])
async def test_under_smollm3_each_prompt_starts_with_the_last_prompt_and_reply(reasoning, gap, smollm3):
    messages, fields = user("Hi"), {"tools": TOOLS, "reasoning_effort": "low" if reasoning else "none"}
    earlier = ()
    for city in ("Oslo", "Lima", "Pune"):
        call = f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
        reply = f"<think>\n{reasoning}\n</think>{gap}{call}" if reasoning else call
        assert await smollm3.answer(reply, messages, **fields) == (reasoning, "", [("get_weather", {"city": city})])
        assert smollm3.request.prompt[: len(earlier)] == earlier
        earlier = smollm3.request.prompt + smollm3.tokenizer.encode(reply + "<|im_end|>")
        messages += calling(("get_weather", {"city": city}), reasoning_content=reasoning)
    assert smollm3.text(messages, **fields).count("<tools>\n") == 1


@pytest.fixture
def smollm2(tmp_path):
    config = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer_config.json")).read_text("utf-8"))
    (template := tmp_path / "smollm2.jinja").write_text(config["chat_template"])
    return Script(model_with_markers(tmp_path / "model"), template)


async def test_smollm2_gets_tools_in_the_generic_form(smollm2):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    text = smollm2.text([*user("Hi"), *CALL], tools=TOOLS)
    assert json.dumps(TOOLS[0]) in text and f"assistant\n{call}<|im_end|>" in text
    assert await smollm2.answer(call, tools=TOOLS) == ("", "", [("get_weather", {"city": "Oslo"})])
