"""The prompts that `suffix` makes."""

import json

import pytest
from transformers import AutoTokenizer, CodeLlamaTokenizer

from batching.checkpoint.source import open_source
from batching.text.infill import infill_prompt
from batching.text.tokenizer import Tokenizer
from tests.support.files import variant
from tests.support.server import serve

PREFIX, SUFFIX = "def a(b):\n  ", "\n  return b"


def with_tokens(folder, names):
    """The tiny model, with its last tokens renamed."""
    made = json.loads((variant(folder) / "tokenizer.json").read_bytes())
    model, numbers = made["model"], range(384 - len(names), 384)
    model["vocab"] = {text: number for text, number in model["vocab"].items() if number not in numbers}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= model["vocab"].keys()]
    made["added_tokens"] = [each for each in made["added_tokens"] if each["id"] not in numbers]
    for number, name in zip(numbers, names, strict=True):
        model["vocab"][name] = number
        made["added_tokens"].append(made["added_tokens"][0] | {"id": number, "content": name})
    (folder / "tokenizer.json").write_text(json.dumps(made))
    return folder


@pytest.mark.parametrize(
    "published",
    [
        "<|fim_prefix|> {prefix} <|fim_suffix|> {suffix} <|fim_middle|>",
        "<fim_prefix> {prefix} <fim_suffix> {suffix} <fim_middle>",
        "[SUFFIX] {suffix} [PREFIX] {prefix}",
        "<｜fim▁begin｜> {prefix} <｜fim▁hole｜> {suffix} <｜fim▁end｜>",
    ],
)
def test_each_family_gets_its_published_form(published, tmp_path):
    folder = with_tokens(tmp_path / "m", [part for part in published.split() if "{" not in part])
    text = published.replace(" ", "").format(prefix=PREFIX, suffix=SUFFIX)
    tokens = infill_prompt(PREFIX, SUFFIX, Tokenizer(open_source(folder)), None).tokens
    assert list(tokens) == AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("suffix", ["a b", " a", "\na"])
def test_code_llama_gets_the_tokens_of_its_own_tokenizer(suffix, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    reference = CodeLlamaTokenizer({piece: number for number, piece in enumerate(pieces)}, [("▁", "a")])
    reference.save_pretrained(tmp_path)
    reference.backend_tokenizer.pre_tokenizer = None  # it puts a space before the suffix, against the published form
    prompt = infill_prompt("a b\n", suffix, Tokenizer(open_source(tmp_path)), None)
    assert list(prompt.tokens) == reference("a b\n", suffix=suffix)["input_ids"]
    assert reference.eot_id in prompt.end_tokens


def test_a_go_template_comes_first_and_a_middle_ends_as_a_file_does(tmp_path):
    folder = with_tokens(tmp_path / "m", ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    template = "{{ if .Suffix }}S{{ .Suffix }}P{{ .Prompt }}{{ else }}chat {{ .Prompt }}{{ end }}"
    with serve(folder, template=template) as server:
        asked = {"suffix": SUFFIX, "logit_bias": {"383": 100}, "extra_body": {"return_token_ids": True}}
        [choice] = server.complete(PREFIX, **asked).choices
    assert choice.prompt_token_ids == AutoTokenizer.from_pretrained(folder).encode(f"S{SUFFIX}P{PREFIX}")
    assert (choice.token_ids, choice.finish_reason) == ([383], "stop")
