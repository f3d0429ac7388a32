"""Events in OpenAI's shapes, streamed or collected. Plain dicts: pydantic would cost twenty times as much a frame."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from batching.api.failures import Failure, classify
from batching.api.openai.requests import StreamOptions
from batching.api.responses import to_json
from batching.text.events import Candidate, Event, Finish, ScoredToken, Text, Usage

Json = dict[str, Any]
_ERROR_TYPES = {408: "timeout_error", 429: "rate_limit_error", 500: "server_error"}


def error_body(failure: Failure) -> Json:
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"error": {"message": failure.message, "type": kind, "param": failure.field, "code": failure.code}}


def error_frame(error: Exception) -> str:
    return _frame(error_body(classify(error))) + "data: [DONE]\n\n"


class Answer(ABC):
    """One request's answer. The two routes differ only in how a choice holds its text and its logprobs."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str | None, events: AsyncGenerator[Event, None], with_logprobs: bool) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._events = events
        self._with_logprobs = with_logprobs

    async def collect(self) -> Json:
        texts: dict[int, list[Text]] = defaultdict(list)
        finishes: list[Finish] = []
        async with aclosing(self._events):
            async for event in self._events:
                if isinstance(event, Text):
                    texts[event.choice].append(event)
                else:
                    finishes.append(event)
        choices = []
        for finish in sorted(finishes, key=lambda finish: finish.choice):
            parts = texts[finish.choice]
            content = self._whole("".join(part.text for part in parts))
            choices.append(self._choice(finish, content, [scored for part in parts for scored in part.logprobs]))
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(finishes[-1].usage)}

    async def frames(self, options: StreamOptions) -> AsyncGenerator[str, None]:
        head, begun = {**self._head, "object": self.chunk_object}, set()
        async with aclosing(self._events):
            async for event in self._events:
                text, logprobs = (event.text, event.logprobs) if isinstance(event, Text) else ("", ())
                chunk = {
                    **head,
                    "choices": [self._choice(event, self._part(text, event.choice not in begun), logprobs)],
                }
                begun.add(event.choice)
                if options.include_usage or options.continuous_usage_stats:
                    chunk["usage"] = _usage(event.usage) if options.continuous_usage_stats else None
                yield _frame(chunk)
        last = _frame({**head, "choices": [], "usage": _usage(event.usage)}) if options.include_usage else ""
        yield last + "data: [DONE]\n\n"

    def _choice(self, event: Event, content: Json, logprobs: Sequence[ScoredToken]) -> Json:
        return {
            "index": event.choice,
            **content,
            "logprobs": self._logprobs(logprobs) if self._with_logprobs else None,
            "finish_reason": event.reason if isinstance(event, Finish) else None,
        }

    @abstractmethod
    def _whole(self, text: str) -> Json: ...

    @abstractmethod
    def _part(self, text: str, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _part(self, text: str, is_first: bool) -> Json:
        # The role rides with the first text: load generators take the first chunk for the first token.
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text} if text else {}}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        def entry(candidate: Candidate) -> Json:
            return {"token": _shown(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}

        return {"content": [{**entry(token.chosen), "top_logprobs": list(map(entry, token.top))} for token in tokens]}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _whole(self, text: str) -> Json:
        return {"text": text}

    def _part(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [_shown(token.chosen) for token in tokens],
            "token_logprobs": [token.chosen.logprob for token in tokens],
            "top_logprobs": [{_shown(each): each.logprob for each in (*token.top, token.chosen)} for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }


def _shown(candidate: Candidate) -> str:
    """Part of a character is written as escapes, so that different tokens stay different."""
    return candidate.piece.decode(errors="backslashreplace")


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _frame(chunk: Json) -> str:
    return f"data: {to_json(chunk)}\n\n"
