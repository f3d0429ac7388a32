"""The pool of KV pages, which is also the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_name(previous: bytes, tokens: Sequence[int]) -> bytes:
    """A full page's name stands for all tokens up to its end."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    def __init__(self, pages: int) -> None:
        self.users = [0] * pages
        # In the order of reuse: nameless pages, then those that were released longest ago.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(pages))
        self.by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    def find(self, names: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for name in names:
            if (page := self.by_name.get(name)) is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.free.pop(page, None)
            self.users[page] += 1

    def take(self) -> int:
        page, _ = self.free.popitem(last=False)
        if name := self._names.pop(page, None):
            del self.by_name[name]
        self.users[page] = 1
        return page

    def publish(self, page: int, name: bytes) -> None:
        if self.by_name.setdefault(name, page) == page:
            self._names[page] = name

    def release(self, pages: Sequence[int]) -> None:
        # Last first: a prefix is of use without its tail, but not the other way round.
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self.free[page] = None
                self.free.move_to_end(page, last=page in self._names)
