"""Turns a conversation into tokens, and finds the assistant's among them, under any chat template."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from batching.errors import InvalidRequest
from batching.text.prompt import Prompt
from batching.text.replies import Replies
from batching.types.conversation import Conversation, Message
from batching.types.model import ModelInfo
from batching.types.training import Example


def reply_examples(chat: Conversation, weights: list[Any], model: ModelInfo, replies: Replies) -> Iterator[Example]:
    """For each reply that is taught, the conversation up to its end. It blocks."""
    tokenizer = replies.tokenizer(model.weights)

    def render(*messages: Message, asks: bool = False) -> Prompt:
        variables = {**chat.template_variables, "add_generation_prompt": asks}
        return replies.chat.render(replace(chat, messages=messages, template_variables=variables), model)

    if any(isinstance(message["content"], list) for message in chat.messages):
        raise InvalidRequest("It has an image, and only text is trained.")
    for place in _taught_places(chat, weights):
        before, reply = chat.messages[:place], chat.messages[place]
        asked, whole = render(*before, asks=True).tokens, render(*before, reply)
        start, tokens = _shared(asked, whole.tokens), whole.tokens
        if start < len(asked) - 1:  # more than its last token differs, so the template opens a new turn otherwise
            start = _shared(render(*before, {"role": "assistant", "content": "\u2400"}).tokens, tokens)
        if not 0 < start < len(tokens):
            raise InvalidRequest(f"messages.{place}: The chat template leaves the message out.")
        for field in ("tool_calls", "reasoning_content"):
            others = {name: value for name, value in reply.items() if name != field}
            if field in reply and render(*before, others).tokens == tokens:
                raise InvalidRequest(f"messages.{place}.{field}: The chat template leaves it out.")
        if max(tokens) >= model.vocabulary:
            raise InvalidRequest(f"It has the token {max(tokens)}, which the tokenizer knows but the model does not.")
        ends = model.end_tokens | tokenizer.end_tokens | whole.end_tokens
        end = next((at + 1 for at in range(len(tokens) - 1, start - 1, -1) if tokens[at] in ends), None)
        # The model must learn to stop, also where the template writes no end.
        tokens = tokens[:end] if end else (*tokens, *sorted(tokenizer.end_tokens or ends)[:1])
        yield Example(array("i", tokens), (range(start, len(tokens)),))


def join(record: list[Example], example: Example) -> None:
    """Into one example, unless the template rewrites earlier turns, as those do that drop old thoughts."""
    if record and record[-1].tokens == example.tokens[: len(record[-1].tokens)]:
        example = Example(example.tokens, record.pop().taught + example.taught)
    record.append(example)


def _taught_places(chat: Conversation, weights: list[Any]) -> list[int]:
    places = []
    for place, (message, weight) in enumerate(zip(chat.messages, weights, strict=True)):
        if weight not in (None, 0, 1, "0", "1"):
            raise InvalidRequest(f"messages.{place}.weight: It must be 0 or 1.")
        is_reply = place > 0 and message["role"] == "assistant"
        if weight in (1, "1") and not is_reply:
            raise InvalidRequest(f"messages.{place}.weight: Only the assistant's replies are trained.")
        if not is_reply or weight in (0, "0"):
            continue
        if not (message["content"] or "tool_calls" in message):
            raise InvalidRequest(f"messages.{place}: The assistant's message has no content.")
        places.append(place)
    if not places:
        raise InvalidRequest("It has no assistant's message to learn from, after one of the user's.")
    return places


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))
