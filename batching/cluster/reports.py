"""What replicas say of themselves. Ray carries it to the router, as calls that asked for it would keep them awake."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from batching.engine.status import ModelStatus, Status
from batching.types.model import ModelInfo

_NEARNESS = {"unloaded": 0, "asleep": 1, "loading": 2, "loaded": 3}
_SUMS = "asleep_bytes", "prompt_cache_bytes", "generated_tokens", "swaps", "preemptions"
_NOTHING = Status((), (), False, 0, 0, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Report:
    status: Status = _NOTHING
    held: frozenset[str] = frozenset()  # models on the device, or on their way there
    asleep: frozenset[str] = frozenset()
    requests: int = 0

    @classmethod
    def of(cls, status: Status, asked: Counter[str]) -> Self:
        models = tuple(model for model in status.models if model.state != "unloaded" or model.waiting)
        asleep = frozenset(model.name for model in models if model.state == "asleep")
        held = frozenset(model.name for model in models) - asleep | asked.keys()
        return cls(replace(status, models=models), frozenset(held), asleep, asked.total())


class Reports:
    """The router writes, on its own thread, and the ingress reads."""

    def __init__(self) -> None:
        self._latest: tuple[Mapping[str, Report], Status] = {}, _NOTHING

    def update(self, current: Mapping[str, Report]) -> None:
        before, past = self._latest
        # The counts of replicas that have gone stay in the sums, which must never fall.
        gone = (each.status for key, each in before.items() if key not in current)
        self._latest = current, _sum([past, *(replace(each, asleep_bytes=0, prompt_cache_bytes=0) for each in gone)])

    def states(self) -> dict[str, list[ModelStatus]]:
        """Of each model on each replica that has it, the nearest to being loaded first."""
        found: dict[str, list[ModelStatus]] = {}
        everywhere = (model for report in self._latest[0].values() for model in report.status.models)
        for model in sorted(everywhere, key=lambda model: -_NEARNESS[model.state]):
            found.setdefault(model.name, []).append(model)
        return found

    def status(self, models: Iterable[ModelInfo]) -> Status:
        def merged(model: ModelInfo) -> ModelStatus:
            if not (copies := states.get(model.name)):
                return ModelStatus(model.name, "unloaded", model.context_tokens, 0, 0, owner=model.owner)
            running, waiting = sum(each.running for each in copies), sum(each.waiting for each in copies)
            return replace(copies[0], running=running, waiting=waiting)

        (current, past), states = self._latest, self.states()
        statuses = [report.status for report in current.values()]
        devices = [replace(d, label=f"{d.label}@{n}") for n, each in enumerate(statuses) for d in each.devices]
        return replace(_sum([past, *statuses]), models=tuple(map(merged, models)), devices=tuple(devices))


def _sum(statuses: list[Status]) -> Status:
    launches, guesses = Counter[str](), Counter[str]()
    for each in statuses:
        launches.update(each.launches)
        guesses.update(each.guesses)
    sums = (sum(getattr(each, name) for each in statuses) for name in _SUMS)
    return Status((), (), False, *sums, launches=dict(launches), guesses=dict(guesses))  # type: ignore[misc,arg-type]


REPORTS = Reports()  # Ray makes the router, so the two can meet only in a module
