"""The tool parsers, a file for each format in which models write tool calls.

To add a format, subclass `base.ToolParser` and list it here. `hermes.py` is the shortest example.
"""

from batching.text.parsers.tool_calls.gemma4 import Gemma4ToolParser
from batching.text.parsers.tool_calls.harmony import HarmonyToolParser
from batching.text.parsers.tool_calls.hermes import HermesToolParser
from batching.text.parsers.tool_calls.llama3 import Llama3ToolParser
from batching.text.parsers.tool_calls.mistral import MistralListToolParser, MistralToolParser
from batching.text.parsers.tool_calls.qwen_xml import QwenXmlToolParser

DEFAULT_TOOL_PARSER = HermesToolParser()
# A chat template gets the first whose signature matches what it writes.
TOOL_PARSERS = (
    HarmonyToolParser(),
    Gemma4ToolParser(),
    QwenXmlToolParser(),
    DEFAULT_TOOL_PARSER,
    MistralToolParser(),
    MistralListToolParser(),
    Llama3ToolParser(),
)
