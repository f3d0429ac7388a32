"""Turns the fixed texts of a learned syntax into grammar."""

import re

from batching.text.grammars.builder import OPTIONAL_WHITESPACE, GrammarBuilder
from batching.text.parsers.markers import ID, ID_PATTERN, is_marker, pieces

_QUOTED_WORD = re.compile(r'("[^"\s‹<>]+")')


def text_grammar(builder: GrammarBuilder, text: str) -> str:
    """The text, with any id in its slot, and with other whitespace or none in place of its own.

    The lexer takes the longest match and never goes back, so the literals are short. A quoted word stays whole, as
    it is in the JSON of a structured output that the model may write instead.
    """
    expressions: list[str] = []
    for index, part in enumerate(builder.split_at_tokens(text)):
        for piece in [part] if index % 2 else _lexemes(part):
            if piece == ID:
                expressions.append(f"/{ID_PATTERN}/")
            elif not piece.isspace():
                expressions.append(builder.literals(piece))
            elif expressions[-1:] != [OPTIONAL_WHITESPACE]:
                expressions.append(OPTIONAL_WHITESPACE)
    return " ".join(expressions)


def _lexemes(text: str) -> list[str]:
    lexemes: list[str] = []
    for index, part in enumerate(_QUOTED_WORD.split(text)):
        for piece in [part] if index % 2 else pieces(part):
            lexemes += re.findall(r"\w+|.", piece) if is_marker(piece) else [piece]
    return lexemes
