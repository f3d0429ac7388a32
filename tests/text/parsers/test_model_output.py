"""What models really write, in every syntax that the fault can occur in."""

import json
from functools import cache

import pytest

from batching.registry.paths import TEMPLATES
from batching.text.parsers.markdown import CodeTracker
from benchmarks.templates import Trial
from tests.support.chat import gathered

BUILT_IN = ["chatml", "qwen3.5", "gemma4", "llama3", "mistral", "harmony"]
PUBLISHED_TAGGED = ["Qwen3-Coder", "GLM-4.7-Flash", "MiniMax-M2", "deepseek-ai-DeepSeek-V3.2", "ByteDance-Seed-OSS"]
PUBLISHED_TAGGED += ["Kimi-K3"]
PUBLISHED = [*PUBLISHED_TAGGED, "Kimi-K2-Thinking", "LFM2.5-8B-A1B", "Cohere2MoE", "Apertus-8B-Instruct"]
PUBLISHED += ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "NVIDIA-Nemotron-Nano-v2"]

PROPERTIES = {
    "path": {"type": "string"},
    "content": {"type": "string"},
    "folders": {"type": "array", "items": {"type": "string"}},
    "options": {"type": "object"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
WRITE = ("write_file", {"path": "a.txt", "content": "hi"})


def tools(schema=SCHEMA):
    return ({"type": "function", "function": {"name": "write_file", "description": "-", "parameters": schema}},)


def templates(built_in, published):
    names = [*built_in, *(pytest.param(name, marks=pytest.mark.slow) for name in published)]
    return pytest.mark.parametrize("model", names, indirect=True)


every_syntax = templates(BUILT_IN, PUBLISHED)
tagged_syntaxes = templates(["qwen3.5"], PUBLISHED_TAGGED)


class Model:
    """A Model is a chat template, to which the tests give the text of replies."""

    def __init__(self, path):
        self.trial = Trial(path).with_markers()
        self.parser = self.trial.traits.tool_parser
        self.reasoning = self.trial.traits.reasoning_parser
        self.write = self.parser.write_tool_call

    def read(self, answer, *, schema=SCHEMA, in_reasoning=False, is_cut_off=False, **fields):
        """The result, which must be the same whole, by characters and streamed. A broken stream's call is left out."""
        reply = self.reasoning.opening + ("" if in_reasoning else self.reasoning.forced_closing) + answer
        results = []
        for pieces, streams in (([reply], False), (reply, False), (reply, True)):
            parser = self.trial.prompt(tools=tools(schema), streams_tool_calls=streams, **fields).new_parser()
            parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish(is_cut_off=is_cut_off)
            reasoning, text, calls = gathered(parts)
            assert parser.has_broken_tool_call == any(arguments is None for _, arguments in calls)
            results.append((reasoning, text, [call for call in calls if call[1] is not None]))
        assert results[0] == results[1] == results[2]
        return results[0]

    def allows(self, reply, schema=SCHEMA):
        required = self.trial.prompt(tools=tools(schema), tool_choice="required")
        return self.trial.fits_grammar(required, reply) and self.lazily_allows(reply, schema)

    def lazily_allows(self, answer, schema=SCHEMA):
        """Whether the grammar of `auto` takes over, and leaves the model every token of this answer."""
        matcher = self.trial.prompt(tools=tools(schema)).lazy_grammar.new_matcher()
        took_over = False
        for token in self.trial.tokenizer.encode(self.reasoning.opening + self.reasoning.forced_closing + answer):
            allowed = matcher.allowed_tokens()
            if allowed is not None and not allowed >> token & 1:
                return False
            took_over |= allowed is not None
            matcher.advance(token)
        return took_over

    def with_raw_value(self, key, text):
        """A tool call in which the model wrote this text for an array or an object."""
        placeholder = {"array": ["?"], "object": {"?": 0}}[PROPERTIES[key]["type"]]
        return self.write("write_file", {"path": "a", key: placeholder}).replace(json.dumps(placeholder), text)


load_model = cache(Model)


@pytest.fixture
def model(request):
    folder = TEMPLATES if request.param in BUILT_IN else request.getfixturevalue("llama_cpp") / "models" / "templates"
    return load_model(folder / f"{request.param}.jinja")


@every_syntax
def test_a_written_tool_call_parses_back_and_opens_the_grammar(model):
    call = ("write_file", {"path": 'it\'s \\n "é"\n', "folders": ["a", "}]"], "options": {"a": None, "b": [1.5]}})
    reply = model.write(*call)
    assert model.read(reply) == ("", "", [call])
    assert model.allows(reply)


@templates(["chatml", "qwen3.5", "gemma4", "mistral"], PUBLISHED)
def test_tool_calls_end_reasoning_that_is_never_closed(model):
    call = model.write(*WRITE)
    assert model.read(f"I will write it.\n{call}\n", in_reasoning=True) == ("I will write it.", "", [WRITE])
    assert model.read(f"So.\n{call}\n{call}", in_reasoning=True) == ("So.", "", [WRITE, WRITE])


@templates(["chatml", "qwen3.5", "gemma4", "mistral"], PUBLISHED)
def test_a_tool_call_that_reasoning_only_drafts_is_reasoning(model):
    call, closing = model.write(*WRITE), model.reasoning.forced_closing
    for draft in (f"Perhaps {call}", f"{call} But no.", f"```\n{call}", call[: call.index("a.txt") + 2]):
        assert model.read(f"{draft}{closing}No.", in_reasoning=True) == (draft, "No.", [])
        assert model.read(draft + closing + call, in_reasoning=True) == (draft, "", [WRITE])
    assert model.read(f"{call} But no.", in_reasoning=True) == (f"{call} But no.", "", [])
    assert model.read(call, in_reasoning=True, is_cut_off=True) == (call, "", [])


@templates([name for name in BUILT_IN if name != "harmony"], [name for name in PUBLISHED if name != "Kimi-K3"])
@pytest.mark.parametrize("name", ["write_file", "example_function"])
def test_a_quoted_tool_call_is_text(model, name):
    call = model.write(name, WRITE[1])
    for text in (f"Like this:\n```xml\n{call}\n```\nSee?", f"~~~~\n```\n\n{call}\n~~~~", f"Write ``{call}`` for it."):
        assert model.read(text) == ("", text, [])


@templates(["chatml", "qwen3.5", "gemma4", "mistral"], PUBLISHED)
def test_a_tool_call_after_code_counts(model):
    for text in ("```py\nprint('```')\n```", "Run `ls`.", "Press the ` key.", "So:\n```\n{}```", "~~x~~ in ~/a"):
        assert model.read(f"{text}\n{model.write(*WRITE)}") == ("", text, [WRITE])


@every_syntax
def test_a_tool_that_may_not_be_called_is_never_called(model):
    long = {"path": "word" * 40}
    _, text, calls = model.read(model.write("example_function", long), allowed_tools=frozenset({"write_file"}))
    assert not calls and long["path"] in text
    _, text, calls = model.read(model.write("write_file", long), tool_choice="none")
    assert not calls and long["path"] in text


@templates(["chatml", "qwen3.5", "gemma4", "mistral", "harmony"], [])
def test_a_call_to_a_made_up_tool_reaches_the_client(model):
    assert model.read(model.write("made_up", {"path": "a"})) == ("", "", [("made_up", {"path": "a"})])


@templates(["llama3"], [])
def test_unmarked_json_is_a_call_only_to_a_declared_tool(model):
    answer = model.write("Alice", {"path": "a"})
    assert model.read(answer) == ("", answer, [])


@every_syntax
def test_a_tool_call_that_is_cut_off_is_not_runnable(model):
    call = ("write_file", {"path": "word " * 25, "content": "last"})
    reply = model.write(*call)
    prompt = model.trial.prompt(tools=tools(), streams_tool_calls=True)
    for end in range(len(reply)):
        for is_cut_off in (True, False):
            parser = prompt.new_parser()
            parts = parser.feed(model.reasoning.opening + model.reasoning.forced_closing + reply[:end])
            _, _, calls = gathered(parts + parser.finish(is_cut_off=is_cut_off))
            runnable = [each for each in calls if each[1] is not None]
            assert runnable in ([[]] if end <= reply.index("last") + 4 else [[], [call]])


@every_syntax
def test_a_key_that_comes_twice_is_ambiguous(model):
    reply = model.write("write_file", {"path": "a", "twice": "b"}).replace("twice", "path")
    assert model.read(reply)[2] == []


@tagged_syntaxes
@pytest.mark.parametrize("path", ["a.txt", "a" * 200])
@pytest.mark.parametrize("second_key", ["content", "unlisted"])
def test_a_missing_closing_tag_gives_no_wrong_tool_call(model, path, second_key):
    closing = model.parser.syntax.arguments.tags.value_closing
    whole = model.write("write_file", {"path": path, second_key: "hi"})
    without_first = whole.replace(closing, "\n", 1)
    without_last = "\n".join(whole.rsplit(closing, 1))
    for reply in (without_first, without_last, f"{without_last}\n{whole}"):
        _, text, calls = model.read(reply)
        assert not calls and path in text


@tagged_syntaxes
def test_a_string_may_quote_tags(model):
    tags = model.parser.syntax.arguments.tags
    closing = tags.value_closing.strip()
    mention = ("write_file", {"content": f"End each value with {closing} and go on.", "path": "a"})
    assert model.read(model.write(*mention)) == ("", "", [mention])
    assert model.allows(model.write(*mention))
    example = ("write_file", {"path": "a", "content": f"Call it so:\n{model.write('f', {'x': 1, 'y': 'z'})}\nDone."})
    assert model.read(model.write(*example)) == ("", "", [example])
    ambiguous = f"End with {closing}{tags.end}{model.parser.syntax.closing} and stop."
    assert model.read(model.write("write_file", {"path": ambiguous}))[2] == []


@tagged_syntaxes
def test_a_broken_tool_calls_strings_are_not_searched_for_others(model):
    example = model.write(*WRITE)
    assert model.read(model.write("write_file", {"content": f"{example}\n{example}", "path": "doc"}))[2] == []


@tagged_syntaxes
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("folders", "['src', 'docs']", ["src", "docs"]),
        ("folders", """["it's", 'a\\'"\\n\\xe9', 'True']""", ["it's", "a'\"\né", "True"]),
        ("options", "{'deep': True, 'limit': None}", {"deep": True, "limit": None}),
    ],
)
def test_pythons_literals_are_values(model, key, text, value):
    reply = model.with_raw_value(key, text)
    assert model.read(reply) == ("", "", [("write_file", {"path": "a", key: value})])
    assert model.allows(reply)


@tagged_syntaxes
def test_python_is_never_evaluated(model):
    for text in ("[open('a')]", "['a'] + ['b']", "['\\0']", "['a'", "[1 2 3]"):
        assert model.read(model.with_raw_value("folders", text))[2] == []


@templates(["qwen3.5"], ["Qwen3-Coder", "GLM-4.7-Flash", "ByteDance-Seed-OSS"])
@pytest.mark.parametrize("quote", "\"'")
def test_quotes_around_a_name_and_a_key_are_dropped(model, quote):
    reply = model.write(f"{quote}write_file{quote}", {f"{quote}path{quote}": "12"})
    assert model.read(reply) == ("", "", [("write_file", {"path": "12"})])
    assert model.lazily_allows(reply)


ADDRESS = {"type": "object", "properties": {"zip": {"type": "string"}, "floor": {"type": "integer"}}}


@tagged_syntaxes
@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "object", "properties": {"id": {"type": "integer"}}}, ADDRESS]},
        {"$ref": "#/$defs/address", "$defs": {"address": ADDRESS}},
        {"allOf": [{"$ref": "#/definitions/address"}], "definitions": {"address": ADDRESS}},
        {"properties": {"floor": {"type": "integer"}}, "additionalProperties": {"type": "string"}},
    ],
)
def test_types_are_found_below_the_schemas_root(model, schema):
    reply = model.write("write_file", {"zip": 10115, "floor": 3})
    assert model.read(reply, schema=schema)[2] == [("write_file", {"zip": "10115", "floor": 3})]


@every_syntax
def test_keys_may_hold_punctuation(model):
    arguments = {"dc:title": "a", "filter[name]": {"x:1": 2, "a.b": "c:d"}, "$top": 3}
    types = {"dc:title": "string", "filter[name]": "object", "$top": "integer"}
    inner = {"properties": {"x:1": {"type": "integer"}}}
    schema = {"type": "object", "properties": {key: inner | {"type": name} for key, name in types.items()}}
    reply = model.write("write_file", arguments)
    assert model.read(reply, schema=schema) == ("", "", [("write_file", arguments)])
    assert model.allows(reply, schema)


@templates(["chatml"], ["Qwen-Qwen2.5-7B-Instruct"])
def test_a_list_of_tool_calls_in_one_tag(model):
    call = {"name": WRITE[0], "arguments": WRITE[1]}
    assert model.read(f"<tool_call>\n{json.dumps([call, call])}\n</tool_call>") == ("", "", [WRITE, WRITE])
    assert model.read(f"<tool_call>{json.dumps(call)}\n{json.dumps(call)}</tool_call>") == ("", "", [WRITE, WRITE])
    misplaced_brace = f'<tool_call>{json.dumps(call)}, "folders": []}}</tool_call>'
    assert model.read(misplaced_brace) == ("", misplaced_brace, [])


@templates(["chatml"], [])
@pytest.mark.parametrize("head", ['"name": "write_file", "text": ', '"name": "write_file", "arguments": {"path": '])
def test_a_tool_call_that_a_broken_json_one_quotes_is_text(model, head):
    reply = f'<tool_call>{{{head}"Example: {model.write(*WRITE)}"}}</tool_call>'
    assert model.read(reply) == ("", reply, [])


@templates(["chatml"], [])
def test_arguments_that_are_encoded_twice_stream_only_if_they_are_json(model):
    arguments = json.dumps({"path": "a" * 200}) + "}"
    reply = f"<tool_call>{json.dumps({'name': 'write_file', 'arguments': arguments})}</tool_call>"
    assert model.read(reply) == ("", reply, [])


@tagged_syntaxes
def test_a_string_that_is_cut_off_after_it_quoted_a_calls_end_is_not_runnable(model):
    assert model.read(model.write(*WRITE) + "\nand then the file goes o", is_cut_off=True)[2] == []


@templates(["qwen3.5"], ["Qwen3-Coder", "MiniMax-M2"])
def test_a_whole_call_stands_if_only_tags_follow_it_before_the_cut(model):
    assert model.read(model.write(*WRITE), is_cut_off=True)[2] == [WRITE]


def test_code_is_tracked_alike_for_any_split():
    text = "a `b` ``c`d`` ~~\n~~~x\n```\n~~~\n`<e>\nf\n\ng ```h``` `i\n```\nj"
    by_characters = CodeTracker()
    for end, character in enumerate(text, start=1):
        by_characters.feed(character)
        whole = CodeTracker()
        whole.feed(text[:end])
        assert whole.is_in_code == by_characters.is_in_code
        if character.isalpha():
            assert whole.is_in_code == (character not in "ag")
