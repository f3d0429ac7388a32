"""How much each tenant has stored."""

from collections import Counter

from batching.errors import InvalidRequest

LEAST_BYTES = 1 << 20  # that a file or a job counts for, which bounds their number
_GIB = 1 << 30


class Quota:
    """It counts the bytes of each file and job, with those that are still to be written. The event loop owns it."""

    def __init__(self, most_gib: float) -> None:
        self._most_gib = most_gib
        self._sizes: dict[str, int] = {}  # by the id of a file or a job
        self._used = Counter[str]()  # by tenant

    def reserve(self, tenant: str, item: str, size_bytes: int, field: str | None = None) -> None:
        """Raises the item's size to at least this, if the tenant has room."""
        size_bytes, held_bytes = max(size_bytes, LEAST_BYTES), self._sizes.get(item, 0)
        if size_bytes <= held_bytes:
            return
        others_bytes = self._used[tenant] - held_bytes
        if others_bytes + size_bytes > self._most_gib * _GIB:
            raise InvalidRequest(
                f"This needs {size_bytes / 2**20:,.0f} MiB, and your other files and jobs take "
                f"{others_bytes / 2**20:,.0f} MiB of {self._most_gib:g} GiB (--max-stored-size). Delete some.",
                field,
            )
        self.record(tenant, item, size_bytes)

    def record(self, tenant: str, item: str, size_bytes: int) -> None:
        """The size of what is on the disk already."""
        self.release(tenant, item)
        self._sizes[item] = max(size_bytes, LEAST_BYTES)
        self._used[tenant] += self._sizes[item]

    def release(self, tenant: str, item: str) -> None:
        self._used[tenant] -= self._sizes.pop(item, 0)

    def clear(self) -> None:
        self._sizes.clear()
        self._used.clear()
