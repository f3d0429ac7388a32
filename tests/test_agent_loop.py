import re

import pytest

from benchmarks.agent_clients import CLIENTS, ToolCall, Turn
from benchmarks.agent_loop import Task, find_faults, run_agent
from tests.support.dialects import COLD, FUNCTION, WEATHER

CALL = ToolCall("call_1", "read_file", {})


class WeatherTask:
    """A WeatherTask is the one tool call that the tiny model has learnt."""

    def run_tool(self, call):
        assert (call.name, call.arguments) == ("get_weather", {"city": "Oslo"})
        return "cold"


@pytest.mark.parametrize("name", CLIENTS)
def test_each_client_finishes_a_loop_from_the_prefix_cache(name, tiny_server):
    client = CLIENTS[name](tiny_server.url, tiny_server.model, [FUNCTION], WEATHER, reasoning=True)
    first, second = run_agent(name, client, WeatherTask())
    assert find_faults([first, second], COLD) == []
    assert 0 < second.cached_tokens < second.prompt_tokens


def test_the_answer_is_three_dependent_calls_away():
    task = Task("a seed")
    text = task.question
    for _ in range(3):
        assert task.answer not in text
        [path] = re.findall(r"\d+\.txt", text)
        call = ToolCall(None, "read_file", {"path": path})
        assert Task("another seed").run_tool(call) == "There is no such file."
        text = task.run_tool(call)
    assert task.answer in text


@pytest.mark.parametrize(
    ("last", "faults"),
    [
        (Turn("It is 12345.", [], 140, 96, 5), []),
        (Turn("It is 54321.", [], 140, 96, 5), ["the last turn does not answer 12345"]),
        (Turn("", [ToolCall(None, "final_answer", {"answer": "12345"})], 140, 96, 5), []),
        (Turn("12345", [CALL], 140, 96, 5), ["the last turn does not answer 12345"]),
        (Turn('<tool_call>{"name": "say_12345"}', [], 140, 96, 5), ["the last turn does not answer 12345"]),
        (Turn("It is 12345.", [], 140, 80, 5), ["turn 2 had 80 cached tokens, of the 96 sent before"]),
    ],
)
def test_a_wrong_answer_and_a_cache_miss_are_faults(last, faults):
    assert find_faults([Turn("", [CALL], 100, 0, 20), last], "12345") == faults
