"""Tenants and background work, through the server. Delays are counted in the device's steps."""

import pytest

from tests.support.files import ANSWERS, COUNT, TINY
from tests.support.server import serve, wait_until
from tests.support.swapping import Clock, letters
from tests.support.tenants import add_tenant, bearer

FLEX = {"extra_body": {"service_tier": "flex"}}


@pytest.mark.parametrize(
    ("flooder", "priority"), [("ann", {}), ("bob", FLEX), ("bob", {"extra_body": {"priority": 3}})], ids=str
)
def test_500_queued_prompts_delay_a_single_request_by_a_few_steps(flooder, priority, backend, threads, tmp_path):
    keys = {name: bearer(add_tenant(tmp_path / "keys.json", name)) for name in ("ann", "bob")}
    with serve(TINY, backend=backend, key_file=tmp_path / "keys.json", max_batch_size=4) as server:
        backend.steps.allow(5)
        fields = {"max_tokens": 999, "logit_bias": {70: 100}, "extra_headers": keys[flooder], **priority}
        flood = [threads.submit(server.complete, [[5]] * 100, **fields) for _ in range(5)]
        wait_until(lambda: backend.steps.held and len(server.core.sequences) == 500)
        single = threads.submit(server.chat, COUNT, extra_headers=keys["bob"])
        wait_until(lambda: len(server.core.sequences) == 501)
        before = len(backend.plans)
        backend.steps.allow(80)
        assert single.result().choices[0].message.content == ANSWERS[COUNT]
        prompts = [[len(each.request.prompt) for each in plan.admissions] for plan in backend.plans[before:]]
        assert prompts.index([single.result().usage.prompt_tokens]) <= 4
        assert not any(each.done() for each in flood)
        server.loop.call_soon_threadsafe(server.engine.refuse, "The test is over.")
        backend.steps.allow(None)


def test_a_background_reply_is_unchanged_by_making_way(backend, threads):
    with serve(TINY, backend=backend, max_batch_size=1) as server:
        backend.steps.allow(10)
        background = threads.submit(server.say, COUNT, **FLEX)
        wait_until(lambda: backend.steps.held)
        interactive = threads.submit(server.say, COUNT, max_tokens=2)
        wait_until(lambda: server.scheduler.waiting)
        backend.steps.allow(8)
        assert ANSWERS[COUNT].startswith(interactive.result()) and not background.done()
        backend.steps.allow(None)
        assert background.result() == ANSWERS[COUNT]


def test_a_swap_interrupts_background_replies_and_they_go_on_afterwards(registry, backend, threads):
    clock = Clock()
    settings = {"clock": clock, "max_loaded_models": 1, "swap_wait": 5, "swap_timeout": 999}
    with serve("a", registry=registry, backend=backend, **settings) as server:
        backend.steps.allow(5)
        first = server.core
        background = threads.submit(server.complete, "x", max_tokens=200, **FLEX)
        wait_until(lambda: backend.steps.passed == 5 and backend.steps.held)
        interactive = threads.submit(letters, server, "b")
        wait_until(lambda: server.queued_device_jobs == 4)  # the last measures for b
        clock.now = 5
        backend.steps.allow(9)
        wait_until(lambda: not first.sequences)
        backend.steps.allow(9)
        assert interactive.result() == "bb" and not background.done()
        backend.steps.allow(None)
        assert background.result().choices[0].text == "a" * 200
        assert sum(work.samples for plan in backend.plans for work in plan.work) <= 200 + 2 + 2


def test_background_work_waits_longer_for_a_busy_models_place(registry, backend, threads):
    clock = Clock()
    settings = {"clock": clock, "max_loaded_models": 1, "swap_wait": 5}
    with serve("a", registry=registry, backend=backend, **settings) as server:
        backend.steps.allow(0)
        answers = [threads.submit(letters, server, "a", 30)]
        wait_until(lambda: backend.steps.held)
        background = threads.submit(server.complete, "x", model="b", max_tokens=2, **FLEX)
        wait_until(lambda: server.queued_device_jobs == 4)  # the last measures for b
        clock.now = 29
        backend.steps.allow(9)
        wait_until(lambda: backend.steps.passed == 9 and next(iter(server.engine.queue.models.values())).candidate)
        answers.append(threads.submit(letters, server, "a", 30))
        wait_until(lambda: len(server.core.sequences) == 2)
        assert not server.is_draining
        clock.now = 30
        wait_until(lambda: server.is_draining)
        backend.steps.allow(None)
        assert background.result().choices[0].text == "bb"
        assert [answer.result() for answer in answers] == ["a" * 30] * 2
