"""Splits the text of a reply into reasoning, text and tool calls, while it streams.

`output_parser.py` is the entry point. It runs a reasoning parser (`reasoning.py`) and then a tool parser
(`tool_calls/`). Both read from and emit to one `ParserState` (`state.py`), which is built on `scanner.py`.
"""

from batching.text.parsers.detection import Render, UnknownToolSyntax, detect_reasoning_parser, detect_tool_parser

__all__ = ["Render", "UnknownToolSyntax", "detect_reasoning_parser", "detect_tool_parser"]
