"""Ends a stream of text at a stop string, of which no part gets out."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped: str | None = None  # the string that did it
        self._stops = self._forms = stops  # each form is its stop string with the stand-ins so far
        self._sought = {stop: stop for stop in stops}
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that can no longer become part of a stop string."""
        if not self._stops:
            return text
        text = self._held + text
        # The first to be complete wins, as it would if the text came a character at a time.
        if found := [(place + len(form), place, form) for form in self._sought if (place := text.find(form)) >= 0]:
            _, place, form = min(found)
            self.stopped, self._held = self._sought[form], ""
            return text[:place]
        safe = min(_first_possible_start(text, form) for form in self._sought)
        self._held = text[safe:]
        return text[:safe]

    def mentions(self, text: str) -> bool:
        return any(text in stop for stop in self._stops)

    def let_stand(self, character: str, text: str) -> None:
        """From now on the character counts as this text."""
        self._forms = [form.replace(text, character) for form in self._forms]
        self._sought = dict(zip([*self._stops, *self._forms], [*self._stops] * 2, strict=True))

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def _first_possible_start(text: str, stop: str) -> int:
    place = max(0, len(text) - len(stop))
    while (place := text.find(stop[0], place)) >= 0:
        if stop.startswith(text[place:]):
            return place
        place += 1
    return len(text)
