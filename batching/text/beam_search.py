"""Beam search, scored as in transformers. A step is one ordinary request for each beam, found in the prefix cache."""

import heapq
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from batching.errors import InvalidRequest
from batching.settings import Sampling
from batching.text.merge import merge
from batching.types.request import Delta, EngineClient, Logprobs, Request

# Clients send the samplers among these unasked, and a search draws nothing.
_HARMLESS = {"stop", "temperature", "top_k", "top_p", "min_p"}


@dataclass(frozen=True, slots=True)
class _Beam:
    logprob: float
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]


def check_searchable(request: Request, sampling: Sampling) -> None:
    processors = sorted(sampling.model_dump(exclude_defaults=True).keys() - _HARMLESS)
    if processors or request.constraint:
        what = processors[0] if processors else "a format, a forced tool, a thinking budget, min_tokens or a ban"
        problem = f"Beams follow the model's own logprobs, so they cannot be used with {what}."
        raise InvalidRequest(f"use_beam_search: {problem}", "use_beam_search")


async def search(
    engine: EngineClient, request: Request, width: int, length_penalty: float, stops: Callable[[tuple[int, ...]], bool]
) -> AsyncGenerator[list[Delta], None]:
    """Yields an empty list after each step, and at last a delta for each of the best replies, the best first."""

    def score(beam: _Beam) -> float:
        return float(beam.logprob / len(beam.tokens) ** length_penalty)

    async def extend(beam: _Beam) -> AsyncGenerator[tuple[_Beam, Delta], None]:
        own = replace(step, prompt=request.prompt + beam.tokens, prompt_logprobs=None) if beam.tokens else step
        async with aclosing(engine.generate(own)) as deltas:
            delta = await anext(deltas)
        yield beam, delta

    room = request.model.context_tokens - len(request.prompt)
    limit = min(request.max_tokens or room, room)
    considered = width * max(2, 1 + len(request.end_tokens))  # so that enough go on, even if every beam could end
    shown, suppressed = request.top_logprobs or 0, request.model.suppressed_tokens
    alternatives = 2 * width + len(request.end_tokens) + len(suppressed)  # logprobs list the suppressed tokens too
    step = replace(request, max_tokens=1, top_logprobs=max(shown, alternatives))
    running, ended, first = [_Beam(0.0, (), ())], list[_Beam](), None
    while running and (len(ended) < width or score(running[0]) > score(ended[-1])):
        async with aclosing(merge([extend(beam) for beam in running])) as results:
            extended = [result async for result in results]
        first = first or extended[0][1]
        candidates = (
            (beam.logprob + logprob, token, logprob, beam, delta.logprobs[0].top)
            for beam, delta in extended
            for token, logprob in delta.logprobs[0].top
            if token not in suppressed
        )
        running = []
        for place, best in enumerate(heapq.nlargest(considered, candidates, key=lambda each: each[0])):
            total, token, logprob, beam, top = best
            beam = _Beam(total, (*beam.tokens, token), (*beam.logprobs, Logprobs(logprob, top[:shown])))
            if token not in request.end_tokens and len(beam.tokens) < limit and not stops(beam.tokens):
                running.append(beam)
            elif place < width:
                ended.append(beam)
            if len(running) == width:
                break
        ended = heapq.nlargest(width, ended, key=score)
        yield []
    assert first
    replies = [replace(first, tokens=beam.tokens, logprobs=beam.logprobs, finish="length") for beam in ended]
    yield [replace(each, finish="stop") if each.tokens[-1] in request.end_tokens else each for each in replies]
