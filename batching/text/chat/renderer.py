"""Applies a model's chat template to a conversation, and tokenizes the result."""

import hashlib
import json
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

from batching.checkpoint.source import open_source
from batching.errors import InvalidRequest
from batching.settings import Limits
from batching.text.chat import history
from batching.text.chat.constraints import banned_tokens, lazy_grammar, reasoning_markers, reply_grammar
from batching.text.chat.history import Rewrite
from batching.text.chat.prompt_writer import PromptWriter, TemplateInputs, TemplateOutput
from batching.text.chat.reply_cache import ReplyScope, ReplyTokenCache
from batching.text.chat.template_traits import TemplateTraits, detect_traits
from batching.text.parsers.output_parser import ChatOutputParser
from batching.text.parsers.state import ParserState, ReplyStart
from batching.text.prompt import Prompt
from batching.text.template import ChatTemplate, load_model_template, load_template
from batching.text.tokenizer import Tokenizer
from batching.types.caller import current_caller
from batching.types.conversation import Conversation, JsonSchema, Part
from batching.types.model import ModelInfo, ModelKey
from batching.types.request import LazyGrammar, ReasoningMarkers, cache_scope
from batching.vision.prompt import expand_image_tokens

log = logging.getLogger(__name__)

_CACHED_PREFIX_LENGTHS = 64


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
        template = self.template(model, with_tools=bool(conversation.tools))
        traits = detect_traits(template, tokenizer)
        writer = PromptWriter(conversation, model, tokenizer, template, self._limits.max_template_steps)
        chat = _Chat(conversation, tokenizer, traits)

        def check_length(text: str) -> None:
            if only_counted:
                self._limits.check("max_counted_size", len(text), "characters to count")
            else:
                tokenizer.reject_far_too_long(text, model.context_tokens)

        try:
            output = writer.write(check_length)
        except RecursionError:  # a tool call's arguments may come as a string, whose depth no limit has checked
            raise InvalidRequest("messages: A tool call's arguments are nested too deeply.", "messages") from None
        rendered = writer.guard.unescape(output.text)
        log.debug("Prompt for %s: %r", model.name, rendered.text)

        scope = ReplyScope(model.weights, cache_scope(current_caller().tenant, conversation.options.cache_salt))
        tokens = None
        if any(message["role"] == "assistant" for message in conversation.messages):
            tokens = self._reply_cache.encode_follow_up(scope, rendered, writer.guard, chat.parse)
        if tokens is None:
            tokens = writer.guard.encode(rendered)
            tokens = tokens if template.is_models_own else tokenizer.with_bos(tokens)

        grammar = chat.grammar(output.reply_start)
        prompt = Prompt(
            tokens,
            shared_tokens=self._prefix_lengths.count(template, tokenizer, output.inputs, writer.rewriter),
            stop_strings=template.stop_strings,
            end_tokens=traits.end_tokens,
            grammar=grammar,
            lazy_grammar=None if only_counted else chat.lazy_grammar(output.reply_start),
            banned_tokens=banned_tokens(conversation, traits.tool_parser, tokenizer),
            reasoning=chat.reasoning_markers(output, has_grammar=bool(grammar)),
            parsed_special_tokens=chat.parsed_special_tokens(),
            new_parser=partial(chat.new_parser, output.reply_start),
            record_reply=self._reply_cache.recorder(scope, rendered, output.reply_start, tokens),
        )
        if conversation.has_images:
            return expand_image_tokens(prompt, conversation.messages, model, tokenizer)
        return prompt


class _Chat:
    """A _Chat says how the replies to one conversation are constrained and parsed."""

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer, traits: TemplateTraits) -> None:
        self._conversation = conversation
        self._tokenizer = tokenizer
        self._traits = traits
        self._tool_schemas: dict[str, JsonSchema] = {
            tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in conversation.callable_tools
        }

    def grammar(self, start: ReplyStart) -> str | None:
        conversation = self._conversation
        if not conversation.options.format and conversation.tool_choice != "required":
            return None
        return reply_grammar(conversation, self._tool_schemas, self._traits.tool_parser, start, self._tokenizer)

    def lazy_grammar(self, start: ReplyStart) -> LazyGrammar | None:
        parsers = self._traits.tool_parser, self._traits.reasoning_parser
        return lazy_grammar(self._conversation, self._tool_schemas, *parsers, start, self._tokenizer)

    def reasoning_markers(self, output: TemplateOutput, has_grammar: bool) -> ReasoningMarkers | None:
        """The engine needs them only to hold back a grammar until the reasoning ends, or to enforce a budget."""
        budget_tokens = 0 if self._conversation.reasoning_effort == "none" else self._conversation.reasoning_budget
        if budget_tokens is None and not has_grammar:
            return None
        parser = self._traits.reasoning_parser
        return reasoning_markers(parser, output.reply_start, output.text, budget_tokens, self._tokenizer)

    def parsed_special_tokens(self) -> frozenset[str]:
        special_tokens = self._traits.reasoning_parser.special_tokens + self._traits.tool_parser.text_markers
        if self._conversation.tools:
            special_tokens += self._traits.tool_parser.special_tokens
        return frozenset(special_tokens)

    def new_parser(self, start: ReplyStart) -> ChatOutputParser:
        tool_parser = self._traits.tool_parser
        state = ParserState(
            start,
            self._tool_schemas,
            tool_parser.new_tool_call_id,
            streams_tool_calls=self._conversation.streams_tool_calls,
            parallel_tool_calls=self._conversation.parallel_tool_calls,
            passes_unknown_tools=self._conversation.allowed_tools is None,
        )
        return ChatOutputParser(self._traits.reasoning_parser, tool_parser, state)

    def parse(self, reply: str, start: ReplyStart) -> list[Part]:
        """An earlier reply, which may call any of the tools. Each tool call comes in one piece."""
        whole = replace(self._conversation, streams_tool_calls=False, tool_choice="auto", allowed_tools=None)
        parser = _Chat(whole, self._tokenizer, self._traits).new_parser(start)
        return parser.feed(reply) + parser.finish()


class _SharedPrefixLengths:
    """_SharedPrefixLengths counts the tokens of a system prompt with its tools, and remembers the latest counts.

    Its keys hold only a hash of those inputs, which can be large. Several worker threads use it at once.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[tuple[ChatTemplate, Tokenizer, bytes], int] = OrderedDict()  # newest last
        self._lock = threading.Lock()

    def count(self, template: ChatTemplate, tokenizer: Tokenizer, inputs: TemplateInputs, rewrite: Rewrite) -> int:
        system_messages = history.leading_system_messages(inputs.messages)
        serialized = json.dumps([current_caller().tenant, system_messages, inputs.tools, inputs.variables])
        key = template, tokenizer, hashlib.sha256(serialized.encode()).digest()
        with self._lock:
            if key in self._counts:
                self._counts.move_to_end(key)
                return self._counts[key]

        prefix = template.shared_prefix(system_messages, inputs.tools, inputs.variables, rewrite)
        count = max(0, len(tokenizer.encode(prefix)) - 1)  # the last token may merge with what follows
        with self._lock:
            self._counts[key] = count
            if len(self._counts) > _CACHED_PREFIX_LENGTHS:
                self._counts.popitem(last=False)
        return count
