"""Prefix-aware routing: a request goes to a replica that has its model and, among those, its prompt's prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from batching.cluster.reports import Report
from batching.types.request import Request
from batching.types.step import PAGE_TOKENS

_MAX_PREFIX_HASHES = 200_000  # a conversation has about ten
_MODEL_LOADED, _MODEL_ASLEEP, _MODEL_ABSENT = range(3)


def prefix_hashes(request: Request) -> list[bytes]:
    """Hashes of ever longer prefixes of the prompt. They end past the system prompt, which many conversations share."""
    hasher = hashlib.blake2b(request.cache_scope + request.model.name.encode(), digest_size=8)
    hashes = []
    start = 0
    own_tokens = PAGE_TOKENS
    while request.shared_tokens + own_tokens <= len(request.prompt):
        end = request.shared_tokens + own_tokens
        hasher.update(array("q", request.prompt[start:end]))
        hashes.append(hasher.digest())
        start = end
        own_tokens *= 2
    return hashes


class _RoutingCost(NamedTuple):
    """A _RoutingCost orders the replicas for one request: the lowest is best, and an earlier field counts more."""

    is_overloaded: bool
    model_distance: int
    missed_prefixes: int
    busyness: int
    tie_breaker: bytes


class Affinity:
    """An Affinity ranks replicas for a request, and remembers which replica each recent prefix went to."""

    def __init__(self, spill_margin: int) -> None:
        self._spill_margin = spill_margin  # how many more requests than the least busy one a replica may have
        self._replica_by_prefix: OrderedDict[bytes, str] = OrderedDict()  # the least recently used first

    def rank(self, request: Request, reports: Mapping[str, Report], loads: Mapping[str, int]) -> list[str]:
        """The replicas, best first. Ties go by a hash, on which all ingresses agree and a burst of requests too."""
        model = request.model.parent or request.model.name
        hashes = prefix_hashes(request)
        longest_match = {self._replica_by_prefix.get(prefix): count for count, prefix in enumerate(hashes, 1)}
        max_load = min(loads.values()) + self._spill_margin

        def cost(replica: str) -> _RoutingCost:
            report = reports[replica]
            if model in report.held:
                model_distance = _MODEL_LOADED
                # A prompt that is too short to have a prefix goes to the least busy replica.
                busyness = 0 if hashes else loads[replica]
                tie_key = hashes[0] if hashes else b""
            else:
                model_distance = _MODEL_ASLEEP if model in report.asleep else _MODEL_ABSENT
                busyness = len(report.held)
                tie_key = model.encode()
            return _RoutingCost(
                is_overloaded=loads[replica] > max_load,
                model_distance=model_distance,
                missed_prefixes=len(hashes) - longest_match.get(replica, 0),
                busyness=busyness,
                tie_breaker=hashlib.blake2b(tie_key + replica.encode(), digest_size=8).digest(),
            )

        return sorted(reports, key=cost)

    def record(self, request: Request, replica: str) -> None:
        for prefix in prefix_hashes(request):
            self._replica_by_prefix[prefix] = replica
            self._replica_by_prefix.move_to_end(prefix)
        while len(self._replica_by_prefix) > _MAX_PREFIX_HASHES:
            self._replica_by_prefix.popitem(last=False)
