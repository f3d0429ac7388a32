"""Which replica suits a request: one that has its model and, among those, the one that has seen its prompt's start."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping

from batching.cluster.reports import Report
from batching.types.request import Request
from batching.types.step import PAGE_TOKENS

_REMEMBERED = 200_000  # marks, of which a conversation has about ten


def marks_of(request: Request) -> list[bytes]:
    """Digests of ever longer starts of the prompt. They lie past the system prompt, which many conversations share."""
    digest = hashlib.blake2b(request.cache_scope + request.model.name.encode(), digest_size=8)
    marks, start, reach = [], 0, PAGE_TOKENS
    while (end := request.shared_tokens + reach) <= len(request.prompt):
        digest.update(array("q", request.prompt[start:end]))
        marks.append(digest.digest())
        start, reach = end, 2 * reach
    return marks


class Affinity:
    def __init__(self, spill_margin: int) -> None:
        self._spill_margin = spill_margin
        self._seen: OrderedDict[bytes, str] = OrderedDict()

    def rank(self, request: Request, reports: Mapping[str, Report], loads: Mapping[str, int]) -> list[str]:
        """The replicas, best first. Ties go by a hash, on which all ingresses agree and a burst of requests too."""
        model, marks = request.model.parent or request.model.name, marks_of(request)
        matches = {self._seen.get(mark): length for length, mark in enumerate(marks, 1)}
        most_requests = min(loads.values()) + self._spill_margin

        def cost(replica: str) -> tuple[bool, int, int, int, bytes]:
            report, is_overloaded = reports[replica], loads[replica] > most_requests
            if model in report.held:
                distance, busyness, tie = 0, 0 if marks else loads[replica], marks[0] if marks else b""
            else:
                distance, busyness, tie = 1 if model in report.asleep else 2, len(report.held), model.encode()
            draw = hashlib.blake2b(tie + replica.encode(), digest_size=8).digest()
            return is_overloaded, distance, -matches.get(replica, 0), busyness, draw

        return sorted(reports, key=cost)

    def note(self, request: Request, replica: str) -> None:
        for mark in marks_of(request):
            self._seen[mark] = replica
            self._seen.move_to_end(mark)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
