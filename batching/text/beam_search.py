"""Beam search, scored as in transformers. A step is one ordinary request for each beam, found in the prefix cache."""

import heapq
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

from batching.errors import InvalidRequest
from batching.settings import Sampling
from batching.text.merge_streams import merge_streams
from batching.types.request import Delta, EngineClient, Logprobs, Request

# Clients send the samplers among these unasked, and a search samples nothing.
_HARMLESS_SETTINGS = {"stop", "temperature", "top_k", "top_p", "min_p"}


@dataclass(frozen=True, slots=True)
class _Beam:
    """A _Beam is one reply so far."""

    cumulative_logprob: float = 0.0
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()


class _Extension(NamedTuple):
    """An _Extension is a token that could follow a beam."""

    cumulative_logprob: float
    beam: _Beam
    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]

    def to_beam(self, reported_alternatives: int) -> _Beam:
        logprobs = Logprobs(self.logprob, self.alternatives[:reported_alternatives])
        return _Beam(self.cumulative_logprob, (*self.beam.tokens, self.token), (*self.beam.logprobs, logprobs))


def check_beam_search(request: Request, sampling: Sampling) -> None:
    """Raises InvalidRequest if the client has also asked for a logits processor or a constraint."""
    logits_processors = sorted(sampling.model_dump(exclude_defaults=True).keys() - _HARMLESS_SETTINGS)
    if logits_processors:
        conflict = logits_processors[0]
    elif request.constraint:
        conflict = "a format, a forced tool, a thinking budget, min_tokens or a ban"
    else:
        return
    problem = f"Beams follow the model's own logprobs, so they cannot be used with {conflict}."
    raise InvalidRequest(f"use_beam_search: {problem}", "use_beam_search")


async def beam_search(
    engine: EngineClient,
    request: Request,
    width: int,
    length_penalty: float,
    ends_early: Callable[[tuple[int, ...]], bool],
) -> AsyncGenerator[list[Delta], None]:
    """Yields an empty list after each step, and at last a delta for each of the best replies, the best first.

    `ends_early` says whether a beam's last token ends it although it is no end token, as by completing a stop string.
    """
    room_tokens = request.model.context_tokens - len(request.prompt)
    max_tokens = min(request.max_tokens or room_tokens, room_tokens)
    # Enough that `width` of them go on, even if every beam could end.
    extensions_per_step = width * max(2, 1 + len(request.end_tokens))
    suppressed_tokens = request.model.suppressed_tokens  # which logprobs list too
    needed_alternatives = 2 * width + len(request.end_tokens) + len(suppressed_tokens)
    reported_alternatives = request.top_logprobs or 0
    step_request = replace(request, max_tokens=1, top_logprobs=max(reported_alternatives, needed_alternatives))

    def score(beam: _Beam) -> float:
        return float(beam.cumulative_logprob / len(beam.tokens) ** length_penalty)

    def has_ended(beam: _Beam) -> bool:
        return beam.tokens[-1] in request.end_tokens or len(beam.tokens) >= max_tokens or ends_early(beam.tokens)

    running = [_Beam()]  # both lists have their best first
    ended: list[_Beam] = []
    first_delta: Delta | None = None  # which reports on the prompt
    while running and (len(ended) < width or score(running[0]) > score(ended[-1])):
        async with aclosing(merge_streams([_step(engine, step_request, beam) for beam in running])) as merged:
            results = [result async for result in merged]
        if first_delta is None:
            _, first_delta = results[0]

        extensions = _extensions(results, suppressed_tokens)
        best = heapq.nlargest(extensions_per_step, extensions, key=lambda extension: extension.cumulative_logprob)
        running = []
        for rank, extension in enumerate(best):
            beam = extension.to_beam(reported_alternatives)
            if not has_ended(beam):
                running.append(beam)
            elif rank < width:
                ended.append(beam)
            if len(running) == width:
                break
        ended = heapq.nlargest(width, ended, key=score)
        yield []

    assert first_delta
    yield [
        replace(
            first_delta,
            tokens=beam.tokens,
            logprobs=beam.logprobs,
            finish="stop" if beam.tokens[-1] in request.end_tokens else "length",
        )
        for beam in ended
    ]


async def _step(engine: EngineClient, request: Request, beam: _Beam) -> AsyncGenerator[tuple[_Beam, Delta], None]:
    """Yields the beam once, with the logprobs of what could follow it."""
    if beam.tokens:
        request = replace(request, prompt=request.prompt + beam.tokens, prompt_logprobs=None)
    async with aclosing(engine.generate(request)) as deltas:
        delta = await anext(deltas)
    yield beam, delta


def _extensions(results: Sequence[tuple[_Beam, Delta]], suppressed_tokens: frozenset[int]) -> Iterator[_Extension]:
    for beam, delta in results:
        alternatives = delta.logprobs[0].top
        for token, logprob in alternatives:
            if token not in suppressed_tokens:
                yield _Extension(beam.cumulative_logprob + logprob, beam, token, logprob, alternatives)
