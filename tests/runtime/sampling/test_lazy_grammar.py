"""Tool calls and reasoning budgets through the real server, on a CPU whose steps overlap as a GPU's do."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from batching.runtime.sampling.logits_processors import LogitsProcessors
from batching.runtime.sampling.sampler import Sampler
from tests.support.chat import Script
from tests.support.direct import random_model
from tests.support.overlapping import OverlappingBackend
from tests.support.preferences import Preferences
from tests.support.server import serve
from tests.support.speculation import fates

PROPERTIES = {"city": {"type": "string"}, "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
DAYS = {"type": "object", "properties": {"days": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "strict": True, "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "plan", "parameters": DAYS}},
]
KELVIN = {"city": "Oslo", "unit": "kelvin"}
CELSIUS = {"city": "Oslo", "unit": "celsius"}


def call(arguments, name="weather"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"head_dim": 16, "num_hidden_layers": 1, "vocab_size": 400, "max_position_embeddings": 4096}
    folder = random_model(tmp_path_factory.mktemp("lazy"), "qwen3", **sizes)
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    vocabulary.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, backend=OverlappingBackend(), template="chatml") as server:
        yield server


@pytest.fixture
def prefer(folder, monkeypatch):
    """Takes the texts that the model would say, the likeliest first."""
    preferences = Preferences(monkeypatch)
    tokenizer = Script(folder, "chatml").tokenizer

    def prefer(*texts):
        preferences.replies = [tokenizer.encode(text) for text in texts]

    return prefer


def calls_of(choice):
    return [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls or []]


def ask(server, text="Hi", **fields):
    return server.chat(text, **{"tools": TOOLS, "max_tokens": 600} | fields).choices[0]


def test_each_call_fits_its_schema_and_the_text_around_is_free(server, prefer):
    pairs = [(KELVIN, KELVIN), (CELSIUS, KELVIN), (CELSIUS, CELSIUS)]
    prefer(*(f"In kelvin: {{\n{call(first)}\n{call(second)}" for first, second in pairs))
    choices = server.chat("Hi", tools=TOOLS, n=2).choices
    assert [calls_of(choice) for choice in choices] == [[("weather", CELSIUS)] * 2] * 2
    assert choices[0].message.content.strip() == "In kelvin: {"


def test_a_call_cannot_end_without_a_required_argument(server, prefer):
    head = '<tool_call>\n{"name": "weather", "arguments": {"unit": "celsius"'
    prefer(head, head + " }}\n</tool_call>", head + ' , "city": "Oslo"}}\n</tool_call>')
    assert calls_of(ask(server)) == [("weather", CELSIUS)]


@pytest.mark.parametrize("name", ["weather_2", "weathe"])
def test_an_undeclared_name_is_not_steered(server, prefer, name):
    prefer(call(KELVIN, name), call(CELSIUS, name), call(CELSIUS))
    assert calls_of(ask(server)) == [(name, KELVIN)]


@pytest.mark.parametrize(
    "quote",
    [
        "Such as " + call(KELVIN, "weather_2"),
        f"So:\n```xml\n{call(KELVIN)}\n```\nSee?",
        "Write `" + call(KELVIN).replace("\n", "") + "` for it.",
    ],
)
def test_quoted_syntax_is_not_steered(server, prefer, quote):
    prefer(quote, quote.replace("kelvin", "celsius"), call(CELSIUS))
    choice = ask(server)
    assert (choice.message.content, calls_of(choice)) == (quote, [])


def test_reasoning_may_muse_on_a_call_and_leave_a_fence_open(server, prefer):
    reasoning = f"Perhaps {call(KELVIN)}\n```"
    prefer(*(f"<think>\n{reasoning}\n</think>\n{call(arguments)}" for arguments in (KELVIN, CELSIUS)))
    choice = ask(server)
    assert (choice.message.reasoning_content, calls_of(choice)) == (reasoning, [("weather", CELSIUS)])


def test_a_call_in_reasoning_that_is_never_closed_fits_too(server, prefer):
    prefer(*(f"<think>\nI will look.\n{call(arguments)}" for arguments in (KELVIN, CELSIUS)))
    assert calls_of(ask(server)) == [("weather", CELSIUS)]


def test_text_outside_calls_gets_no_mask_and_waits_for_no_step(server, prefer, monkeypatch):
    events = []
    for owner, name in (Sampler, "_advance_constraints"), (LogitsProcessors, "_apply_masks"):
        monkeypatch.setattr(owner, name, lambda *_, name=name: events.append(name))
    text = 'The weather tool takes {"city": "Oslo"}, and a < b in <p>HTML</p>.'
    prefer(text)
    assert ask(server).message.content == text
    assert not events


def test_bans_that_leave_the_grammar_no_token_fail_no_request(server, prefer):
    prefer(call(KELVIN))
    tokens = server.http.post("/tokenize", json={"prompt": call(KELVIN)}).json()["tokens"]
    assert ask(server, extra_body={"allowed_token_ids": [*tokens, 2]}).finish_reason


def test_required_enforces_all_but_the_keyword_that_it_cannot(server, prefer):
    prefer("No.", call({"days": [1, "two"]}, "plan"), call({"days": [1, 2]}, "plan"))
    assert calls_of(ask(server, tool_choice="required")) == [("plan", {"days": [1, 2]})]


def test_none_keeps_the_prompt_and_has_the_model_answer_in_words(server, prefer):
    prefer(call(CELSIUS), "It is cold.")
    first = server.chat("Hi there", tools=TOOLS)
    second = server.chat("Hi there", tools=TOOLS, tool_choice="none")
    assert (second.choices[0].message.content, calls_of(second.choices[0])) == ("It is cold.", [])
    assert second.usage.prompt_tokens == first.usage.prompt_tokens
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16


@pytest.mark.parametrize(("mode", "expected"), [("auto", []), ("required", [("plan", {})])])
def test_only_an_allowed_tool_is_called(server, prefer, mode, expected):
    prefer(call(CELSIUS), call({}, "plan"))
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "plan"}}]}
    assert calls_of(ask(server, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})) == expected


@pytest.mark.parametrize(
    ("fields", "kept"), [({"thinking_token_budget": 4}, "\nxzx"), ({"reasoning_effort": "none"}, "\n")]
)
def test_reasoning_that_is_cut_is_closed_as_the_template_closes_it(server, prefer, fields, kept):
    prefer("<think>\nxzxzxzxz", f"<think>{kept}</think>Nonsense", f"<think>{kept}\n</think>\n\nFive.")
    fields = fields | {"chat_template_kwargs": {"enable_thinking": True}}  # or the prompt closes the reasoning
    assert ask(server, extra_body=fields).message.content == "Five."


def test_drafts_are_accepted_in_a_call_but_never_against_its_schema(folder, prefer, eager_drafts):
    city = "Llanfairpwllgwyngyllgogerychwyrndrobwllllantysiliogogogoch"
    wrong, right = (call(arguments | {"city": city}) for arguments in (KELVIN, CELSIUS))
    prefer(wrong, right)
    with serve(folder, backend=OverlappingBackend(), template="chatml", speculation="ngram") as server:
        with ThreadPoolExecutor(2) as pool:
            choices = list(pool.map(lambda text: ask(server, text), [wrong, f"Again: {wrong}"]))
        assert [calls_of(choice) for choice in choices] == [[("weather", CELSIUS | {"city": city})]] * 2
        assert fates(server)["accepted"] > 50 and fates(server)["rejected"]


def test_a_call_survives_preemption(folder, prefer):
    wrong, right = (call(arguments | {"city": "xz" * 60}) for arguments in (KELVIN, CELSIUS))
    prefer(wrong, right)
    tools = TOOLS[:1]
    prompt_tokens = len(Script(folder, "chatml").prompt(tools=tools).tokens)
    with serve(folder, backend=OverlappingBackend(), template="chatml", cache_tokens=prompt_tokens + 300) as server:
        choices = server.chat("Hi", tools=tools, n=3).choices
        assert server.scheduler.preemptions
    assert [calls_of(choice)[0][1]["unit"] for choice in choices] == ["celsius"] * 3


def test_a_lazy_grammar_can_be_pickled(folder):
    script = Script(folder, "chatml")
    matcher = pickle.loads(pickle.dumps(script.prompt(tools=TOOLS).lazy_grammar)).new_matcher()
    for token in script.tokenizer.encode(call(KELVIN).partition("kelvin")[0]):
        matcher.advance(token)
    allowed = {script.tokenizer.piece(token)[:1] for token in range(384) if matcher.allowed_tokens() >> token & 1}
    assert allowed == {b"c", b"f"}
