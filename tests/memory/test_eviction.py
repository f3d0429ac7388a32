import pytest

from batching.memory.eviction import Occupant, plan_eviction


@pytest.mark.parametrize(
    ("needed", "free", "max_models", "evicted", "shrunk"),
    [
        (5, 5, 3, [], {}),
        (5, 5, 2, ["small"], {}),
        (10, 0, 3, [], {"large": 12}),
        (22, 0, 3, ["small"], {"large": 20}),
        (60, 0, 3, ["large"], {}),
        (71, 0, 3, ["small", "large"], {}),
    ],
)
def test_as_few_models_as_possible_make_room(needed, free, max_models, evicted, shrunk):
    plan = plan_eviction(needed, free, [Occupant("small", 2, 0), Occupant("large", 70, 20)], max_models)
    assert (plan.evicted, plan.shrunk) == (evicted, shrunk)
