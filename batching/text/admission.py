"""What a request may ask for, and how much one tenant may have under way. Both are checked before any work."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from batching.errors import QueueFull
from batching.settings import Limits
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, RawPrompts


def check_limits(asked: Conversation | RawPrompts, limits: Limits) -> None:
    options, check = asked.options, limits.check
    check("max_n", options.n, "choices", "n")
    check("max_n", options.best_of or 0, "choices", "best_of")
    field = "top_logprobs" if isinstance(asked, Conversation) else "logprobs"
    check("max_logprobs", options.top_logprobs or 0, "alternatives for a token", field)
    check("max_logprobs", options.prompt_logprobs or 0, "alternatives for a token", "prompt_logprobs")
    for field, limit, texts in (
        ("stop", "max_stops", options.sampling.stop),
        ("dry_sequence_breakers", "max_stops", options.sampling.dry_sequence_breakers),
        ("banned_strings", "max_banned_strings", options.banned_strings),
    ):
        if field == "banned_strings" or field in options.sampling.model_fields_set:
            check(limit, len(texts), "strings", field)
            check("max_stop_length", max(map(len, texts), default=0), "characters in a string", field)
    if format := options.format:
        check("max_schema_size", _size(format.spec), "characters", format.field)
    if isinstance(asked, Conversation):
        check("max_schema_size", _size(asked.tools), "characters", "tools")


def _size(spec: object) -> int:
    return len(spec if isinstance(spec, str) else json.dumps(spec, ensure_ascii=False, separators=(",", ":")))


class ConcurrencyLimit:
    """Each tenant has its own, so that one cannot fill the queue for the others."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._taken = limits, Counter[str]()

    def admitting(self, asked: Conversation | RawPrompts) -> AbstractContextManager[None]:
        check_limits(asked, self._limits)
        prompts = len(asked.prompts) if isinstance(asked, RawPrompts) else 1
        return self.holding(prompts * (asked.options.best_of or asked.options.n))

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        self._limits.check("max_queue", count, "choices or inputs")  # waiting would not help this one
        tenant, most = current_caller().tenant, self._limits.max_queue
        if (taken := self._taken[tenant]) + count > most:
            raise QueueFull(f"The queue is full: {taken:,} of your {most:,} places (--max-queue) are taken. Try again.")
        self._taken[tenant] += count
        try:
            yield
        finally:
            self._taken[tenant] -= count
