"""Applies a model's chat template to a conversation, and tokenizes the result."""

import hashlib
import json
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.settings import Limits
from batching.text.chat import generic_tools, history
from batching.text.chat.constraints import reasoning_markers, reply_grammar
from batching.text.chat.control_tokens import ControlTokenGuard, RenderedChat, guard_for
from batching.text.chat.reply_cache import ReplyScope, ReplyTokenCache
from batching.text.chat.template_traits import detect_traits
from batching.text.parsers.output_parser import ChatOutputParser
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.prompt import Prompt
from batching.text.template import ChatTemplate, load_model_template, load_template
from batching.text.tokenizer import Tokenizer
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, JsonSchema, Message, Tool
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import ReasoningMarkers, cache_scope
from batching.vision.prompt import expand_image_tokens, image_markers, replace_images_with_markers

log = logging.getLogger(__name__)

_CONTINUATION_SENTINEL = "(the reply goes on from here)"
_CACHED_PREFIX_LENGTHS = 64


@dataclass(frozen=True, slots=True)
class _TemplateInputs:
    """_TemplateInputs are all the parts of a request that reach the chat template, and so all that must be escaped."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    variables: Mapping[str, Any]


class _TemplateOutput(NamedTuple):
    """A _TemplateOutput is a prompt's text, with the point of the assistant's turn at which it ends."""

    text: str
    reply_start: ReplyStart


class ChatRenderer:
    """A ChatRenderer turns conversations into prompts, for any model. Its methods block, and run on worker threads."""

    def __init__(self, tokenizer_for: Callable[[ModelKey], Tokenizer], limits: Limits) -> None:
        def load_template(weights: ModelKey, with_tools: bool) -> ChatTemplate:
            return load_model_template(open_source(weights.path), tokenizer_for(weights), with_tools)

        self._tokenizer_for = tokenizer_for
        self._limits = limits
        self._model_template = lru_cache(16)(load_template)
        self._reply_cache = ReplyTokenCache()
        self._prefix_lengths = _SharedPrefixLengths()

    def template(self, model: ModelInfo, with_tools: bool = False) -> ChatTemplate:
        if model.settings.template:
            return load_template(model.settings.template)
        return self._model_template(model.weights, with_tools)

    def capabilities(self, model: ModelInfo) -> set[str]:
        """Which of Ollama's capabilities `tools` and `thinking` the model's chat template has."""
        traits = detect_traits(self.template(model, with_tools=True), self._tokenizer_for(model.weights))
        supported = {"tools": traits.supports_tools, "thinking": traits.supports_reasoning}
        return {name for name, is_supported in supported.items() if is_supported}

    def render(self, conversation: Conversation, model: ModelInfo, *, only_counted: bool = False) -> Prompt:
        """A prompt that is `only_counted` may be longer than the model's context."""
        tokenizer = self._tokenizer_for(model.weights)
        template = self.template(model, with_tools=bool(conversation.enabled_tools))
        chat = _Chat(conversation, model, tokenizer, template, self._limits.max_template_steps)

        # The template first gets the client's text as it is, so that a hopeless one is refused before it is searched.
        client_inputs = chat.client_inputs()
        inputs = chat.add_server_inputs(client_inputs)
        output = chat.apply_template(inputs)
        if only_counted:
            self._limits.check("max_counted_size", len(output.text), "characters to count")
        else:
            tokenizer.reject_far_too_long(output.text, model.context_tokens)
        log.debug("Prompt for %s: %r", model.name, output.text)

        # It runs again only if that text could spell a control token.
        guard = chat.control_token_guard()
        escaped_inputs = chat.escape(client_inputs, guard)
        if escaped_inputs != client_inputs:
            output = chat.apply_template(chat.add_server_inputs(escaped_inputs))
        rendered = guard.unescape(output.text)

        scope = ReplyScope(model.weights, cache_scope(current_caller().tenant, conversation.options.cache_salt))
        tokens = self._encode(rendered, inputs, template, guard, scope)
        grammar = chat.grammar(output.reply_start)
        prompt = Prompt(
            tokens,
            shared_tokens=self._prefix_lengths.count(template, tokenizer, chat.shared_inputs(inputs)),
            stop_strings=template.stop_strings,
            end_tokens=chat.tool_call_end_tokens(),
            grammar=grammar,
            reasoning=chat.reasoning_markers(output, has_grammar=bool(grammar)),
            parsed_special_tokens=chat.parsed_special_tokens(),
            new_parser=partial(chat.new_parser, output.reply_start),
            record_reply=self._reply_cache.recorder(scope, rendered, tokens),
        )
        if conversation.has_images:
            return expand_image_tokens(prompt, conversation.messages, model, tokenizer)
        return prompt

    def _encode(
        self,
        rendered: RenderedChat,
        inputs: _TemplateInputs,
        template: ChatTemplate,
        guard: ControlTokenGuard,
        scope: ReplyScope,
    ) -> tuple[int, ...]:
        is_follow_up = any(message["role"] == "assistant" for message in inputs.messages)
        if is_follow_up:
            tokens = self._reply_cache.encode_follow_up(scope, rendered, guard)
            if tokens is not None:
                return tokens
        tokens = guard.encode(rendered)
        return tokens if template.is_models_own else guard.tokenizer.with_bos(tokens)


class _Chat:
    """A _Chat is one conversation under one model's chat template. Its methods are the steps of `render`."""

    def __init__(
        self, conversation: Conversation, model: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate, max_steps: int
    ) -> None:
        self._conversation = conversation
        self._model = model
        self._tokenizer = tokenizer
        self._template = template
        self._max_steps = max_steps
        self._traits = detect_traits(template, tokenizer)
        self._tool_schemas: dict[str, JsonSchema] = {
            tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in conversation.enabled_tools
        }

    def client_inputs(self) -> _TemplateInputs:
        conversation = self._conversation
        tools = list(conversation.enabled_tools)
        if tools and self._template.reads_tools and not self._traits.supports_tools:
            problem = "A request has tools, but the chat template of %s writes tool calls in an unknown way."
            log.warning(problem, self._model.name)
        if self._traits.needs_tool_descriptions:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        if conversation.continue_final_message:
            last = conversation.messages[-1]
            if last["role"] != "assistant" or "tool_calls" in last:
                problem = "Only an assistant's message without tool calls can be continued."
                raise InvalidRequest(f"messages: {problem}", "messages")
        return _TemplateInputs(list(conversation.messages), tools, conversation.template_variables)

    def control_token_guard(self) -> ControlTokenGuard:
        server_markers = set(self._traits.assistant_markers)
        if not self._template.reads_tools:
            server_markers.update(generic_tools.MARKERS)
        if self._conversation.has_images:
            server_markers.add(image_markers(self._model))
        return guard_for(self._template, self._tokenizer, frozenset(server_markers))

    def escape(self, client_inputs: _TemplateInputs, guard: ControlTokenGuard) -> _TemplateInputs:
        try:
            return _TemplateInputs(
                [self._escape_message(message, guard) for message in client_inputs.messages],
                guard.escape(client_inputs.tools, in_tools=True),
                guard.escape(dict(client_inputs.variables)),
            )
        except RecursionError:  # a tool call's arguments may come as a string, whose depth no limit has checked
            raise InvalidRequest("messages: A tool call's arguments are nested too deeply.", "messages") from None

    def _escape_message(self, message: Message, guard: ControlTokenGuard) -> Message:
        escaped: Message = {}
        for field, value in message.items():
            if field == "role":
                escaped[field] = value
            elif field == "content" and message["role"] == "assistant":
                # Clients send the model's reasoning and tool calls back there, with their markers.
                escaped[field] = guard.escape(value, allowed=self._traits.assistant_markers)
            else:
                escaped[field] = guard.escape(value, in_tools=field == "tool_calls")
        return escaped

    def add_server_inputs(self, client_inputs: _TemplateInputs) -> _TemplateInputs:
        """Adds what the server writes itself. That may hold control tokens, so it comes after the escaping."""
        messages = client_inputs.messages
        if self._conversation.has_images:
            messages = replace_images_with_markers(messages, self._model)
        messages = _add_model_messages(messages, self._model)
        variables = {
            **self._tokenizer.named_tokens,
            **self._traits.reasoning_variables(self._conversation.reasoning_effort),
            **client_inputs.variables,
        }
        if self._template.reads_tools:
            return _TemplateInputs(messages, client_inputs.tools, variables)
        return _TemplateInputs(generic_tools.write_tools_as_text(messages, client_inputs.tools), (), variables)

    def apply_template(self, inputs: _TemplateInputs) -> _TemplateOutput:
        parser = self._traits.reasoning_parser
        messages = list(inputs.messages)
        continued = messages.pop() if self._conversation.continue_final_message else {}

        if content := continued.get("content"):
            # The sentinel keeps the template from trimming the text, and shows where the end of the turn begins.
            messages.append(continued | {"content": history.join_contents(content, _CONTINUATION_SENTINEL, "")})
            whole = self._render(messages, inputs.tools, {**inputs.variables, "add_generation_prompt": False})
            text, sentinel, _ = whole.rpartition(_CONTINUATION_SENTINEL)
            if not sentinel:
                raise InvalidRequest("messages: The chat template leaves out the message to continue.", "messages")
            start = ReplyStart.IN_REASONING if parser.ends_in_reasoning(str(content)) else ReplyStart.IN_TEXT
            return _TemplateOutput(text, start)

        text = self._render(messages, inputs.tools, inputs.variables)
        opens_reasoning = text.rstrip().endswith(parser.opening)
        if reasoning := continued.get("reasoning_content"):
            opening = "" if opens_reasoning else parser.opening + parser.after_opening
            return _TemplateOutput(text + opening + reasoning, ReplyStart.IN_REASONING)
        return _TemplateOutput(text, ReplyStart.NEW_REASONING if opens_reasoning else ReplyStart.TURN)

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        messages = history.merge_messages(messages, self._traits.merged_roles)
        messages = history.link_tool_results(messages)
        messages = self._traits.reasoning_parser.adapt_messages(messages)
        messages = self._traits.tool_parser.adapt_messages(messages)
        return self._template.render(messages, tools, variables, self._max_steps)

    def shared_inputs(self, inputs: _TemplateInputs) -> _TemplateInputs:
        """What other conversations are likely to start with too: all but the messages after the system prompt."""
        system_messages = history.merge_messages(_leading_system_messages(inputs.messages), self._traits.merged_roles)
        return _TemplateInputs(system_messages, inputs.tools, inputs.variables)

    def grammar(self, start: ReplyStart) -> str | None:
        conversation = self._conversation
        if not conversation.options.format and conversation.tool_choice != "required":
            return None
        return reply_grammar(conversation, self._tool_schemas, self._traits.tool_parser, start, self._tokenizer)

    def reasoning_markers(self, output: _TemplateOutput, has_grammar: bool) -> ReasoningMarkers | None:
        """The engine needs them only to hold back a grammar until the reasoning ends, or to enforce a budget."""
        budget_tokens = 0 if self._conversation.reasoning_effort == "none" else self._conversation.reasoning_budget
        if budget_tokens is None and not has_grammar:
            return None
        parser = self._traits.reasoning_parser
        return reasoning_markers(parser, output.reply_start, output.text, budget_tokens, self._tokenizer)

    def tool_call_end_tokens(self) -> frozenset[int]:
        tokens = map(self._tokenizer.backend.token_to_id, self._traits.tool_parser.end_tokens)
        return frozenset(token for token in tokens if token is not None)

    def parsed_special_tokens(self) -> frozenset[str]:
        special_tokens = self._traits.reasoning_parser.special_tokens
        if self._tool_schemas:
            special_tokens += self._traits.tool_parser.special_tokens
        return frozenset(special_tokens)

    def new_parser(self, start: ReplyStart) -> ChatOutputParser:
        tool_parser = self._traits.tool_parser
        state = ParserState(
            start,
            self._tool_schemas,
            tool_parser.adapt_tool_call_id,
            streams_tool_calls=self._conversation.streams_tool_calls,
            parallel_tool_calls=self._conversation.parallel_tool_calls,
        )
        return ChatOutputParser(self._traits.reasoning_parser, tool_parser, state)


class _SharedPrefixLengths:
    """_SharedPrefixLengths counts the tokens of a system prompt with its tools, and remembers the latest counts.

    Its keys hold only a hash of those inputs, which can be large. Several worker threads use it at once.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[tuple[ChatTemplate, Tokenizer, bytes], int] = OrderedDict()  # newest last
        self._lock = threading.Lock()

    def count(self, template: ChatTemplate, tokenizer: Tokenizer, inputs: _TemplateInputs) -> int:
        serialized = json.dumps([current_caller().tenant, inputs.messages, inputs.tools, inputs.variables])
        key = template, tokenizer, hashlib.sha256(serialized.encode()).digest()
        with self._lock:
            if key in self._counts:
                self._counts.move_to_end(key)
                return self._counts[key]

        prefix = template.shared_prefix(inputs.messages, inputs.tools, inputs.variables)
        count = max(0, len(tokenizer.encode(prefix)) - 1)  # the last token may merge with what follows
        with self._lock:
            self._counts[key] = count
            if len(self._counts) > _CACHED_PREFIX_LENGTHS:
                self._counts.popitem(last=False)
        return count


def _add_model_messages(messages: Sequence[Message], model: ModelInfo) -> list[Message]:
    """Adds the model's system prompt, unless the client has one, and the model's first turns after it."""
    has_system_message = any(message["role"] == "system" for message in messages)
    if model.settings.system_prompt and not has_system_message:
        messages = [{"role": "system", "content": model.settings.system_prompt}, *messages]
    system_messages = _leading_system_messages(messages)
    first_turns = [{"role": role, "content": content} for role, content in model.opening_turns]
    return [*system_messages, *first_turns, *messages[len(system_messages) :]]


def _leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "system", messages))
