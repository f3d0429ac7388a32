"""Keeps finished responses in memory, for `previous_response_id` and for GET."""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from batching.types.caller import current_caller

_ENTRY_OVERHEAD_BYTES = 512  # its id, its objects and its place in a dict
_MAX_SHARE_OF_ONE_RESPONSE = 1 / 4


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A StoredResponse is a response with all that led to it, so it outlasts the responses before it.

    Both fields are JSON in ASCII, whose size is known and which no later request can change.
    """

    body: str
    history: str

    @property
    def size_bytes(self) -> int:
        return len(self.body) + len(self.history) + _ENTRY_OVERHEAD_BYTES


class ResponseStore:
    """A ResponseStore holds each tenant's responses apart, even from admins. Only the event loop uses it.

    When it is full, the tenant that holds the most loses its least recently used response. A tenant's last one is
    evicted only by its own next.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._responses: dict[str, OrderedDict[str, StoredResponse]] = {}  # by tenant and id, most recently used last
        self._held_bytes = Counter[str]()  # by tenant

    def get(self, response_id: str) -> StoredResponse | None:
        own = self._responses.get(current_caller().tenant)
        if own is None or response_id not in own:
            return None
        own.move_to_end(response_id)
        return own[response_id]

    def put(self, response_id: str, response: StoredResponse) -> bool:
        """Returns whether there was room."""
        tenant = current_caller().tenant
        if not self._can_make_room(tenant, response.size_bytes):
            return False
        self._responses.setdefault(tenant, OrderedDict())[response_id] = response
        self._held_bytes[tenant] += response.size_bytes
        while self._held_bytes.total() > self.capacity_bytes:
            with_several = [owner for owner, responses in self._responses.items() if len(responses) > 1]
            victim = max(with_several, key=self._held_bytes.__getitem__)
            self._remove(victim, next(iter(self._responses[victim])))
        return True

    def delete(self, response_id: str) -> bool:
        """Returns whether the caller had it."""
        if self.get(response_id) is None:
            return False
        self._remove(current_caller().tenant, response_id)
        return True

    def _can_make_room(self, tenant: str, size_bytes: int) -> bool:
        if size_bytes > self.capacity_bytes * _MAX_SHARE_OF_ONE_RESPONSE:
            return False
        others = [responses for owner, responses in self._responses.items() if owner != tenant]
        protected_bytes = sum(next(reversed(responses.values())).size_bytes for responses in others)
        return protected_bytes + size_bytes <= self.capacity_bytes

    def _remove(self, tenant: str, response_id: str) -> None:
        self._held_bytes[tenant] -= self._responses[tenant].pop(response_id).size_bytes
        if not self._responses[tenant]:
            del self._responses[tenant]
            del self._held_bytes[tenant]
