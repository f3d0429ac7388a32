"""A prompt as its replies report it: its text and its logprobs. This blocks."""

import math
from dataclasses import dataclass, replace

from batching.text.detokenizer import Detokenizer
from batching.text.requests import RequestGroup
from batching.types.conversation import ScoredToken
from batching.types.request import Delta, Logprobs

_UNPREDICTED = Logprobs(math.nan, ())  # nothing comes before the first token


@dataclass(frozen=True, slots=True)
class Echo:
    text: str = ""
    logprobs: tuple[ScoredToken, ...] = ()  # these go before the reply's own
    prompt_logprobs: tuple[ScoredToken, ...] = ()  # and these beside them


def echo_of(job: RequestGroup, first: Delta) -> Echo:
    given, options = job.echoed, job.options
    # A BOS that the client did not write takes no room in its text.
    shown = {text for text in job.tokenizer.special_tokens.values() if not isinstance(given, str) or text in given}
    logprobs = () if job.requests[0].prompt_logprobs is None else (_UNPREDICTED, *first.prompt_logprobs)
    detokenizer = Detokenizer(job.tokenizer, (), mid_text=False, shown=shown)
    text, scored = detokenizer.feed(Delta(job.prompt.tokens, logprobs, 0, "length"))

    def cut(alternatives: int | None) -> tuple[ScoredToken, ...]:
        return () if alternatives is None else tuple(replace(each, top=each.top[:alternatives]) for each in scored)

    if given is None:
        return Echo(prompt_logprobs=cut(options.prompt_logprobs))
    return Echo(given if isinstance(given, str) else text, cut(options.top_logprobs), cut(options.prompt_logprobs))
