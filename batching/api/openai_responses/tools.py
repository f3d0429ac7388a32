"""The tools of a Responses request, as the plain functions that chat templates know."""

from collections.abc import Iterable, Iterator

from pydantic import ConfigDict

from batching.api.common.message_parts import function_tool
from batching.api.common.tagged_record import TaggedRecord
from batching.api.common.unknown_fields import log_ignored
from batching.api.json_io import Json
from batching.types.conversation import Tool

# A custom tool takes free text, which the model writes as a function's one argument.
_FREE_TEXT_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponsesTool(TaggedRecord):
    """A ResponsesTool is a function, a custom tool, a namespace of tools, or a hosted tool, which is ignored."""

    model_config = ConfigDict(extra="allow")  # the response repeats it
    required_by_type = {"function": ("name",), "custom": ("name",), "namespace": ("name", "tools")}

    name: str = ""
    namespace: str | None = None
    description: str = ""
    parameters: Json | None = None
    format: Json = {}
    tools: list["ResponsesTool"] = []

    @property
    def qualified_name(self) -> str:
        return qualify_name(self.namespace, self.name)

    def as_function(self) -> Tool:
        if self.type == "function":
            return function_tool(self.qualified_name, self.description, self.parameters)
        description = self.description
        if grammar := self.format.get("definition"):
            description += f"\n\n`input` must fit this {self.format.get('syntax')} grammar:\n{grammar}"
        return function_tool(self.qualified_name, description, _FREE_TEXT_PARAMETERS)


def qualify_name(namespace: str | None, name: str) -> str:
    """The name under which the model sees a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten_namespaces(tools: Iterable[ResponsesTool], namespace: str | None = None) -> Iterator[ResponsesTool]:
    for tool in tools:
        if tool.type == "namespace":
            yield from flatten_namespaces(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield tool.model_copy(update={"namespace": namespace})
        else:
            log_ignored("hosted tool", tool.type)
