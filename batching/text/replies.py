"""The one call that a dialect makes. Behind it lie the template, stop strings, `n` and usage."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import lru_cache

from batching.budget import Budget, Claim, request_memory
from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest, TimedOut
from batching.metrics.request_log import RequestLog
from batching.settings import ServerSettings
from batching.text.admission import ConcurrencyLimit, check_limits
from batching.text.chat.prompts import ChatPrompts
from batching.text.choices import Choices
from batching.text.grammars.formats import prepare
from batching.text.merge import merge
from batching.text.requests import RequestGroup, jobs_for
from batching.text.tokenizer import Tokenizer
from batching.text.watchdog import Watchdog
from batching.types.backend import T
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, Event, RawPrompts
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import EngineClient
from batching.vision.loader import ImageLoader, Preprocess


class Replies:
    def __init__(
        self,
        engine: EngineClient,
        settings: ServerSettings,
        preprocess: Preprocess | None = None,
        memory: Budget | None = None,
    ) -> None:
        self._memory = memory or request_memory(settings)
        self.requests = RequestLog()
        self.engine, self.limits, self.places = engine, settings, ConcurrencyLimit(settings)
        self._timeout_s = settings.timeout
        self.tokenizer: Callable[[ModelKey], Tokenizer] = lru_cache(8)(
            lambda weights: Tokenizer(open_source(weights.path))
        )
        self._images = ImageLoader(settings, preprocess)
        self.chat = ChatPrompts(self.tokenizer, settings)

    async def reply(self, asked: Conversation | RawPrompts) -> AsyncGenerator[Event, None]:
        """Each choice's events end with one Finish. Closing the iterator aborts the work."""
        with (
            self.requests.recording(asked.options.model) as record,
            self.places.admitting(asked),
            self.claim_memory() as memory,
        ):
            model = await self.in_time(self.engine.describe(asked.options.model))
            record.model, record.known = model.name, True
            if isinstance(asked, Conversation):
                await self.in_time(self._images.load(asked, model, memory))
            jobs = await self.in_time(asyncio.to_thread(self._jobs, asked, model))
            memory.take(sum(job.size_bytes for job in jobs))
            record.prompt_tokens = sum(len(job.prompt.tokens) for job in jobs)
            groups = [
                Choices(self.engine, job, place * job.options.n, record, memory) for place, job in enumerate(jobs)
            ]
            # One deadline for all choices: while some advance, the others may wait for a row.
            async with aclosing(merge([stream for group in groups for stream in group.streams()])) as progress:
                with self._watching() as watchdog:
                    while (events := await watchdog.watch(anext(progress, None))) is not None:
                        for event in events:
                            yield event

    async def prompt_tokens(self, asked: Conversation) -> tuple[int, ...]:
        """Loads no weights."""
        check_limits(asked, self.limits)
        model = await self.in_time(self.engine.describe(asked.options.model))
        with self.claim_memory() as memory:
            await self.in_time(self._images.load(asked, model, memory))
            return (await self.in_time(asyncio.to_thread(self.chat.render, asked, model, only_counted=True))).tokens

    def claim_memory(self) -> Claim:
        return self._memory.claim(current_caller().tenant)

    def close(self) -> None:
        self._images.close()

    async def prepare_for(self, name: str) -> None:
        """Read a model's tokenizer and template ahead of its first request."""
        model = await self.engine.describe(name)
        await asyncio.to_thread(self.tokenizer, model.weights)
        if not model.pooling:
            await asyncio.to_thread(self._prepared_tokenizer, model)
            await asyncio.to_thread(self.chat.template, model)

    async def in_time(self, awaited: Awaitable[T]) -> T:
        with self._watching() as watchdog:
            return await watchdog.watch(awaited)

    @contextmanager
    def _watching(self) -> Iterator[Watchdog]:
        try:
            with closing(Watchdog(self._timeout_s)) as watchdog:
                yield watchdog
        except TimeoutError:
            raise TimedOut(f"The request got nothing for {self._timeout_s:g} s (--timeout).") from None

    def _jobs(self, asked: Conversation | RawPrompts, model: ModelInfo) -> list[RequestGroup]:
        if model.pooling:
            problem = f"{model.name} is an embedding model, which writes no text. Use /v1/embeddings."
            raise InvalidRequest(f"model: {problem}", "model")
        return jobs_for(asked, model, self._prepared_tokenizer(model), self.chat, self.limits)

    def _prepared_tokenizer(self, model: ModelInfo) -> Tokenizer:
        """Indexing it for grammars holds the GIL for a second or so, which is best done before it has streams."""
        prepare(tokenizer := self.tokenizer(model.weights))
        return tokenizer
