"""What the lazy grammar of tool calls costs: in plain text, and inside a call.

Run it as `python -m benchmarks.tool_grammar`.
"""

import argparse
import asyncio
import bisect
import inspect
import re
import statistics
import time

import aiohttp

from batching import Server
from benchmarks.load import connect

REPLY_TOKENS = 128
REPEATS = 5
TEXT = {"type": "string"}


def tool(name: str, **properties: object) -> dict:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


async def chat(session: aiohttp.ClientSession, url: str, **body: object) -> tuple[float, dict]:
    """The tokens a second, and the reply."""
    began = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json={"temperature": 0} | body) as response:
        response.raise_for_status()
        answer = await response.json()
    return answer["usage"]["completion_tokens"] / (time.perf_counter() - began), answer["choices"][0]["message"]


async def draft_fates(session: aiohttp.ClientSession, url: str) -> list[float]:
    async with session.get(f"{url}/metrics") as response:
        return list(map(float, re.findall(r"drafted_tokens_total{.*} (\S+)", await response.text())))


async def plain_text(session: aiohttp.ClientSession, url: str) -> None:
    """`none` has the same prompt as `auto`, and no lazy grammar."""
    tools = [tool(f"tool_{number}", path=TEXT, limit={"type": "integer", "minimum": 1}) for number in range(20)]
    start = [{"role": "user", "content": "Tell a story."}, {"role": "assistant", "content": "Once upon a time"}]
    body = {"messages": start, "continue_final_message": True, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    cases = {
        "no tools": {},
        "20 tools, none": {"tools": tools, "tool_choice": "none"},
        "20 tools, auto": {"tools": tools},
    }
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(1 + REPEATS):  # the first round fills the prefix cache
        for name, fields in cases.items():
            rate, _ = await chat(session, url, **body, **fields)
            rates[name].append(rate)
    for name, (_, *measured) in rates.items():
        print(f"{name}: {statistics.median(measured):.0f} tok/s ({min(measured):.0f} to {max(measured):.0f})")


async def in_a_call(session: aiohttp.ClientSession, url: str) -> None:
    """The same call comes twice before, so that even a small model makes it."""
    content = inspect.getsource(bisect)[:600]
    function = {"name": "write_file", "arguments": {"path": "a.py", "content": content}}
    request = {"role": "user", "content": "Write the file."}
    earlier = [request, {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}]
    body = {"messages": [*earlier, *earlier, request], "tools": [tool("write_file", path=TEXT, content=TEXT)]}
    rates = []
    for _ in range(1 + REPEATS):
        rate, message = await chat(session, url, max_tokens=400, **body)
        rates.append(rate)
    accepted, rejected = await draft_fates(session, url) or (0, 0)
    calls = len(message.get("tool_calls") or ())
    drafts = f"{accepted:.0f} of {accepted + rejected:.0f} draft tokens accepted"
    print(f"{calls} call: {statistics.median(rates[1:]):.0f} tok/s, {drafts}")


async def measure(model: str) -> None:
    settings = {"load_in_8bit": True, "max_seq_len": 4096, "cache_tokens": 8192}
    async with connect() as session:
        async with Server(model, speculation="off", **settings) as server:
            await plain_text(session, server.url)
            await in_a_call(session, server.url)
        async with Server(model, **settings) as server:
            await in_a_call(session, server.url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(measure(parser.parse_args().model))
