"""The many fields by which clients ask for structured output, read into one OutputFormat."""

from typing import Literal

from pydantic import Field

from batching.api.json_io import Json
from batching.errors import InvalidRequest
from batching.settings import Record
from batching.types.conversation import OutputFormat

_Schema = Json | str
ANY_OBJECT: Json = {"type": "object"}


class JsonSchemaResponseFormat(Record):
    """A JsonSchemaResponseFormat is OpenAI's wrapper around a schema, of which only the schema is read."""

    spec: Json = Field(ANY_OBJECT, alias="schema")


class ResponseFormat(Record):
    """A ResponseFormat is OpenAI's way to ask for JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaResponseFormat | None = None
    spec: Json | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    def requested_schema(self) -> Json | None:
        if self.type == "text":
            return None
        schema = self.json_schema.spec if self.json_schema else self.spec
        if self.type == "json_schema" and schema is None:
            raise InvalidRequest("response_format: The type json_schema needs `json_schema`.", "response_format")
        return schema or ANY_OBJECT


class StructuredOutputs(Record, extra="forbid"):
    """StructuredOutputs are vLLM's way to ask for JSON, a regex, a choice or a grammar."""

    spec: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None


class StructuredOutputFields(Record):
    """StructuredOutputFields are all the names under which a request may constrain its reply."""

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

    def _output_format(self, dialect_format: OutputFormat | None) -> OutputFormat | None:
        """The one format that these fields, and the dialect's own field, agree on."""
        outputs = self.structured_outputs
        response_schema = self.response_format.requested_schema() if self.response_format else None
        outputs_schema = ANY_OBJECT if outputs.json_object else outputs.spec
        candidates = (
            OutputFormat("json_schema", response_schema, "response_format"),
            OutputFormat("json_schema", outputs_schema, "structured_outputs"),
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
        requested = [candidate for candidate in candidates if candidate.spec]
        if dialect_format:
            requested.insert(0, dialect_format)
        if not requested:
            return None
        first, *others = requested
        for other in others:
            if (other.kind, other.spec) != (first.kind, first.spec):
                raise InvalidRequest(f"{other.field}: {first.field} asks for another format. Send one.", other.field)
        return first
