"""Prompts that the tiny model has learnt, with its answers, and the dialects' official clients."""

import json

import anthropic
import ollama

from tests.support.server import PATIENCE_S

WEATHER, COMPARE, THINK = "What is the weather in Oslo?", "Compare Oslo and Lima.", "Think, then add 2 and 3."
REASONING, SUM, COLD = "Two and three make five.", "The sum is 5.", "It is cold there today."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Today's weather", "parameters": CITY}
LONG_ARGUMENTS = {"city": "Oslo, " * 40}
LONG_CALL = f"<tool_call>\n{json.dumps({'name': 'get_weather', 'arguments': LONG_ARGUMENTS})}\n</tool_call>"


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=PATIENCE_S)


def ollama_client(server):
    return ollama.Client(server.url, trust_env=False, timeout=PATIENCE_S)
