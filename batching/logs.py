"""The one way to warn once."""

import logging
from collections.abc import Hashable

_MOST_TOPICS = 1024  # or a request's invented fields could fill the disk


class WarnOnce:
    """A WarnOnce logs each warning the first time that it is given, for as long as its owner lives."""

    def __init__(self, log: logging.Logger, level: int = logging.WARNING) -> None:
        self._log = log
        self._level = level
        self._topics: set[Hashable] = set()

    def __call__(self, message: str, topic: Hashable | None = None) -> None:
        """Messages of one `topic` count as the same warning."""
        key = message if topic is None else topic
        if key in self._topics or len(self._topics) >= _MOST_TOPICS:
            return
        self._topics.add(key)
        self._log.log(self._level, "%s", message)

    def reset(self) -> None:
        """For when the cause has passed, so that its return is news."""
        self._topics.clear()
