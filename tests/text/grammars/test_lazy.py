"""The lazy grammar against the tool calls that chat templates write."""

import pytest
from tokenizers import Tokenizer

from benchmarks.templates import FORECAST, TOOLS, Trial
from tests.support.chat import Script, model_with_markers
from tests.support.files import ROOT

PUBLISHED = [
    "Qwen3-Coder",
    "GLM-4.6",
    "LFM2.5-8B-A1B",
    "Apertus-8B-Instruct",
    "moonshotai-Kimi-K2",
    "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai-DeepSeek-V3.2",
    "meetkai-functionary-medium-v3.2",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
]
REORDERED = ("get_forecast", {"zip": "10115", "hourly": True, "place": {"height": 1.5}, "city": "a <b> é"})
WRONG = [("get_forecast", {"city": "Oslo", "days": "many"}), ("get_forecast", {"days": 3})]


def is_allowed(prompt, tokens):
    """Whether no mask stands in the way. Each mask must be announced a step before, when it would need a wait."""
    matcher = prompt.lazy_grammar.new_matcher()
    was_announced = False
    for token in tokens:
        allowed = matcher.allowed_tokens()
        if allowed is not None:
            assert was_announced
            if not allowed >> token & 1:
                return False
        was_announced = matcher.needs_tokens
        matcher.advance(token)
    return not matcher.is_in_tool_call


def faults_of(path):
    plain = Trial(path)
    special = plain.with_markers()
    turns = [([REORDERED, ("get_time", {})], True), *(([wrong], False) for wrong in WRONG)]
    replies = [(special.reply(calls), is_valid) for calls, is_valid in turns]
    second_is_wrong = special.reply([FORECAST, WRONG[0]])
    if "many" in second_is_wrong:  # some templates have a turn for each call
        replies.append((second_is_wrong, False))

    faults = []
    for trial in (special, plain):
        prompt = trial.prompt(tools=TOOLS)
        faults += [
            reply for reply, is_valid in replies if is_allowed(prompt, trial.tokenizer.encode(reply)) != is_valid
        ]
    answer = special.reply([], content="It rains.")
    if special.prompt(tools=TOOLS, tool_choice="none").banned_tokens & set(special.tokenizer.encode(answer)):
        faults.append(answer)
    return faults


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "harmony", "llama3"])
def test_a_built_in_templates_calls_are_allowed_exactly_if_they_fit(name):
    assert not faults_of(ROOT / "templates" / f"{name}.jinja")


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_templates_calls_are_allowed_exactly_if_they_fit(name, llama_cpp):
    assert not faults_of(llama_cpp / "models" / "templates" / f"{name}.jinja")


def test_a_string_may_hold_an_added_token_that_is_only_text(tmp_path):
    folder = model_with_markers(tmp_path / "model")
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_tokens(["<div>"])
    vocabulary.save(str(folder / "tokenizer.json"))
    script = Script(folder, "chatml")
    prompt = script.prompt(tools=list(TOOLS))

    def allows(arguments):
        reply = f'<tool_call>\n{{"name": "get_forecast", "arguments": {arguments}}}\n</tool_call>'
        return is_allowed(prompt, script.tokenizer.encode(reply))

    assert allows('{"city": "<div>"}')
    assert not allows('{"city": "<div>", "days": <div>}')
    assert not allows('{"city": "</s>"}')


def test_a_schema_too_long_to_compile_in_a_step_is_enforced_too(scripts):
    script = scripts("chatml")
    schema = {"properties": {"zip": {"enum": [f"{number:05}" for number in range(3000)]}}}
    prompt = script.prompt(tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}])
    reply = '<tool_call>\n{"name": "f", "arguments": {"zip": "02999"}}\n</tool_call>'
    assert is_allowed(prompt, script.tokenizer.encode(reply))
    assert not is_allowed(prompt, script.tokenizer.encode(reply.replace("02999", "03000")))
