"""Tokenizes a conversation, and finds the assistant's tokens that the loss is on, under any chat template."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from batching.errors import InvalidRequest
from batching.text.prompt import Prompt
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import Conversation, Message
from batching.types.model import ModelInfo
from batching.types.training import Example

# No real reply starts like this one, so the two part where the template's opening of the turn ends.
_PROBE_REPLY: Message = {"role": "assistant", "content": "\u2400"}


def reply_examples(
    chat: Conversation, weights: list[Any], model: ModelInfo, replies: ReplyGenerator
) -> Iterator[Example]:
    """Yields, for each reply that is trained, the conversation up to its end. It blocks."""
    tokenizer = replies.tokenizer_for(model.weights)

    def render(*messages: Message, add_generation_prompt: bool = False) -> Prompt:
        variables = {**chat.template_variables, "add_generation_prompt": add_generation_prompt}
        return replies.chat_renderer.render(replace(chat, messages=messages, template_variables=variables), model)

    if any(isinstance(message["content"], list) for message in chat.messages):
        raise InvalidRequest("It has an image, and only text is trained.")
    for index in _trained_reply_indices(chat, weights):
        history = chat.messages[:index]
        reply = chat.messages[index]
        prompt_tokens = render(*history, add_generation_prompt=True).tokens
        rendered = render(*history, reply)
        tokens = rendered.tokens
        reply_start = _common_prefix_length(prompt_tokens, tokens)
        # If more than the prompt's last token differs, the template opens a new turn otherwise than a past one.
        if reply_start < len(prompt_tokens) - 1:
            reply_start = _common_prefix_length(render(*history, _PROBE_REPLY).tokens, tokens)
        if not 0 < reply_start < len(tokens):
            raise InvalidRequest(f"messages.{index}: The chat template leaves the message out.")
        for field in ("tool_calls", "reasoning_content"):
            without_field = {name: value for name, value in reply.items() if name != field}
            if field in reply and render(*history, without_field).tokens == tokens:
                raise InvalidRequest(f"messages.{index}.{field}: The chat template leaves it out.")
        if max(tokens) >= model.vocab_size:
            raise InvalidRequest(f"It has the token {max(tokens)}, which the tokenizer knows but the model does not.")

        end_tokens = model.end_tokens | tokenizer.end_tokens | rendered.end_tokens
        end_positions = [position for position in range(reply_start, len(tokens)) if tokens[position] in end_tokens]
        if end_positions:
            tokens = tokens[: end_positions[-1] + 1]
        elif end_tokens:  # the model must learn to stop, also where the template writes no end
            tokens = (*tokens, min(tokenizer.end_tokens or end_tokens))
        loss_span = range(reply_start, len(tokens))
        yield Example(array("i", tokens), (loss_span,))


def append_example(record: list[Example], example: Example) -> None:
    """Merges it with the last one, unless the template rewrites earlier turns, as those do that drop old reasoning."""
    if record and record[-1].tokens == example.tokens[: len(record[-1].tokens)]:
        previous = record.pop()
        example = Example(example.tokens, previous.loss_spans + example.loss_spans)
    record.append(example)


def _trained_reply_indices(chat: Conversation, weights: list[Any]) -> list[int]:
    indices = []
    for index, (message, weight) in enumerate(zip(chat.messages, weights, strict=True)):
        if weight not in (None, 0, 1, "0", "1"):
            raise InvalidRequest(f"messages.{index}.weight: It must be 0 or 1.")
        is_reply = index > 0 and message["role"] == "assistant"
        if weight in (1, "1") and not is_reply:
            raise InvalidRequest(f"messages.{index}.weight: Only the assistant's replies are trained.")
        if not is_reply or weight in (0, "0"):
            continue
        if not (message["content"] or "tool_calls" in message):
            raise InvalidRequest(f"messages.{index}: The assistant's message has no content.")
        indices.append(index)
    if not indices:
        raise InvalidRequest("It has no assistant's message to learn from, after one of the user's.")
    return indices


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
