"""Writes a conversation as the text of a prompt, with a chat template and all that it needs to take any history."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from batching.errors import InvalidRequest
from batching.text.chat import generic_tools, history, text_before_calls, tool_schemas
from batching.text.chat.control_tokens import ControlTokenGuard, guard_for
from batching.text.chat.history import Rewrite
from batching.text.chat.template_traits import detect_traits
from batching.text.parsers.state import ReplyStart
from batching.text.template import ChatTemplate, TemplateRefusal
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Conversation, Message, Tool
from batching.types.model import ModelInfo
from batching.vision.prompt import image_markers, replace_images_with_markers

log = logging.getLogger(__name__)

_CONTINUATION_SENTINEL = "(the reply goes on from here)"
_ANY_QUESTION: Message = {"role": "user", "content": "-"}


@dataclass(frozen=True, slots=True)
class TemplateInputs:
    """TemplateInputs are all the parts of a request that reach the chat template, and so all that must be escaped."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    variables: Mapping[str, Any]


class TemplateOutput(NamedTuple):
    """A TemplateOutput is a prompt's text, with the point of the assistant's turn at which it ends."""

    text: str
    reply_start: ReplyStart
    inputs: TemplateInputs  # that it was made from, before the messages were rewritten


class PromptWriter:
    """A PromptWriter applies one model's chat template to one conversation."""

    def __init__(
        self, conversation: Conversation, model: ModelInfo, tokenizer: Tokenizer, template: ChatTemplate, max_steps: int
    ) -> None:
        self._conversation = conversation
        self._model = model
        self._tokenizer = tokenizer
        self._template = template
        self._max_steps = max_steps
        self._traits = detect_traits(template, tokenizer)
        self.rewriter = self._traits.rewriter_with_tools if conversation.tools else self._traits.rewriter_without_tools

        server_markers = {*self._traits.tool_parser.special_tokens, *self._traits.reasoning_parser.special_tokens}
        server_markers.update(generic_tools.MARKERS)
        if conversation.has_images:
            server_markers.add(image_markers(model))
        self.guard = guard_for(template, tokenizer, frozenset(server_markers))

    def write(self, check_length: Callable[[str], None]) -> TemplateOutput:
        """The output, with an escape in each control token that the client only quoted.

        The template first gets the client's text as it is, so that a hopeless one is refused before it is searched. It
        runs again only if that text could spell a control token.
        """
        client_inputs = self._client_inputs()
        try:
            output = self._apply_template(client_inputs)
        except TemplateRefusal:
            # Some templates refuse a text that holds their own markers, so this time even the assistant's are escaped.
            check_length("".join(_texts_of(client_inputs.messages)))
            escaped_inputs = _escape(client_inputs, self.guard, assistant_markers=())
            if escaped_inputs == client_inputs:
                raise
            output = self._apply_template(escaped_inputs)
            check_length(self.guard.unescape(output.text).text)
            return output
        check_length(output.text)
        escaped_inputs = _escape(client_inputs, self.guard, self._traits.assistant_markers)
        return output if escaped_inputs == client_inputs else self._apply_template(escaped_inputs)

    def _client_inputs(self) -> TemplateInputs:
        conversation = self._conversation
        if conversation.callable_tools and self._traits.tool_syntax_problem is not None:
            raise InvalidRequest(
                f"tools: The chat template of {self._model.name} ({self._template.name}) writes tool calls in a syntax "
                f"that the server cannot learn. {self._traits.tool_syntax_problem} --template chooses another.",
                "tools",
            )
        if conversation.continue_final_message:
            last = conversation.messages[-1]
            if last["role"] != "assistant" or "tool_calls" in last:
                problem = "Only an assistant's message without tool calls can be continued."
                raise InvalidRequest(f"messages: {problem}", "messages")
        return TemplateInputs(list(conversation.messages), list(conversation.tools), conversation.template_variables)

    def _apply_template(self, client_inputs: TemplateInputs) -> TemplateOutput:
        """If the template refuses, it gets simpler tools, and then plainer messages too."""
        inputs = self._add_server_inputs(client_inputs)
        try:
            return self._write_prompt(inputs, self.rewriter)
        except TemplateRefusal as refusal:
            simpler_inputs = replace(inputs, tools=self._tools_that_template_takes(inputs))
            if simpler_inputs != inputs:
                with suppress(TemplateRefusal):
                    return self._write_prompt(simpler_inputs, self.rewriter)
            with suppress(TemplateRefusal):
                output = self._write_prompt(simpler_inputs, self._traits.plainest_rewriter)
                log.warning("The chat template of %s refused a history, and took it as plain text.", self._model.name)
                log.debug("%s", refusal)
                return output
            raise

    def _tools_that_template_takes(self, inputs: TemplateInputs) -> list[Tool]:
        def is_taken(tool: Tool) -> bool:
            try:
                self._template.render([_ANY_QUESTION], [tool], inputs.variables, self._max_steps // len(inputs.tools))
            except InvalidRequest:
                return False
            return True

        return [tool_schemas.simplify_until_taken(tool, is_taken) for tool in inputs.tools]

    def _add_server_inputs(self, client_inputs: TemplateInputs) -> TemplateInputs:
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
        tools = client_inputs.tools
        if tools and not self._traits.shows_tools:
            messages = generic_tools.extend_system_prompt(messages, generic_tools.describe_tools(tools))
        else:
            tools = [tool_schemas.make_visible(tool, self._traits.hidden_schema_keywords) for tool in tools]
        if tools and not self._traits.knows_tool_syntax:
            messages = generic_tools.extend_system_prompt(
                messages, generic_tools.describe_syntax(self._traits.tool_parser)
            )
        return TemplateInputs(messages, tools, variables)

    def _write_prompt(self, inputs: TemplateInputs, rewrite: Rewrite) -> TemplateOutput:
        parser = self._traits.reasoning_parser
        messages = list(inputs.messages)
        continued = messages.pop() if self._conversation.continue_final_message else {}

        if content := continued.get("content"):
            # The sentinel keeps the template from trimming the text, and shows where the end of the turn begins.
            messages.append(continued | {"content": history.join_contents(content, _CONTINUATION_SENTINEL, "")})
            variables = {**inputs.variables, "add_generation_prompt": False}
            whole = self._render(rewrite(messages), inputs.tools, variables)
            text, sentinel, _ = whole.rpartition(_CONTINUATION_SENTINEL)
            if not sentinel:
                raise InvalidRequest("messages: The chat template leaves out the message to continue.", "messages")
            start = ReplyStart.IN_REASONING if parser.ends_in_reasoning(str(content)) else ReplyStart.IN_TEXT
            return TemplateOutput(text, start, inputs)

        text = self._render(rewrite(messages), inputs.tools, inputs.variables)
        opens_reasoning = text.rstrip().endswith(parser.opening)
        if reasoning := continued.get("reasoning_content"):
            opening = "" if opens_reasoning else parser.opening + parser.after_opening
            return TemplateOutput(text + opening + reasoning, ReplyStart.IN_REASONING, inputs)
        return TemplateOutput(text, ReplyStart.NEW_REASONING if opens_reasoning else ReplyStart.TURN, inputs)

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        return text_before_calls.reveal(self._template.render(messages, tools, variables, self._max_steps))


def _escape(inputs: TemplateInputs, guard: ControlTokenGuard, assistant_markers: Container[str]) -> TemplateInputs:
    """An assistant's text keeps `assistant_markers`, as clients send reasoning and tool calls back there."""

    def escape_field(message: Message, field: str) -> Any:
        if field == "role":
            return message[field]
        if field == "content" and message["role"] == "assistant":
            return guard.escape(message[field], allowed=assistant_markers)
        return guard.escape(message[field], in_tools=field == "tool_calls")

    return TemplateInputs(
        [{field: escape_field(message, field) for field in message} for message in inputs.messages],
        guard.escape(inputs.tools, in_tools=True),
        guard.escape(dict(inputs.variables)),
    )


def _texts_of(messages: Sequence[Message]) -> list[str]:
    return [message["content"] for message in messages if isinstance(message["content"], str)]


def _add_model_messages(messages: Sequence[Message], model: ModelInfo) -> list[Message]:
    """Adds the model's system prompt, unless the client has one, and the model's first turns after it."""
    system_messages = history.leading_system_messages(messages)
    later_messages = messages[len(system_messages) :]
    if model.settings.system_prompt and not system_messages:
        system_messages = [{"role": "system", "content": model.settings.system_prompt}]
    first_turns = [{"role": role, "content": content} for role, content in model.opening_turns]
    return [*system_messages, *first_turns, *later_messages]
