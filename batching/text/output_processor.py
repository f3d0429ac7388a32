"""The output processor: turns the engine's tokens for one choice into the events that a dialect sends."""

from dataclasses import replace

from batching.metrics.request_log import RequestRecord
from batching.text.echo import Echo
from batching.text.input_processor import RequestGroup
from batching.types.conversation import ChoiceDelta, Finish, Text, ToolCall, Usage
from batching.types.request import Delta


class OutputProcessor:
    """An OutputProcessor runs one choice's deltas through its detokenizer and its parser, and counts its tokens."""

    def __init__(self, group: RequestGroup, choice_index: int, record: RequestRecord) -> None:
        self.choice_index = choice_index
        self.has_ended = False
        self._group = group
        self._record = record
        self._detokenizer = group.new_detokenizer()
        self._parser = group.prompt.new_parser()
        self._tokens: list[int] = []
        self._cumulative_logprob = 0.0
        self._has_begun = False
        self._has_tool_call = False

    @property
    def score(self) -> float:
        """For `best_of`, computed as a beam's is. A choice that an unload left without a token comes last."""
        if not self._tokens:
            return -float("inf")
        return float(self._cumulative_logprob / len(self._tokens) ** self._group.options.length_penalty)

    def process(self, delta: Delta, echo: Echo) -> ChoiceDelta:
        text, logprobs = self._detokenizer.feed(delta)
        new_tokens = delta.tokens[: self._detokenizer.token_count - len(self._tokens)]  # none past a stop string
        self._tokens += new_tokens
        self._record.completion_tokens += len(new_tokens)

        parts = self._parser.feed(text)
        if self._detokenizer.finish:
            self.has_ended = True
            if record_reply := self._group.prompt.record_reply:
                record_reply(self._tokens)
            parts += self._parser.finish()
        if ToolCall in map(type, parts):
            self._has_tool_call = True

        if delta.logprobs:
            self._cumulative_logprob += sum(each.chosen for each in delta.logprobs[: len(new_tokens)])
            if echo.text:
                logprobs = tuple(replace(each, offset=each.offset + len(echo.text)) for each in logprobs)

        event = ChoiceDelta(self.choice_index, tuple(parts), current_usage(self._record), new_tokens, logprobs)
        if not self._has_begun:
            self._has_begun = True
            self._add_prompt(event, echo)
        return event

    def finish(self) -> Finish:
        """The choice's last event."""
        reason = self._detokenizer.finish or "canceled"
        self._record.finishes.append(reason)
        stop_string = self._detokenizer.stop_string
        is_clients_stop_string = stop_string in self._group.options.sampling.stop
        return Finish(
            self.choice_index,
            "tool_calls" if self._has_tool_call and reason == "stop" else reason,
            current_usage(self._record),
            self._group.prompt.tokens,
            stop_string if is_clients_stop_string else None,
        )

    def _add_prompt(self, first_event: ChoiceDelta, echo: Echo) -> None:
        first_event.prompt = self._group.prompt.tokens
        first_event.prompt_logprobs = echo.prompt_logprobs
        first_event.logprobs = echo.logprobs + first_event.logprobs
        if echo.text:
            first_event.parts = (Text(echo.text), *first_event.parts)


def current_usage(record: RequestRecord) -> Usage:
    return Usage(record.prompt_tokens, record.cached_tokens, record.completion_tokens)
