"""Stand-in GPUs and requests for models whose experts stay in host memory."""

import asyncio
import dataclasses
import random

import torch

from batching.settings import Sampling
from batching.types.request import Request
from tests.support.devices import LateCopies
from tests.support.families import VOCABULARY
from tests.support.pipeline import NumberedGPU

EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts"}  # as transformers' configs call it


class LateGPU(LateCopies, NumberedGPU):
    pass


def with_timings(gpu, fetch_s, cpu_s):
    """A load times a fetch, and then the CPU."""
    gpu.cache_folder, seconds = None, iter([fetch_s, cpu_s])
    gpu.time = lambda job: (job(), next(seconds))[1]
    return gpu


def ask_together(server, lengths, name=None, reply_tokens=6):
    """In one turn of the event loop. Gives each request's tokens, and the logprobs of all but its first."""

    async def one(model, length):
        prompt = tuple(random.Random(length).choices(range(3, VOCABULARY), k=length))
        request = Request(model, prompt, Sampling(temperature=0), 0, reply_tokens, frozenset(), top_logprobs=0)
        deltas = [delta async for delta in server.engine.generate(dataclasses.replace(request, prompt_logprobs=0))]
        scores = [each.chosen for delta in deltas for each in (*delta.prompt_logprobs, *delta.logprobs)]
        return [*prompt, *(token for delta in deltas for token in delta.tokens)], torch.tensor(scores)

    async def together():
        model = await server.engine.describe(name)
        return await asyncio.gather(*(one(model, length) for length in lengths))

    return asyncio.run_coroutine_threadsafe(together(), server.loop).result()
