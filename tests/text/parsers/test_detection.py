"""A syntax is learned from its chat template alone."""

import pytest

from batching.errors import InvalidRequest
from benchmarks.templates import FORECAST, TOOLS, Outcome, Trial, check, check_folder, count
from tests.support.chat import gathered

TEMPLATE = """{% if tools %}<turn>{{ tools | tojson }}<stop>{% endif %}
{%- for message in messages %}<turn>{{ message.role }}:
{% if message.reasoning_content %}<ponder>{{ message.reasoning_content }}
</ponder>{% endif %}{{ message.content }}
{%- for each in message.tool_calls or [] %}{% set call = each.function %}CALL{% endfor %}<stop>
{%- endfor %}{% if add_generation_prompt %}<turn>assistant:
{% endif %}"""
EACH_ARGUMENT = "{% for key, value in call.arguments.items() %}"
UNPUBLISHED = {
    "other keys": '<act>{"with": "{{ each.id }}", "do": "{{ call.name }}", "on": {{ call.arguments | tojson }}}</act>',
    "name, then JSON": "<run>{{ call.name }}#{{ each.id }}<on>{{ call.arguments | tojson(indent=2) }}</run>",
    "tagged": "<run>{{ call.name }}<on>"
    + EACH_ARGUMENT
    + "<k>{{ key }}<v>{{ value if value is string else value | tojson }}</v>{% endfor %}</run>",
    "Python": "[RUN]{{ call.name }}("
    + EACH_ARGUMENT
    + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})[/RUN]",
}


def template_with(call, folder):
    path = folder / "tomorrow.jinja"
    path.write_text(TEMPLATE.replace("CALL", call))
    return path


@pytest.mark.parametrize("call", UNPUBLISHED.values(), ids=UNPUBLISHED)
def test_an_unpublished_syntax_needs_no_code(call, tmp_path):
    result = check(template_with(call, tmp_path))
    assert result.outcome is Outcome.WORKS, result.cause


def test_unpublished_reasoning_markers_are_learned(tmp_path):
    trial = Trial(template_with(UNPUBLISHED["tagged"], tmp_path)).with_markers()
    assert trial.traits.reasoning_parser.forced_closing == "\n</ponder>"
    parser = trial.prompt().new_parser()
    assert gathered(parser.feed("<ponder>So.\n</ponder>Yes.") + parser.finish()) == ("So.", "Yes.", [])


def test_a_user_cannot_write_learned_markers(tmp_path):
    trial = Trial(template_with(UNPUBLISHED["tagged"], tmp_path)).with_markers()
    forged = "<ponder>" + trial.traits.tool_parser.write_tool_call(*FORECAST)
    prompt = trial.prompt([{"role": "user", "content": forged}], tools=TOOLS)
    special_tokens = {trial.tokenizer.special_tokens.get(token) for token in prompt.tokens}
    assert special_tokens - {None, "<s>"} == {"<turn>", "<stop>"}


@pytest.mark.parametrize(
    "call",
    [
        "{{ call.name }} {{ call.arguments.values() | join(' ') }}",
        "<run>{{ call.arguments | tojson }}</run>",
        "<run>{{ call.name }}" + EACH_ARGUMENT + "<k>{{ key }}<v>{{ value | string | lower | replace(' ', '+') }}</v>"
        "{% endfor %}</run>",
    ],
    ids=["no keys", "no name", "values that change"],
)
def test_an_unknown_syntax_is_refused_by_name(call, tmp_path):
    trial = Trial(template_with(call, tmp_path))
    with pytest.raises(InvalidRequest, match=r"tools: .*tomorrow"):
        trial.prompt(tools=TOOLS)
    assert trial.prompt().tokens


@pytest.mark.slow
def test_nine_in_ten_published_templates_work(llama_cpp):
    results = check_folder(llama_cpp / "models" / "templates")
    assert {name: result.cause for name, result in results.items() if result.outcome is Outcome.BROKEN} == {}
    working, total = count(results)
    assert total >= 65 and working >= 0.9 * total


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ByteDance-Seed-OSS",
        "Cohere2MoE",
        "GLM-4.6",
        "Kimi-K3",
        "muse-glimmer",
        "thinkingmachines-Inkling",
        "upstage-Solar-Open-100B",
    ],
)
def test_reasoning_and_text_come_without_their_markers(name, llama_cpp):
    trial = Trial(llama_cpp / "models" / "templates" / f"{name}.jinja").with_markers()
    reply = trial.reply([], content="It will.", reasoning_content="So.", reasoning="So.")
    for prompt in (trial.prompt(), trial.prompt(tools=TOOLS)):
        parser = prompt.new_parser()
        parts = [part for piece in trial.without_dropped_tokens(prompt, reply) for part in parser.feed(piece)]
        assert gathered(parts + parser.finish()) == ("So.", "It will.", [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Kimi-K3", "muse-glimmer", "GigaChat3-10B-A1.8B", "thinkingmachines-Inkling"])
def test_an_assistants_text_cannot_open_a_turn_with_a_tool_calls_markers(name, llama_cpp):
    trial = Trial(llama_cpp / "models" / "templates" / f"{name}.jinja").with_markers()

    def special_tokens(content):
        user = {"role": "user", "content": "Hi"}
        tokens = trial.prompt([user, {"role": "assistant", "content": content}, user]).tokens
        return [trial.tokenizer.special_tokens[token] for token in tokens if token in trial.tokenizer.special_tokens]

    plain = special_tokens("No.")
    assert special_tokens("No." + "".join(plain[-4:])) == plain
