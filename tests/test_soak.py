import json
import re

import pytest

from benchmarks.soak import CHAT, Case, judge
from tests.support.server import run_script


def test_a_short_soak():
    flags = "--requests", 200, "--rounds", 4, "--seed", 2, "--bodies", 8, "--device", "cpu"
    done = run_script("benchmarks/soak.py", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    for outcome in ("answered", "refused", "moved a model", "swaps", "idle connections", "unfinished bodies"):
        assert re.search(rf"[1-9]\d* {outcome}", done.stdout), done.stdout


@pytest.mark.parametrize(("text", "finish"), [("one, tw", "stop"), ("one, two", None), ("one", "canceled")])
def test_the_soak_notices_a_wrong_reply(text, finish):
    def answer(text, finish):
        return json.dumps({"choices": [{"index": 0, "message": {"content": text}, "finish_reason": finish}]})

    case = Case("chat", CHAT, {}, "one, two")
    assert judge(case, 200, answer("one, two", "stop"), met_an_unload=False) == "answered"
    with pytest.raises(AssertionError):
        judge(case, 200, answer(text, finish), met_an_unload=False)
