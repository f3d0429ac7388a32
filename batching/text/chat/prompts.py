"""Turns a conversation into a prompt."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.settings import Limits
from batching.text.chat import generic_tools, history
from batching.text.chat.control_tokens import ControlTokens, control_tokens_of
from batching.text.chat.template_style import Style, style_of
from batching.text.chat.transcripts import Transcripts
from batching.text.grammars.formats import grammar_of
from batching.text.grammars.rules import Rules, either
from batching.text.parsers.reply import Reply, Schema
from batching.text.parsers.reply_parser import ChatReader, Start
from batching.text.parsers.tool_calls.base import Syntax
from batching.text.prompt import Prompt
from batching.text.template import ChatTemplate, chosen_template, own_template
from batching.text.tokenizer import Tokenizer
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, Message, Tool
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import ReasoningMarkers, cache_scope
from batching.vision.prompt import image_marks, place_images, take_images

log = logging.getLogger(__name__)

_CUT = "(the reply goes on from here)"


@dataclass(frozen=True, slots=True)
class _Inputs:
    """These are all the parts of a request that reach the template."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    variables: Mapping[str, Any]

    def escaped(self, controls: ControlTokens, style: Style) -> "_Inputs":
        def field(message: Message, name: str) -> Any:
            if name == "role":
                return message[name]
            # Clients send thoughts and calls back there.
            is_reply = message["role"] == "assistant" and name == "content"
            return controls.escaped(message[name], style.reply_marks if is_reply else (), name == "tool_calls")

        return _Inputs(
            [{name: field(message, name) for name in message} for message in self.messages],
            controls.escaped(self.tools, in_tools=True),
            controls.escaped(dict(self.variables)),
        )


class ChatPrompts:
    """Its methods block."""

    def __init__(self, tokenizer: Callable[[ModelKey], Tokenizer], limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits
        self._transcripts = Transcripts()
        self._opening_tokens: Callable[[ChatTemplate, Tokenizer, bytes], list[int]] = lru_cache(64)(lambda *_: [])
        self._own_template: Callable[[ModelKey, bool], ChatTemplate] = lru_cache(16)(
            lambda weights, with_tools: own_template(open_source(weights.path), tokenizer(weights), with_tools)
        )

    def template(self, model: ModelInfo, with_tools: bool = False) -> ChatTemplate:
        choice = model.settings.template
        return chosen_template(choice) if choice else self._own_template(model.weights, with_tools)

    def abilities(self, model: ModelInfo) -> set[str]:
        """Of `tools` and `thinking`, those that its template has."""
        style = style_of(self.template(model, with_tools=True), self._tokenizer(model.weights))
        return {name for name, has in (("tools", style.has_tools), ("thinking", style.has_thinking)) if has}

    def render(self, asked: Conversation, model: ModelInfo, *, only_counted: bool = False) -> Prompt:
        tools = () if asked.tool_choice == "none" else asked.tools
        tokenizer, template = self._tokenizer(model.weights), self.template(model, bool(tools))
        style, schemas = style_of(template, tokenizer), _schemas(tools)
        if tools and template.reads_tools and not style.has_tools:
            log.warning("A request has tools, but the chat template of %s writes calls in an unknown way.", model.name)
        if asked.continues and (asked.messages[-1]["role"] != "assistant" or "tool_calls" in asked.messages[-1]):
            problem = "Only an assistant's message without tool calls can be continued."
            raise InvalidRequest(f"messages: {problem}", "messages")
        if style.needs_descriptions:
            tools = tuple(tool | {"function": {"description": ""} | tool["function"]} for tool in tools)
        marks = " ".join((*style.reply_marks, "" if template.reads_tools else generic_tools.MARKS))
        controls = control_tokens_of(template, tokenizer, marks + image_marks(asked.messages, model))

        def completed(given: _Inputs) -> _Inputs:
            messages = _opened(take_images(given.messages, model), model)
            variables = {**tokenizer.named_tokens, **style.variables(asked.effort), **given.variables}
            if template.reads_tools:
                return _Inputs(messages, given.tools, variables)
            return _Inputs(generic_tools.with_tools_as_text(messages, given.tools), (), variables)

        # As it was sent at first, so that a hopeless text is refused before it is searched.
        sent = _Inputs(list(asked.messages), list(tools), asked.template_variables)
        inputs = completed(sent)
        text, start = _write(template, style, inputs, asked.continues, self._limits.max_template_steps)
        if only_counted:
            self._limits.check("max_counted_size", len(text), "characters to count")
        else:
            tokenizer.check_reach(text, model.context_tokens)
        log.debug("Prompt for %s: %r", model.name, text)
        try:
            escaped = sent.escaped(controls, style)
        except RecursionError:  # a call's arguments may come as a string, whose depth no limit has checked
            raise InvalidRequest("messages: A tool call's arguments are nested too deeply.", "messages") from None
        if escaped != sent:
            text, start = _write(template, style, completed(escaped), asked.continues, self._limits.max_template_steps)
        chat = controls.read(text)

        source = model.weights, cache_scope(current_caller().tenant, asked.options.cache_salt)
        has_history = any(message["role"] == "assistant" for message in inputs.messages)
        tokens = self._transcripts.encode(source, chat, controls) if has_history else None
        if tokens is None:
            tokens = controls.encode(chat) if template.is_models_own else tokenizer.opened(controls.encode(chat))
        remember = self._transcripts.recorder(source, chat, tokens)

        def reader() -> ChatReader:
            reply = Reply(
                schemas, style.syntax.call_id, streams_calls=asked.streams_calls, parallel=asked.parallel_tool_calls
            )
            return ChatReader(style, start, reply, remember)

        grammar = _grammar(asked, schemas, style.syntax, start, tokenizer)
        ends = (tokenizer.backend.token_to_id(mark) for mark in style.syntax.ends)
        prompt = Prompt(
            tokens,
            self._shared_tokens(template, tokenizer, style, inputs),
            markers=template.stop,
            end_tokens=frozenset(token for token in ends if token is not None),
            grammar=grammar,
            thinking=_thinking(asked, style, start, text, tokenizer, guided=bool(grammar)),
            read_specials=frozenset(style.thought.specials + (style.syntax.specials if tools else ())),
            reader=reader,
        )
        return place_images(prompt, asked.messages, model, tokenizer)

    def _shared_tokens(self, template: ChatTemplate, tokenizer: Tokenizer, style: Style, inputs: _Inputs) -> int:
        """A repeat of the system messages, tools and variables is not rendered again. Only their hash is kept."""
        system = list(takewhile(lambda message: message["role"] == "system", inputs.messages))
        given = history.folded(system, style.folded_roles), inputs.tools, inputs.variables
        digest = hashlib.sha256(json.dumps([current_caller().tenant, *given]).encode()).digest()
        known = self._opening_tokens(template, tokenizer, digest)
        if not known:
            known.append(len(tokenizer.encode(template.opening(*given))))
        return max(0, known[0] - 1)  # the last may merge with what follows


def _schemas(tools: Sequence[Tool]) -> dict[str, Schema]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def _opened(messages: list[Message], model: ModelInfo) -> list[Message]:
    """With the model's own system prompt and first turns."""
    if model.settings.system_prompt and all(message["role"] != "system" for message in messages):
        messages = [{"role": "system", "content": model.settings.system_prompt}, *messages]
    start = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return [
        *messages[:start],
        *({"role": role, "content": text} for role, text in model.opening_turns),
        *messages[start:],
    ]


def _write(
    template: ChatTemplate, style: Style, inputs: _Inputs, continues: bool, most_steps: int
) -> tuple[str, Start]:
    def render(messages: Sequence[Message], **more: Any) -> str:
        messages = history.with_tool_names(history.folded(messages, style.folded_roles))
        messages = style.syntax.fit(history.with_thoughts(messages, style.thought))
        return template.render(messages, inputs.tools, {**inputs.variables, **more}, most_steps)

    messages = list(inputs.messages)
    thought, begun = style.thought, messages.pop() if continues else {}
    if content := begun.get("content"):
        # A mark after it keeps the template from trimming the text, and shows where the end of the turn begins.
        last = begun | {"content": history.joined(content, _CUT, "")}
        text, found, _ = render([*messages, last], add_generation_prompt=False).rpartition(_CUT)
        if not found:
            raise InvalidRequest("messages: The chat template leaves out the message to continue.", "messages")
        return text, "thought" if thought.is_open(str(content)) else "text"
    text = render(messages)
    is_open = text.rstrip().endswith(thought.opening)
    if reasoning := begun.get("reasoning_content"):
        return text + ("" if is_open else thought.opening + thought.gap) + reasoning, "thought"
    return text, "new thought" if is_open else "turn"


def _grammar(
    asked: Conversation, schemas: Mapping[str, Schema], syntax: Syntax, start: Start, tokenizer: Tokenizer
) -> str | None:
    format, forced = asked.options.format, asked.tool_choice == "required"
    if not (format or forced):
        return None
    field = format.field if format and not forced else "tool_choice"
    if start == "text":
        raise InvalidRequest(f"{field}: It cannot be enforced on a message that has already begun.", field)
    if asked.forced_tool:
        schemas = {name: schema for name, schema in schemas.items() if name == asked.forced_tool}
    if forced and not schemas:
        wanted = f"has no function named {asked.forced_tool!r}" if asked.forced_tool else "is empty"
        raise InvalidRequest(f"tool_choice: It asks for a call, but `tools` {wanted}.", field)
    if format and not schemas and not syntax.answer_opening:
        return grammar_of(format, tokenizer)
    rules = Rules(tokenizer)
    choices = [syntax.calls(rules, schemas, asked.parallel_tool_calls and not asked.forced_tool)] if schemas else []
    if format and not forced:
        choices.append(f"{rules.text(*syntax.answer_opening)} {rules.format(format)}")
    return rules.grammar(either(choices), field)


def _thinking(
    asked: Conversation, style: Style, start: Start, text: str, tokenizer: Tokenizer, *, guided: bool
) -> ReasoningMarkers | None:
    """Only a grammar or a budget needs to know of a thought before it is text."""
    thought, budget = style.thought, 0 if asked.effort == "none" else asked.thinking_budget
    if start == "text" or text.rstrip().endswith(thought.closing) or (budget is None and not guided):
        return None
    opening = tokenizer.encode(thought.opening) if start == "turn" else ()
    return ReasoningMarkers(opening, tokenizer.encode(thought.closing + thought.then), budget)
