"""Each family through the real server: batched, chunked, preempted, and resumed from the prefix cache."""

import random

import pytest

from batching.settings import Sampling
from tests.support.batches import mixed_prompts, run_all
from tests.support.devices import HarshBackend
from tests.support.direct import holds_nothing, shortfall
from tests.support.families import CASES, VOCABULARY, family_model
from tests.support.server import serve

RESUMING_AT_MARKS = ["qwen3_5", "gemma4 with layer inputs and shared caches"]
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Tells the weather. " * 6}}]


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, family_model(folder, request.param)


def computed_tokens(server):
    """By the device, since the last call."""
    plans = server.core.runner.plans
    return sum(work.tokens for plan in [plans.pop() for _ in list(plans)] for work in plan.work)


async def test_a_batch_with_preemption_stays_close_to_transformers(model):
    (folder, reference), prompts = model, mixed_prompts(10, VOCABULARY, 120)
    settings = {"cache_tokens": 256, "max_input_len": 48, "max_batch_size": 6}
    replies, scheduler = await run_all(folder, HarshBackend(), prompts, Sampling(temperature=0), **settings)
    assert max(shortfall(reference, *pair) for pair in zip(prompts, replies, strict=True)) < 0.001
    assert scheduler.preemptions and holds_nothing(scheduler)


def test_a_follow_up_computes_only_its_new_tokens_and_gets_the_same_logits(model):
    (folder, reference), dice = model, random.Random(0)
    with serve(folder, backend=HarshBackend(), dtype="float32") as server:

        def go_on(prompt, count):
            answer = server.complete(prompt, max_tokens=count, extra_body={"ignore_eos": True})
            tokens = server.core.runner.sampled[-count:]
            assert shortfall(reference, prompt, tokens) < 0.001
            return tokens, answer.usage.prompt_tokens_details.cached_tokens, computed_tokens(server) - count + 1

        prompt = dice.choices(range(VOCABULARY), k=100)
        reply, *counts = go_on(prompt, 50)
        assert counts == [0, 100]
        assert go_on([*prompt, *reply, 5, 6, 7], 8)[1:] == (144, 9)
        cached, computed = go_on([*prompt[:97], 5, 6, 7], 8)[1:]
        assert cached in (80, 96) and cached + computed == 100


@pytest.mark.parametrize("case", RESUMING_AT_MARKS)
def test_a_new_conversation_does_not_compute_the_system_prompt_and_tools_again(case, tmp_path):
    family_model(tmp_path, case, max_position_embeddings=2048)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    )
    with serve(tmp_path, backend=HarshBackend(), dtype="float32", prompt_cache_memory=0) as server:

        def ask(question):
            scored = {"logprobs": True, "top_logprobs": 5, "extra_body": {"return_token_ids": True}}
            messages = [{"role": "system", "content": "Be brief. " * 10}, {"role": "user", "content": question}]
            answer = server.chat(messages, tools=TOOLS, max_tokens=1, **scored)
            logprobs = [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs]
            return logprobs, answer.usage.prompt_tokens, computed_tokens(server)

        opening = ask("")[1]
        server.http.post("/unload")
        expected, total, computed = ask("What is the weather in Lima? " * 6)
        assert computed == total > opening + 64
        server.http.post("/unload")
        ask("Count to twelve. " * 12)
        found, _, computed = ask("What is the weather in Lima? " * 6)
        assert computed <= total - opening + 18 and found == pytest.approx(expected, abs=1e-4)
