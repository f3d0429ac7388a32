"""The tools of a request, as the plain functions that chat templates know."""

from collections.abc import Iterable, Iterator

from pydantic import ConfigDict

from batching.api.common.message_parts import Tagged, tool
from batching.api.common.unknown_fields import log_ignored
from batching.api.responses import Json
from batching.types.conversation import Tool

# A custom tool takes free text, which the model writes as a function's one argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Offer(Tagged):
    model_config = ConfigDict(extra="allow")  # the answer repeats it
    needs = {"function": ("name",), "custom": ("name",), "namespace": ("name", "tools")}

    name: str = ""
    namespace: str | None = None
    description: str = ""
    parameters: Json | None = None
    format: Json = {}
    tools: list["Offer"] = []

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)

    def as_function(self) -> Tool:
        if self.type == "function":
            return tool(self.flat_name, self.description, self.parameters)
        grammar = self.format.get("definition")
        rule = f"\n\n`input` must fit this {self.format.get('syntax')} grammar:\n{grammar}" if grammar else ""
        return tool(self.flat_name, self.description + rule, _FREE_TEXT)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flattened(offers: Iterable[Offer], namespace: str | None = None) -> Iterator[Offer]:
    for offer in offers:
        if offer.type == "namespace":
            yield from flattened(offer.tools, offer.name)
        elif offer.type in ("function", "custom"):
            yield offer.model_copy(update={"namespace": namespace})
        else:
            log_ignored("hosted tool", offer.type)
