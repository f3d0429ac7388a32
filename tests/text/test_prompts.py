"""From messages to tokens, with an engine that only notes what it is asked."""

import json
from datetime import date

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from batching.errors import InvalidRequest, ModelError
from tests.support.files import ANSWERS, COUNT, MODELS, TINY, variant
from tests.support.prompts import TOKENIZER, request_for
from tests.support.server import serve, user

TALK = [
    {"role": "system", "content": "Be brief."},
    *user("Hi é"),
    {"role": "assistant", "content": "Yo"},
    *user("More"),
]


async def prompt_for(messages, folder=TINY, **settings):
    request = await request_for(folder, {"messages": messages}, **settings)
    return TOKENIZER.decode(request.prompt, skip_special_tokens=False)


def with_template(folder, template):
    return variant(folder / "model", tokenizer_config={"chat_template": template})


@pytest.mark.parametrize("name", ["tiny-fp16", "tiny-gptq"])
async def test_the_prompt_is_the_one_that_transformers_makes(name):
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": {}}}]
    arguments = {"city": "Tromsø <&>", "at": 1}

    def talk(given):
        call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": given}}
        return [
            *TALK,
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "cold"},
        ]

    expected = AutoTokenizer.from_pretrained(MODELS / name).apply_chat_template(
        talk(arguments), tools, add_generation_prompt=True
    )
    found = await request_for(MODELS / name, {"messages": talk(json.dumps(arguments)), "tools": tools})
    assert list(found.prompt) == expected["input_ids"]


async def test_other_forms_of_a_message_give_the_plain_prompt(tmp_path):
    folder = with_template(
        tmp_path, "{% for m in messages %}{{ m.role + ':' + m.content }}{{ 'tool_calls' in m }}{% endfor %}"
    )
    parts = [{"type": "text", "text": "Be brief."}]
    plain = [TALK[0], {"role": "assistant", "content": ""}]
    for assistant in ({}, {"content": None}, {"content": []}, {"content": "", "tool_calls": []}, {"tool_calls": None}):
        other = [{"role": "developer", "content": parts}, {"role": "assistant", **assistant}]
        assert (
            await prompt_for(other, folder) == await prompt_for(plain, folder) == "system:Be brief.Falseassistant:False"
        )


async def test_there_is_one_bos(tmp_path):
    folder, adding = (
        with_template(tmp_path, "{{ bos_token }}{{ messages[0].content }}"),
        Tokenizer.from_str(TOKENIZER.to_str()),
    )
    adding.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    adding.enable_truncation(3)
    adding.save(str(folder / "tokenizer.json"))
    text = "a longer text"
    for body in ({"messages": user(text)}, {"prompt": text}, {"prompt": f"<|endoftext|>{text}"}):
        assert (await request_for(folder, body)).prompt == (0, *TOKENIZER.encode(text).ids)
    assert (await prompt_for(user("x"), folder, template="chatml")).startswith("<|endoftext|><|im_start|>")
    assert (await request_for(folder, {"prompt": [5]})).prompt == (5,)


async def test_the_built_in_templates():
    assert await prompt_for(TALK, template="chatml") == await prompt_for(TALK)
    alpaca = "Be brief.\n\n### Instruction:\nHi é\n\n### Response:\nYo\n\n### Instruction:\nMore\n\n### Response:\n"
    assert await prompt_for(TALK, template="alpaca") == alpaca


async def test_a_model_without_a_template_gets_chatml_its_markers_and_a_warning(tmp_path, caplog):
    folder = with_template(tmp_path, None)
    assert await prompt_for(TALK, folder) == await prompt_for(TALK)
    assert "no chat template" in caplog.text
    with serve(folder) as server:
        assert server.chat("x", logit_bias={1: 100}, max_tokens=9).usage.completion_tokens == 1


def test_a_template_file_from_windows_with_its_own_stop_markers(tmp_path):
    source = '{# stop: [", four"] #}\n<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n\n'
    (tmp_path / "own.jinja").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    with serve(TINY, template=str(tmp_path / "own.jinja")) as server:
        assert server.say(COUNT, stop="never") == "one, two, three"


async def test_the_system_prompt_yields_to_a_system_message():
    assert await prompt_for(TALK[1:], system_prompt="Be brief.") == await prompt_for(TALK, system_prompt="Other.")


async def test_what_templates_may_call(tmp_path):
    named = [{"name": "default", "template": "{% generation %}{{ strftime_now('%Y-%m-%d') }}{% endgeneration %}"}]
    before = str(date.today())
    assert await prompt_for(TALK, with_template(tmp_path, named)) in (before, str(date.today()))


def test_a_template_that_raises_is_a_400_with_its_message(tmp_path):
    with serve(with_template(tmp_path, "{{ raise_exception('Roles must alternate') }}")) as server:
        response = server.post("chat/completions", messages=TALK)
    assert response.status_code == 400 and "Roles must alternate" in response.json()["error"]["message"]


async def test_templates_run_in_a_sandbox(tmp_path):
    with pytest.raises(InvalidRequest, match="unsafe"):
        await prompt_for(TALK, with_template(tmp_path, "{{ messages.__class__.__name__ }}"))


async def test_a_broken_template_is_reported_with_its_line(tmp_path):
    with pytest.raises(ModelError, match="line 2"):
        await prompt_for(TALK, with_template(tmp_path, "fine\n{% if %}"))


def test_each_of_several_end_tokens_ends_the_reply(tmp_path):
    with serve(variant(tmp_path / "m", generation_config={"eos_token_id": [70, 80]})) as server:
        for token in (2, 70, 80):
            answer = server.complete("x", logit_bias={token: 100})
            assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == (
                "",
                "stop",
                1,
            )
        assert server.complete("x", logit_bias={71: 100}).choices[0].finish_reason == "length"


async def test_tools_choose_the_tool_use_template_and_are_never_dropped_in_silence(tmp_path):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    folder, body = (
        with_template(tmp_path, named),
        {"messages": TALK, "tools": [{"function": {"name": name}} for name in "ab"]},
    )
    assert TOKENIZER.decode((await request_for(folder, body)).prompt) == "2"
    assert await prompt_for(TALK, folder) == "plain"
    prompt = TOKENIZER.decode((await request_for(folder, body, template="alpaca")).prompt)
    assert '<tools>\n{"function": {"name": "a"}}\n{"function": {"name": "b"}}\n</tools>' in prompt


@pytest.mark.parametrize("source", ["", "USER: {{ prompt }}"])
async def test_a_chosen_template_that_drops_the_messages_is_refused(source, tmp_path):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(ModelError, match="never reads `messages`"):
        await prompt_for(TALK, template=str(tmp_path / "t.jinja"))


def test_edited_files_take_effect_at_the_next_request(tmp_path):
    folder, template = variant(tmp_path / "m"), tmp_path / "t.jinja"
    template.write_text("{{ messages[0].content }}")
    with serve(folder, template=str(template)) as server:
        assert server.chat("a", max_tokens=1).usage.prompt_tokens == 1
        template.write_text("{{ messages[0].content }}<|im_end|>")
        assert server.chat("a", max_tokens=1).usage.prompt_tokens == 2
        (folder / "generation_config.json").write_text('{"eos_token_id": 70}')
        assert server.complete("x", logit_bias={70: 100}).usage.completion_tokens == 1


def test_a_folder_with_nulls_quoted_numbers_and_hidden_files(tmp_path):
    config = {"rope_theta": None, "rms_norm_eps": None, "max_position_embeddings": None, "hidden_size": "256"}
    folder = variant(tmp_path / "m", config=config, tokenizer_config={"added_tokens_decoder": None})
    (folder / "._model.safetensors").write_bytes(b"left by macOS")
    with serve(folder) as server:
        assert server.say(COUNT) == ANSWERS[COUNT]
