"""The choice of drafts, on a simulated device whose steps take stated times."""

import pytest

from batching.types.step import MODEL_DRAFT, PAGE_TOKENS
from tests.support.scheduler import SchedulerHarness, expected_reply, request

REPEATING, NEW = 3, 8  # first tokens


def harness_of(**kinds):
    return SchedulerHarness(context=400, step_tokens=64, rows=16, pages=400, elapsed_s=1.0, speculates=True, **kinds)


def run(first_token, streams=1, token_s=0.01, pass_s=0.05, errs_every=4, **kinds):
    """Each draft, and the speed against that of plain steps. A step takes a second, and `token_s` for each token."""
    harness = harness_of(**kinds)
    harness.draft_pass_s, harness.draft_errs_every = pass_s, errs_every
    for number in range(streams):
        harness.add(request([first_token, 1, 2, 5, 6, 10 + number], 200))
    total_s = 0.0
    while not harness.scheduler.idle:
        work = harness.launch().work
        harness.elapsed_s = 1 + token_s * sum(1 + len(each.draft) for each in work)
        total_s += harness.elapsed_s + pass_s * max(len(each.draft) * bool(each.draft_model_span) for each in work)
        harness.retire()
    assert all(reply == expected_reply(each.request, 400) for each, reply in harness.replies.items())
    drafts = [each.draft for plan in harness.plans for each in plan.work if each.draft]
    return drafts, 200 * (1 + token_s * streams) / total_s


def mean_length(drafts):
    return sum(map(len, drafts)) / len(drafts)


@pytest.mark.parametrize("kinds", [{}, {"states": 4}])
def test_text_that_repeats_takes_fewer_steps_and_other_text_gets_no_draft(kinds):
    assert run(REPEATING, **kinds)[1] > 1.5
    assert run(NEW, **kinds)[0] == []


@pytest.mark.parametrize("draft_model", ["head", "model"])
def test_a_draft_model_speeds_up_new_text_and_drafts_further_when_it_is_right_more_often(draft_model):
    (poor, poor_speed), (good, good_speed) = (run(NEW, errs_every=every, draft_model=draft_model) for every in (2, 12))
    assert mean_length(poor) + 2 < mean_length(good)
    assert 1.3 < poor_speed < good_speed / 2


@pytest.mark.parametrize(
    "trouble", [{"errs_every": 1}, {"pass_s": 2.0}, {"token_s": 5.0}, {"token_s": 0.3, "streams": 8, "pass_s": 0.3}]
)
def test_drafts_that_are_wrong_or_dear_cost_little(trouble):
    assert run(NEW, draft_model="model", **trouble)[1] > 0.9


def test_drafts_shrink_as_the_load_rises():
    alone, among_others = (run(NEW, streams, token_s=0.05, draft_model="head")[0] for streams in (1, 8))
    assert mean_length(alone) > 1.5 * mean_length(among_others)


def test_ngrams_are_chosen_where_they_do_better_than_the_draft_model():
    drafts, _ = run(REPEATING, errs_every=2, draft_model="head")
    from_model = sum(draft[0] == MODEL_DRAFT for draft in drafts)
    assert 0 < from_model < len(drafts) - from_model


@pytest.mark.usefixtures("eager_drafts")
def test_a_reply_gets_drafts_while_another_prompt_is_prefilled():
    harness = harness_of(draft_model="head", states=8)
    harness.add(request([NEW], 100))
    harness.add(request(range(300), 1))
    harness.drain()
    beside_prefill = [plan.work[0] for plan in harness.plans[2:] if plan.work[-1].tokens > 1]
    assert len(beside_prefill) > 3 and all(work.draft for work in beside_prefill)


@pytest.mark.usefixtures("eager_drafts")
def test_the_next_turn_resumes_near_the_end_of_a_drafted_reply_in_both_models():
    harness = harness_of(draft_model="model", states=8)
    tokens, _ = harness.answer([NEW, 1, 2], 200)
    assert sum(work.tokens for plan in harness.plans for work in plan.work) < 100, "no token is computed twice"
    harness.plans.clear()
    harness.answer([*tokens, 1, 2], 20)
    assert harness.plans[0].admissions[0].computed_tokens > len(tokens) - 2 * PAGE_TOKENS
    assert max(len(work.draft_model_span) for plan in harness.plans for work in plan.work) < 2 * PAGE_TOKENS
