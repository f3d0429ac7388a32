"""The prompt as `echo` and `prompt_logprobs` report it."""

import math
from dataclasses import dataclass, replace

from batching.text.detokenizer import Detokenizer
from batching.text.input_processor import RequestGroup
from batching.types.conversation import ScoredToken
from batching.types.request import Delta, Logprobs

_FIRST_TOKEN_LOGPROBS = Logprobs(math.nan, ())  # nothing comes before it to predict it


@dataclass(frozen=True, slots=True)
class Echo:
    """An Echo is what each choice's first event repeats of the prompt."""

    text: str = ""
    logprobs: tuple[ScoredToken, ...] = ()  # these go before the reply's own
    prompt_logprobs: tuple[ScoredToken, ...] = ()  # and these into a field of their own


def build_echo(group: RequestGroup, first_delta: Delta) -> Echo:
    """It detokenizes the whole prompt, so it belongs on a worker thread."""
    echoed = group.echoed
    special_tokens = set(group.tokenizer.special_tokens.values())
    if isinstance(echoed, str):  # a BOS that the client did not write takes no room in its text
        special_tokens = {token for token in special_tokens if token in echoed}
    has_logprobs = group.requests[0].prompt_logprobs is not None
    logprobs = (_FIRST_TOKEN_LOGPROBS, *first_delta.prompt_logprobs) if has_logprobs else ()
    detokenizer = Detokenizer(group.tokenizer, (), mid_text=False, kept_special_tokens=special_tokens)
    decoded, scored_tokens = detokenizer.feed(Delta(group.prompt.tokens, logprobs, 0, "length"))

    prompt_logprobs = _with_alternatives(scored_tokens, group.options.prompt_logprobs)
    if echoed is None:
        return Echo(prompt_logprobs=prompt_logprobs)
    text = echoed if isinstance(echoed, str) else decoded
    return Echo(text, _with_alternatives(scored_tokens, group.options.top_logprobs), prompt_logprobs)


def _with_alternatives(scored_tokens: tuple[ScoredToken, ...], count: int | None) -> tuple[ScoredToken, ...]:
    """Each with only that many alternatives. A count of None asks for no logprobs at all."""
    if count is None:
        return ()
    return tuple(replace(token, top=token.top[:count]) for token in scored_tokens)
