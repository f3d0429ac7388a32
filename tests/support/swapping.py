"""A clock that tests turn, and the states of the models that swap."""

import asyncio


class Clock:
    """A Clock moves only when a test sets `now`."""

    now = 0

    def __call__(self):
        return self.now


def letters(server, model, count=2):
    return server.complete("x", model=model, max_tokens=count).choices[0].text


def status(server):
    server.openai.models.list()  # the status does not wait for a listing
    return asyncio.run_coroutine_threadsafe(server.engine.status(), server.loop).result()


def states(server):
    return {model.name: model.state for model in status(server).models}
