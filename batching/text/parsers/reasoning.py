"""The marks around a model's thought, and the levels of effort."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


@dataclass(frozen=True, slots=True)
class ReasoningSyntax:
    opening: str
    closing: str
    specials: tuple[str, ...]  # the first tells that a template has this kind of thought
    gap: str = ""  # after the opening
    then: str = ""  # after the closing
    in_content: bool = False  # its templates take an earlier thought as part of the message's text

    def is_open(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)


_HARMONY_MARKS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>")
THINK = ReasoningSyntax("<think>", "</think>", ("<think>", "</think>"), "\n")
THOUGHTS = (
    ReasoningSyntax("<|channel|>analysis<|message|>", "<|end|>", _HARMONY_MARKS, then="<|start|>assistant"),
    ReasoningSyntax("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), "\n"),
    ReasoningSyntax("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"), in_content=True),
    THINK,
)


def nearest_effort(effort: str, known: Sequence[str]) -> str | None:
    """Of two that are as near, the higher. Only `none` becomes `none`."""
    if effort not in EFFORTS:
        return None
    choices = [level for level in reversed(known) if level != "none" or effort == "none"]
    return min(choices, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)
