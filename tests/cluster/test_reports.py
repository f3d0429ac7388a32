"""What crosses from the replicas to the ingress."""

import pickle
from collections import Counter

from batching.cluster.reports import Report, Reports
from batching.engine.status import ModelStatus, Status
from batching.errors import ContextOverflow
from batching.registry.describe import describe_model
from tests.support.files import TINY

MODEL = describe_model("tiny", TINY, 0)


def test_counts_outlast_their_replica():
    def report(state, running, tokens):
        status = Status((ModelStatus("tiny", state, 64, running, 0),), (), False, 5, 0, tokens, 0, 0, {"eager": 1})
        return Report.of(status, Counter())

    reports = Reports()
    reports.update({"a": report("asleep", 0, 10), "b": report("loaded", 2, 7), "c": report("loaded", 1, 0)})
    assert [(model.state, model.running) for model in reports.status([MODEL]).models] == [("loaded", 3)]
    reports.update({"a": report("asleep", 0, 10)})
    status = reports.status([MODEL])
    assert (status.generated_tokens, status.launches, status.asleep_bytes) == (17, {"eager": 3}, 5)


def test_an_error_crosses_whole():
    error = pickle.loads(pickle.dumps(original := ContextOverflow(9, 8)))
    assert (type(error), str(error), error.prompt_tokens) == (ContextOverflow, str(original), 9)
