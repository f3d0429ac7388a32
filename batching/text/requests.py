"""Turns what a dialect asks for into the engine's requests, or refuses it. Its functions block."""

import logging
import random
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from batching.errors import ContextOverflow, InvalidRequest
from batching.settings import Limits, Sampling
from batching.text.beam_search import check_searchable
from batching.text.chat.prompts import ChatPrompts
from batching.text.detokenizer import Detokenizer
from batching.text.dry_breakers import dry_breakers
from batching.text.grammars.formats import grammar_of
from batching.text.infill import infill
from batching.text.prompt import Prompt
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Conversation, Options, RawPrompts
from batching.types.model import ModelInfo
from batching.types.request import Constraint, Request

log = logging.getLogger(__name__)

_SEED_STRIDE = 0x9E3779B97F4A7C15  # between choices: seed 0's second choice must not be seed 1's first
BYTES_A_TOKEN, _BYTES_A_COPIED_TOKEN = 48, 8
_BYTES_A_LOGPROB = 512  # as the engine reports it, with its token's text, and in the answer


@dataclass(frozen=True, slots=True)
class RequestGroup:
    """One prompt, with all that its choices share."""

    prompt: Prompt
    options: Options
    requests: tuple[Request, ...]  # one for each reply to be sampled, or each beam
    tokenizer: Tokenizer
    stops: tuple[str, ...]
    shown_specials: Container[str]
    is_raw: bool
    echoed: str | tuple[int, ...] | None

    @property
    def size_bytes(self) -> int:
        """What it holds before any reply has a token. Each choice has a copy of the prompt, and repeats an echo."""
        tokens, alternatives = len(self.prompt.tokens), self.requests[0].prompt_logprobs
        held_bytes = tokens * (BYTES_A_TOKEN + _BYTES_A_COPIED_TOKEN * len(self.requests))
        return held_bytes if alternatives is None else held_bytes + self.options.n * logprob_bytes(tokens, alternatives)

    def detokenizer(self) -> Detokenizer:
        return Detokenizer(
            self.tokenizer,
            self.stops,
            mid_text=self.is_raw,
            shown=self.shown_specials,
            min_tokens=self.options.min_tokens,
        )


def logprob_bytes(tokens: int, alternatives: int) -> int:
    return tokens * (1 + alternatives) * _BYTES_A_LOGPROB


def jobs_for(
    asked: Conversation | RawPrompts, model: ModelInfo, tokenizer: Tokenizer, chat: ChatPrompts, limits: Limits
) -> list[RequestGroup]:
    options, is_raw = asked.options, isinstance(asked, RawPrompts)
    options = replace(
        options,
        max_tokens=model.settings.max_tokens if options.max_tokens is None else options.max_tokens,
        seed=model.settings.seed if options.seed is None else options.seed,
    )
    sampling, tries = Sampling.layered(options.sampling, model.settings), options.best_of or options.n
    if tries < options.n:
        raise InvalidRequest(f"best_of: It must be at least n, {options.n}.", "best_of")
    check_ids(sampling.logit_bias, model, "logit_bias")
    check_ids(options.stop_tokens, model, "stop_token_ids")
    check_ids(options.banned_tokens, model, "custom_token_bans")
    check_ids(options.allowed_tokens, model, "allowed_token_ids")
    breakers = dry_breakers(sampling, tokenizer)
    seed = random.getrandbits(64) if options.seed is None else options.seed
    specials = set(tokenizer.special_tokens.values())

    jobs: list[RequestGroup] = []
    for prompt, echoed in _prompts(asked, model, tokenizer, chat, limits):
        if not prompt.tokens:
            raise InvalidRequest("prompt: It is empty.", "prompt")
        ContextOverflow.check(len(prompt.tokens), model.context_tokens)
        check_ids(prompt.tokens, model, "prompt")
        end_tokens = model.end_tokens | tokenizer.end_tokens | prompt.end_tokens
        request = Request(
            model,
            prompt.tokens,
            sampling,
            seed,
            options.max_tokens,
            options.stop_tokens if options.ignore_eos else options.stop_tokens | end_tokens,
            options.top_logprobs if tries == options.n else options.top_logprobs or 0,  # the best go by their logprobs
            prompt.shared_tokens,
            _constraint(prompt, options, end_tokens, tokenizer),
            prompt.images,
            prompt.unsplit,
            dry_breakers=breakers,
            priority=options.priority,
            cache_salt=options.cache_salt,
        )
        if options.beam_search:
            check_searchable(request, options.sampling)
        places = range(len(jobs) * tries, (len(jobs) + 1) * tries)
        first, *others = (replace(request, seed=(seed + place * _SEED_STRIDE) % (1 << 64)) for place in places)
        wanted = options.prompt_logprobs, None if echoed is None else options.top_logprobs
        if counts := [count for count in wanted if count is not None]:
            max_tokens = 1 if options.max_tokens == 0 else options.max_tokens  # they come with the first token
            first = replace(first, prompt_logprobs=max(counts), max_tokens=max_tokens)
        stops = sampling.stop if options.ignore_eos else sampling.stop + prompt.markers
        shown = prompt.read_specials if options.skip_special_tokens else specials
        jobs.append(RequestGroup(prompt, options, (first, *others), tokenizer, stops, shown, is_raw, echoed))
    return jobs


def check_ids(tokens: Iterable[int], model: ModelInfo, field: str) -> None:
    for token in tokens:
        if not 0 <= token < model.vocabulary:
            raise InvalidRequest(f"{field}: Token id {token} is outside 0 to {model.vocabulary - 1}.", field)


def _prompts(
    asked: Conversation | RawPrompts, model: ModelInfo, tokenizer: Tokenizer, chat: ChatPrompts, limits: Limits
) -> Iterable[tuple[Prompt, str | tuple[int, ...] | None]]:
    """Each with what its replies are to echo."""
    if isinstance(asked, Conversation):
        yield chat.render(asked, model), None
        return
    if asked.echo and asked.suffix:
        raise InvalidRequest("echo: It cannot be used with a suffix.", "echo")
    if asked.kept_tokens and asked.suffix:
        raise InvalidRequest("truncate_prompt_tokens: It cannot be used with a suffix.", "truncate_prompt_tokens")
    grammar = grammar_of(asked.options.format, tokenizer) if asked.options.format else None
    for given in asked.prompts:
        text = given + asked.suffix if isinstance(given, str) else asked.suffix
        if asked.kept_tokens:
            limits.check("max_counted_size", len(text), "characters in a prompt that is to be cut", "prompt")
        else:
            tokenizer.check_reach(text, model.context_tokens)
        log.debug("Prompt: %r", given)
        if asked.suffix:
            prompt = infill(given, asked.suffix, tokenizer, chat.template(model) if model.settings.template else None)
        elif isinstance(given, str):
            prompt = Prompt(tokenizer.opened(tokenizer.encode(given)) if asked.adds_bos else tokenizer.encode(given))
        else:
            prompt = Prompt(given)
        kept = _kept_tokens(asked, model)
        if 0 < kept < len(prompt.tokens):
            prompt = Prompt(prompt.tokens[-kept:])
            given = prompt.tokens
        yield replace(prompt, grammar=grammar), given if asked.echo else None


def _kept_tokens(asked: RawPrompts, model: ModelInfo) -> int:
    if asked.kept_tokens >= 0:
        return asked.kept_tokens
    return max(1, model.context_tokens - (asked.options.max_tokens or 1))


def _constraint(
    prompt: Prompt, options: Options, end_tokens: frozenset[int], tokenizer: Tokenizer
) -> Constraint | None:
    """None if there is nothing to enforce."""
    # A word has other tokens after a space.
    banned = {tokenizer.encode(form) for text in options.banned_strings if text for form in (text, " " + text.lstrip())}
    banned |= {(token,) for token in options.banned_tokens.union(end_tokens if options.ban_end_tokens else ())}
    has_budget = prompt.thinking and prompt.thinking.budget_tokens is not None
    if prompt.grammar or has_budget or options.min_tokens or banned or options.allowed_tokens:
        runs = tuple(sorted(filter(None, banned)))
        return Constraint(prompt.grammar, prompt.thinking, options.min_tokens, runs, options.allowed_tokens)
    return None
