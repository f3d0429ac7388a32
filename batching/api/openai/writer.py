"""Events in OpenAI's shapes, streamed or collected. Plain dicts: pydantic would cost twenty times as much a frame."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import Response

from batching.api.errors import Failure, classify
from batching.api.openai.request_fields import Body, StreamOptions
from batching.api.responses import DeferredJSON, EventStream, to_json
from batching.types.conversation import Candidate, Event, Finish, Options, Part, ScoredToken, Text, Usage, Written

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
    choices_share_prompt = True  # and so what is said of it goes beside them, not in each

    def __init__(self, body: Body, model: str | None, options: Options, events: AsyncGenerator[Event, None]) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._body, self._events = body, events
        self._with_logprobs = options.top_logprobs is not None
        self._shown = _as_id if body.return_tokens_as_token_ids else shown

    def response(self) -> Response:
        if self._body.stream:
            return EventStream(self.frames(self._body.stream_options), error_frame)
        return DeferredJSON(self.collect)

    async def collect(self) -> Json:
        texts: dict[int, list[Written]] = defaultdict(list)
        finishes: list[Finish] = []
        async with aclosing(self._events):
            async for event in self._events:
                if isinstance(event, Written):
                    texts[event.choice].append(event)
                else:
                    finishes.append(event)
        answer: Json = {**self._head, "object": self.whole_object, "choices": [], "usage": _usage(finishes[-1].usage)}
        for finish in sorted(finishes, key=lambda finish: finish.choice):
            written = texts[finish.choice]
            self._add_choice(answer, finish, self._whole([part for each in written for part in each.parts]), written)
        return answer

    async def frames(self, options: StreamOptions) -> AsyncGenerator[str, None]:
        head, begun = {**self._head, "object": self.chunk_object}, set()
        held: dict[int, list[Written]] = defaultdict(list)  # those with nothing to show go out with the next
        is_plain = not (self._with_logprobs or self._body.return_token_ids or options.continuous_usage_stats)
        around_text: dict[int, list[str]] = {}  # most frames differ only in their text

        def frame(event: Event, parts: Sequence[Part], written: Sequence[Written]) -> str:
            chunk: Json = {**head, "choices": []}
            self._add_choice(chunk, event, self._part(parts, event.choice not in begun), written)
            begun.add(event.choice)
            if options.include_usage or options.continuous_usage_stats:
                chunk["usage"] = _usage(event.usage) if options.continuous_usage_stats else None
            return _frame(chunk)

        async with aclosing(self._events):
            async for event in self._events:
                parts: Sequence[Part] = ()
                if isinstance(event, Written):
                    if (
                        is_plain
                        and event.choice in begun
                        and len(event.parts) == 1
                        and type(text := event.parts[0]) is Text
                    ):
                        if event.choice not in around_text:
                            around_text[event.choice] = frame(event, [Text("?")], ()).rsplit('"?"', 1)
                        yield to_json(text.text).join(around_text[event.choice])
                        continue
                    held[event.choice].append(event)
                    if not ((parts := event.parts) or event.logprobs):
                        continue
                yield frame(event, parts, held.pop(event.choice, ()))
        last = _frame({**head, "choices": [], "usage": _usage(event.usage)}) if options.include_usage else ""
        yield last + "data: [DONE]\n\n"

    def _add_choice(self, answer: Json, event: Event, content: Json, written: Sequence[Written]) -> None:
        reason = event.reason if isinstance(event, Finish) else None
        answer["choices"].append(
            choice := {"index": event.choice, **content, "logprobs": None, "finish_reason": reason}
        )
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs([scored for each in written for scored in each.logprobs])
        if self._body.return_token_ids:
            choice["token_ids"] = [token for each in written for token in each.tokens]
        if written and (first := written[0]).prompt:
            holder = answer if self.choices_share_prompt else choice
            if self._body.return_token_ids:
                holder["prompt_token_ids"] = first.prompt
            if first.prompt_logprobs and "prompt_logprobs" not in holder:
                holder["prompt_logprobs"] = [None, *map(self._by_id, first.prompt_logprobs[1:])]

    def _by_id(self, token: ScoredToken) -> Json:
        return {
            str(each.token): {"logprob": each.logprob, "rank": rank, "decoded_token": self._shown(each)}
            for rank, each in ((token.rank, token.chosen), *enumerate(token.top, 1))
        }

    @abstractmethod
    def _whole(self, parts: Sequence[Part]) -> Json: ...

    @abstractmethod
    def _part(self, parts: Sequence[Part], is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...


def shown(candidate: Candidate) -> str:
    """Part of a character is written as escapes, so that different tokens stay different."""
    return candidate.piece.decode(errors="backslashreplace")


def _as_id(candidate: Candidate) -> str:
    return f"token_id:{candidate.token}"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _frame(chunk: Json) -> str:
    return f"data: {to_json(chunk)}\n\n"
