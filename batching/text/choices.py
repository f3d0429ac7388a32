"""The replies to one prompt: sampled, the best of those sampled, or searched for."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from batching.budget import Claim
from batching.errors import Unloaded
from batching.metrics.request_log import RequestRecord
from batching.text.beam_search import search
from batching.text.echo import Echo, echo_of
from batching.text.merge import merge
from batching.text.requests import RequestGroup, logprob_bytes
from batching.types.conversation import Event, Finish, Text, ToolCall, Usage, Written
from batching.types.request import Delta, EngineClient

Progress = AsyncGenerator[list[Event], None]  # an empty list still shows that the work goes on


class Choices:
    def __init__(
        self, engine: EngineClient, job: RequestGroup, first_index: int, record: RequestRecord, memory: Claim
    ) -> None:
        self._engine, self._job, self._record, self._memory = engine, job, record, memory
        self._indexes = range(first_index, first_index + job.options.n)
        self._echo = Echo()
        self._prompt_is_over, self._prompt_is_computed = asyncio.Event(), False

    def streams(self) -> list[Progress]:
        job = self._job
        searches = job.options.beam_search and job.options.max_tokens != 0
        choices = [_Choice(job, self._indexes[0] + place, self._record) for place in range(len(job.requests))]
        self._record.choices += job.options.n if searches else len(choices)
        if searches:
            return [self._search(choices[: job.options.n])]
        sampled = [self._sample(place, choice) for place, choice in enumerate(choices)]
        return sampled if len(choices) == job.options.n else [self._best(choices, sampled)]

    async def _sample(self, place: int, choice: "_Choice") -> Progress:
        """The first computes the prompt. The others wait for that, and find it in the prefix cache."""
        if place:
            await self._prompt_is_over.wait()
        events: list[Event] = []
        try:
            if not place or self._prompt_is_computed:
                async with aclosing(self._engine.generate(self._job.requests[place])) as deltas:
                    async for delta in deltas:
                        if not self._prompt_is_computed:
                            delta = await self._begin(delta)
                        if delta.logprobs:  # as they come, since few replies reach their max_tokens
                            self._memory.take(logprob_bytes(len(delta.logprobs), len(delta.logprobs[0].top)))
                        written = choice.read(delta, self._echo)
                        if choice.has_ended:
                            events.append(written)
                            break
                        yield [written]
        except Unloaded:
            if not self._record.completion_tokens:  # otherwise the other choices keep their text
                raise
            self._prompt_is_over.set()
        # The work has stopped by now, however slow the reader is.
        yield [*events, choice.finish()]

    async def _begin(self, first: Delta) -> Delta:
        job = self._job
        self._record.begin_prompt(first)
        if job.echoed is not None or job.options.prompt_logprobs is not None:
            self._echo = await asyncio.to_thread(echo_of, job, first)
        self._prompt_is_computed = first.finish != "canceled"  # or the others would load the model again
        self._prompt_is_over.set()
        return Delta((), (), 0, "length") if job.options.max_tokens == 0 else first

    async def _best(self, choices: list["_Choice"], sampled: list[Progress]) -> Progress:
        held: dict[int, list[Event]] = defaultdict(list)
        async with aclosing(merge(sampled)) as progress:
            async for events in progress:
                held[events[0].choice] += events
                yield []
        ranked, usage = sorted(choices, key=lambda choice: -choice.score), _usage(self._record)
        for index, choice in zip(self._indexes, ranked, strict=False):
            yield [replace(event, choice=index, usage=usage) for event in held[choice.index]]

    async def _search(self, choices: list["_Choice"]) -> Progress:
        job = self._job
        reach = max((len(stop.encode(errors="replace")) for stop in job.stops), default=0)  # in tokens, at the most

        def stops(tokens: tuple[int, ...]) -> bool:
            tail = job.detokenizer()
            tail.feed(Delta(tokens[len(tokens) - min(reach, len(tokens)) :], (), 0, None))
            return tail.finish is not None

        steps = search(self._engine, job.requests[0], len(job.requests), job.options.length_penalty, stops)
        async with aclosing(steps):
            async for replies in steps:
                if replies:
                    await self._begin(replies[0])
                pairs = zip(choices, replies, strict=False)
                yield [event for choice, reply in pairs for event in (choice.read(reply, self._echo), choice.finish())]


class _Choice:
    """Turns one reply's deltas into events."""

    def __init__(self, job: RequestGroup, index: int, record: RequestRecord) -> None:
        self.index, self.has_ended = index, False
        self._job, self._record = job, record
        self._detokenizer, self._reader = job.detokenizer(), job.prompt.reader()
        self._tokens: list[int] = []
        self._logprob = 0.0
        self._has_begun = self._has_called = False

    @property
    def score(self) -> float:
        """As a beam's. One that an unload left without a token comes last."""
        return self._logprob / len(self._tokens) ** self._job.options.length_penalty if self._tokens else -float("inf")

    def read(self, delta: Delta, echo: Echo) -> Written:
        detokenizer = self._detokenizer
        text, scored = detokenizer.feed(delta)
        new = delta.tokens[: detokenizer.token_count - len(self._tokens)]
        self._tokens += new
        self._record.completion_tokens += len(new)
        parts = self._reader.feed(text)
        if detokenizer.finish:
            self.has_ended, parts = True, parts + self._reader.close(self._tokens)
        if delta.logprobs:
            self._logprob += sum(each.chosen for each in delta.logprobs[: len(new)])
            scored = (
                tuple(replace(each, offset=each.offset + len(echo.text)) for each in scored) if echo.text else scored
            )
        self._has_called = self._has_called or ToolCall in map(type, parts)
        if self._has_begun:
            return Written(self.index, tuple(parts), _usage(self._record), new, scored)
        self._has_begun, parts = True, [Text(echo.text), *parts] if echo.text else parts
        of_prompt = self._job.prompt.tokens, echo.prompt_logprobs
        return Written(self.index, tuple(parts), _usage(self._record), new, echo.logprobs + scored, *of_prompt)

    def finish(self) -> Finish:
        job, stop = self._job, self._detokenizer.stop_string
        self._record.finishes.append(reason := self._detokenizer.finish or "canceled")
        return Finish(
            self.index,
            "tool_calls" if self._has_called and reason == "stop" else reason,
            _usage(self._record),
            job.prompt.tokens,
            stop if stop in job.options.sampling.stop else None,
        )


def _usage(record: RequestRecord) -> Usage:
    return Usage(record.prompt_tokens, record.cached_tokens, record.completion_tokens)
