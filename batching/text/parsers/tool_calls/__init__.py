"""The tool parsers.

`learning.py` derives a `ToolSyntax` (`syntax.py`) from a chat template, and `learned.py` parses, enforces and writes
any such syntax. A new way to write arguments is a file in `arguments/`. Only Harmony has a parser of its own.
"""

from batching.text.parsers.tool_calls.learned import LearnedToolParser
from batching.text.parsers.tool_calls.syntax import HERMES

DEFAULT_TOOL_PARSER = LearnedToolParser(HERMES)
