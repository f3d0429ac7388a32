"""Checks, for each chat template in a folder, that the server reads back the tool calls that the template writes.

    python -m benchmarks.templates llama.cpp/models/templates

No model runs. Each template is tried with two made-up vocabularies: one has its markers as special tokens, and one
spells them out.
"""

import argparse
import json
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import tokenizers

from batching.checkpoint.source import Source
from batching.errors import InvalidRequest, ModelError
from batching.settings import Limits, ModelSettings, Sampling
from batching.text.chat.renderer import ChatRenderer
from batching.text.chat.template_traits import detect_traits
from batching.text.parsers.tool_calls import DEFAULT_TOOL_PARSER
from batching.text.prompt import Prompt
from batching.text.template import load_template
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Conversation, Message, Options, Text, ToolCall
from batching.types.model import ModelInfo, ModelKey

Call = tuple[str, Mapping[str, Any]]

_PROPERTIES = {
    "city": {"type": "string", "description": "A city."},
    "days": {"type": "integer", "description": "How many."},
    "hourly": {"type": "boolean", "description": "By the hour."},
    "fields": {"type": "array", "items": {"type": "string"}, "description": "Which."},
    "place": {"type": "object", "properties": {"height": {"type": "number"}}, "description": "Where."},
    "zip": {"type": "string", "description": "A postal code."},
}
_SCHEMAS = {
    "get_forecast": {"type": "object", "properties": _PROPERTIES, "required": ["city"]},
    "get_time": {"type": "object", "properties": {}},
}
TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": schema}}
    for name, schema in _SCHEMAS.items()
)
FORECAST: Call = ("get_forecast", {"city": "Oslo", "days": 3})
_ALL_TYPES = {"city": "São Paulo", "fields": ["wind", "7"], "hourly": True, "place": {"height": 1.5}, "zip": "10115"}
_TURNS: list[list[Call]] = [[FORECAST], [("get_forecast", _ALL_TYPES)], [("get_time", {})], [FORECAST, FORECAST]]
_QUESTION: Message = {"role": "user", "content": "Will it rain?"}
# What real vocabularies have tokens for. The last three shapes are DeepSeek's and MiniMax's.
_MARKER = re.compile(r"""<\|"\|>|</?[\w:|]+>|<｜[\w▁:]+｜>|\[/?[A-Z_]{3,}\]|｜DSML｜|\[e~\[|\]~!?b[\[\]]""")


class Outcome(Enum):
    """An Outcome is what becomes of tools under one chat template."""

    WORKS = "works"
    GENERIC = "generic"  # it writes no tool calls, so the server's own syntax is used
    REFUSED = "refused"  # a request with tools is a 400
    BROKEN = "broken"
    NO_CHAT = "no chat"  # it takes no text conversation at all


@dataclass(frozen=True, slots=True)
class Result:
    """A Result is one template's outcome, with the cause of a bad one."""

    outcome: Outcome
    cause: str = ""


class Trial:
    """A Trial renders conversations as the server does, with one template and a vocabulary of bytes and markers."""

    def __init__(self, path: Path, markers: Iterable[str] = ()) -> None:
        self._path = path
        self.tokenizer = _byte_tokenizer(markers)
        self.traits = detect_traits(load_template(str(path)), self.tokenizer)
        settings = ModelSettings(template=str(path))
        self._model = ModelInfo(path.stem, 0, cast(ModelKey, path), settings, 1 << 20, 1 << 10, frozenset())
        self._renderer = ChatRenderer(lambda _: self.tokenizer, Limits())

    def with_markers(self) -> "Trial":
        """A trial whose vocabulary has all markers, also those that the template puts together from parts."""
        chat = self.prompt([_QUESTION, {"role": "assistant", "content": "No."}, _QUESTION])
        texts = [self._path.read_text(), self._text(chat.tokens)]
        texts += [*self.traits.tool_parser.special_tokens, *self.traits.reasoning_parser.special_tokens]
        return Trial(self._path, _MARKER.findall("\n".join(texts)))

    def prompt(self, messages: Sequence[Message] = (_QUESTION,), **fields: Any) -> Prompt:
        return self._renderer.render(Conversation(tuple(messages), Options(None, Sampling()), **fields), self._model)

    def reply(self, calls: Sequence[Call], **fields: Any) -> str:
        """What the template writes for the assistant's turn, from the prompt's end up to an end token."""
        tool_calls = [
            {"id": f"call{index}abcd", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
        message = {"role": "assistant", "content": "", **({"tool_calls": tool_calls} if calls else {}), **fields}
        prompt = self.prompt(tools=TOOLS)
        whole = self.prompt([_QUESTION, message], tools=TOOLS, template_variables={"add_generation_prompt": False})
        start, turn = (self._after_question(each.tokens) for each in (prompt, whole))
        end_tokens = {*prompt.end_tokens, *self.tokenizer.end_tokens}
        shared = len(list(takewhile(bool, map(operator.eq, start, turn))))
        # Command R+ has a turn of instructions before the assistant's, and no end token after tool calls.
        if shared < len(start) and turn[shared] == start[-1] and start[-1] in self.tokenizer.special_tokens:
            end_tokens.add(turn[shared - 1])
            shared += 1
        return self._text(list(takewhile(lambda token: token not in end_tokens, turn[shared:])))

    def _after_question(self, tokens: Sequence[int]) -> list[int]:
        return list(self.tokenizer.encode(self._text(tokens).partition(_QUESTION["content"])[2]))

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.backend.decode(list(tokens), skip_special_tokens=False))

    def read(self, prompt: Prompt, pieces: Iterable[str]) -> tuple[str, list[Call]]:
        """The text and the tool calls that a client gets."""
        parser = prompt.new_parser()
        parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
        text = "".join(part.text for part in parts if isinstance(part, Text))
        return text, [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)]

    def without_dropped_tokens(self, prompt: Prompt, reply: str) -> str:
        """The reply as the detokenizer passes it on."""
        dropped = set(self.tokenizer.special_tokens.values()) - prompt.parsed_special_tokens
        return self._text([token for token in self.tokenizer.encode(reply) if self._text([token]) not in dropped])

    def fits_grammar(self, prompt: Prompt, reply: str) -> bool:
        reasoning = self.traits.reasoning_parser
        before, closing, after = reply.partition(reasoning.closing + reasoning.after_closing)
        if closing and not before.replace(reasoning.opening, "").strip():  # a grammar holds from the reasoning's end
            reply = after
        matcher = cast(Any, prompt.grammar).matcher.deep_copy()
        tokens = list(self.tokenizer.encode(reply.strip("\n")))
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())


def _byte_tokenizer(markers: Iterable[str]) -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", "</s>", *markers}))
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(cast(Source, SimpleNamespace(tokenizer=lambda: backend, tokenizer_config=config)))


def check(path: Path) -> Result:
    try:
        plain = Trial(path)
        special = plain.with_markers()
    except (InvalidRequest, ModelError) as error:
        return Result(Outcome.NO_CHAT, str(error))
    if special.traits.tool_syntax_problem:
        return Result(Outcome.REFUSED, special.traits.tool_syntax_problem)
    if special.traits.tool_parser is DEFAULT_TOOL_PARSER:
        return Result(Outcome.GENERIC)

    turns = [calls for calls in _TURNS if len(calls) == 1 or special.traits.tool_parser.has_parallel_tool_calls]
    replies = [(calls, special.reply(calls)) for calls in turns]
    for trial in (special, plain):
        free = trial.prompt(tools=TOOLS)
        required = trial.prompt(tools=TOOLS, tool_choice="required")
        for calls, reply in replies:
            calls = calls[: reply.count(calls[0][0]) or None]  # gpt-oss has a turn for each
            text = trial.without_dropped_tokens(free, reply)
            if not trial.read(free, [text]) == trial.read(free, text) == ("", calls):
                return Result(Outcome.BROKEN, f"{reply!r} is read as {trial.read(free, text)}")
            if not trial.fits_grammar(required, reply):
                return Result(Outcome.BROKEN, f"The grammar refuses {reply!r}")
    return Result(Outcome.WORKS)


def check_folder(folder: Path) -> dict[str, Result]:
    return {path.stem: check(path.absolute()) for path in sorted(folder.glob("*.jinja"))}


def count(results: Mapping[str, Result]) -> tuple[int, int]:
    """How many templates work, and how many write tool calls."""
    outcomes = [result.outcome for result in results.values()]
    working = outcomes.count(Outcome.WORKS)
    return working, working + outcomes.count(Outcome.REFUSED) + outcomes.count(Outcome.BROKEN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of chat templates, each in a .jinja file")
    folder = parser.parse_args().folder
    results = check_folder(folder)
    if not results:
        parser.error(f"{folder} has no .jinja file")
    for name, result in results.items():
        print(f"{result.outcome.value:8} {name}  {result.cause}".rstrip())
    working, total = count(results)
    print(f"\n{working} of the {total} templates that write tool calls work.")


if __name__ == "__main__":
    main()
