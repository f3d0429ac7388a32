"""What the engine must enforce in a chat reply: a structured output, valid tool calls, or a reasoning budget."""

import json
import logging
from collections.abc import Mapping
from functools import lru_cache

from batching.errors import InvalidRequest
from batching.text.grammars.builder import GrammarBuilder, one_of
from batching.text.grammars.formats import compile_format, grammar_tokenizer, marker_tokens
from batching.text.grammars.lazy import ToolCallGrammars, arguments_source, landmark_pattern
from batching.text.parsers.reasoning import ReasoningParser
from batching.text.parsers.state import ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Conversation, JsonSchema
from batching.types.request import LazyGrammar, ReasoningMarkers

log = logging.getLogger(__name__)

_CACHED_TOOLS = 512  # for each model
_MAX_CACHED_SCHEMA_CHARACTERS = 1 << 14


def reply_grammar(
    conversation: Conversation,
    tools: Mapping[str, JsonSchema],
    tool_parser: ToolParser,
    start: ReplyStart,
    tokenizer: Tokenizer,
) -> str:
    """The grammar of all that follows the reasoning, for a conversation with a format or a required tool call.

    A format leaves the model free to call a tool instead, and a required tool call overrules a format.
    """
    requires_tool_call = conversation.tool_choice == "required"
    format = None if requires_tool_call else conversation.options.format
    field = format.field if format else "tool_choice"
    if start is ReplyStart.IN_TEXT:
        raise InvalidRequest(f"{field}: It cannot be enforced on a message that has already begun.", field)

    forced_tool = conversation.forced_tool
    if forced_tool:
        tools = {name: schema for name, schema in tools.items() if name == forced_tool}
    if requires_tool_call and not tools:
        problem = f"has no function named {forced_tool!r}" if forced_tool else "is empty"
        raise InvalidRequest(f"tool_choice: It asks for a tool call, but `tools` {problem}.", field)
    if format and not tools and not tool_parser.text_opening:
        return compile_format(format, tokenizer)

    builder = GrammarBuilder(tokenizer)
    alternatives = []
    if tools:
        parallel = conversation.parallel_tool_calls and not forced_tool
        schemas = {name: _with_listed_keys_only(schema) for name, schema in tools.items()}
        alternatives.append(tool_parser.grammar(builder, schemas, parallel))
    if format:
        alternatives.append(f"{builder.literals(*tool_parser.text_opening)} {builder.structured_output(format)}")
    return builder.compile(one_of(alternatives), field)


def lazy_grammar(
    conversation: Conversation,
    tools: Mapping[str, JsonSchema],
    tool_parser: ToolParser,
    reasoning_parser: ReasoningParser,
    start: ReplyStart,
    tokenizer: Tokenizer,
) -> LazyGrammar | None:
    """What holds the arguments to their schema where the model is free to call `tools` or not."""
    options = conversation.options
    if not tools or conversation.tool_choice != "auto" or options.format or options.beam_search:
        return None
    try:
        factory = _lazy_grammar_factory(tool_parser, reasoning_parser, tokenizer)
    except ValueError as error:
        log.warning("Tool calls are not held to their schemas, as llguidance cannot read the tokenizer: %s", error)
        return None
    return factory.grammar(tools, start)


def banned_tokens(conversation: Conversation, tool_parser: ToolParser, tokenizer: Tokenizer) -> frozenset[int]:
    """A model that sees tools but may call none is kept from opening a call, where a token of its own does that."""
    if not conversation.tools or conversation.callable_tools or conversation.options.beam_search:
        return frozenset()
    tokens = (tokenizer.backend.token_to_id(opening) for opening in tool_parser.openings)
    return frozenset(token for token in tokens if token in tokenizer.added_tokens)


def reasoning_markers(
    parser: ReasoningParser, start: ReplyStart, prompt_text: str, budget_tokens: int | None, tokenizer: Tokenizer
) -> ReasoningMarkers | None:
    """The tokens by which the engine tells where the reasoning is, or None if the prompt leaves no room for any."""
    if start is ReplyStart.IN_TEXT or prompt_text.rstrip().endswith(parser.closing):
        return None
    opening = tokenizer.encode(parser.opening) if start is ReplyStart.TURN else ()
    closing = tokenizer.encode(parser.closing + parser.after_closing)
    # Reasoning that is closed at once has not got the line break that follows its opening.
    lacks_after_opening = budget_tokens == 0 and start is ReplyStart.TURN
    forced_closing = parser.after_opening + parser.forced_closing if lacks_after_opening else parser.forced_closing
    return ReasoningMarkers(opening, closing, budget_tokens, _encode_mid_text(forced_closing, tokenizer))


def _encode_mid_text(text: str, tokenizer: Tokenizer) -> tuple[int, ...]:
    """Without the blank that SentencePiece puts before a text."""
    word = tuple(tokenizer.sample_word)
    tokens = tokenizer.encode("a" + text)
    return tokens[len(word) :] if tokens[: len(word)] == word else tokenizer.encode(text)


def _with_listed_keys_only(schema: JsonSchema) -> JsonSchema:
    """A model that is forced into a call would make keys up, so the schema must ask for unlisted ones."""
    is_whole = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    lists_keys = "properties" in schema or schema.keys() <= {"type"}
    return {"additionalProperties": False} | schema if is_whole and lists_keys else schema


class _LazyGrammarFactory:
    """A _LazyGrammarFactory makes one model's lazy grammars. Agents repeat their tools, so it remembers the latest."""

    def __init__(self, tool_parser: ToolParser, reasoning_parser: ReasoningParser, tokenizer: Tokenizer) -> None:
        self._tool_parser = tool_parser
        self._tokenizer = tokenizer
        self._indexed = grammar_tokenizer(tokenizer)
        self._landmarks = landmark_pattern(
            tool_parser.tool_call_head, reasoning_parser.opening, reasoning_parser.closing
        )
        self._text_tokens = sum(
            1 << token
            for text, token in marker_tokens(tokenizer).items()
            if token not in tokenizer.special_tokens and text not in tool_parser.special_tokens
        )
        self._cached_source = lru_cache(_CACHED_TOOLS)(self._source)

    def grammar(self, tools: Mapping[str, JsonSchema], start: ReplyStart) -> ToolCallGrammars:
        sources = {}
        for name, schema in tools.items():
            schema_json = json.dumps(schema)
            is_small = len(name) + len(schema_json) <= _MAX_CACHED_SCHEMA_CHARACTERS
            source = self._cached_source(name, schema_json) if is_small else self._source(name, schema_json)
            if source is not None:
                sources[name.encode(errors="replace")] = source
        starts_in_reasoning = start in (ReplyStart.NEW_REASONING, ReplyStart.IN_REASONING)
        return ToolCallGrammars(self._landmarks, sources, self._indexed, self._text_tokens, starts_in_reasoning)

    def _source(self, name: str, schema_json: str) -> str | None:
        builder = GrammarBuilder(self._tokenizer)
        try:
            arguments = self._tool_parser.arguments_grammar(builder, name, json.loads(schema_json))
            return arguments_source(builder, arguments)
        except (InvalidRequest, RecursionError):
            log.warning("The schema of the tool %r is too complex, so its arguments are not held to it.", name[:64])
            return None


_lazy_grammar_factory = lru_cache(16)(_LazyGrammarFactory)
