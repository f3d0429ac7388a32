"""One conversation with tools through each official client, written as that client's users write it.

Sampling is greedy. Reasoning is the template's default, or is turned off by the dialect's own field.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass

import anthropic
import httpx
import ollama
import openai

TIMEOUT_S = 3600  # a CPU may reason for a long time
MAX_TOKENS = 2048


@dataclass(frozen=True)
class ToolCall:
    """A ToolCall is a call as the client parsed it."""

    id: str | None
    name: str
    arguments: dict


@dataclass(frozen=True)
class Turn:
    """A Turn is one reply, with the usage that the client was told."""

    text: str
    tool_calls: list[ToolCall]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class AgentClient(ABC):
    """An AgentClient keeps a conversation in one dialect, and sends each reply back as it came."""

    def __init__(self, url: str, model: str, functions: list[dict], question: str, reasoning: bool) -> None:
        self.url = url
        self.model = model
        self.functions = functions
        self.reasoning = reasoning
        self.history: list = [{"role": "user", "content": question}]

    @abstractmethod
    def next_turn(self) -> Turn:
        """Asks for a reply, and adds it to the history."""

    @abstractmethod
    def add_results(self, results: list[tuple[ToolCall, str]]) -> None:
        """Adds the result of each call of the last turn to the history."""

    def openai_client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT_S)


class ChatClient(AgentClient):
    """A ChatClient uses OpenAI's chat completions."""

    def next_turn(self) -> Turn:
        with self.openai_client() as client:
            reply = client.chat.completions.create(
                model=self.model,
                messages=self.history,
                tools=[{"type": "function", "function": function} for function in self.functions],
                temperature=0,
                max_completion_tokens=MAX_TOKENS,
                reasoning_effort=openai.omit if self.reasoning else "none",
            )
        message = reply.choices[0].message
        self.history.append(message)
        calls = [
            ToolCall(call.id, call.function.name, json.loads(call.function.arguments))
            for call in message.tool_calls or []
        ]
        usage = reply.usage
        cached_tokens = usage.prompt_tokens_details.cached_tokens
        return Turn(message.content or "", calls, usage.prompt_tokens, cached_tokens, usage.completion_tokens)

    def add_results(self, results: list[tuple[ToolCall, str]]) -> None:
        self.history += [{"role": "tool", "tool_call_id": call.id, "content": result} for call, result in results]


class ResponsesClient(AgentClient):
    """A ResponsesClient uses OpenAI's Responses, and sends the whole conversation each time."""

    def next_turn(self) -> Turn:
        response = self.respond()
        calls = [
            ToolCall(item.call_id, item.name, json.loads(item.arguments))
            for item in response.output
            if item.type == "function_call"
        ]
        usage = response.usage
        cached_tokens = usage.input_tokens_details.cached_tokens
        return Turn(response.output_text, calls, usage.input_tokens, cached_tokens, usage.output_tokens)

    def add_results(self, results: list[tuple[ToolCall, str]]) -> None:
        for call, result in results:
            self.history.append({"type": "function_call_output", "call_id": call.id, "output": result})

    def respond(self) -> openai.types.responses.Response:
        response = self.create(store=False)
        self.history += response.output
        return response

    def create(self, **fields: object) -> openai.types.responses.Response:
        with self.openai_client() as client:
            return client.responses.create(
                model=self.model,
                input=self.history,
                tools=[{"type": "function", **function} for function in self.functions],
                temperature=0,
                max_output_tokens=MAX_TOKENS,
                reasoning=openai.omit if self.reasoning else {"effort": "none"},
                **fields,
            )


class StoredResponsesClient(ResponsesClient):
    """A StoredResponsesClient sends only what is new, with `previous_response_id`."""

    previous_id: str | openai.Omit = openai.omit

    def respond(self) -> openai.types.responses.Response:
        response = self.create(store=True, previous_response_id=self.previous_id)
        self.previous_id = response.id
        self.history = []
        return response


class AnthropicClient(AgentClient):
    """An AnthropicClient uses Anthropic's messages."""

    def next_turn(self) -> Turn:
        tools = [
            {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
            for function in self.functions
        ]
        with anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, timeout=TIMEOUT_S) as client:
            reply = client.messages.create(
                model=self.model,
                messages=self.history,
                tools=tools,
                max_tokens=MAX_TOKENS,
                thinking=anthropic.omit if self.reasoning else {"type": "disabled"},
                extra_body={"temperature": 0},  # the client has no argument for it
            )
        self.history.append({"role": "assistant", "content": reply.content})
        text = "".join(block.text for block in reply.content if block.type == "text")
        calls = [ToolCall(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        usage = reply.usage
        cached_tokens = usage.cache_read_input_tokens
        return Turn(text, calls, usage.input_tokens + cached_tokens, cached_tokens, usage.output_tokens)

    def add_results(self, results: list[tuple[ToolCall, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call, result in results]
        self.history.append({"role": "user", "content": blocks})


class OllamaClient(AgentClient):
    """An OllamaClient uses Ollama's chat."""

    def next_turn(self) -> Turn:
        responses: list[httpx.Response] = []  # the client's type drops the count of cached tokens
        with ollama.Client(self.url, timeout=TIMEOUT_S, event_hooks={"response": [responses.append]}) as client:
            reply = client.chat(
                model=self.model,
                messages=self.history,
                tools=[{"type": "function", "function": function} for function in self.functions],
                options={"temperature": 0, "num_predict": MAX_TOKENS},
                think=None if self.reasoning else False,
            )
        message = reply.message
        self.history.append(message)
        calls = [ToolCall(None, call.function.name, dict(call.function.arguments)) for call in message.tool_calls or []]
        cached_tokens = responses[-1].json()["prompt_eval_cached_count"]
        return Turn(message.content or "", calls, reply.prompt_eval_count, cached_tokens, reply.eval_count)

    def add_results(self, results: list[tuple[ToolCall, str]]) -> None:
        self.history += [{"role": "tool", "tool_name": call.name, "content": result} for call, result in results]


CLIENTS: dict[str, type[AgentClient]] = {
    "chat": ChatClient,
    "responses": ResponsesClient,
    "stored-responses": StoredResponsesClient,
    "anthropic": AnthropicClient,
    "ollama": OllamaClient,
}
