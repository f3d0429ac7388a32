"""Measure any OpenAI-compatible server with streamed, greedy completions of random token prompts.

Throughput is output tokens per second of wall time, so it includes the time that prompts take.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise

import aiohttp


@dataclass(frozen=True)
class Workload:
    """A workload sends streamed completions of one size to one server."""

    session: aiohttp.ClientSession
    url: str
    model: str | None
    highest_token: int = 39999
    tokens: int = 256
    rounds: int = 2
    repeats: int = 3
    long_prompt: int = 4096

    async def stream(self, prompt_tokens: int, reply_tokens: int, **fields: object) -> list[float]:
        """When each chunk came, in seconds after the request was sent."""
        request = {
            "model": self.model,
            "prompt": random.choices(range(300, self.highest_token + 1), k=prompt_tokens),
            "max_tokens": reply_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        } | fields
        sent, times, chunk = time.perf_counter(), [], b"{}"
        async with self.session.post(f"{self.url}/v1/completions", json=request) as response:
            if response.status != 200:
                raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter() - sent)
                    chunk = line.removeprefix(b"data: ")
        if (json.loads(chunk).get("usage") or {}).get("completion_tokens") != reply_tokens:
            raise RuntimeError(f"A reply did not have {reply_tokens} tokens. It ended with {chunk.decode()}")
        return times

    async def tokens_per_s(self, clients: Sequence[dict[str, object]], rounds: int) -> float:
        """Each client is the fields that it adds to its requests."""

        async def one_after_another(fields: dict[str, object]) -> None:
            for _ in range(rounds):
                await self.stream(self.tokens, self.tokens, **fields)

        began = time.perf_counter()
        await asyncio.gather(*map(one_after_another, clients))
        return len(clients) * rounds * self.tokens / (time.perf_counter() - began)

    async def rates(self, clients: Sequence[dict[str, object]]) -> list[float]:
        await self.tokens_per_s(clients, 1)  # warms up
        return [await self.tokens_per_s(clients, self.rounds) for _ in range(self.repeats)]

    async def first_token_ms(self) -> float:
        """Of a long prompt."""
        return 1000 * statistics.median([(await self.stream(self.long_prompt, 1))[0] for _ in range(5)])

    async def longest_gap_ms(self) -> float:
        """In eight streams, while a long prompt arrives."""
        running = asyncio.gather(*(self.stream(256, 512) for _ in range(8)))
        await asyncio.sleep(0.5)
        await self.stream(self.long_prompt, 1)
        return 1000 * max(later - earlier for times in await running for earlier, later in pairwise(times))

    async def decode_rate(self, prompt_tokens: int) -> float:
        """Tokens a second for one client, after its first."""
        times = await self.stream(prompt_tokens, 256)
        return 255 / (times[-1] - times[0])


@asynccontextmanager
async def connect() -> AsyncIterator[aiohttp.ClientSession]:
    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout()) as session:
        yield session


async def measure(arguments: argparse.Namespace) -> None:
    async with connect() as session:
        url = arguments.url.rstrip("/").removesuffix("/v1")
        sizes = arguments.highest_token, arguments.tokens, arguments.rounds, arguments.repeats
        workload = Workload(session, url, arguments.model, *sizes)
        for clients in arguments.clients:
            rates = await workload.rates([{}] * clients)
            print(
                f"{clients} clients: {statistics.median(rates):.0f} tok/s ({min(rates):.0f} to {max(rates):.0f})",
                flush=True,
            )
        if arguments.long:
            print(f"first token of a 4,096-token prompt: {await workload.first_token_ms():.0f} ms")
            print(f"longest gap in 8 streams while it arrives: {await workload.longest_gap_ms():.0f} ms")
            print(f"1 client after 16,000 tokens: {await workload.decode_rate(16000):.0f} tok/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32, 256])
    parser.add_argument("--tokens", type=int, default=256, help="in each prompt, and in each reply")
    parser.add_argument("--rounds", type=int, default=2, help="requests that each client sends in turn")
    parser.add_argument("--repeats", type=int, default=3, help="measurements to take the median of")
    parser.add_argument("--highest-token", type=int, default=39999, help="lower it for a small vocabulary")
    parser.add_argument("--long", action="store_true", help="also measure long prompts (needs a context of 16,256)")
    try:
        asyncio.run(measure(parser.parse_args()))
    except (RuntimeError, aiohttp.ClientError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
