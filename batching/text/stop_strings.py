"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """A StopFilter passes text on until a stop string comes. It holds back what may become one, so no part gets out."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.matched: str | None = None  # the stop string that ended the text
        self._stop_strings = stop_strings
        self._with_placeholders = stop_strings  # the same, as the placeholders so far spell them
        self._spellings = {stop: stop for stop in stop_strings}  # each spelling to look for, and its stop string
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that can no longer become part of a stop string."""
        if not self._stop_strings:
            return text
        text = self._held + text

        spans = []
        for spelling in self._spellings:
            start = text.find(spelling)
            if start >= 0:
                spans.append((start + len(spelling), start))
        if spans:
            end, start = min(spans)  # the first to be complete wins, as if the text came a character at a time
            self.matched = self._spellings[text[start:end]]
            self._held = ""
            return text[:start]

        safe_end = min(_start_of_partial_match(text, spelling) for spelling in self._spellings)
        self._held = text[safe_end:]
        return text[:safe_end]

    def mentions(self, text: str) -> bool:
        """Whether this text is part of any stop string."""
        return any(text in stop for stop in self._stop_strings)

    def add_placeholder(self, character: str, text: str) -> None:
        """From now on the character counts as this text."""
        self._with_placeholders = [stop.replace(text, character) for stop in self._with_placeholders]
        self._spellings = {stop: stop for stop in self._stop_strings}
        self._spellings.update(zip(self._with_placeholders, self._stop_strings, strict=True))

    def release(self) -> str:
        """What was held back, now that no more text will come."""
        held = self._held
        self._held = ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    """Where the tail begins that more text could turn into the stop string. Without one, the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
