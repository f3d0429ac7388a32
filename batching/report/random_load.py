"""A seeded random load on the real engine, to find whether what else runs changes any bit of a reply.

Each request first runs alone, uncached and without drafts. Then all run together twice, in a KV cache that is too small
for them, on two copies of the model that chunk prompts differently and swap each other out.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from batching.engine.engine import Engine
from batching.registry.catalog import Catalog
from batching.registry.store import Entry, editing
from batching.settings import ModelSettings, Sampling, ServerSettings
from batching.types.backend import Backend
from batching.types.model import ModelInfo
from batching.types.request import Delta, Logprobs, Request

# Of two tokens, any three have come before, so n-gram drafts are often right and often wrong.
_COIN = Sampling(temperature=1.5, logit_bias={40: 100, 41: 100})
_SAMPLINGS = (
    _COIN,
    Sampling(temperature=0),
    _COIN.model_copy(update={"frequency_penalty": 0.07, "presence_penalty": 0.3}),
    Sampling(temperature=0.9, top_k=40, top_p=0.9, repetition_penalty=1.1),
    _COIN,
    Sampling(temperature=1.2, typical_p=0.9, top_n_sigma=3, dry_multiplier=0.5),
)


class Reply(NamedTuple):
    """A Reply is all that must not change."""

    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    prompt_logprobs: tuple[Logprobs, ...]


@dataclass
class Outcome:
    """An Outcome lists the replies that changed, and counts what the load did to them all."""

    changes: list[str] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        events = ", ".join(f"{count:,} {name}" for name, count in self.events.items())
        return f"{'; '.join(self.changes) or 'no bit changed'} ({events})"


@dataclass(frozen=True)
class RandomLoad:
    """A RandomLoad is a number of requests to one model, which may take turns with LoRA adapters."""

    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    adapters: Sequence[Path] = ()
    seed: int = 0
    requests: int = 8
    prompt_tokens: int = 70  # at most
    reply_tokens: int = 40

    async def run(self, backend: Backend) -> Outcome:
        rng = random.Random(self.seed)
        with TemporaryDirectory() as folder:
            catalog = self._make_catalog(Path(folder, "registry.json"), rng)
            engine = Engine(catalog, backend, ServerSettings(speculation="off", stream_interval=0))
            async with engine.running():
                requests = self._make_requests(await self._models(engine, "alone"), rng)
                expected = [await _reply(engine, replace(each, cache_salt=str(each.seed))) for each in requests]

            engine = Engine(catalog, backend, ServerSettings(max_loaded_models=1, swap_wait=0, stream_interval=0))
            async with engine.running():
                return await self._run_together(engine, requests, expected, rng)

    def _make_catalog(self, registry: Path, rng: random.Random) -> Catalog:
        """Three copies of the model, which differ in their steps' size. Each KV cache holds just one context."""
        step_tokens = {"alone": self.prompt_tokens, "small": rng.randint(9, 15), "large": rng.randint(72, 140)}
        with editing(registry) as entries:
            for name, tokens in step_tokens.items():
                entries[name] = Entry(model_dir=self.path.absolute(), settings=ModelSettings(max_input_len=tokens))
                for number, adapter in enumerate(self.adapters):
                    entries[f"{name}-{number}"] = Entry(model_dir=adapter, parent=name)
        context = self.prompt_tokens + self.reply_tokens + 1
        sizes = {"max_seq_len": context, "cache_tokens": context, "max_batch_size": self.requests}
        return Catalog(registry, ModelSettings(**{"max_image_tokens": 0} | sizes | self.settings), None)

    async def _models(self, engine: Engine, name: str) -> list[ModelInfo]:
        """That copy of the model, and then with each adapter."""
        names = name, *(f"{name}-{number}" for number in range(len(self.adapters)))
        return [await engine.describe(each) for each in names]

    def _make_requests(self, models: list[ModelInfo], rng: random.Random) -> list[Request]:
        words = range(3, models[0].vocab_size)
        stem = rng.choices(words, k=self.prompt_tokens)
        requests = []
        for index in range(self.requests):
            length = rng.randint(2, self.prompt_tokens) if index else self.prompt_tokens
            shared = rng.randrange(length)
            sampling = _SAMPLINGS[index % len(_SAMPLINGS)]
            own_tokens = rng.choices(list(sampling.logit_bias) or words, k=length - shared)
            request = Request(
                models[index % len(models)],
                prompt=(*stem[:shared], *own_tokens),
                sampling=sampling,
                seed=rng.getrandbits(64),
                max_tokens=rng.randint(self.reply_tokens // 2, self.reply_tokens),
                end_tokens=frozenset(),
                top_logprobs=rng.randrange(6),
                prompt_logprobs=2 if index % 4 == 3 else None,
            )
            requests.append(request)
        return requests

    async def _run_together(
        self, engine: Engine, requests: list[Request], expected: list[Reply], rng: random.Random
    ) -> Outcome:
        outcome = Outcome()
        small_steps = await self._models(engine, "small")
        large_steps = await self._models(engine, "large")
        has_tokens = asyncio.Event()

        def on_delta(delta: Delta) -> None:
            has_tokens.set()
            outcome.events["tokens"] += len(delta.tokens)
            outcome.events["cached tokens"] += delta.cached_tokens if delta.finish else 0

        async def compare(index: int, models: list[ModelInfo], priority: int = 0) -> None:
            request = replace(requests[index], model=models[index % len(models)], priority=priority)
            found = await _reply(engine, request, on_delta)
            for name, own, alone in zip(Reply._fields, found, expected[index], strict=True):
                if own != alone:
                    outcome.changes.append(f"request {index} changed its {name} at {_first_change(own, alone)}")

        async def compare_all(models: list[ModelInfo], priority: int = 0) -> None:
            indices = rng.sample(range(len(requests)), len(requests))
            await asyncio.gather(*(compare(index, models, priority) for index in indices))

        async def interrupt() -> None:
            await has_tokens.wait()
            await compare(0, small_steps)

        await compare_all(small_steps)
        has_tokens.clear()
        # As background work, these replies are preempted at once when the other copy is wanted.
        await asyncio.gather(compare_all(large_steps, priority=1), interrupt())
        for _ in range(2):  # the second surely finds its prompt in the cache
            await compare(0, large_steps)
        stats = engine.context.stats
        outcome.events["preemptions"] = stats.preemptions
        outcome.events["swaps"] = stats.swaps
        outcome.events["accepted draft tokens"] = stats.accepted_draft_tokens
        outcome.events["rejected draft tokens"] = stats.rejected_draft_tokens
        return outcome


async def _reply(engine: Engine, request: Request, on_delta: Callable[[Delta], None] = lambda delta: None) -> Reply:
    deltas = []
    async for delta in engine.generate(request):
        deltas.append(delta)
        on_delta(delta)
    return Reply(
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(each for delta in deltas for each in delta.logprobs),
        prompt_logprobs=tuple(each for delta in deltas for each in delta.prompt_logprobs),
    )


def _first_change(found: Sequence[object], expected: Sequence[object]) -> int:
    pairs = enumerate(zip(found, expected, strict=False))
    return next((index for index, (own, alone) in pairs if own != alone), min(len(found), len(expected)))
