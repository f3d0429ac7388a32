"""The entry point that every API dialect calls: a conversation or raw prompts in, a stream of events out."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import lru_cache
from typing import TypeVar

from batching.budget import Budget, Claim, request_memory
from batching.checkpoint.source import open_source
from batching.errors import TimedOut
from batching.metrics.request_log import RequestLog, RequestRecord
from batching.settings import ServerSettings
from batching.text.chat.renderer import ChatRenderer
from batching.text.choice_generator import ChoiceGenerator, EventStream
from batching.text.grammars.formats import index_for_grammars
from batching.text.input_processor import RequestGroup, process_inputs
from batching.text.merge_streams import merge_streams
from batching.text.prompt_divergence import PromptScope, RecentPrompts
from batching.text.request_limits import ConcurrencyLimit, check_limits
from batching.text.tokenizer import Tokenizer
from batching.text.watchdog import Watchdog
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, Event, RawPrompts
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import EngineClient
from batching.vision.loader import ImageLoader, Preprocess

T = TypeVar("T")

_CACHED_TOKENIZERS = 8


class ReplyGenerator:
    """A ReplyGenerator takes each request through admission, input processing, the engine and output processing.

    It has the role of vLLM's AsyncLLM. It runs on the event loop, and leaves all that blocks to worker threads.
    """

    def __init__(
        self,
        engine: EngineClient,
        settings: ServerSettings,
        preprocess: Preprocess | None = None,
        memory: Budget | None = None,
    ) -> None:
        self.engine = engine
        self.limits = settings
        self.request_log = RequestLog()
        self.concurrency = ConcurrencyLimit(settings)
        self.tokenizer_for: Callable[[ModelKey], Tokenizer] = lru_cache(_CACHED_TOKENIZERS)(_load_tokenizer)
        self.chat_renderer = ChatRenderer(self.tokenizer_for, settings)
        self._image_loader = ImageLoader(settings, preprocess)
        self._recent_prompts = RecentPrompts()
        self._memory = memory or request_memory(settings)
        self._timeout_s = settings.timeout

    async def reply(self, inputs: Conversation | RawPrompts) -> AsyncGenerator[Event, None]:
        """Each choice's events end with one Finish. Closing the iterator aborts the work."""
        with (
            self.request_log.recording(inputs.options.model) as record,
            self.concurrency.admit(inputs),
            self.claim_memory() as memory,
        ):
            model = await self.with_timeout(self.engine.describe(inputs.options.model))
            record.model = model.name
            record.known = True

            if isinstance(inputs, Conversation) and inputs.has_images:
                await self.with_timeout(self._image_loader.load(inputs, model, memory))
            groups = await self.with_timeout(asyncio.to_thread(self._process_inputs, inputs, model, record))
            memory.take(sum(group.size_bytes for group in groups))
            record.prompt_tokens = sum(len(group.prompt.tokens) for group in groups)

            streams: list[EventStream] = []
            for group_index, group in enumerate(groups):
                first_choice = group_index * group.options.n
                streams += ChoiceGenerator(self.engine, group, first_choice, record, memory).streams()

            # One timeout serves all choices: while some advance, the others may wait for a row in the batch.
            async with aclosing(merge_streams(streams)) as merged:
                with self._watchdog() as watchdog:
                    while True:
                        events = await watchdog.watch(anext(merged, None))
                        if events is None:
                            return
                        for event in events:
                            yield event

    async def prompt_tokens(self, conversation: Conversation) -> tuple[int, ...]:
        """The tokens that this conversation's prompt would have. It loads no weights."""
        check_limits(conversation, self.limits)
        model = await self.with_timeout(self.engine.describe(conversation.options.model))
        with self.claim_memory() as memory:
            if conversation.has_images:
                await self.with_timeout(self._image_loader.load(conversation, model, memory))
            prompt = await self.with_timeout(
                asyncio.to_thread(self.chat_renderer.render, conversation, model, only_counted=True)
            )
            return prompt.tokens

    async def preload(self, name: str) -> None:
        """Reads a model's tokenizer and chat template ahead of its first request."""
        model = await self.engine.describe(name)
        await asyncio.to_thread(self._preload, model)

    def claim_memory(self) -> Claim:
        """An empty claim on the caller's share of --max-request-memory."""
        return self._memory.claim(current_caller().tenant)

    async def with_timeout(self, awaited: Awaitable[T]) -> T:
        """Raises TimedOut if the wait lasts longer than --timeout."""
        with self._watchdog() as watchdog:
            return await watchdog.watch(awaited)

    def close(self) -> None:
        self._image_loader.close()

    def _process_inputs(
        self, inputs: Conversation | RawPrompts, model: ModelInfo, record: RequestRecord
    ) -> list[RequestGroup]:
        groups = process_inputs(inputs, model, self.tokenizer_for, self.chat_renderer, self.limits)
        # A batch has no one position to report, and an infill's prompt parts from the last at the cursor by design.
        is_infill = isinstance(inputs, RawPrompts) and bool(inputs.suffix)
        if len(groups) == 1 and not is_infill:
            [group] = groups
            scope = PromptScope(model.name, group.requests[0].cache_scope)
            record.divergence = self._recent_prompts.add(scope, record.number, group.prompt, group.tokenizer)
        return groups

    def _preload(self, model: ModelInfo) -> None:
        tokenizer = self.tokenizer_for(model.weights)
        if not model.pooling:
            index_for_grammars(tokenizer)
            self.chat_renderer.template(model)

    @contextmanager
    def _watchdog(self) -> Iterator[Watchdog]:
        try:
            with closing(Watchdog(self._timeout_s)) as watchdog:
                yield watchdog
        except TimeoutError:
            raise TimedOut(f"The request got nothing for {self._timeout_s:g} s (--timeout).") from None


def _load_tokenizer(weights: ModelKey) -> Tokenizer:
    return Tokenizer(open_source(weights.path))
