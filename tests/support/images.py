"""Requests with pictures, run through a scheduler and a runner without the server."""

import asyncio
from contextlib import closing
from functools import cache

from batching.budget import request_memory
from batching.checkpoint.source import open_source
from batching.scheduling.scheduler import Scheduler
from batching.settings import Sampling, ServerSettings
from batching.text.chat.renderer import ChatRenderer
from batching.text.tokenizer import Tokenizer
from batching.types.conversation import Conversation, Options
from batching.types.request import Request
from batching.vision.loader import ImageLoader
from batching.vision.meta_tower import preprocess
from tests.support.direct import describe, load
from tests.support.vision import data_url


def message(*parts, role="user"):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "url": data_url(part)}
        for part in parts
    ]
    return {"role": role, "content": content if any(part["type"] == "image" for part in content) else "".join(parts)}


def render(model, *messages):
    asked, settings = Conversation(messages, Options(None, Sampling())), ServerSettings()
    with closing(ImageLoader(settings, preprocess)) as images:
        asyncio.run(images.load(asked, model, request_memory(settings).claim("")))
    return ChatRenderer(cache(lambda weights: Tokenizer(open_source(weights.path))), settings).render(asked, model)


class Bench:
    def __init__(self, path, backend=None, **settings):
        self.model, self.runner = describe(path, **settings), load(path, backend, **settings)
        self.scheduler = Scheduler(self.runner.capacity, b"")
        self.plans = []

    def run(self, *prompts, tokens=4):
        """For each prompt, which is a user's parts: its sequence, its reply, and the top logprobs along that."""
        sequences = {}
        for parts in prompts:
            prompt = render(self.model, message(*parts))
            sampling = Sampling(temperature=0, logit_bias={384: -100})  # transformers would take it for an image
            extras = {"top_logprobs": 5, "images": prompt.images, "bidirectional_spans": prompt.bidirectional_spans}
            request = Request(self.model, prompt.tokens, sampling, 0, tokens, frozenset(), **extras)
            sequences[self.scheduler.add_request(request)] = []
        in_flight = 0
        while not self.scheduler.idle:
            while in_flight < 2 and (plan := self.scheduler.schedule()):
                self.runner.forward(plan)
                self.runner.sample(plan)
                self.plans.append(plan)
                in_flight += 1
            assert in_flight, "nothing can run"
            in_flight -= 1
            for output in self.scheduler.update_from_output(self.runner.collect()):
                sequences[output.sequence].append(dict(output.logprobs.top))
        return [(each, each.tokens[len(each.request.prompt) :], top) for each, top in sequences.items()]


def distance(tops, expected):
    """The largest difference between reported logprobs and a reference's."""
    return max(
        abs(value - float(row[token])) for top, row in zip(tops, expected, strict=True) for token, value in top.items()
    )
