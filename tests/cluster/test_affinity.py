"""Which replica a request is routed to."""

from collections import Counter
from dataclasses import replace

from batching.cluster.affinity import Affinity
from batching.cluster.reports import Report
from batching.registry.describe import describe_model
from batching.settings import Sampling
from batching.types.request import Request
from tests.support.files import TINY

MODEL = describe_model("tiny", TINY, 0)
HOLDS, HOLDS_ANOTHER = Report(held=frozenset({"tiny"})), Report(held=frozenset({"other"}))


def asking(*prompt, model=MODEL, **fields):
    return Request(model, prompt, Sampling(), 0, None, frozenset(), **fields)


def best(affinity, request, reports, **loads):
    return affinity.rank(request, reports, dict.fromkeys(reports, 0) | loads)[0]


def test_a_model_is_sought_on_the_device_then_asleep_then_where_there_is_room():
    reports = {"a": HOLDS_ANOTHER, "b": Report(), "c": Report(asleep=frozenset({"tiny"})), "d": HOLDS}
    loads = {"a": 0, "b": 0, "c": 0, "d": 4}
    for model in (MODEL, replace(MODEL, name="tuned", parent="tiny")):
        assert Affinity(4).rank(asking(1, model=model), reports, loads) == ["d", "c", "b", "a"]
    assert Affinity(3).rank(asking(1), reports, loads) == ["c", "b", "a", "d"]


def test_a_conversation_stays_where_it_spilled():
    affinity, reports = Affinity(4), dict.fromkeys("abc", HOLDS)
    home = best(affinity, asking(*range(40)), reports)
    affinity.record(asking(*range(40)), home)
    assert best(affinity, asking(*range(90)), reports | dict.fromkeys("defghij", HOLDS), **{home: 4}) == home
    assert best(Affinity(4), asking(*range(90)), reports) == home  # through another ingress
    spilled = best(affinity, asking(*range(90)), reports, **{home: 5})
    assert spilled != home
    affinity.record(asking(*range(90)), spilled)
    assert best(affinity, asking(*range(300)), reports) == spilled


def test_conversations_with_one_system_prompt_spread():
    affinity, chosen = Affinity(1000), Counter()
    for n in range(90):
        request = asking(*range(500), *[n] * 40, shared_tokens=500)
        affinity.record(request, replica := best(affinity, request, dict.fromkeys("abc", HOLDS)))
        chosen[replica] += 1
    assert len(chosen) == 3 and min(chosen.values()) >= 15
