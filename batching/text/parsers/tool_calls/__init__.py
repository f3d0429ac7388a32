"""The ways in which models write tool calls, a file for each."""

from batching.text.parsers.tool_calls.gemma4 import Gemma4
from batching.text.parsers.tool_calls.harmony import Harmony
from batching.text.parsers.tool_calls.hermes import Hermes
from batching.text.parsers.tool_calls.llama3 import Llama3
from batching.text.parsers.tool_calls.mistral import Mistral, MistralList
from batching.text.parsers.tool_calls.qwen_xml import QwenXml

HERMES = Hermes()
SYNTAXES = (Harmony(), Gemma4(), QwenXml(), HERMES, Mistral(), MistralList(), Llama3())
