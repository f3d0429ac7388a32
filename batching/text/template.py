"""Chat templates, in a sandbox, with what transformers offers them."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.nodes import Node
from jinja2.parser import Parser
from pydantic import TypeAdapter, ValidationError

from batching.checkpoint.safetensors.source import read_text
from batching.checkpoint.source import Source
from batching.errors import InvalidRequest, ModelError
from batching.registry.paths import TEMPLATES, expand
from batching.settings import Limits
from batching.text.sandbox import CountingSandbox, OutOfSteps
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Message

log = logging.getLogger(__name__)

_DEFAULT_STEPS = Limits().max_template_steps
_ANY_WORDS = "(the first words of a user)"
# For a model without a template, as many in Ollama's store are: the first that its vocabulary has a token of.
_BY_TOKEN = {
    "<|im_start|>": "chatml",
    "<|turn>": "gemma4",
    "<start_of_turn>": "gemma3",
    "<|channel|>": "harmony",
    "<|start_header_id|>": "llama3",
    "[SYSTEM_PROMPT]": "mistral",
}
# Built-in templates that are another with one line changed. Gemma 4 E2B and E4B open no empty thought.
_VARIANTS = {"gemma4-small": ("gemma4", "set has_empty_thought = true", "set has_empty_thought = false")}


class _GenerationTag(Extension):
    """Marks the assistant's text for training; here it only has to parse."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_JINJA = CountingSandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_JINJA.filters["tojson"] = lambda value, ensure_ascii=False, **style: json.dumps(
    value, ensure_ascii=ensure_ascii, **style
)
_JINJA.globals["raise_exception"] = _raise_exception
_JINJA.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


@dataclass(frozen=True, slots=True, eq=False)
class ChatTemplate:
    source: str
    write: Callable[..., str]  # takes the most steps, and what transformers gives a template
    stop: tuple[str, ...]
    reads_tools: bool
    is_models_own: bool  # then it writes BOS itself where the model wants one
    infill: Callable[[str, str], str] | None = None  # a prompt from the text before a gap and the text after it

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any],
        variables: Mapping[str, Any],
        most_steps: int = _DEFAULT_STEPS,
    ) -> str:
        given = {"add_generation_prompt": True, **variables, "messages": list(messages), "tools": list(tools) or None}
        try:
            return self.write(most_steps, **given)
        except OutOfSteps:
            problem = f"The chat template needs more than {most_steps:,} steps (--max-template-steps)."
            raise InvalidRequest(problem, "messages") from None
        except Exception as error:  # a template can raise anything
            raise InvalidRequest(f"The chat template refused the messages: {error}", "messages") from None

    def opening(self, messages: Sequence[Message], tools: Sequence[Any], variables: Mapping[str, Any]) -> str:
        """How every conversation with this system prompt and these tools starts; empty if the template will not say."""
        system = takewhile(lambda message: message["role"] == "system", messages)
        try:
            text = self.render([*system, {"role": "user", "content": _ANY_WORDS}], tools, variables)
        except InvalidRequest:
            return ""
        return text.rpartition(_ANY_WORDS)[0]


def locate(choice: str) -> str:
    """A template's name, its Go text, or a file's absolute path; each is checked."""
    if choice.lower() in (*_built_in(), "ollama"):
        return choice.lower()
    choice = choice if "{{" in choice else str(expand(choice).absolute())
    chosen_template(choice)
    return choice


def chosen_template(choice: str) -> ChatTemplate:
    if "{{" in choice:
        return _compile_go(choice)
    path = _built_in().get(choice) or expand(choice)
    if not path.is_file():
        raise ModelError(f"The template {choice!r} is neither a file nor one of {', '.join(_built_in())}, ollama.")
    text = read_text(path)
    if choice in _VARIANTS:
        text = text.replace(*_VARIANTS[choice][1:])
    return _compile_go(text) if path.suffix == ".gotmpl" else _compile(text, path, is_models_own=False)


def own_template(source: Source, tokenizer: Tokenizer, with_tools: bool) -> ChatTemplate:
    named = source.chat_templates
    if text := named["tool_use"] if with_tools and "tool_use" in named else named.get("default"):
        return _compile(text, source.path, is_models_own=True)
    choice = _fitting_built_in(source.config, tokenizer)
    log.warning("%s has no chat template, so it gets the built-in %s. --template chooses another.", source.path, choice)
    return chosen_template(choice)


def _fitting_built_in(config: Mapping[str, Any], tokenizer: Tokenizer) -> str:
    if str(config.get("model_type")).startswith("qwen3_5"):  # it has the tokens of ChatML, but another syntax for calls
        return "qwen3.5"
    fitting = (name for token, name in _BY_TOKEN.items() if tokenizer.backend.token_to_id(token) is not None)
    choice = next(fitting, "chatml")
    has_layer_inputs = (config.get("text_config") or config).get("hidden_size_per_layer_input")  # only E2B and E4B do
    return "gemma4-small" if choice == "gemma4" and has_layer_inputs else choice


@cache
def _built_in() -> dict[str, Path]:
    files = {path.stem: path for path in TEMPLATES.glob("*.jinja")}
    variants = {name: files[original] for name, (original, _, _) in _VARIANTS.items()}
    return dict(sorted((files | variants).items()))


@lru_cache(maxsize=32)
def _compile_go(source: str) -> ChatTemplate:
    from batching.text.go_template import GoTemplate  # only a server that has such a model waits for gotpl

    template = GoTemplate(source)
    infill = template.infill if ".Suffix" in source else None
    return ChatTemplate(source, template.write, (), ".Tools" in source, is_models_own=False, infill=infill)


@lru_cache(maxsize=32)  # by its text, so an edited file takes effect
def _compile(source: str, origin: Path, *, is_models_own: bool) -> ChatTemplate:
    markers = re.match(r"\s*\{#-?\s*stop:\s*(\[.*?\])\s*-?#\}", source, re.DOTALL)
    try:
        stop = TypeAdapter(tuple[str, ...]).validate_json(markers[1] if markers else "[]")
        write, reads = _JINJA.writer(source), find_undeclared_variables(_JINJA.parse(source))
    except ValidationError:
        raise ModelError(f"The stop markers of the chat template in {origin} are no JSON list of strings.") from None
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"The chat template in {origin} is not valid Jinja, at line {error.lineno}: {error}") from None
    if "messages" not in reads and not is_models_own:
        raise ModelError(f"The chat template in {origin} never reads `messages`, so the model would not see them.")
    return ChatTemplate(source, _taking_text(write), tuple(filter(None, stop)), "tools" in reads, is_models_own)


def _taking_text(write: Callable[..., str]) -> Callable[..., str]:
    """Some vision models' templates read only lists of parts, and would drop a plain text."""

    def in_parts(most_steps: int, messages: Sequence[Message], **given: Any) -> str:
        def listed(content: Any) -> Any:
            return [{"type": "text", "text": content}] if isinstance(content, str) else content

        return write(
            most_steps, messages=[each | {"content": listed(each.get("content"))} for each in messages], **given
        )

    def shows_text(way: Callable[..., str]) -> bool:
        try:
            return _ANY_WORDS in way(10_000, messages=[{"role": "user", "content": _ANY_WORDS}], bos_token="")
        except Exception:  # a template can raise anything
            return False

    return in_parts if not shows_text(write) and shows_text(in_parts) else write
