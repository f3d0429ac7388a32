"""Where windowed and recurrent layers can resume, counted in the tokens that the simulated device computes."""

import pytest

from tests.support.scheduler import SchedulerHarness, request

SYSTEM = list(range(100, 300))


@pytest.fixture(params=[{"window": 32, "window_pages": 32}, {"states": 8}], ids=["windowed", "recurrent"])
def harness(request):
    return SchedulerHarness(context=1024, step_tokens=64, pages=400, **request.param)


def test_the_next_turn_resumes_at_the_end_of_the_reply(harness):
    first, _ = harness.answer(SYSTEM, 100)
    assert harness.answer([*first, 1, 2, 3], 1)[1] == 303 - 288


def test_a_next_turn_without_the_reasoning_resumes_near_the_end_of_the_prompt(harness):
    harness.answer([*SYSTEM[:190], 7, 7, 7], 100)
    assert harness.answer([*SYSTEM[:190], *[8] * 50], 1)[1] == 240 - 176


def test_a_new_conversation_resumes_after_the_system_prompt_however_many_turns_came_between(harness):
    tokens = SYSTEM
    for turn in range(8):
        tokens, _ = harness.answer([*tokens, *[turn] * 50], 40, shared=200)
    assert harness.answer([*SYSTEM, *[9] * 50], 1, shared=200)[1] == 250 - 192


def test_where_two_prompts_diverged_the_third_resumes(harness):
    computed = [harness.answer([*SYSTEM, *[ending] * 100], 1)[1] for ending in range(3)]
    assert computed == [300, 300, 300 - 192]


def test_a_long_prompt_leaves_checkpoints_on_its_way(harness, monkeypatch):
    monkeypatch.setattr("batching.scheduling.kv_cache.manager.CHECKPOINT_INTERVAL_PAGES", 24)
    harness.answer(range(1000), 1)
    assert harness.answer([*range(800), 1], 1)[1] == 801 - 768


def test_long_replies_do_not_evict_the_system_prompt(harness):
    for ending in range(3):
        harness.add(request([*SYSTEM, ending], 400, shared=200))
    harness.drain()
    assert harness.answer([*SYSTEM, 9], 1, shared=200)[1] == 201 - 192


def test_a_burst_does_not_evict_the_system_prompts_snapshot():
    harness = SchedulerHarness(context=1024, step_tokens=64, rows=3, pages=400, states=4)
    harness.answer([*SYSTEM, 0], 1, shared=200)
    burst = [harness.add(request([*SYSTEM, *[ending] * 60], 40, shared=200)) for ending in range(1, 9)]
    harness.drain()
    assert [sequence.cached_tokens for sequence in burst] == [192] * 8


def test_large_chunks_do_not_evict_the_windows_at_checkpoint_positions():
    harness = SchedulerHarness(context=2048, step_tokens=1024, pages=400, window=256, window_pages=90)
    computed = [harness.answer([*range(400), *[ending] * 1200], 1, shared=400)[1] for ending in range(2)]
    assert computed == [1600, 1200]
