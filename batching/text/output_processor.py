"""The output processor: turns the engine's tokens for one choice into the events that a dialect sends."""

from dataclasses import replace
from typing import Literal

from batching.metrics.request_log import RequestRecord
from batching.text import repetition
from batching.text.echo import Echo
from batching.text.input_processor import RequestGroup
from batching.text.reply_decoder import ReplyDecoder
from batching.types.conversation import ChoiceDelta, Finish, Text, ToolCall, Usage
from batching.types.request import Delta, FinishReason


class OutputProcessor:
    """An OutputProcessor runs one choice's deltas through a ReplyDecoder, counts its tokens, and ends a loop."""

    def __init__(self, group: RequestGroup, choice_index: int, record: RequestRecord) -> None:
        self.choice_index = choice_index
        self.has_ended = False
        self._group = group
        self._record = record
        self._decoder = ReplyDecoder(group)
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
        earlier_count = len(self._tokens)
        self._tokens += delta.tokens
        loop_end = None
        is_check_due = len(self._tokens) // repetition.CHECK_INTERVAL > earlier_count // repetition.CHECK_INTERVAL
        if is_check_due and delta.finish != "stop":
            loop_end = self._group.find_loop_end(self._tokens, earlier_count)
        if loop_end:
            kept = slice(loop_end - earlier_count)
            delta = replace(delta, tokens=delta.tokens[kept], logprobs=delta.logprobs[kept], finish="length")

        parts, logprobs = self._decoder.feed(delta)
        new_tokens = delta.tokens
        if finish := self._decoder.finish:
            self.has_ended = True
            del self._tokens[self._decoder.token_count :]  # those past a stop string or a loop's end
            new_tokens = tuple(self._tokens[earlier_count:])
            if loop_end and finish == "length":
                self._record.cause = "repetition"
            if record_reply := self._group.prompt.record_reply:
                record_reply(self._tokens)
        self._record.completion_tokens += len(new_tokens)
        accepted = min(delta.accepted_draft_tokens, len(new_tokens))  # a stop string may have cut some off
        self._record.accepted_draft_tokens += accepted
        self._record.rejected_draft_tokens += delta.rejected_draft_tokens + delta.accepted_draft_tokens - accepted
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
        reason = self._decoder.finish or "canceled"
        self._record.finishes.append(reason)
        stop_string = self._decoder.stop_string
        is_clients_stop_string = stop_string in self._group.options.sampling.stop
        return Finish(
            self.choice_index,
            self._reason_for_client(reason),
            current_usage(self._record),
            self._group.prompt.tokens,
            stop_string if is_clients_stop_string else None,
        )

    def _reason_for_client(self, reason: FinishReason) -> FinishReason | Literal["tool_calls"]:
        if reason != "stop" or not self._has_tool_call:
            return reason
        # Under `tool_calls`, some clients would repair a streamed call that the model broke off, and run it.
        return "length" if self._decoder.has_broken_tool_call else "tool_calls"

    def _add_prompt(self, first_event: ChoiceDelta, echo: Echo) -> None:
        first_event.prompt = self._group.prompt.tokens
        first_event.prompt_logprobs = echo.prompt_logprobs
        first_event.logprobs = echo.logprobs + first_event.logprobs
        if echo.text:
            first_event.parts = (Text(echo.text), *first_event.parts)


def current_usage(record: RequestRecord) -> Usage:
    drafts = record.accepted_draft_tokens, record.rejected_draft_tokens
    return Usage(record.prompt_tokens, record.cached_tokens, record.completion_tokens, *drafts)
