"""Where windowed and recurrent layers can resume, counted in the tokens that the imaginary device computes."""

import pytest

from tests.support.scheduler import Bench, request

SYSTEM = list(range(100, 300))


@pytest.fixture(params=[{"window": 32, "window_pages": 32}, {"states": 8}], ids=["windowed", "recurrent"])
def bench(request):
    return Bench(context=1024, step_tokens=64, pages=400, **request.param)


def test_the_next_turn_resumes_at_the_end_of_the_reply(bench):
    first, _ = bench.answer(SYSTEM, 100)
    assert bench.answer([*first, 1, 2, 3], 1)[1] == 303 - 288


def test_a_next_turn_without_the_thoughts_resumes_near_the_end_of_the_prompt(bench):
    bench.answer([*SYSTEM[:190], 7, 7, 7], 100)
    assert bench.answer([*SYSTEM[:190], *[8] * 50], 1)[1] == 240 - 176


def test_a_new_conversation_resumes_after_the_system_prompt_however_many_turns_came_between(bench):
    tokens = SYSTEM
    for turn in range(8):
        tokens, _ = bench.answer([*tokens, *[turn] * 50], 40, shared=200)
    assert bench.answer([*SYSTEM, *[9] * 50], 1, shared=200)[1] == 250 - 192


def test_where_two_prompts_diverged_the_third_resumes(bench):
    computed = [bench.answer([*SYSTEM, *[ending] * 100], 1)[1] for ending in range(3)]
    assert computed == [300, 300, 300 - 192]


def test_a_long_prompt_leaves_marks_on_its_way(bench, monkeypatch):
    monkeypatch.setattr("batching.scheduling.kv_cache.manager._STRIDE_PAGES", 24)
    bench.answer(range(1000), 1)
    assert bench.answer([*range(800), 1], 1)[1] == 801 - 768


def test_long_replies_do_not_push_out_the_system_prompt(bench):
    for ending in range(3):
        bench.add(request([*SYSTEM, ending], 400, shared=200))
    bench.drain()
    assert bench.answer([*SYSTEM, 9], 1, shared=200)[1] == 201 - 192


def test_a_burst_does_not_push_out_the_system_prompts_snapshot():
    bench = Bench(context=1024, step_tokens=64, rows=3, pages=400, states=4)
    bench.answer([*SYSTEM, 0], 1, shared=200)
    burst = [bench.add(request([*SYSTEM, *[ending] * 60], 40, shared=200)) for ending in range(1, 9)]
    bench.drain()
    assert [sequence.cached_tokens for sequence in burst] == [192] * 8


def test_large_chunks_do_not_push_out_the_windows_at_marks():
    bench = Bench(context=2048, step_tokens=1024, pages=400, window=256, window_pages=90)
    computed = [bench.answer([*range(400), *[ending] * 1200], 1, shared=400)[1] for ending in range(2)]
    assert computed == [1600, 1200]
