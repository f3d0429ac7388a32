"""Gets the `n` choices for one prompt from the engine: by parallel sampling, by `best_of`, or by beam search."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from batching.budget import Claim
from batching.errors import Unloaded
from batching.metrics.request_log import RequestRecord
from batching.text.beam_search import beam_search
from batching.text.echo import Echo, build_echo
from batching.text.input_processor import RequestGroup, logprob_bytes
from batching.text.merge_streams import merge_streams
from batching.text.output_processor import OutputProcessor, current_usage
from batching.text.reply_decoder import ReplyDecoder
from batching.types.conversation import Event
from batching.types.request import Delta, EngineClient

EventStream = AsyncGenerator[list[Event], None]  # an empty list still shows the timeout that the work goes on


class ChoiceGenerator:
    """A ChoiceGenerator submits a RequestGroup's requests, and feeds each one's deltas to an OutputProcessor."""

    def __init__(
        self, engine: EngineClient, group: RequestGroup, first_choice: int, record: RequestRecord, memory: Claim
    ) -> None:
        self._engine = engine
        self._group = group
        self._first_choice = first_choice  # its index among the choices for all of the client's prompts
        self._record = record
        self._memory = memory
        self._echo = Echo()
        self._prefill_ended = asyncio.Event()
        self._prefill_succeeded = False

    def streams(self) -> list[EventStream]:
        """The streams that together hold all choices' events. The work starts when they are read."""
        group = self._group
        options = group.options
        uses_beam_search = options.beam_search and options.max_tokens != 0
        count = options.n if uses_beam_search else len(group.requests)
        processors = [OutputProcessor(group, self._first_choice + index, self._record) for index in range(count)]
        self._record.choices += count
        if uses_beam_search:
            return [self._beam_search(processors)]
        sampled = [self._sample(index, processor) for index, processor in enumerate(processors)]
        return sampled if count == options.n else [self._best_of(processors, sampled)]

    async def _sample(self, index: int, processor: OutputProcessor) -> EventStream:
        """The first request prefills the prompt. The others wait for that, and find it in the prefix cache."""
        if index > 0:
            await self._prefill_ended.wait()
            if not self._prefill_succeeded:  # a request would load the model again
                yield [processor.finish()]
                return

        last_events: list[Event] = []
        try:
            async with aclosing(self._engine.generate(self._group.requests[index])) as deltas:
                async for delta in deltas:
                    if not self._prefill_succeeded:
                        delta = await self._end_prefill(delta)
                    if delta.logprobs:  # counted as they come, since few replies reach their max_tokens
                        self._memory.take(logprob_bytes(len(delta.logprobs), len(delta.logprobs[0].top)))
                    event = processor.process(delta, self._echo)
                    if processor.has_ended:
                        last_events.append(event)
                        break
                    yield [event]
        except Unloaded:
            if not self._record.completion_tokens:  # otherwise the other choices keep their text
                raise
            self._prefill_ended.set()
        # These are yielded only now, so that the engine's work has stopped however slow the client is.
        yield [*last_events, processor.finish()]

    async def _end_prefill(self, first_delta: Delta) -> Delta:
        """Takes what the first delta says about the prompt, and returns what of it belongs to the reply."""
        group = self._group
        self._record.begin_prompt(first_delta)
        if group.echoed is not None or group.options.prompt_logprobs is not None:
            self._echo = await asyncio.to_thread(build_echo, group, first_delta)
        self._prefill_succeeded = first_delta.finish != "canceled"
        self._prefill_ended.set()
        if group.options.max_tokens == 0:
            return Delta((), (), 0, "length")
        return first_delta

    async def _best_of(self, processors: list[OutputProcessor], sampled: list[EventStream]) -> EventStream:
        """Holds back all events until every reply has ended, and then yields those of the best `n`."""
        events_by_choice: dict[int, list[Event]] = defaultdict(list)
        async with aclosing(merge_streams(sampled)) as merged:
            async for events in merged:
                events_by_choice[events[0].choice] += events
                yield []
        ranked = sorted(processors, key=lambda processor: -processor.score)
        usage = current_usage(self._record)
        for choice, processor in enumerate(ranked[: self._group.options.n], self._first_choice):
            yield [replace(event, choice=choice, usage=usage) for event in events_by_choice[processor.choice_index]]

    async def _beam_search(self, processors: list[OutputProcessor]) -> EventStream:
        group = self._group
        width = len(group.requests)
        ends_early = partial(_beam_ends_early, group)
        steps = beam_search(self._engine, group.requests[0], width, group.options.length_penalty, ends_early)
        async with aclosing(steps):
            async for replies in steps:  # empty until the search has ended
                if replies:
                    await self._end_prefill(replies[0])
                events: list[Event] = []
                for processor, reply in zip(processors, replies, strict=False):
                    events.append(processor.process(reply, self._echo))
                    events.append(processor.finish())
                yield events


def _beam_ends_early(group: RequestGroup, tokens: tuple[int, ...]) -> bool:
    """Whether the last token completes a loop or a stop string."""
    if group.find_loop_end(tokens, len(tokens) - 1):
        return True
    stop_strings = group.stop_strings + group.content_stop_strings
    # A token holds at least a byte.
    max_stop_tokens = max((len(stop.encode(errors="replace")) for stop in stop_strings), default=0)
    tail = tokens[max(0, len(tokens) - max_stop_tokens) :]
    detokenizer = replace(group, stop_strings=stop_strings).new_detokenizer()
    detokenizer.feed(Delta(tail, (), 0, None))
    if not detokenizer.finish:
        return False
    if detokenizer.stop_string in group.stop_strings:
        return True
    # Only the whole reply tells whether its tail is content.
    decoder = ReplyDecoder(group)
    decoder.feed_at_once(Delta(tokens, (), 0, None))
    return decoder.finish is not None
