"""Splits the text of a reply into reasoning, text and tool calls, while it streams.

`detection.py` learns from a chat template which parsers its replies need. `output_parser.py` runs them: a reasoning
parser (`reasoning.py`) and then a tool parser (`tool_calls/`). Both read from and emit to one `ParserState`
(`state.py`), which is built on `scanner.py`.
"""

from batching.text.parsers.detection import detect_reasoning_parser, detect_tool_parser, detect_turn_markers
from batching.text.parsers.probe import Render
from batching.text.parsers.tool_calls.syntax import UnknownToolSyntax

__all__ = ["Render", "UnknownToolSyntax", "detect_reasoning_parser", "detect_tool_parser", "detect_turn_markers"]
