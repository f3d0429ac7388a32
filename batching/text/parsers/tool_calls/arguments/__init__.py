"""The forms in which models write a tool call's arguments, a file for each."""

from batching.text.parsers.tool_calls.arguments.bare_keys import BareKeyArguments
from batching.text.parsers.tool_calls.arguments.base import ArgumentForm
from batching.text.parsers.tool_calls.arguments.json_object import JsonArguments
from batching.text.parsers.tool_calls.arguments.python_call import PythonArguments
from batching.text.parsers.tool_calls.arguments.tagged import TaggedArguments

# A chat template gets the first that recognizes what it writes.
ARGUMENT_FORMS: tuple[type[ArgumentForm], ...] = (JsonArguments, PythonArguments, BareKeyArguments, TaggedArguments)
