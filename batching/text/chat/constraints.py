"""What the engine must enforce in a chat reply: a structured output, valid tool calls, or a reasoning budget."""

from collections.abc import Mapping

from batching.errors import InvalidRequest
from batching.text.grammars.builder import GrammarBuilder, one_of
from batching.text.grammars.formats import compile_format
from batching.text.parsers.reasoning import ReasoningParser
from batching.text.parsers.state import ReplyStart
from batching.text.parsers.tool_calls.base import ToolParser
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Conversation, JsonSchema
from batching.types.request import ReasoningMarkers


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
