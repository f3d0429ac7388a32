"""Writes a reply's events in OpenAI's shapes, streamed or whole.

It builds plain dicts, as pydantic would cost twenty times as much for each frame.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi import Response

from batching.api.errors import ErrorInfo, describe_error
from batching.api.json_io import Json, to_json
from batching.api.openai.request_fields import OpenAIFields
from batching.api.streaming import DeferredJSONResponse, EventStreamResponse
from batching.types.conversation import (
    ChoiceDelta,
    Event,
    Finish,
    Options,
    Part,
    ScoredToken,
    Text,
    TokenLogprob,
    Usage,
)

_ERROR_TYPES = {408: "timeout_error", 429: "rate_limit_error", 500: "server_error"}
_DONE_FRAME = "data: [DONE]\n\n"


def error_body(error: ErrorInfo) -> Json:
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": error_type, "param": error.field, "code": error.code}}


class ChoiceWriter(ABC):
    """A ChoiceWriter writes one request's reply as OpenAI's choices.

    Chats and completions differ only in how a choice holds its text and its logprobs.
    """

    id_prefix: str
    response_object: str
    chunk_object: str
    choices_share_prompt = True  # and so the prompt's ids and logprobs go beside the choices, not in each

    def __init__(
        self, request: OpenAIFields, model: str | None, options: Options, events: AsyncGenerator[Event, None]
    ) -> None:
        self._request = request
        self._events = events
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._with_logprobs = options.top_logprobs is not None
        self._token_text = _token_as_id if request.return_tokens_as_token_ids else _token_as_text
        self._started_choices: set[int] = set()  # those of which a chunk has been sent

    def response(self) -> Response:
        if self._request.stream:
            return EventStreamResponse(self._stream(), _error_frame)
        return DeferredJSONResponse(self._collect)

    async def _collect(self) -> Json:
        outputs_by_choice: dict[int, list[ChoiceDelta]] = defaultdict(list)
        finishes: list[Finish] = []
        async with aclosing(self._events):
            async for event in self._events:
                if isinstance(event, ChoiceDelta):
                    outputs_by_choice[event.choice].append(event)
                else:
                    finishes.append(event)
        body: Json = {
            **self._header,
            "object": self.response_object,
            "choices": [],
            "usage": _usage(finishes[-1].usage),
        }
        for finish in sorted(finishes, key=lambda finish: finish.choice):
            outputs = outputs_by_choice[finish.choice]
            parts = [part for output in outputs for part in output.parts]
            self._add_choice(body, finish, self._full_content(parts), outputs)
        return body

    async def _stream(self) -> AsyncGenerator[str, None]:
        stream_options = self._request.stream_options
        has_extras = self._with_logprobs or self._request.return_token_ids or stream_options.continuous_usage_stats
        unsent: dict[int, list[ChoiceDelta]] = defaultdict(list)  # events with nothing to show go out with the next
        templates: dict[int, list[str]] = {}  # by choice

        async with aclosing(self._events):
            async for event in self._events:
                if isinstance(event, Finish):
                    yield self._chunk_frame(event, (), unsent.pop(event.choice, ()))
                    continue

                # The fast path: most frames differ from the last one only in their text.
                if not has_extras and len(event.parts) == 1 and event.choice in self._started_choices:
                    [part] = event.parts
                    if type(part) is Text:
                        if event.choice not in templates:
                            templates[event.choice] = self._text_frame_template(event)
                        before, after = templates[event.choice]
                        yield f"{before}{to_json(part.text)}{after}"
                        continue

                unsent[event.choice].append(event)
                if event.parts or event.logprobs:
                    yield self._chunk_frame(event, event.parts, unsent.pop(event.choice))

        usage_frame = ""
        if stream_options.include_usage:
            usage_frame = _frame({**self._empty_chunk(), "usage": _usage(event.usage)})
        yield usage_frame + _DONE_FRAME

    def _empty_chunk(self) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": []}

    def _chunk_frame(self, event: Event, parts: Sequence[Part], outputs: Sequence[ChoiceDelta]) -> str:
        is_first = event.choice not in self._started_choices
        self._started_choices.add(event.choice)
        chunk = self._empty_chunk()
        self._add_choice(chunk, event, self._delta_content(parts, is_first), outputs)
        if self._request.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(event.usage)
        elif self._request.stream_options.include_usage:
            chunk["usage"] = None
        return _frame(chunk)

    def _text_frame_template(self, event: ChoiceDelta) -> list[str]:
        """What comes before and after the text, in a frame of this event's choice."""
        frame = self._chunk_frame(event, [Text("?")], ())
        return frame.rsplit('"?"', 1)

    def _add_choice(self, body: Json, event: Event, content: Json, outputs: Sequence[ChoiceDelta]) -> None:
        finish_reason = event.reason if isinstance(event, Finish) else None
        choice = {"index": event.choice, **content, "logprobs": None, "finish_reason": finish_reason}
        body["choices"].append(choice)
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs([scored for output in outputs for scored in output.logprobs])
        if self._request.return_token_ids:
            choice["token_ids"] = [token for output in outputs for token in output.tokens]
        if outputs and outputs[0].prompt:
            self._add_prompt_details(body if self.choices_share_prompt else choice, outputs[0])

    def _add_prompt_details(self, target: Json, first_output: ChoiceDelta) -> None:
        if self._request.return_token_ids:
            target["prompt_token_ids"] = first_output.prompt
        if first_output.prompt_logprobs and "prompt_logprobs" not in target:
            entries = map(self._prompt_logprobs_entry, first_output.prompt_logprobs[1:])
            target["prompt_logprobs"] = [None, *entries]  # the first token has no logprob

    def _prompt_logprobs_entry(self, token: ScoredToken) -> Json:
        """In vLLM's shape: the token and its alternatives, by their ids."""
        ranked = [(token.rank, token.chosen), *enumerate(token.top, 1)]
        entry = {}
        for rank, candidate in ranked:
            text = self._token_text(candidate)
            entry[str(candidate.token)] = {"logprob": candidate.logprob, "rank": rank, "decoded_token": text}
        return entry

    @abstractmethod
    def _full_content(self, parts: Sequence[Part]) -> Json:
        """The fields of a choice that hold its whole reply."""

    @abstractmethod
    def _delta_content(self, parts: Sequence[Part], is_first: bool) -> Json:
        """The fields of a chunk's choice that hold what is new."""

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...


def _token_as_text(candidate: TokenLogprob) -> str:
    """Part of a character is written as escapes, so that different tokens stay different."""
    return candidate.piece.decode(errors="backslashreplace")


def _token_as_id(candidate: TokenLogprob) -> str:
    return f"token_id:{candidate.token}"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.rejected_draft_tokens,
        },
    }


def _frame(chunk: Json) -> str:
    return f"data: {to_json(chunk)}\n\n"


def _error_frame(error: Exception) -> str:
    return _frame(error_body(describe_error(error))) + _DONE_FRAME
