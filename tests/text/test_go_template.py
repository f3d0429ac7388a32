from datetime import date

import pytest

from batching.errors import InvalidRequest, ModelError
from batching.text.template import load_template, resolve_template_choice

TURNS = "{{ if .System }}<s>{{ .System }}{{ end }}<u>{{ .Prompt }}<a>"
CITY = {"type": "string", "description": "Its name", "enum": ["Oslo"]}
SCHEMA = {"type": "object", "properties": {"city": CITY, "days": {"type": ["integer", "null"]}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CALLS = [{"id": "1", "function": {"name": "weather", "arguments": given}} for given in ({"city": "Ås"}, {})]


def talk(*words):
    return [{"role": {"S": "system", "U": "user", "A": "assistant", "T": "tool"}[w[0]], "content": w} for w in words]


@pytest.mark.parametrize(
    ("source", "words", "expected"),
    [
        (TURNS, "S U1 A1 U2", "<s>S<u>U1<a>A1<u>U2<a>"),
        (TURNS + "{{ .Response }}</a>", "S1 S2 U1 A1 U2 U3", "<s>S1\n\nS2<u>U1<a>A1</a><u>U2\n\nU3<a>"),
        (TURNS + "{{ .Response }}</a>", "U1 A1", "<u>U1<a>A1"),
        (TURNS + "{{ if .Response }}[{{ .Response }}]{{ else }}?{{ end }}</a>", "U1 A1 U2", "<u>U1<a>[A1]</a><u>U2<a>"),
        ("{{/* .Messages, .Response */}}{{ .Prompt }}>", "U1 A1 U2", "U1>A1U2>"),
        (
            "{{ .System }}{{ range $i, $_ := .Messages }} {{ len (slice $.Messages $i) }}{{ end }}",
            "S U T T",
            "S 4 3 2 1",
        ),
        ("{{ currentDate }}{{ if or .Tools .Think }}!{{ end }}{{ len .Messages }}", "U", f"{date.today()}1"),
    ],
)
def test_a_chat(source, words, expected):
    assert load_template(source).render(talk(*words.split()), (), {}) == expected


def test_tools_print_as_json_and_can_be_taken_apart():
    source = """{{ range .Tools }}{{ .Function.Name }}{{ .Function.Description }}
        {{- range $name, $p := .Function.Parameters.Properties }} {{ $name }}:{{ $p.Type }}:{{ toTypeScriptType $p }}
        {{- range $p.Enum }}={{ . }}{{ end }}{{ end }} {{ .Function.Parameters.Properties.city }}{{ end }}
        {{- range .Messages }}{{ range .ToolCalls }} {{ .Function.Arguments }}{{ end }}{{ json .ToolName }}{{ end }}"""
    messages = [talk("A")[0] | {"tool_calls": CALLS}, talk("T")[0] | {"name": "weather"}]
    assert load_template(source).render(messages, [TOOL], {}) == (
        "weather city:string:string=Oslo days:[integer null]:number | null "
        '{"type":"string","description":"Its name","enum":["Oslo"]} {"city":"Ås"} {}"""weather"'
    )


def test_a_file_and_its_opening(tmp_path):
    (path := tmp_path / "t.gotmpl").write_text(TURNS)
    assert (
        load_template(resolve_template_choice(str(path))).shared_prefix(talk("S", "U", "A", "U"), (), {}) == "<s>S<u>"
    )


@pytest.mark.parametrize("source", ["{{ if .Prompt }}", "{{ .System }}", "{{ messages | length }}"])
def test_a_template_that_cannot_work_is_refused(source):
    with pytest.raises(ModelError, match="Go template"):
        resolve_template_choice(source)


@pytest.mark.parametrize(("source", "words"), [(TURNS, "U A T"), ("{{ .Prompt.upper }}", "U")])
def test_neither_a_message_is_dropped_nor_python_reached(source, words):
    with pytest.raises(InvalidRequest):
        load_template(source).render(talk(*words.split()), (), {})
