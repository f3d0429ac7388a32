"""The many fields by which clients ask for structured output."""

from typing import Any, Literal

from pydantic import Field

from batching.errors import InvalidRequest
from batching.settings import Record
from batching.types.conversation import OutputFormat

_Schema = dict[str, Any] | str
_ANY_OBJECT = {"type": "object"}


class NamedSchema(Record):
    spec: dict[str, Any] = Field(_ANY_OBJECT, alias="schema")


class ResponseFormat(Record):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    spec: dict[str, Any] | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    def schema_asked(self) -> dict[str, Any] | None:
        given = self.json_schema.spec if self.json_schema else self.spec
        if self.type == "json_schema" and given is None:
            raise InvalidRequest("response_format: The type json_schema needs `json_schema`.", "response_format")
        return None if self.type == "text" else given or _ANY_OBJECT


class StructuredOutputs(Record, extra="forbid"):
    spec: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None


class FormatFields(Record):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    """GBNF or Lark."""
    json_schema: _Schema | None = None
    regex_pattern: str | None = None
    grammar: str | None = None
    grammar_string: str | None = None

    def _format(self, own: OutputFormat | None) -> OutputFormat | None:
        outputs = self.structured_outputs
        offered = (
            *([own] if own else []),
            OutputFormat(
                "json_schema", self.response_format and self.response_format.schema_asked(), "response_format"
            ),
            OutputFormat("json_schema", _ANY_OBJECT if outputs.json_object else outputs.spec, "structured_outputs"),
            OutputFormat("json_schema", self.guided_json, "guided_json"),
            OutputFormat("json_schema", self.json_schema, "json_schema"),
            OutputFormat("regex", outputs.regex, "structured_outputs"),
            OutputFormat("regex", self.guided_regex, "guided_regex"),
            OutputFormat("regex", self.regex_pattern, "regex_pattern"),
            OutputFormat("choice", outputs.choice, "structured_outputs"),
            OutputFormat("choice", self.guided_choice, "guided_choice"),
            OutputFormat("grammar", outputs.grammar, "structured_outputs"),
            OutputFormat("grammar", self.guided_grammar, "guided_grammar"),
            OutputFormat("grammar", self.grammar, "grammar"),
            OutputFormat("grammar", self.grammar_string, "grammar_string"),
        )
        # SillyTavern sends an empty one for none, and one grammar under two names.
        if not (asked := [each for each in offered if each.spec or each is own]):
            return None
        first, *others = asked
        for other in others:
            if (other.kind, other.spec) != (first.kind, first.spec):
                raise InvalidRequest(f"{other.field}: {first.field} asks for another format. Send one.", other.field)
        return first
