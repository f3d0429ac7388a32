"""Writes a reply as a chat completion, or as its chunks."""

from collections.abc import AsyncGenerator, Sequence

from batching.api.common.tools import custom_tool_input
from batching.api.json_io import Json
from batching.api.openai.request_fields import OpenAIFields
from batching.api.openai.writer import ChoiceWriter
from batching.types.conversation import Event, Options, Part, Reasoning, ScoredToken, TokenLogprob, ToolCall


class ChatCompletionWriter(ChoiceWriter):
    """A ChatCompletionWriter gives each choice a message, with its content, reasoning and tool calls."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        request: OpenAIFields,
        model: str | None,
        options: Options,
        events: AsyncGenerator[Event, None],
        custom_tool_names: frozenset[str],
    ) -> None:
        super().__init__(request, model, options, events)
        self._custom_tool_names = custom_tool_names
        self._started_tool_calls: set[str] = set()

    def _full_content(self, parts: Sequence[Part]) -> Json:
        tool_calls = [self._tool_call(part) for part in parts if isinstance(part, ToolCall)]
        message = _empty_message(has_tool_calls=bool(tool_calls)) | _text_fields(parts)
        if tool_calls:
            message["tool_calls"] = tool_calls
        return {"message": message}

    def _delta_content(self, parts: Sequence[Part], is_first: bool) -> Json:
        delta = _text_fields(parts)
        tool_calls = [self._tool_call_delta(part) for part in parts if isinstance(part, ToolCall)]
        if tool_calls:
            delta["tool_calls"] = tool_calls
        if is_first:  # the role comes with the first text: load generators take the first chunk for the first token
            delta = _empty_message(has_tool_calls=bool(tool_calls)) | delta
        return {"delta": delta}

    def _tool_call_delta(self, call: ToolCall) -> Json:
        """Clients join all strings of a tool call's deltas, so its id and name come once."""
        if call.id in self._started_tool_calls:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._started_tool_calls.add(call.id)
        return {"index": call.index, **self._tool_call(call)}

    def _tool_call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tool_names:
            custom = {"name": call.name, "input": custom_tool_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        content = []
        for token in tokens:
            alternatives = [self._logprob_entry(candidate) for candidate in token.top]
            content.append({**self._logprob_entry(token.chosen), "top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def _logprob_entry(self, candidate: TokenLogprob) -> Json:
        return {"token": self._token_text(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}


def _empty_message(has_tool_calls: bool) -> Json:
    return {"role": "assistant", "content": None if has_tool_calls else "", "refusal": None}


def _text_fields(parts: Sequence[Part]) -> Json:
    """`content` and `reasoning_content`, as far as the parts have them."""
    texts_by_field: dict[str, list[str]] = {}
    for part in parts:
        if not isinstance(part, ToolCall):
            field = "reasoning_content" if isinstance(part, Reasoning) else "content"
            texts_by_field.setdefault(field, []).append(part.text)
    return {field: "".join(texts) for field, texts in texts_by_field.items()}
