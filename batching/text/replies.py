"""The one call that a dialect makes. It owns the template, stop strings, `n` and usage."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from functools import lru_cache

from batching.errors import ContextOverflow, InvalidRequest, TimedOut, Unloaded
from batching.records import Generator, ModelInfo, Request, T, Weights
from batching.registry.source import open_source
from batching.settings import Sampling
from batching.text.detokenizer import Detokenizer
from batching.text.events import Conversation, Event, Finish, RawPrompts, Text, Usage
from batching.text.merge import merge
from batching.text.template import ChatTemplate, chosen_template, own_template
from batching.text.tokenizer import Tokenizer
from batching.watch.requests import RequestLog, RequestRecord

log = logging.getLogger(__name__)

_SEED_STRIDE = 0x9E3779B97F4A7C15  # between choices: seed 0's second choice must not be seed 1's first


@dataclass(frozen=True, slots=True)
class _Choice:
    request: Request
    detokenizer: Detokenizer
    counts_prompt: bool  # a prompt counts once, however many choices it has


class Replies:
    def __init__(self, engine: Generator, timeout_s: float) -> None:
        self.requests = RequestLog()
        self._engine = engine
        self._timeout_s = timeout_s
        self._tokenizer: Callable[[Weights], Tokenizer] = lru_cache(8)(
            lambda weights: Tokenizer(open_source(weights.path))
        )
        self._own_template: Callable[[Weights, bool], ChatTemplate] = lru_cache(16)(
            lambda weights, with_tools: own_template(open_source(weights.path), self._tokenizer(weights), with_tools)
        )

    async def reply(self, asked: Conversation | RawPrompts) -> AsyncGenerator[Event, None]:
        """Each choice's events end with one Finish. Closing the iterator aborts the work."""
        with self.requests.recording(asked.options.model) as record:
            model = await self._in_time(self._engine.describe(asked.options.model))
            record.model, record.known = model.name, True
            choices = await asyncio.to_thread(self._prepare, model, asked)
            record.choices = len(choices)
            record.prompt_tokens = sum(len(choice.request.prompt) for choice in choices if choice.counts_prompt)
            # One deadline for all choices: while some advance, the others may wait for a row.
            async with aclosing(merge([self._follow(*each, record) for each in enumerate(choices)])) as progress:
                while (events := await self._in_time(anext(progress, None))) is not None:
                    for event in events:
                        yield event

    async def prepare_for(self, name: str) -> None:
        """Read a model's tokenizer and template ahead of its first request."""
        model = await self._engine.describe(name)
        await asyncio.to_thread(self._tokenizer, model.weights)
        await asyncio.to_thread(self._template, model, with_tools=False)

    async def _in_time(self, awaited: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await awaited
        except TimeoutError:
            raise TimedOut(f"The request got nothing for {self._timeout_s:g} s (--timeout).") from None

    async def _follow(self, index: int, choice: _Choice, record: RequestRecord) -> AsyncGenerator[list[Event], None]:
        """The events of each delta, which may be none."""
        detokenizer = choice.detokenizer
        try:
            async with aclosing(self._engine.generate(choice.request)) as deltas:
                async for delta in deltas:
                    before = detokenizer.token_count
                    text, logprobs = detokenizer.feed(delta)
                    record.completion_tokens += detokenizer.token_count - before
                    if not before:
                        record.begin_choice(delta, choice.counts_prompt)
                    events: list[Event] = [Text(index, text, logprobs, _usage(record))] if text or logprobs else []
                    if detokenizer.finish:
                        break
                    yield events
        except Unloaded:
            if not record.completion_tokens:  # otherwise the other choices keep their text
                raise
            events = []
        # The work has stopped by now, however slow the reader is.
        record.finishes.append(reason := detokenizer.finish or "canceled")
        yield [*events, Finish(index, reason, _usage(record))]

    def _prepare(self, model: ModelInfo, asked: Conversation | RawPrompts) -> list[_Choice]:
        tokenizer, options = self._tokenizer(model.weights), asked.options
        sampling = Sampling.layered(options.sampling, model.settings)
        _check_ids(sampling.logit_bias, model, "logit_bias")
        if isinstance(asked, Conversation):
            template = self._template(model, bool(asked.tools))
            prompt, shared_tokens = _render(asked, model, template, tokenizer)
            prompts, markers = [prompt], template.stop
        else:
            prompts, markers, shared_tokens = [_encode(prompt, tokenizer) for prompt in asked.prompts], (), 0

        stops, end_tokens = sampling.stop + markers, model.end_tokens | tokenizer.end_tokens
        if options.ignore_eos:
            stops, end_tokens = sampling.stop, frozenset()

        seed = random.getrandbits(64) if options.seed is None else options.seed
        choices: list[_Choice] = []
        for prompt in prompts:
            if not prompt:
                raise InvalidRequest("prompt: It is empty.", "prompt")
            ContextOverflow.check(len(prompt), model.context_tokens)
            _check_ids(prompt, model, "prompt")
            for place in range(options.n):
                own_seed = (seed + len(choices) * _SEED_STRIDE) % (1 << 64)
                request = Request(
                    model,
                    prompt,
                    sampling,
                    own_seed,
                    options.max_tokens,
                    end_tokens,
                    options.top_logprobs,
                    shared_tokens,
                )
                detokenizer = Detokenizer(tokenizer, stops, mid_text=isinstance(asked, RawPrompts))
                choices.append(_Choice(request, detokenizer, counts_prompt=place == 0))
        return choices

    def _template(self, model: ModelInfo, with_tools: bool) -> ChatTemplate:
        choice = model.settings.template
        return chosen_template(choice) if choice else self._own_template(model.weights, with_tools)


def _usage(record: RequestRecord) -> Usage:
    return Usage(record.prompt_tokens, record.cached_tokens, record.completion_tokens)


def _render(
    asked: Conversation, model: ModelInfo, template: ChatTemplate, tokenizer: Tokenizer
) -> tuple[tuple[int, ...], int]:
    """The prompt, and about how many of its tokens come before the first user's words."""
    messages = asked.messages
    if model.settings.system_prompt and all(message["role"] != "system" for message in messages):
        messages = ({"role": "system", "content": model.settings.system_prompt}, *messages)
    start = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    turns = ({"role": role, "content": content} for role, content in model.opening_turns)
    messages = (*messages[:start], *turns, *messages[start:])
    text = template.render(messages, asked.tools, tokenizer.named_tokens)
    log.debug("Prompt for %s: %r", model.name, text)
    tokens = tokenizer.encode(text)
    opening = template.opening(messages, asked.tools, tokenizer.named_tokens)
    return tokens if template.is_models_own else tokenizer.opened(tokens), _shared_tokens(tokenizer, opening)


@lru_cache(maxsize=16)
def _shared_tokens(tokenizer: Tokenizer, opening: str) -> int:
    return max(0, len(tokenizer.encode(opening)) - 1)  # the last may merge with what follows


def _encode(prompt: str | tuple[int, ...], tokenizer: Tokenizer) -> tuple[int, ...]:
    log.debug("Prompt: %r", prompt)
    return tokenizer.opened(tokenizer.encode(prompt)) if isinstance(prompt, str) else prompt


def _check_ids(tokens: Iterable[int], model: ModelInfo, field: str) -> None:
    for token in tokens:
        if not 0 <= token < model.vocabulary:
            raise InvalidRequest(f"{field}: Token id {token} is outside 0 to {model.vocabulary - 1}.", field)
