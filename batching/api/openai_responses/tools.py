"""The tools of a Responses request, as the plain functions that chat templates know."""

from collections.abc import Iterable, Iterator

from pydantic import ConfigDict

from batching.api.common.tagged_record import TaggedRecord
from batching.api.common.tools import custom_tool, function_tool
from batching.api.common.unknown_fields import log_ignored
from batching.api.json_io import Json
from batching.types.conversation import Tool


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
        return custom_tool(self.qualified_name, self.description, self.format)

    def echo(self) -> Json:
        """As a response repeats it, with the fields that a request may leave out and a response may not."""
        given = self.model_dump(exclude_unset=True, exclude={"tools"})
        if self.type == "function":
            return {"parameters": None, "strict": False} | given
        if self.type == "namespace":
            return given | {"description": self.description, "tools": [tool.echo() for tool in self.tools]}
        return self.model_dump(exclude_unset=True)


def qualify_name(namespace: str | None, name: str) -> str:
    """The name under which the model sees a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten_namespaces(tools: Iterable[ResponsesTool], namespace: str | None = None) -> Iterator[ResponsesTool]:
    for tool in tools:
        if tool.type == "namespace":
            yield from flatten_namespaces(tool.tools, tool.name)
        elif tool.type in ("function", "custom"):
            yield tool.model_copy(update={"namespace": namespace or tool.namespace})
        else:
            log_ignored("hosted tool", tool.type)
