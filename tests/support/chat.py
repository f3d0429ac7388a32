"""A model that has every family's markers as special tokens, and an engine that says what it is told to."""

import json

from tokenizers import Tokenizer

from batching.api.openai.chat import ChatCompletionRequest
from batching.settings import ServerSettings
from batching.text.reply_generator import ReplyGenerator
from batching.types.conversation import ChoiceDelta, Reasoning, Text, ToolCall
from batching.types.request import Delta
from tests.support.direct import describe
from tests.support.files import variant

MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "</s>",
    "<|eot_id|>",
    "<|python_tag|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|tool_response>",
    "<turn|>",
    "<end_of_turn>",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
]


def model_with_markers(folder, markers=MARKERS):
    variant(
        folder, config={"vocab_size": 512, "max_position_embeddings": 16384}, tokenizer_config={"eos_token": "</s>"}
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Script:
    def __init__(self, folder, template, **settings):
        self.model = describe(folder, template=str(template), **settings)
        self.replies = ReplyGenerator(self, ServerSettings())
        self.tokenizer = self.replies.tokenizer_for(self.model.weights)

    async def describe(self, name):
        return self.model

    async def generate(self, request):
        self.request = request
        for token in self._tokens:
            yield Delta((token,), (), 0, None)
        yield Delta((2,), (), 0, "stop")

    def prompt(self, messages="Hi", **fields):
        return self.replies.chat_renderer.render(
            ChatCompletionRequest(messages=messages, **fields).translate(), self.model
        )

    def text(self, messages="Hi", **fields):
        return self.tokenizer.backend.decode(list(self.prompt(messages, **fields).tokens), skip_special_tokens=False)

    async def answer(self, reply, messages="Hi", **fields):
        """What a client makes of this reply, which may be text or tokens."""
        self._tokens = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        events = self.replies.reply(ChatCompletionRequest(messages=messages, **fields).translate())
        return gathered([part async for event in events if isinstance(event, ChoiceDelta) for part in event.parts])

    def allows(self, prompt, reply):
        matcher, tokens = prompt.grammar.matcher.deep_copy(), list(self.tokenizer.encode(reply))
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def gathered(parts):
    """The reasoning, the text, and each tool call's name and arguments, which are None if they are no JSON."""
    reasoning, text = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Text))
    calls = {}
    for part in parts:
        if isinstance(part, ToolCall):
            key = (part.index, part.id, part.name)
            calls[key] = calls.get(key, "") + part.arguments
    assert [index for index, _, _ in calls] == list(range(len(calls)))
    return reasoning, text, [(name, _loaded(arguments)) for (_, _, name), arguments in calls.items()]


def _loaded(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def read(prompt, pieces):
    parser = prompt.new_parser()
    return gathered([part for piece in pieces for part in parser.feed(piece)] + parser.finish())


def calling(*calls, **fields):
    """An assistant's message, and the results of its tool calls."""
    listed = [
        {"id": f"toolu_{place}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for place, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result {call['id'][-1]}"} for call in listed]
    return [{"role": "assistant", "tool_calls": listed, **fields}, *results]
