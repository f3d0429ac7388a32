"""Reads a tool's JSON schema, for the syntaxes in which a value's text does not show its type."""

from batching.text.grammars.flatten import flatten, properties_of
from batching.types.conversation import JsonSchema


class Parameters:
    """Parameters are those of one tool, over all the alternatives that its schema has at its root."""

    def __init__(self, schema: JsonSchema) -> None:
        self._root = schema
        self._objects = flatten(schema, schema)
        self.keys = {key for each in self._objects for key in properties_of(each)}

    def alternatives(self, key: str) -> list[JsonSchema]:
        """The schemas that this argument may fit, each with at most one `type`."""
        if key in self.keys:
            schemas = [properties_of(each)[key] for each in self._objects if key in properties_of(each)]
        else:
            schemas = [each.get("additionalProperties") for each in self._objects]
        return flatten({"anyOf": schemas}, self._root)
