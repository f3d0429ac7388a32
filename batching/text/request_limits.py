"""Admission control: the limits on one request, and on how much one tenant has in flight. Both come before any work."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from batching.errors import QueueFull
from batching.settings import Limits
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, RawPrompts


def check_limits(inputs: Conversation | RawPrompts, limits: Limits) -> None:
    """Raises InvalidRequest for a request that asks for more than the server's flags allow."""
    options = inputs.options
    limits.check("max_n", options.n, "choices", "n")
    limits.check("max_n", options.best_of or 0, "choices", "best_of")

    logprobs_field = "top_logprobs" if isinstance(inputs, Conversation) else "logprobs"
    limits.check("max_logprobs", options.top_logprobs or 0, "alternatives for a token", logprobs_field)
    limits.check("max_logprobs", options.prompt_logprobs or 0, "alternatives for a token", "prompt_logprobs")

    for field in ("stop", "dry_sequence_breakers"):
        if field in options.sampling.model_fields_set:  # the defaults are not the client's to answer for
            _check_strings(getattr(options.sampling, field), field, "max_stops", limits)
    _check_strings(options.banned_strings, "banned_strings", "max_banned_strings", limits)

    if options.format:
        limits.check("max_schema_size", _size_characters(options.format.spec), "characters", options.format.field)
    if isinstance(inputs, Conversation):
        limits.check("max_schema_size", _size_characters(inputs.tools), "characters", "tools")


def _check_strings(strings: Sequence[str], field: str, count_limit: str, limits: Limits) -> None:
    limits.check(count_limit, len(strings), "strings", field)
    limits.check("max_stop_length", max(map(len, strings), default=0), "characters in a string", field)


def _size_characters(spec: object) -> int:
    text = spec if isinstance(spec, str) else json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
    return len(text)


class ConcurrencyLimit:
    """A ConcurrencyLimit bounds each tenant's sequences in flight, so that one cannot fill the queue for the others."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._in_flight = Counter[str]()  # by tenant

    def admit(self, inputs: Conversation | RawPrompts) -> AbstractContextManager[None]:
        """Checks a request's limits, and reserves room for all the sequences that it will generate."""
        check_limits(inputs, self._limits)
        prompt_count = len(inputs.prompts) if isinstance(inputs, RawPrompts) else 1
        return self.reserve(prompt_count * inputs.options.sequences_per_prompt)

    @contextmanager
    def reserve(self, count: int) -> Iterator[None]:
        self._limits.check("max_queue", count, "choices or inputs")  # waiting would not help this request
        tenant = current_caller().tenant
        taken = self._in_flight[tenant]
        limit = self._limits.max_queue
        if taken + count > limit:
            problem = f"{taken:,} of your {limit:,} places (--max-queue) are taken."
            raise QueueFull(f"The queue is full: {problem} Try again.")
        self._in_flight[tenant] += count
        try:
            yield
        finally:
            self._in_flight[tenant] -= count
